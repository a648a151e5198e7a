"""`scaled_matmul`: every route against float64, and the routes of other GPUs against torch's own rules."""

import contextlib
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._pytree import tree_map_only

import te_norms as te
from te_norms.quantization import reference
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, MX_BLOCK
from te_norms.runtime.device import assume_capabilities, target_capabilities
from te_norms.runtime.slow_paths import warn_once
from tests.support import RECIPES, relative_error

E4M3, E5M2 = te.DType.kFloat8E4M3, te.DType.kFloat8E5M2
QUANTIZERS = {
    "tensor": lambda dtype: te.Float8CurrentScalingQuantizer(dtype, columnwise=False),
    "row": lambda dtype: te.Float8RowwiseQuantizer(dtype, columnwise=False),
    "1x128": lambda dtype: te.Float8BlockQuantizer(dtype, columnwise=False, block_scaling_dim=1),
    "128x128": lambda dtype: te.Float8BlockQuantizer(dtype, columnwise=False),
    "mx": lambda dtype: te.MXFP8Quantizer(dtype, columnwise=False),
}
PAIRS = [
    ("tensor", "tensor"), ("row", "row"), ("tensor", "row"), ("1x128", "1x128"), ("1x128", "128x128"),
    ("128x128", "1x128"), ("mx", "mx"), ("mx", "row"),
]  # fmt: skip


def exact_product(a, b):
    return a.dequantize(torch.float32).double() @ b.dequantize(torch.float32).double().T


def operands(pair, a_format, shape, device, b_format=E4M3):
    rows, cols, depth = shape
    spread = torch.logspace(-2, 2, depth, device=device)  # so that a misplaced scale shows
    x, weight = (
        torch.randn(rows, depth, device=device) * spread,
        torch.randn(cols, depth, device=device) / spread.sqrt(),
    )
    with te.use_backend("torch"):
        return QUANTIZERS[pair[0]](a_format)(x), QUANTIZERS[pair[1]](b_format)(weight * weight[:, :1])


def check_pair(pair, a_format, device, b_format=E4M3):
    for shape in ((256, 384, 512), (130, 144, 640), (1, 33, 100), (7, 1, 1)):
        a, b = operands(pair, a_format, shape, device, b_format)
        bias = torch.randn(shape[1], device=device)
        out = te.scaled_matmul(a, b, bias=bias)
        assert out.dtype == torch.float32
        # GPUs other than Hopper write per-row products in bf16.
        assert relative_error(out, exact_product(a, b) + bias) < 2**-8, shape
        out = te.scaled_matmul(a, b, bias=bias.bfloat16(), out_dtype=torch.bfloat16)
        assert out.is_contiguous() and relative_error(out, exact_product(a, b) + bias.bfloat16()) < 2**-7, shape


@pytest.mark.parametrize("a_format", [E4M3, E5M2], ids=["e4m3", "e5m2"])
@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_matches_float64(default_device, pair, a_format):
    check_pair(pair, a_format, default_device)


@pytest.mark.parametrize("pair", [("row", "row"), ("tensor", "row"), ("mx", "mx")], ids="-".join)
def test_an_e5m2_right_operand_matches_float64(default_device, pair):
    check_pair(pair, E4M3, default_device, b_format=E5M2)


@contextlib.contextmanager
def pretending(target, monkeypatch):
    """Runs the routes of `target` on the CPU. Each GEMM must pass torch's checks for CUDA, and is computed from its
    arguments as cuBLAS reads them. Yields the list of the calls' scalings."""
    calls, scaled_mm = [], torch._scaled_mm

    def values(data, scales):
        rows, depth = data.shape
        if scales.dtype == torch.float8_e8m0fnu:
            assert scales.is_contiguous() and depth % 32 == 0
            return "mx", reference.dequantize(data, reference.unswizzle(scales), MX_BLOCK)
        if scales.numel() == 1 and scales.dim() == 1:
            return "tensor", data.float() * scales
        if scales.shape == (rows, 1) and scales.is_contiguous() and not (scales.stride() == (1, rows) and depth == 128):
            return "row", data.float() * scales
        assert rows % 128 == depth % 128 == 0
        if scales.shape[0] == rows:
            assert scales.stride() == (1, rows)
            return "1x128", reference.dequantize(data, scales, BLOCK_1D)
        assert scales.is_contiguous() and scales.shape[1] % 4 == 0 and scales.shape[0] == rows // 128
        return "128x128", reference.dequantize(data, scales, BLOCK_2D)

    def compute(a, b, a_scales, b_scales, bias, dtype, fast):
        (a_kind, left), (b_kind, right) = values(a, a_scales), values(b.T, b_scales)
        assert a_kind == b_kind or {a_kind, b_kind} == {"1x128", "128x128"} or a.shape[1] == 128
        assert a.is_contiguous() and b.T.is_contiguous() and a.shape[1] % 16 == b.shape[1] % 16 == 0
        assert not (a.dtype == b.dtype == torch.float8_e5m2) and not (fast and "128" in a_kind)
        assert a_kind != "row" or b.dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
        assert bias is None or (bias.dtype == dtype != torch.float32 and bias.shape == b.shape[1:])
        calls.append(a_kind)
        return (left @ right.T + (0 if bias is None else bias)).to(dtype)

    def first_form(a, b, a_scales, b_scales, bias, result_scale, dtype, fast):
        with FakeTensorMode():
            twins = [
                torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda")
                for t in (a, b, a_scales, b_scales)
            ]
            scaled_mm(*twins, None, result_scale, dtype, fast)
        flat = b_scales.dim() == 1 or b_scales.dtype == torch.float8_e8m0fnu
        return compute(a, b, a_scales, b_scales if flat else b_scales.T, bias, dtype, fast)

    def second_form(a, b, a_scales, a_kind, _a_swizzle, b_scales, b_kind, _b_swizzle, bias, dtype):
        assert a.dtype == b.dtype == torch.float8_e4m3fn
        squares = [torch.nn.functional.ScalingType.BlockWise128x128.value]
        left, right = (s[0].T if kind == squares else s[0] for s, kind in ((a_scales, a_kind), (b_scales, b_kind)))
        return compute(a, b, left, right, bias, dtype, False)

    monkeypatch.setattr(torch, "_scaled_mm", first_form)
    monkeypatch.setattr(torch, "_scaled_mm_v2", second_form)
    with assume_capabilities(target_capabilities(target)._replace(kernels=False)), warnings.catch_warnings():
        warnings.simplefilter("ignore", te.SlowPathWarning)
        yield calls


@pytest.mark.parametrize("target", ["sm_89", "sm_90", "sm_100", "gfx942"])
def test_routes_of_other_gpus(target, monkeypatch):
    with pretending(target, monkeypatch) as calls:
        for pair in PAIRS:
            for a_format in (E4M3, E5M2):
                check_pair(pair, a_format, torch.device("cpu"))
    assert ("mx" in calls, "1x128" in calls) == (target == "sm_100", target == "sm_90")


@pytest.mark.parametrize("target", ["sm_89", "sm_90", "sm_100", "sm_120", "gfx942", "gfx950", "gfx1201"])
def test_an_e5m2_right_operand_stays_on_the_fp8_units_of_other_gpus(target, monkeypatch):
    with pretending(target, monkeypatch) as calls:
        for pair in (pair for pair in PAIRS if "1x128" not in pair):
            calls.clear()
            check_pair(pair, E4M3, torch.device("cpu"), b_format=E5M2)
            assert len(calls) == 8, pair


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942", "gfx950", "gfx1200"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_layer_runs_three_fp8_gemms_on_each_gpu(target, recipe, monkeypatch):
    layer, x = te.LayerNormMLP(72, 200, activation="swiglu", device="cpu"), torch.randn(21, 72, requires_grad=True)

    def step():
        y = layer(x)
        return y, *torch.autograd.grad(y, (x, *layer.parameters()), x.detach())

    expected = step()
    with pretending(target, monkeypatch) as calls, te.autocast(recipe=recipe):
        actual = step()
    mxfp8 = "mx" if target in ("sm_100", "sm_120") else "row"
    kind = {"rowwise": "row", "blockwise": "1x128", "mxfp8": mxfp8}.get(recipe, "tensor")
    emulated = target == "sm_80" or (recipe == "blockwise" and target != "sm_90")
    assert calls == ([] if emulated else [kind] * 6)
    assert max(map(relative_error, actual, expected)) < 0.15


@pytest.mark.parametrize("a_format", [E4M3, E5M2], ids=["e4m3", "e5m2"])
@given(seed=st.integers(0, 2**32), spread=st.integers(0, 60))
def test_folding_keeps_its_stated_bound(default_device, monkeypatch, a_format, seed, spread):
    """Multiplying by the identity shows each folded value."""
    generator = torch.Generator().manual_seed(seed)
    exponents = torch.randint(-spread, spread + 1, (32, 8), generator=generator).repeat_interleave(32, 1)
    x = (torch.randn(32, 256, generator=generator) * 2.0**exponents).to(default_device)
    with monkeypatch.context() as patch, contextlib.nullcontext() if x.is_cuda else pretending("sm_90", patch):
        a, identity = QUANTIZERS["mx"](a_format)(x), QUANTIZERS["mx"](E4M3)(torch.eye(256, device=x.device))
        folded, unfolded = te.scaled_matmul(a, identity), te.scaled_matmul(a, identity, exact=True)
        layer = te.Linear(256, 256, bias=False, init_method=torch.nn.init.eye_, device=x.device)
        with te.autocast(recipe="mxfp8"):
            in_module = layer(x)

    exact, row_amax = a.dequantize(), x.abs().amax(1, keepdim=True)
    bound, lossless_from = (2.0**-17, 2.0**-13) if a_format == E4M3 else (2.0**-31, 2.0**-28)
    assert torch.equal(unfolded, exact)
    for result in (folded, in_module) if a_format == E4M3 else (folded,):
        assert ((result - exact).abs() <= bound * row_amax).all()
        assert ((result == exact) | (exact.abs() < lossless_from * row_amax)).all()


def test_emulation_on_a_gpu_warns_once():
    warn_once.cache_clear()
    a = QUANTIZERS["tensor"](E4M3)(torch.randn(4, 16))
    with assume_capabilities(target_capabilities("sm_80")._replace(kernels=False)), pytest.warns() as caught:
        te.scaled_matmul(a, a)
        te.scaled_matmul(a, a)
    assert [str(warning.message)[:24] for warning in caught] == ["FP8 is emulated on sm_80"]


@pytest.mark.filterwarnings("ignore::te_norms.SlowPathWarning")
@pytest.mark.parametrize(
    ("pair", "b_format"), [(("tensor", "tensor"), E5M2), (("128x128", "128x128"), E4M3), (("1x128", "row"), E4M3)]
)
def test_pairs_without_a_gemm_are_decoded(default_device, pair, b_format):
    a = QUANTIZERS[pair[0]](E5M2)(torch.randn(2, 5, 130, device=default_device))
    b = QUANTIZERS[pair[1]](b_format)(torch.randn(9, 130, device=default_device))
    assert relative_error(te.scaled_matmul(a, b), exact_product(a, b)) < 1e-6


def test_a_bias_that_a_collective_has_yet_to_deliver(default_device):
    a, b = operands(("tensor", "tensor"), E4M3, (32, 32, 32), default_device)
    bias = torch.randn(32, device=default_device, dtype=torch.bfloat16)
    results = [te.scaled_matmul(a, b, bias=each, out_dtype=bias.dtype) for each in (bias, AsyncCollectiveTensor(bias))]
    assert torch.equal(*results)


def test_scales_at_an_odd_address(default_device):
    a, b = operands(("row", "row"), E4M3, (4096, 1024, 64), default_device)
    shifted = tree_map_only(torch.Tensor, lambda t: torch.cat((t[:1], t))[1:] if t.shape[1:] == (1,) else t, b)
    assert shifted.scale_inv.data_ptr() % 16 and torch.equal(te.scaled_matmul(a, shifted), te.scaled_matmul(a, b))


def test_no_rows(default_device):
    quantizer = QUANTIZERS["row"](E4M3)
    a, b = (quantizer(torch.randn(*shape, device=default_device)) for shape in ((3, 0, 32), (16, 32)))
    assert te.scaled_matmul(a, b).shape == (3, 0, 16)


def test_bad_arguments():
    quantizer = QUANTIZERS["tensor"](E4M3)
    a = quantizer(torch.randn(4, 32, requires_grad=True))
    with pytest.raises(ValueError, match=r"\(4, 32\) and \(4, 16\)"):
        te.scaled_matmul(a, quantizer(torch.randn(4, 16)))
    with pytest.raises(TypeError, match="b must be a QuantizedTensor"):
        te.scaled_matmul(a, torch.randn(4, 32))
    with pytest.raises(ValueError, match="bias has shape"):
        te.scaled_matmul(a, a, bias=torch.zeros(5))
    with pytest.raises(RuntimeError, match="has no gradient"):
        te.scaled_matmul(a, a).sum().backward()
