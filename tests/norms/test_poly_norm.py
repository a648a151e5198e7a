import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import te_norms as te
from tests.support.ops import (
    LAYOUTS,
    QUANTIZERS,
    TOLERANCE,
    assert_near,
    assert_same_bytes,
    doubles,
    laid_out,
    leaf,
    rms,
)


def reference(x, weight, bias, eps=1e-6):
    return weight[0] * rms(x**3, eps) + weight[1] * rms(x**2, eps) + weight[2] * rms(x, eps) + bias


def inputs(shape, device, dtype=torch.float32):
    return leaf(*shape, device=device, dtype=dtype), leaf(3, device=device), leaf(device=device)


def check(x, weight, bias, dy, eps=1e-6):
    exact = doubles(x, weight, bias)
    y, expected = te.poly_norm(x, weight, bias, eps), reference(*exact, eps)
    assert y.dtype == x.dtype
    assert_near(y, expected, TOLERANCE[x.dtype])
    gradients = torch.autograd.grad(expected, exact, dy.double())
    size = dy.double().norm().item()
    floors = (size / exact[0].abs().max().item() if x.numel() else 0.0, size, size)
    wanted = [case for case in zip((x, weight, bias), gradients, floors, strict=True) if case[0].requires_grad]
    actual = torch.autograd.grad(y, [tensor for tensor, _, _ in wanted], dy)
    for ours, (tensor, theirs, floor) in zip(actual, wanted, strict=True):
        assert ours.dtype == tensor.dtype
        assert_near(ours, theirs, TOLERANCE[tensor.dtype], floor)


@pytest.mark.parametrize(("width", "dtype"), [(5, torch.float16), (200, torch.bfloat16), (1300, torch.float32)])
@settings(max_examples=8)
@given(
    leading=st.sampled_from([(7,), (3, 11), (2, 3, 5)]),
    layout=st.sampled_from(LAYOUTS),
    gain=st.sampled_from([0.01, 1.0, 300.0]),
    eps=st.sampled_from([1e-6, 0.1]),
    seed=st.integers(0, 1000),
)
def test_matches_float64(device, width, dtype, leading, layout, gain, eps, seed):
    torch.manual_seed(seed)
    x, weight, bias = inputs((*leading, width), device, dtype)
    dy, _ = laid_out(torch.randn_like(x), layout)
    check(laid_out(x.detach() * gain, layout)[0].requires_grad_(), weight, bias, dy, eps)


@pytest.mark.parametrize("shape", [(64,), (4, 1), (3, 0, 40), (2, 16385), (1000, 64)])
def test_edge_shapes(device, shape):
    x, weight, bias = inputs(shape, device)
    check(x, weight, bias, torch.ones((), device=device).expand(shape))


def test_a_program_sums_several_blocks_of_rows(kernel_device):
    x, weight, bias = inputs((8000 if kernel_device.type == "cuda" else 110, 520), kernel_device)
    dy = torch.randn_like(x)
    check(x, weight, bias, dy)
    runs = [torch.autograd.grad(te.poly_norm(x, weight, bias), (x, weight, bias), dy) for _ in range(2)]
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize("trained", [0, 1, 2])
def test_any_input_may_be_the_only_one_trained(device, trained):
    tensors = [t.requires_grad_(i == trained) for i, t in enumerate(inputs((7, 64), device))]
    check(*tensors, torch.randn(7, 64, device=device))


def test_sixth_powers_do_not_overflow(device):
    x, weight, bias = inputs((7, 64), device)
    check((x.detach() * 1e12).requires_grad_(), weight, bias, torch.randn_like(x))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_input_shows_in_its_row_alone(device, value):
    x, weight, bias = inputs((7, 64), device)
    x.detach()[2, 5] = value
    assert te.poly_norm(x, weight, bias).isfinite().all(1).tolist() == [row != 2 for row in range(7)]


@pytest.mark.parametrize(("name", "shape"), [*((name, (70, 200)) for name in QUANTIZERS), ("128x128", (2, 16385))])
def test_fusing_the_cast_changes_no_byte_and_no_gradient(device, name, shape):
    tensors, dy = inputs(shape, device, torch.bfloat16), torch.randn(shape, device=device).bfloat16()
    fused_quantizer, separate_quantizer = QUANTIZERS[name](device), QUANTIZERS[name](device)
    fused = te.poly_norm(*tensors, quantizer=fused_quantizer, keep_high_precision=True)
    plain = te.poly_norm(*tensors)
    # The two may sum a row in different orders, which moves a few results by one bf16 step.
    assert_near(fused.high_precision, plain, 1e-3)
    assert_same_bytes(fused, separate_quantizer(fused.high_precision), moved=1e-4)
    if name == "delayed":
        assert fused_quantizer.amax == separate_quantizer.amax > 0
    for ours, theirs in zip(*(torch.autograd.grad(y, tensors, dy) for y in (fused.dequantize(), plain)), strict=True):
        assert_near(ours, theirs, 1e-3)


def test_module_has_ligers_parameters(default_device):
    module = te.PolyNorm(device=default_device)
    assert {key: value.tolist() for key, value in module.state_dict().items()} == {
        "weight": pytest.approx([1 / 3] * 3),
        "bias": 1.0,
    }
    x = torch.randn(7, 64, device=default_device)
    assert_near(module(x), reference(x.double(), module.weight, module.bias), 2e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(8)}, r"weight has shape \(8,\)"),
        ({"bias": torch.ones(8)}, r"bias has shape \(8,\)"),
        ({"weight": None}, "weight must be a tensor"),
        ({"x": torch.ones(2, 8, dtype=torch.int32)}, "torch.int32"),
        ({"eps": -1.0}, "eps"),
        ({"keep_high_precision": True}, "needs a quantizer"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        te.poly_norm(**{"x": torch.ones(2, 8), "weight": torch.ones(3), "bias": torch.ones(1)} | change)
