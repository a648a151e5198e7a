"""What only a GPU shows: offsets past 32 bits, streams, races, recompiles and peak memory."""

import pytest
import torch

import te_norms as te
from te_norms.runtime import pools
from te_norms.testing.compare import assert_identical
from tests.properties.helpers import BF16, OPS, RECIPE_SCALINGS, NamedCast, forward_and_backward, randn

pytestmark = pytest.mark.gpu
GIB = 2**30


@pytest.fixture
def roomy_device(kernel_device):
    if torch.cuda.get_device_properties(kernel_device).total_memory < 30 * GIB:
        pytest.skip("needs a GPU with 30 GiB")
    yield kernel_device
    torch.cuda.empty_cache()


def _ends_of_a_huge_matrix(device):
    rows, tail = 2**23 + 16, 144  # the tail starts on the edge of a block
    x, vector = randn(rows, 256, device=device), randn(256, device=device)
    small = x[-tail:].clone()
    for op in OPS:
        expected = forward_and_backward(op, small, vector, small)
        y, dx, _ = forward_and_backward(op, x, vector, x)
        assert_identical(y[-tail:], expected[0], name=f"{op}'s last rows")
        assert_identical(dx[-tail:], expected[1], name=f"{op}'s last gradient rows")
        del y, dx
    x[:-tail] = 0  # now the tail alone decides the sums, and every scale that spans rows
    dvector = forward_and_backward("rms_norm", x, vector, x)[2]
    torch.testing.assert_close(dvector, forward_and_backward("rms_norm", small, vector, small)[2])
    for name in ("current", "mxfp8", "1x128", "rowwise"):
        quantizer = NamedCast(name, device).quantizer
        for call in (quantizer, lambda x, quantizer=quantizer: te.rms_norm(x, vector, quantizer=quantizer)):
            huge, expected = call(x), call(small)
            assert_identical(huge.data[-tail:], expected.data, name=f"{name} data")
            assert_identical(huge.data_t[:, -tail:], expected.data_t, name=f"{name} data_t")
            assert_identical(huge.dequantize()[-tail:], expected.dequantize(), name=f"{name} values")
            if name != "current":
                blocks = expected.scale_inv_t.shape[1]
                assert_identical(huge.scale_inv_t[:, -blocks:], expected.scale_inv_t, name=f"{name} scale_inv_t")
            del huge


def _huge_row_stride(device):
    x = torch.empty(2**31 + 128, device=device, dtype=BF16).as_strided((3, 128), (2**30, 1))
    packed, vector = randn(3, 128, device=device), randn(128, device=device)
    x.copy_(packed)
    for op in OPS:
        results = forward_and_backward(op, x, vector, x), forward_and_backward(op, packed, vector, packed)
        for got, want in zip(*results, strict=True):
            assert_identical(got, want, name=op)
    assert_identical(te.rms_norm(packed, vector, residual=x)[1], packed + packed)
    cast = NamedCast("mxfp8", device)
    cast.check(cast.quantizer(x), packed)


def test_offsets_past_32_bits(roomy_device):
    """One test, so that parallel workers never hold two such tensors."""
    _huge_row_stride(roomy_device)
    _ends_of_a_huge_matrix(roomy_device)


@pytest.mark.parametrize("op", OPS)
def test_ten_backward_passes_are_bit_equal(kernel_device, op):
    x, dy = randn(2, 8192, 768, device=kernel_device)
    vector = randn(768, device=kernel_device, dtype=torch.float32)
    first = forward_and_backward(op, x, vector, dy)
    for _ in range(9):
        assert all(map(torch.equal, forward_and_backward(op, x, vector, dy), first))


def _every_stage(x, vector, names=("current",)):
    results = [tensor for op in OPS for tensor in forward_and_backward(op, x, vector, x)]
    for name in names:
        quantized = te.rms_norm(x, vector, quantizer=NamedCast(name, x.device).quantizer)
        results += [quantized.data, quantized.data_t, quantized.scale_inv]
    return results


def test_a_side_stream(kernel_device):
    values, vector = randn(64, 256, device=kernel_device), randn(256, device=kernel_device)
    expected, x = _every_stage(values, vector), torch.zeros_like(values)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        _every_stage(x.new_zeros(x.shape), vector)  # fills the stream's memory pool: a new block would synchronise
        torch.cuda.synchronize()
        torch.cuda._sleep(400_000_000)  # a kernel on any other stream would now read zeros
        results = _every_stage(x.copy_(values), vector)
    side.synchronize()
    for got, want in zip(results, expected, strict=True):
        assert_identical(got, want)


def test_a_device_that_is_not_the_current_one(kernel_device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, vector = randn(64, 256, device=kernel_device), randn(256, device=kernel_device)
    for got, want in zip(_every_stage(x.to("cuda:1"), vector.to("cuda:1")), _every_stage(x, vector), strict=True):
        assert got.device.index == 1
        assert_identical(got, want)


def test_changing_lengths_compile_nothing_new(kernel_device, monkeypatch):
    from triton.runtime.jit import JITFunction

    vector, compiled = randn(256, device=kernel_device), []
    _every_stage(randn(32, 256, device=kernel_device), vector)
    do_compile = JITFunction._do_compile

    def recording(kernel, *arguments):
        compiled.append(kernel.fn.__name__)
        return do_compile(kernel, *arguments)

    monkeypatch.setattr(JITFunction, "_do_compile", recording)
    for rows in (1, 2, 7, 16, 33, 48, 255, 256, 1201, 4104):
        _every_stage(randn(rows, 256, device=kernel_device), vector)
    assert compiled == []
    te.rms_norm(randn(16, 24, device=kernel_device), weight=randn(24, device=kernel_device), weight_offset=0.375)
    assert any("norm_forward" in text for text in compiled), "the hook did not see a new kernel"


def test_tenfold_rows_take_at_most_tenfold_memory(kernel_device):
    vector = randn(256, device=kernel_device)

    def peak(rows):
        x = randn(rows, 256, device=kernel_device)
        _every_stage(x, vector, RECIPE_SCALINGS)  # so that both sizes are replayed
        pools._SLABS.by_stream.clear()  # zeros out of an earlier slab would go uncounted
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        _every_stage(x, vector, RECIPE_SCALINGS)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    small, large = peak(16384), peak(163840)
    assert 0 < large <= 10 * small
