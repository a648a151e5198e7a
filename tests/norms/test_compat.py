import pytest
import torch
import torch.nn.functional as F

import te_norms as te
from te_norms import compat
from tests.support.ops import QUANTIZERS, TOLERANCE, assert_near, assert_same_bytes, doubles, leaf, rms

BF16 = torch.bfloat16


def inputs(device):
    shapes = {"x": (7, 64), "dz": (7, 64), "add": (7, 64), "gamma": (64,), "beta": (64,)}
    return [leaf(*shape, device=device, dtype=BF16) for shape in shapes.values()]


@pytest.mark.parametrize("zero_centered", [False, True])
def test_rmsnorm_entry_points(device, zero_centered):
    x, dz, add, gamma, _ = inputs(device)
    out, mu, rsigma = compat.te_rmsnorm_fwd_triton(x, gamma, 1e-3, None, None, te.DType.kBFloat16, 0, zero_centered)
    plain = compat.te_rmsnorm_bwd_triton(dz, x, rsigma, gamma, 1, zero_centered)
    added = compat.rmsnorm_bwd_add(dz, x, add, rsigma, gamma, 0, zero_centered)

    x, gamma = doubles(x, gamma)
    y = rms(x, 1e-3) * (gamma + zero_centered)
    dx, dgamma = torch.autograd.grad(y, (x, gamma), dz.double())
    assert mu is None
    assert_near(rsigma, torch.rsqrt(x.square().mean(1) + 1e-3), 1e-6)
    for ours, expected in zip((out, *plain, *added), (y, dx, dgamma, dx + add, dgamma), strict=True):
        assert ours.dtype == BF16 and not ours.requires_grad
        assert_near(ours, expected, TOLERANCE[BF16])


def test_layernorm_entry_points(device):
    x, dz, _, gamma, beta = inputs(device)
    buffer = torch.empty(7, 64, device=device)
    out, mu, rsigma = compat.te_layernorm_fwd_triton(x, gamma, beta, 1e-5, buffer, None, torch.float32, None, True)
    gradients = compat.te_layernorm_bwd_triton(dz, x, mu, rsigma, gamma, 0, True)

    x, gamma, beta = exact = doubles(x, gamma, beta)
    y = F.layer_norm(x, (64,), gamma + 1, beta)
    assert out is buffer
    assert_near(out, y, TOLERANCE[torch.float32])
    assert_near(mu, x.mean(1), 1e-5)
    for ours, expected in zip(gradients, torch.autograd.grad(y, exact, dz.double()), strict=True):
        assert_near(ours, expected, TOLERANCE[BF16])


@pytest.mark.parametrize(("name", "rounded_to"), [("delayed", torch.float32), ("mxfp8", BF16)])
@pytest.mark.parametrize("preallocated", [False, True])
def test_quantized_output(default_device, name, rounded_to, preallocated):
    x, other, _, gamma, _ = inputs(default_device)
    quantizer = QUANTIZERS[name](default_device)
    ln_out = quantizer(other) if preallocated else None
    out, _, _ = compat.te_norm_fwd_triton("rms", x, gamma, None, 1e-5, ln_out, quantizer, BF16, 0, False, False)
    assert out.dtype == BF16 and (out is ln_out) == preallocated
    assert_same_bytes(out, te.rms_norm(x, gamma, quantizer=quantizer, out_dtype=rounded_to))


def test_bad_arguments_are_named():
    x, dz, add, gamma, beta = inputs("cpu")
    rsigma, mxfp8, current = torch.ones(7), QUANTIZERS["mxfp8"]("cpu"), QUANTIZERS["current"]("cpu")

    def forward(kernel="rms", bias=None, ln_out=None, quantizer=None, otype=None):
        return compat.te_norm_fwd_triton(kernel, x, gamma, bias, 1e-5, ln_out, quantizer, otype, 0, False)

    for message, call in {
        "kernel must be": lambda: forward("group"),
        "has no bias": lambda: forward(bias=beta),
        "otype must be": lambda: forward(otype=te.DType.kFloat8E4M3),
        "ln_out has shape": lambda: forward(ln_out=dz[:3]),
        "ln_out is torch.float32": lambda: forward(ln_out=dz.float()),
        "must be a QuantizedTensor": lambda: forward(ln_out=dz, quantizer=mxfp8),
        "format and usages": lambda: forward(ln_out=current(dz), quantizer=mxfp8),
        "add has shape": lambda: compat.rmsnorm_bwd_add(dz, x, add[:3], rsigma, gamma, 0, False),
        "rsigma has shape": lambda: compat.te_rmsnorm_bwd_triton(dz, x, rsigma[:3], gamma, 0, False),
        "rsigma must be float32": lambda: compat.te_rmsnorm_bwd_triton(dz, x, rsigma.half(), gamma, 0, False),
        "mu must be a tensor": lambda: compat.te_layernorm_bwd_triton(dz, x, None, rsigma, gamma, 0, False),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
