"""A QuantizedTensor goes into `Linear` as it is, and its gradient comes back in high precision."""

import pytest
import torch

import te_norms as te
from tests.support.ops import E4M3, QUANTIZERS, assert_near, doubles, launches, leaf, rms

BF16 = torch.bfloat16
MATCHING = {"current": "current", "rowwise": "rowwise", "blockwise": "1x128", "mxfp8": "mxfp8"}
# E5M2 keeps 3 significant bits, which leaves an error of 5.3% in a Gaussian tensor; E4M3 leaves 2.7%.
FP8_ERROR = 0.1


def layer(device, out_features=128):
    return te.Linear(128, out_features, device=device, params_dtype=BF16)


@pytest.mark.parametrize("recipe", MATCHING)
def test_one_norm_feeds_q_k_and_v(default_device, recipe):
    x, gamma = leaf(2, 35, 128, device=default_device, dtype=BF16), leaf(128, device=default_device, dtype=BF16)
    layers = [layer(default_device) for _ in "qkv"]
    with te.autocast(recipe=recipe):
        normed = te.rms_norm(x, gamma, quantizer=QUANTIZERS[MATCHING[recipe]](default_device))
        outputs = [linear(normed) for linear in layers]
    dys = [torch.randn_like(y) for y in outputs]
    tensors = (x, gamma, *(linear.weight for linear in layers))
    gradients = torch.autograd.grad(outputs, tensors, dys)

    x, gamma, *weights = exact = doubles(*tensors)
    expected = [rms(x, 1e-5) * gamma @ weight.T for weight in weights]
    expected += torch.autograd.grad(expected, exact, [dy.double() for dy in dys])
    for ours, theirs in zip((*outputs, *gradients), expected, strict=True):
        assert ours.dtype == BF16
        assert_near(ours, theirs, FP8_ERROR)


def test_only_the_weights_are_cast_after_the_norm(kernel_device):
    x, layers = leaf(32, 128, device=kernel_device, dtype=BF16), [layer(kernel_device) for _ in "qkv"]
    with te.autocast(recipe="blockwise"):
        normed = te.rms_norm(x, quantizer=QUANTIZERS["1x128"](kernel_device))
        with launches() as names:
            for linear in layers:
                linear(normed)
    assert [name for name in names if name != "recast"] == ["cast"] * 3  # `recast` emulates the GEMM on a CPU


@pytest.mark.parametrize("recipe", ["current", "blockwise"])
def test_a_quantized_activation_trains_as_the_layers_own_cast_does(default_device, recipe):
    x, linear = leaf(70, 256, device=default_device, dtype=BF16), layer(default_device)
    dy, runs = torch.randn(70, 128, device=default_device, dtype=BF16), []
    for quantizer in (QUANTIZERS[MATCHING[recipe]](default_device), None):
        with te.autocast(recipe=recipe):
            y = linear(te.activation(x, "swiglu", quantizer=quantizer))
        runs.append((y, *torch.autograd.grad(y, (x, *linear.parameters()), dy)))
    for ours, theirs in zip(*runs, strict=True):
        assert_near(ours, theirs, 1e-3)


def test_fp8_output_feeds_the_next_layer(default_device):
    x, first, second = leaf(32, 128, device=default_device, dtype=BF16), layer(default_device), layer(default_device)
    runs = []
    for fp8_output in (True, False):
        with te.autocast(recipe="current"):
            hidden = first(x, fp8_output=fp8_output)
            y = second(hidden)
        assert isinstance(hidden, te.QuantizedTensor) == fp8_output
        runs.append((y, *torch.autograd.grad(y.square().sum(), (x, first.weight, second.weight))))
    assert all(map(torch.equal, *runs))
    assert isinstance(first(x, fp8_output=True), torch.Tensor)


def test_fp8_grad_rounds_the_input_gradient(default_device):
    x, linear = leaf(32, 128, device=default_device, dtype=BF16), layer(default_device)
    with te.autocast(recipe="current"):
        rounded, plain = (torch.autograd.grad(linear(x, fp8_grad=flag).square().sum(), x)[0] for flag in (True, False))
    assert torch.equal(rounded, te.Float8CurrentScalingQuantizer(torch.float8_e5m2)(plain).dequantize())


def test_training_needs_columnwise_blocks():
    q = te.MXFP8Quantizer(E4M3, columnwise=False)(torch.randn(32, 128))
    with te.autocast(recipe="mxfp8"), pytest.raises(ValueError, match="columnwise=True"):
        layer("cpu")(q)
