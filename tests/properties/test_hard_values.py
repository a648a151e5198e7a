"""Values that have broken other libraries, with the right answers written out."""

import math

import pytest
import torch

import te_norms as te
from te_norms.activations.types import ACTIVATIONS
from te_norms.quantization.formats import E4M3, E5M2
from te_norms.testing.compare import assert_identical
from te_norms.testing.oracle import decode
from tests.properties.helpers import OPS, RECIPE_SCALINGS, NamedCast, forward_and_backward, randn

NON_FINITE = (math.nan, math.inf, -math.inf)


def full(value, device, shape=(2, 32)):
    return torch.full(shape, value, device=device, dtype=torch.float32)


def test_saturation_keeps_the_true_amax(device):
    cast = NamedCast("delayed", device)
    result = te.rms_norm(full(-2.0, device), full(1000.0, device, (32,)), 0.0, quantizer=cast.quantizer)
    assert (decode(result.data) == -448).all() and (decode(result.data_t) == -448).all()
    assert cast.delayed.amax.item() == pytest.approx(1000, rel=1e-6)


@pytest.mark.parametrize(("fp8", "value", "rounded"), [(E4M3, 126.24, 128), (E4M3, 1.0625001, 1.125), (E5M2, 1.125, 1)])
def test_rounding(device, fp8, value, rounded):
    quantizer = te.Float8Quantizer(full(1.0, device, (1,)), full(0.0, device, (1,)), fp8)
    assert (decode(quantizer(full(value, device)).data) == rounded).all()


@pytest.mark.parametrize(
    ("amax", "code", "decoded"), [(957, 129, 960), (448, 127, 448), (448.5, 128, 448), (2.0**-127, 0, 2.0**-127)]
)
def test_mx_scales(device, amax, code, decoded):
    result = te.MXFP8Quantizer(E4M3)(full(amax, device))
    assert (result.scale_inv.view(torch.uint8) == code).all()
    assert (decode(result.dequantize()) == decoded).all()


def test_mx_scale_255_is_nan(device):
    result = te.MXFP8Quantizer(E4M3)(full(1.0, device))
    result.scale_inv.view(torch.uint8)[1] = 255
    assert result.dequantize().isnan().sum(1).tolist() == [0, 32]


@pytest.mark.parametrize("name", RECIPE_SCALINGS)
def test_tiny_values_and_then_an_ordinary_step(device, name):
    cast = NamedCast(name, device, scale=64.0)
    for value in (0.0, 1e-45, 1e-38, 1e-36):
        result = cast.quantizer(full(value, device))
        cast.check(result, full(value, device))
        scales = torch.cat((decode(result.scale_inv).flatten(), decode(result.scale_inv_t).flatten()))
        assert (scales.isfinite() & (scales > 0)).all() and decode(result.data).isfinite().all()
    x = randn(2, 32, device=device, dtype=torch.float32)
    torch.testing.assert_close(cast.quantizer(x).dequantize(), x, rtol=2**-4, atol=1e-4)


@pytest.mark.parametrize("name", RECIPE_SCALINGS)
def test_a_non_finite_value_stays_in_its_own_element(device, name):
    for value in NON_FINITE:
        x = randn(2, 32, device=device, dtype=torch.float32)
        x[1, 5] = value
        result = NamedCast(name, device).quantizer(x)
        assert result.dequantize().isnan().nonzero().tolist() == [[1, 5]]
        assert decode(result.data_t).isnan().nonzero().tolist() == [[5, 1]]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("where", ["x", "dy"])
def test_a_non_finite_value_stays_visible_and_in_its_row(device, op, where):
    clean = {"x": randn(7, 64, device=device), "vector": randn(64, device=device), "dy": randn(7, 64, device=device)}
    expected = forward_and_backward(op, **clean)
    for value in NON_FINITE:
        spoiled = clean | {where: clean[where].clone()}
        spoiled[where][6, 5] = value
        y, dx, dvector = forward_and_backward(op, **spoiled)
        assert y[6].isfinite().all() == (where == "dy")
        assert not dx[6].isfinite().all() and not dvector.isfinite().all()
        assert_identical(y[:6], expected[0][:6])
        assert_identical(dx[:6], expected[1][:6])


# The others differ from one of these only in a constant, or in having a gate.
@pytest.mark.parametrize("name", ["geglu", "gelu_exact", "reglu", "srelu", "glu", "clamped_swiglu"])
def test_no_activation_flattens_a_non_finite_value(device, name):
    width = 32 * (1 + ACTIVATIONS[name].gated)
    x = full(-1.0, device, (6, width))
    x[:3, 0] = x[3:, -1] = torch.tensor(NON_FINITE, device=device)
    y = te.activation(x.requires_grad_(), name)
    (dx,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert not y.isfinite().all(1).any() and not dx.isfinite().all(1).any()

    x = full(-100.0, device, (6, width)).requires_grad_()  # where every slope is zero
    y = te.activation(x, name)
    assert not torch.autograd.grad(y, x, torch.full_like(y, math.inf))[0].isfinite().any()
