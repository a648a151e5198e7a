"""`linear_cross_entropy`: its chunks and groups, its precision, and the work that it does."""

import itertools
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import te_norms as te
from te_norms.losses.dispatch import write_logit_gradient
from te_norms.losses.types import Group, Loss
from te_norms.modules.head import sweep
from te_norms.modules.head.function import linear_cross_entropy
from te_norms.modules.head.plan import Head, chunk_rows, group_rows, plan_head
from te_norms.quantization.outputs import Request, allocate
from te_norms.quantization.recipes import as_recipe
from te_norms.quantization.spec import TENSOR
from te_norms.runtime.device import target_capabilities
from te_norms.testing.memory import GuardedMemory
from te_norms.testing.properties.casting import Delayed, assert_outputs
from te_norms.testing.properties.losses import smallest_chunks
from tests.losses.helpers import assert_near, head, plain, with_gradients
from tests.support import RECIPES, relative_error
from tests.support.simulated_gpu import simulated_hopper

BF16 = torch.bfloat16
TERMS = {"label_smoothing": 0.1, "softcap": 4.0, "z_loss": 1e-2}
VARIANTS = {
    "e4m3": te.recipe.Float8CurrentScaling(fp8_format=te.recipe.Format.E4M3),
    "square input": te.recipe.Float8BlockScaling(x_block_scaling_dim=2, w_block_scaling_dim=1),
    "square gradient": te.recipe.Float8BlockScaling(grad_block_scaling_dim=2, w_block_scaling_dim=1),
    "floor": te.recipe.MXFP8BlockScaling(scale_rounding="floor"),
    "exact": te.recipe.MXFP8BlockScaling(route="exact"),
}


def training_plan(recipe, target="sm_90"):
    scheme = recipe and tuple(as_recipe(recipe)._scheme)
    return plan_head(Head(Loss(), BF16, scheme, (BF16, BF16, None)), target_capabilities(target))


@pytest.mark.parametrize("recipe", [None, *RECIPES, *VARIANTS])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_several_chunks_and_groups(default_device, recipe, reduction):
    """Two groups, of two chunks and of a chunk and one row."""
    tensors = head(default_device, 385, 203, 48)
    dloss = torch.randn(385, device=default_device) * 1e-3 if reduction == "none" else 3.0
    options = {"reduction": reduction, "dloss": dloss, **TERMS}
    with smallest_chunks(), GuardedMemory():
        actual = with_gradients(linear_cross_entropy, *tensors, recipe=VARIANTS.get(recipe, recipe), **options)
    assert_near(actual, with_gradients(plain, *tensors, **options), 0.02 if recipe else 1e-5)


@pytest.mark.parametrize(
    ("recipe", "target"), [("current", "sm_90"), ("blockwise", "sm_90"), ("mxfp8", "sm_100"), ("current", "gfx942")]
)
def test_chunks_fill_a_group_as_one_cast_would(device, recipe, target):
    request, rows, cols = training_plan(recipe, target).gradient, 135, 40
    rowwise, transposed = request._replace(columnwise=False), request._replace(rowwise=False)
    slot = Delayed(torch.ones(1, device=device) if request.spec.block == TENSOR else None)
    logits, labels = torch.randn(rows, cols, device=device), torch.randint(cols, (rows,), device=device).int()
    vectors = labels, torch.rand(rows, device=device) * 100, logits.amax(1), torch.rand(rows, device=device)
    dense = allocate(Request(torch.float32, True), logits.shape, device)
    write_logit_gradient(Loss(), Request(torch.float32, True), logits, (*vectors, None), dense)
    with GuardedMemory():
        whole = allocate(transposed, logits.shape, device)
        for part in (slice(0, 128), slice(128, rows)):
            out, group = allocate(rowwise, logits[part].shape, device), Group(transposed, whole, rows, part.start)
            chunk = *(each[part] for each in vectors), None
            write_logit_gradient(Loss(), rowwise, logits[part], chunk, out, group, slot.scale)
            assert_outputs(out, dense.dense[part], rowwise, slot)
    assert_outputs(whole, dense.dense, transposed, slot)


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_on_a_simulated_hopper(kernel_device, recipe):
    if kernel_device.type == "cuda":
        pytest.skip("the other tests run on the real one")
    x, weight, target, _ = head(kernel_device, 130, 21, 48)
    with smallest_chunks(), simulated_hopper():
        actual = with_gradients(linear_cross_entropy, x, weight, target, recipe=recipe)
    assert_near(actual, with_gradients(plain, x, weight, target), 0.03)


@pytest.mark.parametrize("recipe", ["current", "e4m3", "rowwise", "blockwise"])
def test_the_tail_of_a_large_vocabulary_keeps_its_gradient(default_device, recipe):
    """One wrong class has nearly all the mass, and the rest 2^-22 each. The target's term is as good as exact."""
    x, weight, target, bias = head(default_device, 16, 4096, 16)
    bias.data[:], bias.data[0], weight.data = 0, 15.25, weight.data * 0.25
    target = torch.arange(1, 17, device=default_device)
    actual = with_gradients(linear_cross_entropy, x, weight, target, bias, recipe=VARIANTS.get(recipe, recipe))[2]
    expected = with_gradients(plain, x, weight, target, bias)[2]
    assert relative_error(actual[17:], expected[17:]) < 0.08
    assert relative_error(actual[1:17], expected[1:17]) < 1e-4


def test_smoothing_does_not_bias_the_tail(default_device):
    """Under a scale of 2^15, E5M2 would round this tail's one value by 11%."""
    x, weight, target, bias = head(default_device, 16, 912, 16)
    bias.data[0], x.data[:] = 30, 1
    tensors, smoothing = (x, weight, torch.zeros_like(target), bias), 912 * 1.12 * 2**-13
    actual = with_gradients(linear_cross_entropy, *tensors, recipe="current", label_smoothing=smoothing)[2]
    assert relative_error(actual[1:], with_gradients(plain, *tensors, label_smoothing=smoothing)[2][1:]) < 1e-3


@pytest.mark.parametrize(("recipe", "dtype"), [("current", torch.float32), (None, torch.float16)])
def test_a_large_z_loss_does_not_saturate(default_device, recipe, dtype):
    x, weight, target, bias = head(default_device, 32, dtype=dtype)
    bias.data[0] = 40  # the gradient of that logit is 81
    actual = with_gradients(linear_cross_entropy, x, weight, target, bias, recipe=recipe, z_loss=1.0)
    assert_near(actual, with_gradients(plain, x, weight, target, bias, z_loss=1.0), 0.1 if recipe else 0.005)


@pytest.mark.parametrize("recipe", [None, "current"])
def test_fp16_under_a_loss_scaler(default_device, recipe):
    """Unscaled, the gradient of the rows that are no target would underflow."""
    x, weight, target, bias = head(default_device, 64, 512, dtype=torch.float16)
    bias.data[:], bias.data[:8], target = 0, 14, target % 8
    actual = with_gradients(linear_cross_entropy, x, weight, target, bias, 2.0**16, recipe=recipe)
    expected = with_gradients(plain, x, weight, target, bias, 2.0**16)
    assert_near((*actual, actual[2][8:]), (*expected, expected[2][8:]), 0.1 if recipe else 0.01)


def test_many_chunks_add_no_rounding_to_the_weights_gradient(default_device):
    x, weight, target, _ = head(default_device, 8192, 32, dtype=BF16)
    with smallest_chunks():
        actual = with_gradients(linear_cross_entropy, x, weight, target)[2]
    assert relative_error(actual, with_gradients(plain, x, weight, target)[2]) < 2**-8


def test_autocast_sets_the_precision_and_gradients_keep_their_dtypes(default_device):
    x, weight, target, bias = head(default_device, 32)
    with torch.autocast(default_device.type, BF16), te.autocast():  # only `recipe` turns FP8 on
        actual = with_gradients(linear_cross_entropy, x, weight, target, bias)
    assert all(each.dtype == torch.float32 for each in actual)
    assert torch.equal(actual[0], linear_cross_entropy(x.to(BF16), weight, target, bias=bias).detach())
    assert_near(actual, with_gradients(plain, x, weight, target, bias), 0.005)


@pytest.mark.parametrize("recipe", [None, "current", "blockwise"])
def test_frozen_tensors_cost_no_gemm_and_change_no_result(default_device, recipe):
    x, weight, target, bias = head(default_device)
    whole = with_gradients(linear_cross_entropy, x, weight, target, bias, recipe=recipe)
    for needs in filter(any, itertools.product((False, True), repeat=3)):
        for tensor, needed in zip((x, weight, bias), needs, strict=True):
            tensor.requires_grad_(needed)
        with FlopCounterMode(display=False) as counter:
            actual = with_gradients(linear_cross_entropy, x, weight, target, bias, recipe=recipe)
        assert counter.get_total_flops() == 2 * 6 * 21 * 16 * (1 + sum(needs[:2]))
        with mock.patch.object(sweep, "_add_product", wraps=sweep._add_product) as products:
            linear_cross_entropy(x, weight, target, bias=bias)
        assert products.call_count == sum(needs[:2])
        torch.testing.assert_close(list(actual), list(itertools.compress(whole, (True, *needs))))
    with torch.no_grad(), mock.patch.object(sweep, "write_logit_gradient", side_effect=AssertionError):
        assert torch.equal(linear_cross_entropy(x, weight, target, bias=bias, recipe=recipe), whole[0])


@pytest.mark.parametrize("override", ["high_precision", "dequantized"])
def test_a_backward_in_high_precision(device, override):
    x, weight, target, _ = head(device, 7, 21, 24)
    recipe = te.recipe.Float8CurrentScaling(backward_override=override)
    with GuardedMemory():
        _, dx, dweight = with_gradients(linear_cross_entropy, x, weight, target, recipe=recipe, reduction="sum")
    cast = [te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3)(each).dequantize() for each in (x, weight)]
    logits = cast[0] @ cast[1].T
    (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(logits, target, reduction="sum"), logits)
    x, weight = cast if override == "dequantized" else (x, weight)
    assert_near((dx, dweight), (gradient @ weight, gradient.T @ x), 1e-3)


def test_delayed_scaling_is_current_scaling_here(default_device):
    tensors = head(default_device)
    results = [with_gradients(linear_cross_entropy, *tensors, recipe=name) for name in ("delayed", "current")]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_tied_weights_and_a_sum_divided_later_under_a_checkpoint(default_device, reentrant):
    _, table, _, _ = head(default_device)
    tokens, gradients = torch.randint(21, (2, 9), device=default_device), []
    for loss in (linear_cross_entropy, plain):

        def step(table, loss=loss):
            return loss(table[tokens][:, :-1], table, tokens[:, 1:], reduction="sum") / 48

        checkpoint(step, table, use_reentrant=reentrant).backward()
        gradients.append(table.grad)
        table.grad = None
    torch.testing.assert_close(*gradients)


def test_what_is_held_does_not_grow_with_the_tokens():
    assert [chunk_rows(training_plan(recipe), 128256, 2048) for recipe in (None, "current")] == [2048, 1024]
    assert [group_rows(tokens, 1024, 2048) for tokens in (1, 8200, 17000, 2**20)] == [1024, 9216, 9216, 16384]
