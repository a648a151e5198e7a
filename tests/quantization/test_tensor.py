"""`QuantizedTensor` in a user's hands: built, transposed, indexed, moved and saved."""

import io
import weakref

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import te_norms as te
from te_norms import QuantizedTensor
from te_norms.gemm.routes import padding_for
from te_norms.quantization.order import Order, quantize_to
from tests.support.ops import E4M3, QUANTIZERS, assert_near, assert_same_bytes, leaf
from tests.support.training import assert_same, compiled

BY_ROW = te.Float8RowwiseQuantizer(E4M3)
each_block = pytest.mark.parametrize("kind", ["current", "rowwise", "1x128", "128x128", "mxfp8"])


def varied(*shape, device):
    """Rows and columns differ in size, so that a misplaced scale shows."""
    gains = torch.rand(*shape[:-1], 1).mul(4).exp() * torch.rand(shape[-1]).mul(4).exp()
    return (torch.randn(shape) * gains).to(device).requires_grad_()


def cast(kind, x, for_gemm=False, rowwise=True, columnwise=True):
    """`for_gemm` pads and swizzles, as a module orders its input on Blackwell."""
    spec = QUANTIZERS[kind](x.device)._spec
    spec = spec._replace(swizzled=for_gemm and spec.e8m0)
    return quantize_to(Order(spec, rowwise, columnwise, padding_for(spec) if for_gemm else 1), x, x.dtype)


def through_torch_save(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@each_block
@pytest.mark.parametrize("for_gemm", [False, True])
def test_every_way_back_gives_the_same_tensor(kind, for_gemm, default_device):
    x = varied(2, 67, 136, device=default_device).bfloat16()
    q, plain = cast(kind, x, for_gemm), cast(kind, x)
    transposes = {"data_t": q.data_t} | ({} if kind == "current" else {"scale_inv_t": q.scale_inv_t})
    stored = safetensors.torch.load(safetensors.torch.save(q.state_dict("w.")))
    for twin in (
        q,
        QuantizedTensor.from_data(q.data, q.scale_inv, block=q.block, dtype=x.dtype, **transposes),
        QuantizedTensor.from_state_dict(through_torch_save(q.state_dict())),
        QuantizedTensor.from_state_dict(stored, "w.").to(default_device),
        through_torch_save(q),
        q.to("cpu").to(x),
    ):
        assert_same_bytes(twin, plain)
        assert_same(twin.dequantize(), plain.dequantize())
    columnwise = cast(kind, x, for_gemm, rowwise=False)
    for twin in (QuantizedTensor.from_state_dict(columnwise.state_dict()), through_torch_save(columnwise)):
        assert twin.data is None
        assert_same(twin.dequantize(), plain.T.dequantize().T.reshape(x.shape))


def test_data_from_outside(default_device):
    data = torch.randn(160, 40, device=default_device).to(E4M3).T
    scales = torch.rand(40, 2, device=default_device) + 0.5  # not powers of two
    q = QuantizedTensor.from_data(data, scales, block=(1, 128))
    values = data.float() * scales.repeat_interleave(128, 1)[:, :160]
    scales.zero_()
    assert_same(q.dequantize(), values)
    assert_near(te.scaled_matmul(q, q), values.double() @ values.double().T, 1e-3)
    mx = cast("mxfp8", values)
    swizzled = QuantizedTensor.from_data(mx.data, te.swizzle_scales(mx.scale_inv), block=(1, 32), swizzled=True)
    assert_same(swizzled.dequantize(), mx.dequantize())


@each_block
@pytest.mark.parametrize("for_gemm", [False, True])
def test_transposes_serve_the_backward_gemms(kind, for_gemm, default_device):
    x, weight, dy = (varied(*shape, device=default_device).detach() for shape in ((3, 45, 136), (40, 136), (3, 45, 40)))
    x8, w8, dy8 = cast(kind, x, for_gemm), cast(kind, weight, for_gemm), cast(kind.replace("128x", "1x"), dy)
    assert_same(x8.T.dequantize(), cast(kind, x.flatten(0, 1).T).dequantize())
    assert_same(x8.T.T.dequantize(), x8.dequantize().flatten(0, 1))
    for a, b in ((dy8, w8.T), (dy8.T, x8.T), (cast(kind.replace("128x", "1x"), x, for_gemm), w8)):
        assert_near(te.scaled_matmul(a, b), a.dequantize().double() @ b.dequantize().double().T, 1e-3)

    rowwise = x8.without_transpose()
    assert rowwise.data_t is None
    if kind in ("current", "128x128"):
        assert_same_bytes(rowwise.T, x8.T)
    else:
        with pytest.raises(ValueError, match="columnwise=True"):
            rowwise.T  # noqa: B018


@each_block
def test_an_empty_batch_has_a_weight_gradient_of_zeros(kind, default_device):
    x, dy = (cast(kind, torch.randn(3, 0, width, device=default_device)) for width in (48, 16))
    assert_same(te.scaled_matmul(dy.T, x.T), torch.zeros(16, 48, device=default_device))
    assert QuantizedTensor.from_state_dict(x.state_dict())[1:].dequantize().shape == (2, 0, 48)


BOUNDS = st.sampled_from([None, 0, 1, 32, 128, -1, -500, 500])
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([None, None, None, 2]))
LEADING = st.one_of(SLICES, st.integers(-2, 1), st.lists(st.integers(-2, 1), min_size=2, max_size=2))


@each_block
def test_an_index_gives_those_values_or_is_refused(kind, default_device):
    x = varied(2, 160, 136, device=default_device)
    q = cast(kind, x, for_gemm=True)
    values, columnwise = q.dequantize(), q.T.dequantize().T.reshape(x.shape)

    def check(index):
        part = q[index]
        assert_same(part.dequantize(), values[index])
        if part.data_t is not None and part.shape.numel():
            assert_same(part.T.dequantize().T.reshape(part.shape), columnwise[index])
        dy = torch.randn(part.shape, device=x.device)
        assert_same(*(torch.autograd.grad(y, x, dy, retain_graph=True) for y in (part.anchor, x[index])))
        return part

    @given(st.tuples(LEADING, LEADING, SLICES), st.integers(1, 3))
    def any_index(index, length):
        try:
            check(index[:length])
        except IndexError as error:
            assert "cuts across" in str(error) and kind not in ("current", "rowwise")

    any_index()
    for aligned in (0, (0, slice(128, None)), (..., slice(128, None)), (None, 0, slice(128), slice(100))):
        assert check(aligned).data_t is not None
    if kind != "128x128":
        assert (check(x[..., 0] > 0).data_t is None) == (kind in ("1x128", "mxfp8"))
    for index in ((0, 0, 0), (..., None), (..., [0]), (0, 0, 0, 0), 2):
        with pytest.raises(IndexError):
            q[index]
    with pytest.raises(TypeError, match="not iterable"):
        list(q)


def test_kernels_read_parts_and_transposes(kernel_device):
    q = cast("mxfp8", varied(70, 72, device=kernel_device), for_gemm=True)
    assert_same(q[3:40, 32:].dequantize(), q.dequantize()[3:40, 32:])
    assert_same(q.T[5::2].dequantize(), q.T.dequantize()[5::2])


def test_gradients_pass_through_every_method(default_device):
    x, dy = leaf(6, 8, device=default_device), torch.randn(8, 4, dtype=torch.bfloat16)
    expected = torch.zeros_like(x)
    expected[2:] = 2 * dy.T
    source = x * 2
    ready, freed = cast("current", source.detach()), weakref.ref(source)
    q = QuantizedTensor.from_data(ready.data, ready.scale_inv, source=source)
    del source
    assert freed() is None
    moved = q[2:].T.to("cpu", torch.bfloat16)
    assert (moved.dtype, moved.device.type, moved.anchor.stride()) == (torch.bfloat16, "cpu", (0, 0))
    moved.backward(dy)
    assert_same(x.grad, expected)

    kept = te.rms_norm(x, quantizer=QUANTIZERS["current"](x.device), keep_high_precision=True)
    assert_same(kept[1:].T.to(torch.float16).high_precision, kept.high_precision[1:].T.half())
    assert kept.to(x) is kept
    with pytest.raises(TypeError, match="dtype must be float32"):
        kept.to(E4M3)


def test_the_methods_compile(default_device):
    def run(x):
        q = BY_ROW(x)
        q = QuantizedTensor.from_data(q.data, q.scale_inv, block="row", source=x)
        return q[-1, 2:].to(torch.bfloat16).dequantize()

    x = leaf(2, 6, 16, device=default_device)
    ours, theirs = compiled(run, default_device, inductor=False)(x), run(x)
    assert_same(*((y, torch.autograd.grad(y.sum(), x)) for y in (ours, theirs)))


def test_a_linear_takes_what_was_built_and_indexed(default_device):
    layer, x = te.Linear(136, 40, device=default_device), varied(50, 136, device=default_device)
    q = cast("current", x.detach())
    built = QuantizedTensor.from_data(q.data, q.scale_inv, source=x)[3:]
    with te.autocast():
        y = layer(built)
    y.sum().backward()
    assert_near(layer.weight.grad, built.dequantize().sum(0).expand(40, -1), 1e-3)
    assert not x.grad[:3].any() and x.grad[3:].any()


DATA, ONE = torch.zeros(4, 40).to(E4M3), torch.ones(1)


@pytest.mark.parametrize(
    ("data", "scale_inv", "options", "error", "message"),
    [
        (DATA.float(), ONE, {}, TypeError, "data must be a tensor with one of"),
        (DATA[0, 0], ONE, {}, ValueError, "data needs a last dimension"),
        (DATA, 1.0, {}, TypeError, "scale_inv must be a tensor of dtype torch.float32, got float"),
        (DATA, torch.ones(4, 1), {}, ValueError, r"shape \(1,\) .* block='tensor', got \(4, 1\)"),
        (DATA, torch.ones(4, 2), {"block": (1, 32)}, TypeError, "float8_e8m0fnu"),
        (DATA, torch.ones(4, 2).byte(), {"block": (1, 32), "swizzled": True}, ValueError, r"shape \(128, 4\)"),
        (DATA, ONE, {"block": (1, 64)}, ValueError, "block must be one of"),
        (DATA, ONE, {"swizzled": True}, ValueError, "only MXFP8"),
        (DATA, ONE.to("meta"), {}, ValueError, "scale_inv is on meta"),
        (DATA, ONE.clone().requires_grad_(), {}, ValueError, "scale_inv requires a gradient"),
        (DATA, ONE, {"data_t": DATA}, ValueError, r"data_t must have shape \(40, 4\)"),
        (DATA, ONE, {"data_t": DATA.T, "scale_inv_t": ONE}, ValueError, "serves both"),
        (DATA, torch.ones(4, 1), {"block": "row", "data_t": DATA.T}, TypeError, "scale_inv_t must be a tensor"),
        (DATA, ONE, {"source": torch.ones(40, 4)}, ValueError, "source has shape"),
        (DATA, ONE, {"dtype": torch.int8}, TypeError, "dtype must be"),
    ],
)
def test_bad_parts_are_refused(data, scale_inv, options, error, message):
    with pytest.raises(error, match=message):
        QuantizedTensor.from_data(data, scale_inv, **options)


def test_damaged_files_are_refused():
    q = cast("rowwise", torch.randn(4, 40))
    state = q.state_dict()
    for damaged, message in (
        ({}, "has no 'format'"),
        (state | {"format": state["format"][:-3]}, "does not describe"),
        (state | {"scale_inv_t": state["scale_inv"]}, r"scale_inv_t must have shape \(40, 1\)"),
        ({"format": state["format"]}, "neither 'data' nor 'data_t'"),
    ):
        with pytest.raises(ValueError, match=message):
            QuantizedTensor.from_state_dict(damaged)
    with pytest.raises(ValueError, match=r"scale_inv must have shape \(4, 1\)"):
        through_torch_save(QuantizedTensor(q._spec, q.anchor, (q.data, q.scale_inv[:2], None, None)))
