import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import te_norms as te
from te_norms.norms.overlap import overlap, overlaps_itself
from tests.support.ops import LAYOUTS, QUANTIZERS, TOLERANCE, assert_near, assert_same_bytes, laid_out, launches, rms


def inputs(shape, device, dtype=torch.bfloat16):
    return [torch.randn(size).to(device, dtype) for size in (shape, shape, shape[-1:])]


@pytest.mark.parametrize(
    ("width", "dtype", "residual_dtype"),
    [(3, torch.float16, torch.float16), (200, torch.bfloat16, torch.float32), (1280, torch.float32, torch.float32)],
)
@given(
    leading=st.sampled_from([(7,), (3, 11), (2, 1, 5)]),
    layouts=st.tuples(st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS)),
    seed=st.integers(0, 1000),
)
def test_matches_float64_on_any_views(device, width, dtype, residual_dtype, leading, layouts, seed):
    torch.manual_seed(seed)
    x, residual, weight = inputs((*leading, width), device, dtype)
    total = (x.double() + residual.double()).to(residual_dtype)
    (x, x_buffer), (residual, residual_buffer) = map(laid_out, (x, residual.to(residual_dtype)), layouts)
    results = te.fused_add_rms_norm_(x, residual, weight, weight_offset=1.0)
    assert results[0] is x and results[1] is residual
    assert torch.equal(residual, total)
    assert_near(x, rms(total.double(), 1e-5) * (weight.double() + 1), TOLERANCE[dtype])
    assert (~x_buffer.isnan()).sum() == (~residual_buffer.isnan()).sum() == x.numel()


@pytest.mark.parametrize("shape", [(64,), (3, 0, 64), (2, 16385)])
def test_equals_the_out_of_place_op(device, shape):
    x, residual, weight = inputs(shape, device)
    expected = te.rms_norm(x, weight, residual=residual, casting_mode="llama")
    assert all(map(torch.equal, te.fused_add_rms_norm_(x, residual, weight, casting_mode="llama"), expected))


def test_rows_that_are_unevenly_spaced(device):
    x, residual, weight = inputs((3, 8, 64), device)
    x, residual = x[:, :5], residual[:, 3:]
    expected = te.rms_norm(x, weight, residual=residual)
    te.fused_add_rms_norm_(x, residual, weight)
    assert all(map(torch.equal, (x, residual), expected))


def test_halves_of_one_buffer_take_one_kernel(kernel_device):
    x, residual = torch.randn(7, 128, device=kernel_device).chunk(2, 1)
    expected = te.rms_norm(x, residual=residual)
    with launches() as names:
        te.fused_add_rms_norm_(x, residual, None)
    assert names == ["norm_forward"] and all(map(torch.equal, (x, residual), expected))


@pytest.mark.parametrize("name", QUANTIZERS)
def test_quantized_result_has_the_bytes_of_the_overwritten_input(device, name):
    x, residual, weight = inputs((70, 200), device)
    total = x + residual
    q, _ = te.fused_add_rms_norm_(x, residual, weight, quantizer=QUANTIZERS[name](device))
    assert q.high_precision is x and torch.equal(residual, total)
    assert_near(x, rms(total.double(), 1e-5) * weight, TOLERANCE[x.dtype])
    assert_same_bytes(q, QUANTIZERS[name](device)(x))


@pytest.mark.parametrize(
    "pick",
    [
        lambda b: (b, b, None),
        lambda b: (b[:3], b[2:5], None),
        lambda b: (b[:, :5], b[:, 3:], None),
        lambda b: (b[0].expand(3, 8), b[3:], None),
        lambda b: (b[:3], b[3:], b[4]),
    ],
)
def test_shared_memory_is_refused_and_left_unchanged(default_device, pick):
    buffer = torch.randn(6, 8, device=default_device)
    before = buffer.clone()
    with pytest.raises(ValueError, match=r"shares? memory"):
        te.fused_add_rms_norm_(*pick(buffer))
    assert torch.equal(buffer, before)


_VIEWS = st.tuples(st.tuples(*[st.integers(1, 3)] * 3), st.tuples(*[st.integers(0, 7)] * 3), st.integers(0, 20))


@settings(max_examples=100)
@given(_VIEWS, _VIEWS)
def test_overlap_is_exact(first, second):
    addresses = torch.arange(64, dtype=torch.int16)
    a, b = (addresses.as_strided(*view) for view in (first, second))
    assert overlaps_itself(a) == (a.unique().numel() < a.numel())
    assert overlap(a, b) == torch.isin(a.flatten(), b.flatten()).any()


@pytest.mark.parametrize("index", range(3))
def test_autograd_is_refused(index):
    tensors = inputs((2, 8), "cpu")
    tensors[index].requires_grad_()
    with pytest.raises(RuntimeError, match="has no gradient"):
        te.fused_add_rms_norm_(*tensors)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert te.fused_add_rms_norm_(*tensors)[0] is tensors[0]


def test_a_backward_that_saved_an_overwritten_tensor_fails(device):
    x, residual, weight = inputs((7, 64), device)
    gain = torch.ones((), device=device, requires_grad=True)
    losses = [(gain * saved).sum() for saved in (x, residual)]
    te.fused_add_rms_norm_(x, residual, weight)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
