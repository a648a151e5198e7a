"""`backward_override`: the forward in FP8, and the backward GEMMs in high precision."""

import pytest
import torch

import te_norms as te
from te_norms import ops
from te_norms.runtime.replay import without_replays
from tests.support.ops import E4M3, assert_near, leaf
from tests.support.training import Block, assert_same, compiled, linear, train, twins

OVERRIDES = ["high_precision", "dequantized"]
each_override = pytest.mark.parametrize("override", OVERRIDES)
BY_ROW = te.Float8RowwiseQuantizer(E4M3)
RECIPES = {
    "current": (
        te.recipe.Float8CurrentScaling,
        {"fp8_gemm_fprop": te.recipe.MMParams(True)},
        (te.Float8CurrentScalingQuantizer(E4M3),) * 2,
    ),
    "rowwise": (te.recipe.Float8RowwiseScaling, {}, (BY_ROW,) * 2),
    "blockwise": (
        te.recipe.Float8BlockScaling,
        {},
        (te.Float8BlockQuantizer(E4M3, block_scaling_dim=1), te.Float8BlockQuantizer(E4M3)),
    ),
    "mxfp8": (te.recipe.MXFP8BlockScaling, {"route": "exact"}, (te.MXFP8Quantizer(E4M3),) * 2),
}


class Reference(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, quantizers, override):
        rounded = [quantize(t) for quantize, t in zip(quantizers, (x, weight), strict=True)]
        operands = (x, weight) if override == "high_precision" else [q.dequantize() for q in rounded]
        ctx.operands = [t.double() for t in operands]
        return te.scaled_matmul(*rounded, exact=True)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.operands
        return dy.double() @ weight, dy.double().flatten(0, -2).T @ x.flatten(0, -2), None, None


def assert_follows(module, run, reference, x):
    y, expected = run(x), reference(x)
    assert_near(y, expected, 2e-5)
    dy, wanted = torch.randn_like(y), [t for t in (x, *module.parameters()) if t.requires_grad]
    for ours, theirs in zip(*(torch.autograd.grad(out, wanted, dy) for out in (y, expected)), strict=True):
        assert_near(ours, theirs, 2e-5)


@each_override
@pytest.mark.parametrize("name", RECIPES)
def test_a_linears_gradients(name, override, default_device):
    cls, options, quantizers = RECIPES[name]
    for keywords, first, frozen in (({}, None, False), ({"save_original_input": True}, True, False), ({}, None, True)):
        layer, x = te.Linear(136, 40, device=default_device, **keywords), leaf(3, 15, 136, device=default_device)
        layer.weight.requires_grad_(not frozen)
        te.set_recipe(layer, cls(**options))
        expected = layer(x)
        te.set_recipe(layer, cls(**options, backward_override=override))
        assert_same(layer(x), expected)
        assert_follows(
            layer,
            lambda x, layer=layer, first=first: layer(x, first),
            lambda x, layer=layer: Reference.apply(x, layer.weight, quantizers, override) + layer.bias,
            x,
        )


@pytest.mark.parametrize(("name", "override"), [("current", "dequantized"), ("blockwise", "high_precision")])
def test_behind_a_norm_and_an_activation(name, override, device):
    cls, options, quantizers = RECIPES[name]
    mlp = te.LayerNormMLP(40, 24, activation="swiglu", device=device, checkpoint=name == "current")
    te.set_recipe(mlp, cls(**options, backward_override=override))

    def reference(x):
        normed = te.layer_norm(x, mlp.layer_norm_weight, mlp.layer_norm_bias)
        hidden = te.activation(Reference.apply(normed, mlp.fc1_weight, quantizers, override) + mlp.fc1_bias, "swiglu")
        return Reference.apply(hidden, mlp.fc2_weight, quantizers, override) + mlp.fc2_bias

    assert_follows(mlp, mlp, reference, leaf(20, 40, device=device))


@each_override
def test_fused_ops_and_inputs_in_fp8(override, default_device):
    layer = ops.BasicLinear(40, 24, device=default_device)
    model, x = ops.Sequential(ops.ReLU(), layer, ops.Quantize(False, True)), leaf(20, 40, device=default_device)
    te.set_recipe(model, te.recipe.Float8RowwiseScaling(backward_override=override))
    assert_follows(model, model, lambda x: Reference.apply(x.relu(), layer.weight, (BY_ROW,) * 2, override), x)
    assert_follows(
        model,
        lambda x: layer(BY_ROW(x)),
        lambda x: Reference.apply(BY_ROW(x).dequantize(), layer.weight, (BY_ROW,) * 2, override),
        x,
    )


@each_override
def test_it_recomputes(override, default_device):
    model, twin = twins(Block(default_device), te.recipe.Float8CurrentScaling(backward_override=override))
    expected = train(twin, tokens=lambda step: 20 + step)
    assert_same(train(model, lambda x: te.checkpoint(model, x), tokens=lambda step: 20 + step), expected)


@each_override
def test_it_compiles(override, default_device):
    model, twin = twins(linear(default_device), te.recipe.Float8CurrentScaling(backward_override=override))
    assert_same(
        train(model, compiled(model, default_device, inductor=False), steps=range(1)), train(twin, steps=range(1))
    )


@pytest.mark.gpu
@each_override
@pytest.mark.parametrize("name", RECIPES)
def test_replays_follow_the_token_count(name, override):
    model, twin = twins(Block("cuda", torch.bfloat16), RECIPES[name][0](backward_override=override))
    options = {"steps": range(6), "tokens": lambda step: 20 + 37 * step}
    with without_replays():
        expected = train(twin, **options)
    assert_same(train(model, **options), expected)


def test_it_is_checked():
    with pytest.raises(NotImplementedError, match="DelayedScaling does not support backward_override='dequantized'"):
        te.recipe.DelayedScaling(backward_override="dequantized")
    recipe = te.recipe.MXFP8BlockScaling()
    with pytest.raises(ValueError, match="backward_override must be one of"):
        recipe.backward_override = "bf16"
    assert recipe.backward_override is None
