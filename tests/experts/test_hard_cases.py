"""Unusual tensors, and bad ones."""

import subprocess
import sys
from unittest import mock

import pytest
import torch

import te_norms as te
from te_norms.gemm import grouped, hopper
from te_norms.gemm.problem import Variant
from te_norms.quantization.cast import cast_groups
from te_norms.quantization.formats import E4M3, E5M2
from te_norms.quantization.outputs import Request
from te_norms.quantization.spec import BLOCK_2D, TENSOR, Spec
from te_norms.routing import sorting
from te_norms.runtime.device import capabilities
from te_norms.testing.memory import GuardedMemory
from te_norms.testing.properties.experts import assert_same_step, looped_experts, tolerance_for
from tests.experts.support import BF16, routed
from tests.support.training import RECIPES, assert_same, under


def step(experts, x, index, weights, dy=None, recipe="current"):
    with under(recipe):
        y = experts(x, index, weights)
    leaves = [each for each in (x, weights, *experts.parameters()) if each.requires_grad]
    return [y.detach(), *torch.autograd.grad(y, leaves, torch.ones_like(y) if dy is None else dy)]


def test_high_precision_equals_float64(default_device):
    experts, (x, index, weights) = (
        te.Experts(3, 7, 5, bias=True, device=default_device),
        routed(9, 7, 3, default_device),
    )
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter)
    w1, b1, w2, b2 = (parameter.double()[index] for parameter in experts.parameters())
    gate, up = (torch.einsum("th,tkfh->tkf", x.double(), w1) + b1).chunk(2, -1)
    each = torch.einsum("tkf,tkhf->tkh", torch.nn.functional.silu(gate) * up, w2) + b2
    leaves = {"x": x, "weights": weights, **dict(experts.named_parameters())}
    assert_same_step(experts(x, index, weights), (each * weights[..., None]).sum(1).float(), leaves, 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(BF16, 2e-2), (torch.float16, 3e-3)])
@pytest.mark.parametrize("autocast", [False, True])
def test_fp32_parameters_take_narrower_inputs(default_device, dtype, tolerance, autocast):
    experts = te.Experts(4, 64, 40, bias=True, device=default_device)
    x, index, weights = routed(200, 64, 5, default_device, torch.float32 if autocast else dtype)
    index[index == 1] = 4  # an empty group, and skipped choices
    with torch.autocast(default_device.type, dtype, autocast):
        y = experts(x, index, weights)
    assert y.dtype == dtype
    leaves = {"x": x, "weights": weights, **dict(experts.named_parameters())}
    assert_same_step(y, looped_experts(experts, x.float(), index, weights).to(dtype), leaves, tolerance)


def test_any_layout_and_rank_give_the_bits_of_packed_copies(device):
    experts, (x, index, weights) = te.Experts(2, 24, 8, device=device), routed(6, 24, 2, device)
    expected = step(experts, x, index, weights)
    for parameter in experts.parameters():
        parameter.data = parameter.data.mT.contiguous().mT

    def scattered(tensor):
        return torch.stack((tensor, tensor), -1).detach().view(2, 3, -1, 2)[..., 1].requires_grad_(tensor.requires_grad)

    dy = torch.ones((), device=device).expand(2, 3, 24)
    actual = step(experts, *map(scattered, (x, index.int(), weights)), dy)
    assert actual[0].shape == (2, 3, 24)
    assert_same([a.reshape(b.shape) for a, b in zip(actual, expected, strict=True)], expected)


@pytest.mark.parametrize("recipe", [None, *RECIPES])
@pytest.mark.parametrize("tokens", [0, 3], ids=["no tokens", "all skipped"])
def test_without_rows_all_is_zero(default_device, recipe, tokens):
    experts = te.Experts(2, 24, 8, bias=True, params_dtype=BF16, device=default_device)
    x, index, weights = routed(tokens, 24, 2, default_device, BF16)
    weights.data.fill_(torch.nan)
    with GuardedMemory():
        results = step(experts, x, torch.full_like(index, 2), weights, recipe=recipe)
    assert results[0].shape == (tokens, 24) and not any(result.any() for result in results)
    assert step(experts, *routed(5, 24, 2, default_device, BF16), recipe=recipe)[0].isfinite().all()


@pytest.mark.parametrize("trained", range(6))
def test_one_gradient_alone_is_the_same(default_device, trained):
    experts, (x, index, weights) = (
        te.Experts(3, 24, 8, bias=True, device=default_device),
        routed(9, 24, 3, default_device),
    )
    expected = step(experts, x, index, weights)
    for number, leaf in enumerate((x, weights, *experts.parameters())):
        leaf.requires_grad_(number == trained)
    torch.testing.assert_close(
        step(experts, x, index, weights), [expected[0], expected[1 + trained]], rtol=1e-5, atol=1e-8
    )


def test_a_choice_with_no_weight_still_gets_its_gradient(default_device):
    experts, (x, index, weights) = te.Experts(3, 24, 8, device=default_device), routed(9, 24, 3, default_device)
    expected = step(experts, x, index, weights, recipe=None)[2]
    torch.testing.assert_close(
        step(experts, x, index, (weights * 0).detach().requires_grad_(), recipe=None)[2], expected
    )


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_value_shows_and_stays_with_its_experts(default_device, recipe, bad):
    experts, (x, index, weights) = (
        te.Experts(4, 24, 8, device=default_device),
        routed(40, 24, 4, default_device, choices=1),
    )
    clean = step(experts, x, index, weights, recipe=recipe)
    y, _, _, dweight, _ = step(experts, x.index_fill(0, index.new_zeros(1), bad), index, weights, recipe=recipe)
    others = index[:, 0] != index[0]
    assert y[0].isnan().all() and y[1:].isfinite().all() and dweight[index[0]].isnan().any()
    assert dweight[index[others, 0]].isfinite().all()
    assert recipe == "delayed" or torch.equal(y[others], clean[0][others])
    assert all(result.isfinite().all() for result in step(experts, x, index, weights, recipe=recipe))


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_scale_spans_two_experts_weights(default_device, recipe):
    layer, x = (
        te.GroupedLinear(2, 40, 40, bias=False, device=default_device),
        torch.randn(20, 40, device=default_device),
    )
    layer.weight1.data *= 1e-20
    te.set_recipe(layer, recipe)
    for _ in range(3):
        (y := layer(x, [10, 10])).sum().backward()
        exact = x[10:].double() @ layer.weight1.T.double()
        assert (y[10:] - exact).norm() < 0.06 * exact.norm()


@pytest.mark.parametrize(
    ("change", "error", "match"),
    [
        (lambda x, i, w: (x[:, :8], i, w), ValueError, "cannot take 8 features"),
        (lambda x, i, w: (x.long(), i, w), TypeError, "float32, bfloat16"),
        (lambda x, i, w: (x, i[:3], w), ValueError, r"top_k_index has shape \(3, 2\)"),
        (lambda x, i, w: (x, i.float(), w), TypeError, "top_k_index must be a tensor of int32 or int64"),
        (lambda x, i, w: (x, i, w[:, :1]), ValueError, "top_k_weights has shape"),
        (lambda x, i, w: (x, i.to("meta"), w), ValueError, "top_k_index is on meta"),
        (lambda x, i, w: (x, i), TypeError, "either top_k_index and top_k_weights, or counts"),
    ],
)
def test_bad_arguments_are_named(default_device, change, error, match):
    with pytest.raises(error, match=match):
        te.Experts(3, 24, 8, device=default_device)(*change(*routed(5, 24, 3, default_device)))


@pytest.mark.parametrize("counts", [[6, -1, 0], [1, 1, 1], [5, 0, 1], [2, 3]])
@pytest.mark.parametrize("form", [list, torch.tensor])
def test_bad_counts_on_the_host_are_refused(default_device, counts, form):
    with pytest.raises(ValueError, match="counts"):
        te.GroupedLinear(3, 8, 8, device=default_device)(torch.ones(5, 8, device=default_device), form(counts))


@pytest.mark.parametrize(
    "bad", [[6, -1, 0], [1, 1, 1], [2**40, 5, -(2**40)], [[0], [-1], [1], [2], [2]], [[0], [4], [1], [2], [2]]]
)
def test_bad_counts_or_indices_on_the_device_fail_their_check_and_leave_no_rows(device, bad):
    given, request = torch.tensor(bad, device=device), Request(BF16, True, Spec(E4M3), True, True, 128)
    with mock.patch.object(sorting, "check_on_device") as check, GuardedMemory():
        groups = sorting.groups_from_counts(given, 5) if given.dim() == 1 else sorting.groups_from_choices(given, 3)
        if capabilities(device).kernels:
            cast_groups(request, groups, torch.ones(5, 8, device=device), None, None)
    assert not check.call_args.args[0] and not any(table[:, 1].any() for table in groups[:4])


def test_an_index_out_of_range_is_an_error():
    x, index, weights = routed(5, 24, 3, "cpu")
    with pytest.raises(RuntimeError, match="an expert's index is negative, or above"):
        te.Experts(3, 24, 8, device="cpu")(x, index + 2, weights)


@pytest.mark.gpu
def test_bad_counts_stop_the_gpu_with_their_cause():
    """In a process of its own, since that ends its use of the GPU."""
    call = "te.GroupedLinear(2, 8, 8, params_dtype=x.dtype)(x, torch.tensor([9, -4]).cuda()).cpu()"
    program = f"import torch, te_norms as te; x = torch.ones(5, 8).cuda().bfloat16(); {call}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode and "do not add up to the number of rows" in result.stdout + result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["current", "rowwise", "blockwise"])
def test_many_tiles_repeat_their_bits_and_equal_a_loop(recipe):
    """More programs than the GPU holds at once, so that casts really wait for their measuring programs."""
    experts, (x, index, weights) = te.Experts(24, 1024, 384), routed(6001, 1024, 25, "cuda", choices=4)
    index[::3, 0] = 7
    first = step(experts, x, index, weights, recipe=recipe)
    for _ in range(10):
        assert_same(step(experts, x, index, weights, recipe=recipe), first)
    with under(recipe):
        results = experts(x, index, weights), looped_experts(experts, x, index, weights)
    assert_same_step(*results, {"x": x, "weights": weights, **dict(experts.named_parameters())}, tolerance_for(recipe))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    rows, layer = 2**23 + 200, te.GroupedLinear(2, 256, 256, params_dtype=BF16)
    x = torch.randn(rows, 256, dtype=BF16, device="cuda", requires_grad=True)
    tail = x[-150:].detach().requires_grad_()
    with under("blockwise"):
        results = layer(x, [rows - 150, 150]), layer(tail, [0, 150])
    whole, alone = (
        (y[-150:], *torch.autograd.grad(y, (layer.weight1, layer.bias1, leaf), y.detach()))
        for y, leaf in zip(results, (x, tail), strict=True)
    )
    assert_same([*whole[:3], whole[3][-150:]], list(alone))


@pytest.mark.gpu
@pytest.mark.parametrize("grouping", ["rows", "depth"])
@pytest.mark.parametrize("blocks", [blocks for blocks in hopper.SCALINGS if BLOCK_2D not in blocks])
def test_the_check_for_an_untested_triton_tells_a_right_kernel_from_a_wrong_one(blocks, grouping):
    device = torch.device("cuda", 0)
    if not capabilities(device).block_gemm:
        pytest.skip("needs a Hopper GPU")
    variant = Variant((E4M3, E4M3, BF16), blocks, grouping == "rows", blocks[0] == TENSOR, grouping)
    variant = variant._replace(peaks=blocks[0] == TENSOR and grouping == "rows")
    kernel = hopper.kernel_for(variant, device)
    assert grouped.disagreement(variant, kernel, device) is None
    assert "differs" in grouped.disagreement(variant._replace(dtypes=(E5M2, E4M3, BF16)), kernel, device)
