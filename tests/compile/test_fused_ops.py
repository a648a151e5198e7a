"""Each op traces without a graph break, and gives what it gives in eager mode."""

import copy

import pytest
import torch

import te_norms as te
from te_norms import PolyNorm, fused_add_rms_norm_
from tests.fusible.test_sequential import build, inputs_of, step
from tests.support.ops import QUANTIZERS, assert_same_bytes, laid_out, leaf


def compiled(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def test_poly_norm(default_device):
    module, x = PolyNorm(device=default_device), leaf(7, 64, device=default_device)
    quantizer = QUANTIZERS["delayed"](default_device)

    def run(x):
        return module(x, quantizer=quantizer).dequantize()

    traced = step(compiled(run, dynamic=True), [x], module.parameters())
    assert quantizer.amax == module(x).abs().max()
    assert all(map(torch.equal, traced, step(run, [x], module.parameters())))


@pytest.mark.parametrize("name", [None, "delayed", "1x128"])
def test_in_place_norm(default_device, name):
    x, residual, weight = (torch.randn(size).to(default_device, torch.bfloat16) for size in ((70, 200), (70, 200), 200))
    runs = []
    for function in (fused_add_rms_norm_, compiled(fused_add_rms_norm_)):
        quantizer = name and QUANTIZERS[name](default_device)
        targets = laid_out(x, "row_slice")[0], residual.clone()
        result, _ = function(*targets, weight, quantizer=quantizer)
        runs.append((result, *targets, getattr(quantizer, "amax", weight)))
    assert all(map(torch.equal, runs[0][1:], runs[1][1:]))
    if name:
        assert_same_bytes(runs[0][0], runs[1][0])


@pytest.mark.parametrize(("recipe", "dynamic"), [("delayed", False), ("rowwise", True)])
def test_sequential(default_device, recipe, dynamic):
    model = build("AddExtraInput MakeExtraOutput RMSNorm Linear Bias GELU Linear RMSNorm Quantize Bias", default_device)
    twin, inputs = copy.deepcopy(model), inputs_of(model, default_device)
    for module in (model, twin):
        te.set_recipe(module, recipe)
    traced = compiled(twin, dynamic=dynamic)
    for _ in range(2):
        assert all(map(torch.equal, step(model, inputs, model.parameters()), step(traced, inputs, twin.parameters())))
