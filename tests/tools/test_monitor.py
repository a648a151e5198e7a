"""`monitor` reports the casts that really ran, and changes nothing."""

import math

import pytest
import torch
from torch import nn

import te_norms as te
from tests.conversion.mixtures import EXPERTS, experts_of, mixture, results, routed
from tests.conversion.models import RECIPES, assert_equal, step, tiny

ROLES = ("input", "weight", "gradient")


def converted_linear(recipe, device="cpu"):
    linear = nn.Linear(48, 80, bias=False, device=device)
    te.convert(linear, recipe)
    return linear


def test_amax_and_flushed_share(device):
    linear = converted_linear("current", device)
    x, dy = torch.ones(18, 48, device=device), torch.full((18, 80), -0.25, device=device)
    x[0, 0], x[1], x[2] = 448, 1e-4, 0  # at scale 1, E4M3 flushes below 2^-10; a zero was not flushed
    with te.monitor(linear) as monitor:
        linear(x.requires_grad_()).backward(dy)
    stats = monitor.stats()
    assert list(stats) == list(ROLES)
    assert stats["input"] == (448, 0, 1 / 18)
    assert stats["weight"][:2] == (linear.weight.abs().max().item(), 0)
    assert stats["gradient"] == (0.25, 0, 0)
    assert monitor.as_dict()["fp8/input/flushed"] == 1 / 18
    assert str(monitor).splitlines()[2].split() == ["input", "448", "0.000%", "5.556%"]


def test_a_stale_delayed_scale_shows_as_clipping():
    linear, x = converted_linear("delayed"), torch.ones(4, 48)
    linear(x).sum().backward()
    x[0] = 3
    with te.monitor(linear) as monitor:
        linear(x)
    assert monitor.stats()["input"] == (3, 0.25, 0)


@pytest.mark.parametrize(("rounding", "clipped"), [("floor", 1 / 48), ("ceil", 0)])
def test_block_scales_count_block_by_block(rounding, clipped):
    linear, x = converted_linear(te.recipe.MXFP8BlockScaling(scale_rounding=rounding)), torch.ones(4, 48)
    x[:, 0], x[:, 32:] = 500, 1e-6
    with te.monitor(linear) as monitor:
        linear(x)
    assert monitor.stats()["input"] == (500, clipped, 0)


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_empty_batch_and_a_nan(recipe):
    linear = converted_linear(recipe)
    with te.monitor(linear) as monitor:
        linear(torch.ones(3, 0, 48)).sum().backward()
        assert monitor.stats()["input"] == (0, 0, 0)
        linear(torch.full((1, 48), torch.nan))
    assert math.isnan(monitor.stats()["input"].amax)


def test_it_adds_up_while_entered_and_leaves_nothing_behind():
    linear = converted_linear("current")
    attributes, monitor = set(vars(linear)), te.monitor(linear)
    for value in (2.0, 5.0, 3.0):
        with monitor:
            linear(torch.full((4, 48), value))
        linear(torch.full((4, 48), 100.0))
    assert monitor.stats()["input"].amax == 5
    with pytest.raises(ValueError, match="cannot take"), monitor:
        linear(torch.ones(4, 7))
    with monitor, pytest.raises(RuntimeError, match="already being monitored"), te.monitor(linear):
        pass
    assert set(vars(linear)) == attributes and not torch._C._len_torch_dispatch_stack()
    monitor.reset()
    assert monitor.as_dict() == {} and "No FP8 GEMM" in str(monitor)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_native_mlp_shows_its_inner_tensors(recipe):
    mlp = te.LayerNormMLP(48, 80, normalization="RMSNorm", activation="swiglu", device="cpu")
    model, x, dy = nn.Sequential(mlp), torch.randn(9, 48, requires_grad=True), torch.randn(9, 48)
    te.set_recipe(model, recipe)
    with te.monitor(model) as monitor:
        model(x).backward(dy)

    normed = nn.functional.rms_norm(x, (48,), eps=1e-5)
    hidden = normed @ mlp.fc1_weight.T
    activated = te.activation(hidden, "swiglu")
    (dhidden,) = torch.autograd.grad(activated @ mlp.fc2_weight.T, hidden, dy)
    tensors = {"0.fc1": (normed, mlp.fc1_weight, dhidden), "0.fc2": (activated, mlp.fc2_weight, dy)}
    expected = {
        f"{layer}.{role}": tensor.abs().max().item()
        for layer in tensors
        for role, tensor in zip(ROLES, tensors[layer], strict=True)
    }
    assert {name: stats.amax for name, stats in monitor.stats().items()} == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_converted_model_is_covered_and_trains_the_same(checkpointing):
    plain, watched = tiny("llama"), tiny("llama")
    for model in (plain, watched):
        report = te.convert(model, "delayed")
    if checkpointing:
        watched.gradient_checkpointing_enable()
    monitor = te.monitor(watched)
    for seed in range(3):
        with monitor:
            actual = step(watched, seed)
        assert_equal(actual, step(plain, seed))
    linears = [entry.name for entry in report.entries if entry.name.endswith("_proj")]
    assert set(monitor.stats()) == {f"{name}.{role}" for name in linears for role in ROLES}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("stacked", [False, True])
def test_groups_add_up_as_separate_layers_do(recipe, stacked, default_device):
    counts, linear = [130, 0, 7], converted_linear(recipe, default_device)
    grouped = te.GroupedLinear(3, 48, 80, bias=False, single_grouped_weight=stacked, device=default_device)
    te.set_recipe(grouped, recipe)
    x, dy = ((torch.randn(137, n) * torch.randn(137, n).mul(4).exp()).to(default_device) for n in (48, 80))
    with te.monitor(grouped) as actual:
        grouped(x.requires_grad_(), counts).backward(dy)
    weights, expected = grouped.weight if stacked else list(grouped.parameters()), te.monitor(linear)
    for weight, rows, gradient in zip(weights, x.split(counts), dy.split(counts), strict=True):
        te.set_recipe(linear, None), te.set_recipe(linear, recipe)  # a delayed scale starts afresh
        linear.weight.data.copy_(weight)
        with expected:
            linear(rows).backward(gradient)
    assert actual.stats()["input"].flushed > 0
    assert actual.as_dict() == pytest.approx(expected.as_dict())


def test_skipped_choices_do_not_count(default_device):
    experts = te.Experts(EXPERTS, 48, 32, device=default_device)
    te.set_recipe(experts, "current")
    x, index, weights = routed(default_device)
    with torch.no_grad():
        x[0], index[0] = 100, EXPERTS
    with te.monitor(experts) as monitor:
        results(experts, x, index, weights)
        results(experts, x, torch.full_like(index, EXPERTS), weights)
    assert set(monitor.stats()) == {f"{layer}.{role}" for layer in ("fc1", "fc2") for role in ROLES}
    assert monitor.stats()["fc1.input"].amax == x[1:].abs().max().item()
    assert all(0 < stats.amax < 10 and stats.flushed < 0.01 for stats in monitor.stats().values())


@pytest.mark.parametrize(("family", "recipe"), [("qwen3_moe", "delayed"), ("gpt_oss", "rowwise")])
def test_converted_experts_show_both_of_their_gemms(family, recipe, default_device):
    experts, (x, index, weights) = experts_of(mixture(family, default_device)), routed(default_device)
    first, second = (w if experts.is_transposed else w.mT for w in (experts.gate_up_proj, experts.down_proj))
    bias = experts.gate_up_proj_bias[index] if experts.has_bias else 0
    hidden, dy = (x[:, None, None] @ first[index])[:, :, 0] + bias, torch.randn_like(x) * 1e-3
    activated = experts._apply_gate(hidden) * weights[..., None]
    (dhidden,) = torch.autograd.grad((activated[:, :, None] @ second[index]).sum((1, 2)), hidden, dy)
    tensors = {"gate_up_proj": (x, first, dhidden), "down_proj": (activated, second, dy)}

    te.convert(experts, recipe)
    with te.monitor(experts) as monitor:
        experts(x, index, weights).backward(dy)
    expected = {
        f"{layer}.{role}": tensor.abs().max().item()
        for layer in tensors
        for role, tensor in zip(ROLES, tensors[layer], strict=True)
    }
    assert {name: stats.amax for name, stats in monitor.stats().items()} == pytest.approx(expected, rel=0.2)


def test_a_compiled_module_runs_eagerly_while_it_is_watched():
    linear = converted_linear("current")
    linear.compile(backend=lambda *_: pytest.fail("compiled"), fullgraph=True)
    with te.monitor(linear) as monitor:
        linear(torch.ones(4, 48))
    assert monitor.stats()["input"].amax == 1


def test_an_unconverted_model_is_refused():
    with pytest.raises(ValueError, match="convert it first"):
        te.monitor(nn.Linear(4, 4))
