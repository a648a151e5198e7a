"""Shapes, layouts and uses of autograd that have broken other libraries."""

import itertools

import pytest
import torch

import te_norms as te
from te_norms.runtime import checks
from te_norms.testing.compare import assert_identical
from te_norms.testing.float64 import NormReference
from te_norms.testing.memory import GuardedMemory
from tests.properties.helpers import (
    BF16,
    OPS,
    RECIPE_SCALINGS,
    NamedCast,
    check_norm_against_float64,
    forward_and_backward,
    randn,
)


@pytest.mark.parametrize(
    ("shape", "dtype", "centered"),
    [
        ((8, 769), BF16, True),
        ((4, 1), BF16, True),
        ((64,), BF16, True),
        ((52, 7, 64), BF16, True),
        ((2, 3, 5, 64), BF16, True),
        ((2, 16385), BF16, True),
    ],
    ids=str,
)
def test_odd_widths_ranks_and_wide_rows(device, shape, dtype, centered):
    check_norm_against_float64(randn(*shape, device=device, dtype=dtype), centered)


@pytest.mark.parametrize(("width", "dtype"), [(65537, BF16), (200000, torch.float32)], ids=str)
def test_very_wide_rows(default_device, width, dtype):
    """Not in the interpreter, where they would take minutes; the last shape above runs the same kernels."""
    check_norm_against_float64(randn(2, width, device=default_device, dtype=dtype), dtype == BF16)


@pytest.mark.parametrize("mean", [100, 10000])
def test_variance_under_a_large_mean(device, mean):
    x = randn(4, 768, device=device, dtype=torch.float32) + mean
    rstd = te.layer_norm(x, return_stats=True)[2]
    torch.testing.assert_close(rstd.double(), (x.double().var(1, correction=0) + 1e-5).rsqrt(), rtol=1e-5, atol=0)


def test_zero_centred_gamma_and_no_eps(device):
    check_norm_against_float64(randn(7, 64, device=device), False, eps=0.0, offset=1.0)


@pytest.mark.parametrize("op", OPS)
def test_empty_batch(device, op):
    x, vector = randn(3, 0, 2520, device=device), randn(2520, device=device)
    with GuardedMemory():
        y, dx, dvector = forward_and_backward(op, x, vector)
        assert (y.shape[:2], dx.shape) == ((3, 0), x.shape)
        assert_identical(dvector, torch.zeros_like(vector))
        for name in RECIPE_SCALINGS:
            cast = NamedCast(name, device)
            for result in (OPS[op](x, vector, quantizer=cast.quantizer), cast.quantizer(y)):
                assert result.dequantize().shape == y.shape
                for scales in (result.scale_inv.float(), result.scale_inv_t.float()):
                    assert (scales.isfinite() & (scales > 0)).all()
            assert name != "delayed" or cast.delayed.amax.item() == 0


@pytest.mark.parametrize("op", OPS)
def test_zero_strides(device, op):
    """The gradient of `y.sum()` has only zero strides, and an expanded row has one."""
    row, vector = randn(1, 64, device=device), randn(64, device=device)
    x, one = row.expand(7, 64), torch.ones((), device=device, dtype=BF16)
    expected = forward_and_backward(op, x.contiguous(), vector)
    for dy in (one.expand(7, 64), one.repeat(64).expand(7, 64)):
        for got, want in zip(forward_and_backward(op, x, vector, dy), expected, strict=True):
            assert_identical(got, want)


@pytest.mark.parametrize("shape", [(1, 712), (7, 712), (5743, 24), (48, 2880)], ids=str)
def test_unaligned_sizes(device, shape):
    x, cast = randn(*shape, device=device), NamedCast("mxfp8", device)
    with GuardedMemory():
        cast.check(cast.quantizer(x), x)


def test_a_gradient_that_the_caller_keeps_is_unchanged(device):
    x, weight = randn(7, 64, device=device).requires_grad_(), randn(64, device=device).requires_grad_()
    with GuardedMemory() as memory:
        dy = memory.place(randn(7, 64, device=device), device, name="dy")
        (x + te.rms_norm(x * 2, weight)).backward(dy)
        torch.autograd.backward(te.rms_norm(x * 2, weight, residual=x), (dy, dy))
        (x + te.activation(x * 2, "gelu")).backward(dy)


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["y", "h", "both"])
def test_fused_add_with_any_outputs_used_and_any_inputs_frozen(device, used):
    values = [randn(*shape, device=device, dtype=torch.float32) for shape in ((7, 64), (7, 64), (64,))]
    douts = [torch.randn_like(values[0]) * (index in used) for index in range(2)]
    dh, dweight, _ = NormReference(values[0] + values[1], values[2], None, 1e-5, False).gradients(*douts)
    for trained in list(itertools.product((False, True), repeat=3))[1:]:
        x, residual, weight = leaves = [v.clone().requires_grad_(t) for v, t in zip(values, trained, strict=True)]
        outputs = te.rms_norm(x, weight, residual=residual)
        torch.autograd.backward([outputs[index] for index in used], [douts[index] for index in used])
        for leaf, exact in zip(leaves, (dh, dh, dweight), strict=True):
            if not leaf.requires_grad or (leaf is weight and used == (1,)):
                assert leaf.grad is None
            else:
                exact.check(leaf.grad, torch.float32, f"a gradient with {trained} trained")
        if all(trained[:2]):
            assert x.grad.data_ptr() != residual.grad.data_ptr()


def test_wrong_arguments_are_named(device):
    x, weight = randn(4, 32, device=device), randn(32, device=device)
    delayed = NamedCast("delayed", device)
    for error, words, call in [
        (ValueError, r"\(64,\).*\(4, 32\)", lambda **kw: te.rms_norm(x, randn(64, device=device), **kw)),
        (ValueError, r"\(2, 32\).*\(4, 32\)", lambda **kw: te.layer_norm(x, weight, residual=x[:2], **kw)),
        (ValueError, r"\(16,\).*\(4, 32\)", lambda **kw: te.activation(x, "swiglu", bias=weight[:16], **kw)),
        (ValueError, r"swiglu.*\(4, 31\)", lambda **kw: te.activation(x[:, :31], "swiglu", **kw)),
        (ValueError, f"meta.*{device.type}", lambda **kw: te.rms_norm(x, weight.to("meta"), **kw)),
        (ValueError, "casting_mode.*'half'", lambda **kw: te.rms_norm(x, casting_mode="half", **kw)),
        (ValueError, "eps.*-1", lambda **kw: te.rms_norm(x, eps=-1.0, **kw)),
        (TypeError, "bfloat16.*int64", lambda **kw: te.rms_norm(x.long(), **kw)),
        (TypeError, "bfloat16.*float64", lambda quantizer: quantizer(x.double())),
    ]:
        with pytest.raises(error, match=words):
            call(quantizer=delayed.quantizer)
    assert delayed.delayed.amax.item() == 0


@pytest.mark.parametrize(
    "shape",
    [(1, checks.MAX_WIDTH + 2), (checks.MAX_ROWS + 1, 2), (2**20 + 1, checks.MAX_ELEMENTS // 2**20)],
    ids=["columns", "rows", "elements"],
)
def test_sizes_over_the_limits_are_refused(device, shape):
    x = torch.zeros((), device=device).expand(shape)
    for call in (
        te.rms_norm,
        te.layer_norm,
        lambda x: te.activation(x, "swiglu"),
        te.MXFP8Quantizer(torch.float8_e5m2),
    ):
        with pytest.raises(ValueError, match="over the limits"):
            call(x)
