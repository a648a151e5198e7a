"""examples/custom_layer.py, held to `te.Linear`."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import te_norms as te
from te_norms.quantization.saving import prepare_for_saving, restore_from_saved
from tests.support.ops import E4M3, QUANTIZERS, assert_near, leaf
from tests.support.training import assert_same, compiled

CustomLinear = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_layer.py"))["CustomLinear"]
BY_TENSOR, BY_ROW, BY_RUN, BY_SQUARE = (QUANTIZERS[name](None) for name in ("current", "rowwise", "1x128", "128x128"))
CASES = {
    "current": (
        te.recipe.Float8CurrentScaling(fp8_gemm_fprop=te.recipe.MMParams(True)),
        (BY_TENSOR, BY_TENSOR, te.Float8CurrentScalingQuantizer(torch.float8_e5m2)),
    ),
    "rowwise": ("rowwise", (BY_ROW,) * 3),
    "blockwise": ("blockwise", (BY_RUN, BY_SQUARE, BY_RUN)),
    # With the floor rule a module too casts to MXFP8 before any fold.
    "mxfp8": (
        te.recipe.MXFP8BlockScaling(scale_rounding="floor"),
        (te.MXFP8Quantizer(E4M3, scale_rounding="floor"),) * 3,
    ),
}


def step(layer, run, x):
    y = run(x)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return y, *torch.autograd.grad(y, (x, layer.weight, layer.bias), dy)


@pytest.mark.parametrize("name", CASES)
def test_it_matches_linear(name, default_device):
    recipe, quantizers = CASES[name]
    custom, native = CustomLinear(136, 40, quantizers, device=default_device), te.Linear(136, 40, device=default_device)
    native.load_state_dict(custom.state_dict())
    te.set_recipe(native, recipe)
    x = leaf(3, 45, 136, device=default_device)
    for ours, theirs in zip(step(custom, custom, x), step(native, native, x), strict=True):
        assert_near(ours, theirs, 1e-5)


def test_hooks_checkpoints_and_the_compiler_see_what_it_saves(default_device):
    layer, x = CustomLinear(136, 40, CASES["blockwise"][1], device=default_device), leaf(50, 136, device=default_device)
    expected, saved = step(layer, layer, x), []

    def offload(tensor):
        saved.append(tensor.dtype)
        return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)

    with torch.autograd.graph.saved_tensors_hooks(offload, lambda tensor: tensor.to(default_device)):
        assert_same(step(layer, layer, x), expected)
    assert saved == [E4M3, torch.float32] * 2
    assert_same(step(layer, lambda x: checkpoint(layer, x, use_reentrant=False), x), expected)
    assert_same(step(layer, compiled(layer, default_device, inductor=False), x), expected)
    assert_same(step(layer, lambda x: layer(x).mul_(1), x), expected)


def test_other_things_are_saved_beside_it():
    plain, q = torch.ones(2), BY_ROW(leaf(3, 8, device="cpu"))
    tensors, objects = prepare_for_saving(None, q, plain)
    (nothing, restored, same), rest = restore_from_saved(objects, [*tensors, plain], return_saved_tensors=True)
    assert nothing is None and same is plain and len(rest) == 1 and not restored.requires_grad
    assert_same(restored.T.dequantize(), q.T.dequantize())
    with pytest.raises(ValueError, match="need 6 saved tensors, got 5"):
        restore_from_saved(objects, tensors[1:])
    with pytest.raises(ValueError, match="in their order"):
        restore_from_saved(objects, tensors[::-1])
    with pytest.raises(TypeError, match="got int"):
        prepare_for_saving(3)
