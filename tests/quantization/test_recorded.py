"""Against results that Transformer Engine 2.20.2 gave on an H100."""

import functools
from pathlib import Path

import pytest
import torch

import te_norms as te
from tests.support import relative_error

FORMATS = {"e4m3": te.DType.kFloat8E4M3, "e5m2": te.DType.kFloat8E5M2}


@functools.cache
def recorded():
    return torch.load(Path(__file__).parents[1] / "data" / "te_recorded.pt", weights_only=True)


def codes(data):
    return data.view(torch.uint8).cpu()


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("scheme", ["delayed", "current", "current-pow2"])
def test_per_tensor_bytes_and_scales(device, scheme, name):
    x, case = recorded()["quantize"]["x"], recorded()["quantize"]["cases"][f"{scheme}/{name}"]
    if scheme == "delayed":
        quantizer = te.Float8Quantizer(case["scale"].to(device), torch.zeros(1, device=device), FORMATS[name])
    else:
        quantizer = te.Float8CurrentScalingQuantizer(FORMATS[name], device, force_pow_2_scales="pow2" in scheme)
    q = quantizer(x.to(device))
    assert torch.equal(codes(q.data), case["data"])
    assert torch.equal(codes(q.data_t), case["data"].T)
    assert torch.equal(q.scale_inv.cpu(), case["scale_inv"])
    if scheme == "delayed":
        assert torch.equal(quantizer.amax.cpu(), case["amax"])


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("scheme", ["block1d", "block1d-fp32", "block2d"])
def test_blockwise_bytes_and_scales(device, scheme, name):
    x, case = recorded()["quantize"]["x"], recorded()["quantize"]["cases"][f"{scheme}/{name}"]
    dim = 2 if scheme == "block2d" else 1
    q = te.Float8BlockQuantizer(FORMATS[name], force_pow_2_scales="fp32" not in scheme, block_scaling_dim=dim)(
        x.to(device)
    )
    for direction, data, scale_inv in (("rowwise", q.data, q.scale_inv), ("columnwise", q.data_t, q.scale_inv_t)):
        assert torch.equal(codes(data), case[f"{direction}_data"])
        theirs = case[f"{direction}_scale_inv"]
        assert torch.equal(scale_inv.cpu(), theirs.T if dim == 1 else theirs[:, : scale_inv.shape[1]])


@pytest.mark.parametrize("gamma", ["plain", "zero_centered"])
@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
def test_norms(device, kind, gamma):
    given, case = recorded()["norm"], recorded()["norm"]["cases"][f"{kind}/{gamma}"]
    names = ("x", "weight", "bias") if kind == "LayerNorm" else ("x", "weight")
    leaves = [given[name].to(device, copy=True).requires_grad_() for name in names]
    norm = te.layer_norm if kind == "LayerNorm" else te.rms_norm
    norm = functools.partial(norm, *leaves, eps=given["eps"], weight_offset=float(gamma == "zero_centered"))

    y, *stats, stream = norm(return_stats=True, return_residual=True)
    added = given["add"] if kind == "RMSNorm" else torch.zeros_like(given["add"])
    grads = torch.autograd.grad((y, stream), leaves, (given["dy"].to(device), added.to(device)))
    for ours, name in zip((y, *grads), ("y", "dx", "dweight", "dbias"), strict=False):
        assert relative_error(ours, case[name]) < 2e-4, name  # a few last-bit differences in bf16
    torch.testing.assert_close(stats[-1].cpu(), case["rstd"], rtol=1e-6, atol=0)

    quantizer = te.Float8Quantizer(
        torch.tensor([given["scale"]], device=device), torch.zeros(1, device=device), FORMATS["e4m3"]
    )
    steps = codes(norm(quantizer=quantizer, out_dtype=torch.float32).data).int() - case["data"].int()
    assert steps.abs().sum() <= 1  # of 12,288 codes: the two libraries sum the statistics in different orders
    torch.testing.assert_close(quantizer.amax.cpu(), case["amax"], rtol=1e-6, atol=0)


def six_steps(entry, run, device):
    module = getattr(te, entry["class"])(*entry["args"], **entry["kwargs"], params_dtype=torch.bfloat16, device=device)
    assert list(module.state_dict()) == [key for key in entry["state_dict"] if key != "_extra_state"]
    module.load_state_dict(entry["state_dict"])
    recipe = run["recipe"] and getattr(te.recipe, run["recipe"])(**run["recipe_kwargs"])
    for gain in entry["gains"]:
        module.zero_grad()
        x = (entry["x"] * gain).to(device).requires_grad_()
        with te.autocast(enabled=recipe is not None, recipe=recipe):
            y = module(x)
        y.backward((entry["dy"] * gain).to(device))
    return {"y": y, "dx": x.grad, **{name: parameter.grad for name, parameter in module.named_parameters()}}


def results_of(run):
    return {"y": run["y"], "dx": run["dx"], **run["grads"]}


@pytest.mark.parametrize("index", [0, 1], ids=["LayerNormMLP", "LayerNormLinear"])
@pytest.mark.parametrize("recipe", [0, 1, 2, 3], ids=["bf16", "delayed", "current", "blockwise"])
def test_modules_are_as_accurate(device, index, recipe, record_property):
    entry = recorded()["modules"][index]
    bf16, theirs = results_of(entry["runs"][0]), results_of(entry["runs"][recipe])
    ratios = []
    for name, ours in six_steps(entry, entry["runs"][recipe], device).items():
        error, their_error = relative_error(ours, bf16[name]), relative_error(theirs[name], bf16[name])
        if their_error == 0:  # bf16 itself, or a bias gradient, which FP8 does not touch
            assert error < 2**-8, name
        else:
            ratios.append(error / their_error)
            assert ratios[-1] <= 1.25, name
    record_property("worst_error_ratio", max(ratios, default=None))


@pytest.mark.parametrize("index", [0, 1], ids=["LayerNormMLP", "LayerNormLinear"])
def test_recorded_amaxes_give_the_recorded_scales(device, index):
    entry = recorded()["modules"][index]
    run = entry["runs"][1]
    module = getattr(te, entry["class"])(*entry["args"], **entry["kwargs"], device=device)
    te.set_recipe(module, te.recipe.DelayedScaling(**run["recipe_kwargs"]))
    # TE also has slots for each GEMM's output and input gradient.
    forward, backward = ([0, 1, 3, 4], [0, 2]) if index == 0 else ([0, 1], [0])
    for step in run["scales"]:
        module._scaling.forward_amax.copy_(step["fwd"]["amax_history"][-1, forward])
        module._scaling.backward_amax.copy_(step["bwd"]["amax_history"][-1, backward])
        te.update_scales(module)
        assert torch.equal(
            module._scaling.scale.cpu(), torch.cat((step["fwd"]["scale"][forward], step["bwd"]["scale"][backward]))
        )
