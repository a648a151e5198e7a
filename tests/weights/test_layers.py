"""Layers whose weights are stored in FP8, against the same layers casting on every call."""

import contextlib
import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import te_norms as te
from te_norms.quantization.spec import BLOCK_2D, MX_BLOCK, Spec
from te_norms.quantization.weight import FP8Weight
from te_norms.runtime.device import capabilities
from te_norms.runtime.slow_paths import warn_once
from te_norms.testing.memory import GuardedMemory
from tests.conversion.mixtures import experts_of, mixture, routed
from tests.conversion.models import step, tiny, tokens
from tests.support import RECIPES, relative_error
from tests.support.ops import launches, leaf
from tests.support.training import Block, assert_same, compiled, no_recompile, train

pytestmark = pytest.mark.filterwarnings("error:.*(in FP8 with block|partly in FP8|original forward)")
BF16 = torch.bfloat16
BUILDS = {
    "odd": lambda **where: te.Linear(37, 21, **where),
    "parts": lambda **where: te.LayerNormLinear(128, 272, parameters_split={"q": 128, "k": 128, "v": 16}, **where),
    "mlp": lambda **where: te.LayerNormMLP(128, 128, activation="swiglu", checkpoint=True, **where),
    "experts": lambda **where: te.Experts(2, 128, 128, **where),
    "grouped": lambda **where: te.GroupedLinear(2, 40, 24, **where),
}


def pair(model, recipe):
    """`model` with frozen weights, and a twin that stores them."""
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.dim() == 1)
    te.convert(model, recipe)
    twin = copy.deepcopy(model)
    te.quantize_weights(twin)
    assert any(isinstance(parameter, FP8Weight) for parameter in twin.parameters())
    return model, twin


def results(module, x):
    x = x.detach().requires_grad_()
    y = module(x, counts=[2, len(x) - 2]) if isinstance(module, te.Experts) else None
    y = y if y is not None else module(x, [2, len(x) - 2]) if isinstance(module, te.GroupedLinear) else module(x)
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return y, *torch.autograd.grad(y, (x, *trained), torch.ones_like(y).cumsum(-1).sin())


def transposes_exactly(model):
    return all(each.spec.block[0] != 1 for each in model.parameters() if isinstance(each, FP8Weight))


def assert_alike(twin, ours, theirs):
    """Where a row has its own scales, backward casts the forward's FP8 again, and not the original."""
    assert_same(ours[0], theirs[0])
    for actual, expected in zip(ours[1:], theirs[1:], strict=True):
        assert relative_error(actual, expected) <= (0 if transposes_exactly(twin) else 0.08)


def check_against_casting(kind, recipe, device, dtype):
    model, twin = pair(BUILDS[kind](device=device, params_dtype=dtype), recipe)
    x = torch.randn(5, getattr(model, "in_features", 128), device=device, dtype=dtype)
    assert_alike(twin, results(twin, x), results(model, x))
    return twin, x


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", BUILDS)
def test_it_computes_what_casting_on_every_call_does(kind, recipe, default_device):
    check_against_casting(kind, recipe, default_device, BF16)


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        *[("parts", recipe) for recipe in ("current", "rowwise", "blockwise")],
        *[("grouped", recipe) for recipe in ("current", "rowwise")],
        ("experts", "blockwise"),
    ],
)
def test_on_the_kernels_within_their_buffers(kind, recipe, kernel_device):
    twin, x = check_against_casting(kind, recipe, kernel_device, BF16)
    with GuardedMemory():
        guarded = results(twin, x)
    assert_same(guarded, results(twin, x))


@pytest.mark.parametrize("recipe", ["current", "blockwise"])
def test_parts_write_their_own_columns_on_hopper(recipe, kernel_device):
    from tests.support.simulated_gpu import simulated_hopper

    with simulated_hopper() if kernel_device.type == "cpu" else contextlib.nullcontext():
        for count in (3, 300) if kernel_device.type == "cuda" else (3,):
            layer = te.Linear(128, 384, parameters_split=("q", "k", "v"), params_dtype=BF16, device=kernel_device)
            nn.init.normal_(layer.k_bias)
            model, twin = pair(layer, recipe)
            x = torch.randn(count, 128, device=kernel_device, dtype=BF16)
            assert_alike(twin, results(twin, x), results(model, x))


@pytest.mark.parametrize("recipe", ["current", "blockwise"])
def test_forward_casts_no_weight_and_saves_no_copy(recipe, kernel_device):
    _, twin = pair(te.Linear(128, 256, bias=False, device=kernel_device), recipe)
    x, saved = leaf(4, 128, device=kernel_device), []
    with launches() as names, torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        twin(x)
    assert names.count("cast") == (2 if recipe == "current" else 1)  # the input's
    assert [each.data_ptr() for each in saved] == [twin.weight.codes.data_ptr(), twin.weight.scale_inv.data_ptr()]


def with_weights(module, *weights):
    for name, weight in zip(module.weight_names, weights, strict=True):
        setattr(module, name, nn.Parameter(weight, requires_grad=False))
    return module


@pytest.mark.parametrize(
    ("block", "recipe", "warns"),
    [
        *[((0, 0), recipe, False) for recipe in ("current", "rowwise", "blockwise", None)],
        (BLOCK_2D, "blockwise", False),
        (BLOCK_2D, te.recipe.Float8BlockScaling(backward_override="dequantized"), False),
        (BLOCK_2D, "current", True),
    ],
)
def test_foreign_scales_are_followed_in_both_directions(block, recipe, warns, default_device):
    """Each part has a scale of its own, which is no power of two, and the first ends inside a block."""
    values = [torch.randn(rows, 256, device=default_device) * size for rows, size in ((144, 1.0), (128, 0.3))]
    weights = [FP8Weight.cast(each, Spec(torch.float8_e4m3fn, block)) for each in values]
    layer = te.Linear(256, 272, bias=False, parameters_split={"a": 144, "b": 128}, device=default_device)
    te.set_recipe(with_weights(layer, *weights), recipe)
    x, dy = (torch.randn(9, width, device=default_device).sign() for width in (256, 272))  # exact in FP8
    warn_once.cache_clear()
    with pytest.warns(te.SlowPathWarning, match="cast again on every call") if warns else contextlib.nullcontext():
        y = layer(x.requires_grad_())
    exact = torch.cat(weights).double()
    assert relative_error(y, x.double() @ exact.T) < (0.04 if warns else 1e-3)
    assert relative_error(torch.autograd.grad(y, x, dy)[0], dy.double() @ exact) < 0.04


def test_mx_weights_are_folded_on_hopper_with_a_warning(kernel_device):
    from tests.support.simulated_gpu import simulated_hopper

    if kernel_device.type == "cuda" and not capabilities(kernel_device).block_gemm:
        pytest.skip("needs Hopper")
    values, x = torch.randn(128, 256, device=kernel_device), torch.randn(9, 256, device=kernel_device).sign()
    weight = FP8Weight.cast(values, Spec(torch.float8_e4m3fn, MX_BLOCK, "ceil"))
    layer = with_weights(te.Linear(256, 128, bias=False, device=kernel_device), weight)
    te.set_recipe(layer, "mxfp8")
    warn_once.cache_clear()
    hopper = simulated_hopper() if kernel_device.type == "cpu" else contextlib.nullcontext()
    with hopper, pytest.warns(te.SlowPathWarning, match="only Blackwell's GEMMs read MXFP8 scales"):
        y = layer(x)
    assert relative_error(y, x.double() @ weight.double().T) < 1e-3


def test_a_weight_that_is_partly_in_fp8_is_decoded():
    layer = te.Linear(16, 32, bias=False, parameters_split=("a", "b"), device="cpu")
    layer.a_weight, x = nn.Parameter(FP8Weight.cast(layer.a_weight, Spec(torch.float8_e4m3fn))), torch.randn(3, 16)
    with pytest.warns(te.SlowPathWarning, match="only partly in FP8"):
        layer(x).sum().backward()
    torch.testing.assert_close(layer.a_weight.grad, x.sum(0).expand(16, 16))


@pytest.mark.parametrize("option", ["fuse_wgrad_accumulation", "delay_wgrad_compute"])
def test_the_gradient_reaches_main_grad_or_waits(option, default_device):
    with te.quantized_model_init():
        layer = te.Linear(16, 16, bias=False, device=default_device, **{option: True})
    layer.weight.main_grad, layer.weight.grad_added_to_main_grad = torch.zeros_like(layer.weight), False
    x = torch.randn(3, 16, device=default_device).sign()
    with te.autocast():
        layer(x, is_first_microbatch=True).sum().backward()
    layer.backward_dw()
    fuses = option == "fuse_wgrad_accumulation"
    assert layer.weight.grad_added_to_main_grad == fuses
    torch.testing.assert_close(layer.weight.main_grad if fuses else layer.weight.grad, x.sum(0).expand(16, 16))


@pytest.mark.filterwarnings("ignore:.*small updates are lost")
@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_compiled_recomputed_and_empty(recipe, default_device):
    _, model = pair(Block(default_device), recipe)
    model.second.weight.requires_grad_()
    eager, recomputed, run = (copy.deepcopy(model) for _ in range(3))

    def first_step(module, call=None, count=32):
        return train(module, call, steps=[0], tokens=lambda _: count)

    expected = first_step(eager)
    assert_same(first_step(recomputed, lambda x: checkpoint(recomputed, x, use_reentrant=False)), expected)
    graph = compiled(run, default_device, inductor=recipe == "blockwise")
    torch.testing.assert_close(first_step(run, graph), expected)
    with no_recompile():
        first_step(run, graph)
    assert not first_step(model, count=0)[0]["second.weight.grad"].any()


@pytest.mark.parametrize(("family", "recipe"), [("qwen2", "delayed"), ("gpt2", "blockwise"), ("opt", "current")])
def test_a_converted_model_trains_and_generates_as_before(family, recipe, default_device):
    model, twin = pair(tiny(family, default_device), recipe)
    assert_same(step(twin), step(model))
    ids = tokens(default_device)
    with torch.inference_mode():
        ours, theirs = (each.eval().generate(ids, max_new_tokens=2, do_sample=False) for each in (twin, model))
    assert_same(ours, theirs)
    assert type(twin.get_output_embeddings().weight) is nn.Parameter
    te.revert(twin)
    assert twin.state_dict().keys() == model.state_dict().keys()
    assert all(type(parameter) is nn.Parameter for parameter in twin.parameters())


@pytest.mark.parametrize("recipe", ["current", "blockwise"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_converted_experts(family, recipe, default_device):
    outcomes = []
    for experts in pair(experts_of(mixture(family, default_device)), recipe):
        x, index, weights = routed(default_device)
        y = experts(x, index, weights)
        outcomes.append((y, *torch.autograd.grad(y.square().sum(), (x, weights))))
    assert_same(*outcomes)


def test_quantize_weights_converts_frees_and_spares_what_trains_or_is_tied():
    model = nn.ModuleList([nn.Linear(16, 16) for _ in range(5)] + [nn.Embedding(16, 16)]).requires_grad_(False)
    model[0].requires_grad_()
    model[1].weight, model[2].weight = model[5].weight, model[3].weight
    old = weakref.ref(model[4].weight)
    te.quantize_weights(model, "blockwise")
    assert [isinstance(each.weight, FP8Weight) for each in model] == [False, False, True, True, True, False]
    assert old() is None and model[2].weight is model[3].weight and model[4].weight.spec.block == BLOCK_2D


def test_quantize_weights_names_a_bad_weight_and_changes_nothing():
    model = nn.Sequential(te.Linear(8, 8, device="cpu"), te.Linear(8, 8, device="cpu"))
    with pytest.warns(UserWarning, match="no frozen weight"):
        te.quantize_weights(model)
    model.requires_grad_(False)[0].weight[1, 1] = torch.inf
    with pytest.raises(ValueError, match=r"'0\.weight' has values that are not finite"):
        te.quantize_weights(model)
    assert type(model[1].weight) is nn.Parameter


def test_tools_and_ops_take_it(default_device):
    _, model = pair(te.LayerNormMLP(32, 32, device=default_device), "current")
    x = leaf(4, 32, device=default_device)
    with te.monitor(model) as monitor:
        model(x).sum().backward()
    assert set(monitor.stats()) == {f"{layer}.{role}" for layer in ("fc1", "fc2") for role in ("input", "gradient")}
    assert 0 < te.compare(model, x, "current")["current"].output_error < 0.1
    weight, target = model.fc2_weight, torch.arange(4, device=default_device)
    assert_same(*[te.linear_cross_entropy(x, each, target, recipe="current") for each in (weight, weight.clone())])
