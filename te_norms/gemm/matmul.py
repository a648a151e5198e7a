"""The product of two FP8 matrices, along the route that was planned for it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from te_norms.gemm import cublas, direct
from te_norms.gemm.problem import Problem, Variant
from te_norms.gemm.routes import Product, folded, padding_for
from te_norms.quantization import reference
from te_norms.quantization.cast import recast
from te_norms.quantization.formats import ENCODINGS
from te_norms.quantization.outputs import Request
from te_norms.quantization.peaks import SEGMENT, WithPeaks, peaks_shape
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, MX_BLOCK, ROW, TENSOR, WHOLE, Spec
from te_norms.runtime.device import capabilities, holds_data
from te_norms.runtime.internals import HAS_SCALED_MM, autocast_disabled, dispatch_mode_count, scaled_mm, scaled_mm_v2
from te_norms.runtime.ops import replayable_op
from te_norms.runtime.shapes import RANK_PADDING, aligned, first_rows, round_up, with_own_memory
from te_norms.runtime.sizes import derived
from te_norms.runtime.slow_paths import warn_once
from te_norms.runtime.stand_in import view_of
from te_norms.runtime.steps import empty, from_torch

_SCALING_TYPES = {BLOCK_1D: F.ScalingType.BlockWise1x128.value, BLOCK_2D: F.ScalingType.BlockWise128x128.value}
# cuBLAS wants rows of 128x128 scales in fours. `_scaled_mm` cannot describe padded rows, so it needs a depth that is
# a multiple of this; `_scaled_mm_v2` can, but takes only E4M3.
_SQUARES_DEPTH = 512
Factors = tuple[Tensor, ...]  # `left` and `right` of a low-rank term, or nothing


class Operand(NamedTuple):
    spec: Spec
    data: Tensor
    scale_inv: Tensor


def _padded_copy(matrix: Tensor, rows: int, cols: int, fill: int) -> Tensor:
    source = matrix.view(torch.uint8) if matrix.itemsize == 1 else matrix
    copy = torch.full((rows, cols), fill, dtype=source.dtype, device=source.device)
    copy[: source.shape[0], : source.shape[1]] = source[:rows, :cols]
    return copy.view(matrix.dtype)


def _fitted(matrix: Tensor, rows: int, cols: int, fill: int) -> Tensor:
    """`matrix` packed, aligned and of this size."""
    if matrix.shape == (rows, cols) and matrix.stride() == (cols, 1) and _is_aligned(matrix):
        return matrix
    return from_torch((rows, cols), matrix.dtype, _padded_copy, matrix, rows, cols, fill)


def _is_aligned(tensor: Tensor) -> bool:
    return not with_own_memory(tensor).data_ptr() % 16


def as_gemm_reads(operand: Operand, depth: int, pad: int) -> Operand:
    """`operand` with the sizes and layouts that the GEMMs demand. What the modules produce already has them."""
    spec, data, scale_inv = operand
    rows = round_up(data.shape[0], pad)
    if spec.block == MX_BLOCK:
        if not spec.swizzled:
            shape = round_up(scale_inv.shape[0], 128), round_up(scale_inv.shape[1], 4)
            scale_inv = from_torch(shape, scale_inv.dtype, reference.swizzle, scale_inv)
    elif spec.block == TENSOR:
        if not _is_aligned(scale_inv):  # one of a vector of scales
            scale_inv = from_torch(scale_inv.shape, scale_inv.dtype, Tensor.clone, scale_inv)
    else:
        down, across = spec.scale_shape(rows, depth)
        if spec.block == BLOCK_1D:
            scale_inv = _fitted(scale_inv.T, across, down, 1).T
        else:
            scale_inv = _fitted(scale_inv, down, round_up(across, 4) if spec.block == BLOCK_2D else across, 1)
    return Operand(spec, _fitted(data, rows, depth, 0), scale_inv)


def _fold(operand: Operand) -> Operand:
    if operand.spec.block != MX_BLOCK:
        return operand
    spec = folded(operand.spec)
    out = recast(operand.spec, Request(torch.float32, spec=spec, rowwise=True, pad=16), operand.data, operand.scale_inv)
    return Operand(spec, out.data, out.scale_inv)


def _for_each_row(scale_inv: Tensor, rows: int) -> Tensor:
    return scale_inv.expand(rows, 1).contiguous()


def _scales(operand: Operand, route: str) -> Tensor:
    """As `torch._scaled_mm` takes them for its left operand; for the right one they are transposed."""
    spec, data, scale_inv = operand
    if route == "row" and spec.block == TENSOR:
        return from_torch((data.shape[0], 1), torch.float32, _for_each_row, scale_inv, data.shape[0])
    return scale_inv.view(torch.float8_e8m0fnu) if route == "mx" else scale_inv


def _scaled_mm(route: str, a: Operand, b: Operand, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
    left, right = _scales(a, route), _scales(b, route)
    if route == "block" and BLOCK_2D in (a.spec.block, b.spec.block) and a.data.shape[1] % _SQUARES_DEPTH:
        left, right = (scales.T if x.spec.block == BLOCK_2D else scales for x, scales in ((a, left), (b, right)))
        kinds = [_SCALING_TYPES[a.spec.block]], [_SCALING_TYPES[b.spec.block]]
        return scaled_mm_v2(a.data, b.data.T, [left], kinds[0], [], [right], kinds[1], [], bias, dtype)
    right = right if route in ("tensor", "mx") else right.T
    return scaled_mm(a.data, b.data.T, left, right, bias, None, dtype, fast)


def _swapped_mm(route: str, a: Operand, b: Operand, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
    """The transpose of `b @ a.T`. The GEMM's own bias would run along the wrong side."""
    out = _scaled_mm(route, b, a, None, dtype, fast).T.clone(memory_format=torch.contiguous_format)
    return out if bias is None else out.add_(bias)


def _torch_gemm(route: str, b: Spec) -> Callable[..., Tensor]:
    """torch's per-row kernels take E5M2 only on the left."""
    return _swapped_mm if route == "row" and ENCODINGS[b.dtype].mantissa_bits == 2 else _scaled_mm


def _variant(route: str, a: Spec, b: Spec, has_bias: bool, dtype: torch.dtype, fast: bool) -> Variant:
    return Variant((a.dtype, b.dtype, dtype), (ROW, ROW) if route == "row" else (a.block, b.block), has_bias, fast)


def _on_hopper(
    route: str, variant: Variant, a: Operand, parts: list[Operand], bias: Any, factors: Factors, peaks: Tensor | None
) -> Tensor:
    """A launch for each part of `b`, which writes its own columns of the result."""
    (rows, depth), width, start = a.data.shape, sum([part.data.shape[0] for part in parts]), 0
    out, a_scale = empty((rows, width), variant.dtypes[2], a.data.device), _scales(a, route)
    for b in parts:
        cols = b.data.shape[0]
        problem, own = Problem(rows, cols, depth, variant, width if parts[1:] else 0), factors
        if factors:
            (left, right), rank = factors, factors[0].shape[1]
            own = left, _starting_at(right, start * rank)
            problem = problem._replace(low_rank=(left.shape[0], cols if parts[1:] else right.shape[0], rank))
        operands = a.data, a_scale, b.data, _scales(b, route), _starting_at(bias, start)
        own_peaks = _starting_at(peaks, 0 if peaks is None else start // SEGMENT * rows)
        direct.matmul(problem, _starting_at(out, start), list(map(with_own_memory, operands)), own, own_peaks)
        start += cols
    return out


def _starting_at(tensor: Any, start: int) -> Any:
    """For its address alone."""
    if tensor is None or (type(start) is int and start == 0):
        return tensor
    return view_of(tensor, tensor.dtype, start * tensor.dtype.itemsize, (1,), (1,))


def is_direct(device: torch.device) -> bool:
    return capabilities(device).block_gemm and device.type == "cuda" and cublas.library() is not None


def padded_bias(bias: Tensor, cols: int, dtype: torch.dtype) -> Tensor:
    if bias.shape[-1] == cols:
        return bias.to(dtype, copy=True, memory_format=torch.contiguous_format)
    return F.pad(bias, (0, cols - bias.shape[-1])).to(dtype).contiguous()


def _padding(product: Product) -> int:
    return 128 if product.route == "mx" else 16 if product.route == "folded" else padding_for(product.a)


def _on_fp8_units(
    product: Product, a: Operand, parts: list[Operand], bias: Any, factors: Factors = (), peaks: Tensor | None = None
) -> Tensor:
    """Only on Hopper can `b` have several `parts`, or `factors` and room for `peaks` be given."""
    route, dtype, fast, pad = product.route, product.out_dtype, product.fast_accumulation, _padding(product)
    if route == "folded":
        route, a, parts = "row", _fold(a), list(map(_fold, parts))
    b = parts[0]
    depth = round_up(derived(min, a.data.shape[1], b.data.shape[1]), pad)  # past the shorter one's end is only padding
    on_hopper = is_direct(a.data.device)
    if not on_hopper and BLOCK_2D in (a.spec.block, b.spec.block) and a.spec.dtype != b.spec.dtype:
        depth = round_up(depth, _SQUARES_DEPTH)
    a, *parts = [as_gemm_reads(operand, depth, pad) for operand in (a, *parts)]
    if route == "row" and not capabilities(a.data.device).block_gemm:
        dtype = torch.bfloat16  # all that torch's per-row kernel writes, except on Hopper

    shape = _, cols = a.data.shape[0], sum([part.data.shape[0] for part in parts])
    fuses_bias = dtype == product.out_dtype != torch.float32
    if bias is not None:
        wanted = dtype if fuses_bias else bias.dtype
        if not (bias.shape == (cols,) and bias.dtype == wanted and bias.is_contiguous() and _is_aligned(bias)):
            bias = from_torch((cols,), wanted, padded_bias, bias, cols, wanted)
    fused = bias if fuses_bias else None
    if on_hopper:
        variant = _variant(route, a.spec, b.spec, fused is not None, dtype, fast)
        variant = variant._replace(low_rank=bool(factors), peaks=peaks is not None)
        out = _on_hopper(route, variant, a, parts, fused, tuple(map(aligned, factors)), peaks)
    else:
        out = from_torch(shape, dtype, _torch_gemm(route, b.spec), route, a, parts[0], fused, dtype, fast)
    out = out if dtype == product.out_dtype else out.to(product.out_dtype)
    return out if bias is None or fuses_bias else from_torch(shape, out.dtype, Tensor.add_, out, bias)


def _decode(operand: Operand, dtype: torch.dtype, depth: int) -> tuple[Tensor, Tensor | None]:
    """The values, less any scale that can wait until after the product."""
    spec, data, scale_inv = operand
    if spec.block[1] == WHOLE:
        return data[:, :depth].to(dtype), scale_inv.reshape(-1, 1)
    values = recast(spec, Request(dtype, dense=True), data, scale_inv).dense
    return values[:, :depth], None


def _decoded(product: Product, a: Operand, b: Operand, bias: Tensor | None) -> Tensor:
    # An FP8 code times a power of two fits bf16 exactly.
    fits_bf16 = all(spec.block[1] == WHOLE or spec.rule != "exact" for spec in (a.spec, b.spec))
    dtype = torch.bfloat16 if a.data.is_cuda and fits_bf16 else torch.float32
    depth = min(a.data.shape[1], b.data.shape[1])
    (left, left_scale), (right, right_scale) = _decode(a, dtype, depth), _decode(b, dtype, depth)
    with autocast_disabled():
        if dtype == torch.float32 or (dtype == product.out_dtype and left_scale is right_scale is bias is None):
            out = torch.mm(left, right.T)
        else:
            out = torch.mm(left, right.T, out_dtype=torch.float32)
    if left_scale is not None:
        out *= left_scale
    if right_scale is not None:
        out *= right_scale.T
    if bias is not None:
        out[:, : bias.shape[0]] += bias
    return out.to(product.out_dtype)


def cropped(matrix: Tensor, rows: int, cols: int) -> Tensor:
    return matrix[..., :rows, :cols].clone(memory_format=torch.contiguous_format)  # one row would stay a view


@replayable_op
def fp8_matmul(
    product: Product,
    a: Tensor,
    a_scale_inv: Tensor,
    b: Tensor,
    b_scale_inv: Tensor,
    bias: Tensor | None,
    rows: int,
    cols: int,
) -> Tensor:
    """The first rows x cols of `a @ b.T + bias`; any more that the operands hold is padding."""
    if not holds_data(a):
        return a.new_empty((rows, cols), dtype=product.out_dtype)
    left, right = Operand(product.a, a, a_scale_inv), Operand(product.b, b, b_scale_inv)
    if a.numel() == 0 or b.numel() == 0:
        out = a.new_zeros((rows, cols), dtype=product.out_dtype)
        return out if bias is None else out.add_(bias)
    if product.route != "decoded" and (HAS_SCALED_MM or is_direct(a.device)):
        out = _on_fp8_units(product, left, [right], bias)
    else:
        if product.route != "decoded":
            warn_once(f"torch {torch.__version__} has no FP8 GEMM that te_norms knows, so FP8 is emulated")
        out = from_torch((a.shape[0], b.shape[0]), product.out_dtype, _decoded, product, left, right, bias)
    return _without_padding(out, rows, cols)


def _without_padding(out: Tensor, rows: int, cols: int) -> Tensor:
    if out.shape[1] != cols:
        return from_torch((rows, cols), out.dtype, cropped, out, rows, cols)
    return out if out.shape[0] == rows else first_rows(out, rows)


def _add_product(out: Tensor, left: Tensor, right: Tensor) -> Tensor:
    with autocast_disabled():
        return out.addmm_(left, right.T)


def plus_product(out: Tensor, factors: Factors) -> Tensor:
    """Adds `left @ right.T` in place, in a pass of its own."""
    return from_torch(out.shape, out.dtype, _add_product, out, *factors) if factors else out


def _side_by_side(bias: Tensor | None, *results: Tensor) -> Tensor:
    out = torch.cat(results, 1)
    return out if bias is None else out.add_(bias)


def _takes_factors(product: Product, has_bias: bool, left: Tensor, peaks: bool = False) -> bool:
    """Whether the Hopper kernel can add the low-rank term."""
    dtype, fast = product.out_dtype, product.fast_accumulation
    if dtype.itemsize != 2 or left.shape[1] % RANK_PADDING:
        return False
    variant = _variant(
        "row" if product.route == "folded" else product.route, product.a, product.b, has_bias, dtype, fast
    )
    return direct.has_kernel_for(variant._replace(low_rank=True, peaks=peaks), left.device)


@replayable_op
def fp8_matmul_parts(
    product: Product,
    a: Tensor,
    a_scale_inv: Tensor,
    b: tuple[Tensor, ...],
    b_scale_inv: tuple[Tensor, ...],
    bias: Tensor | None,
    factors: tuple[Tensor, ...],
    rows: int,
    cols: int,
) -> Tensor:
    """`fp8_matmul` plus `left @ right.T`, if those two `factors` are given, in the result's dtype.

    `b` may be several matrices without padding, each below the one before, and each with its own scales.
    """
    if not holds_data(a):
        return a.new_empty((rows, cols), dtype=product.out_dtype)
    parts = [Operand(product.b, *part) for part in zip(b, b_scale_inv, strict=True)]
    in_place = not parts[1:] or not any([part.data.shape[0] % _padding(product) for part in parts])
    if in_place and a.numel() and product.route != "decoded" and is_direct(a.device):
        fused = factors if factors and _takes_factors(product, bias is not None, factors[0]) else ()
        out = _on_fp8_units(product, Operand(product.a, a, a_scale_inv), parts, bias, fused)
        return plus_product(_without_padding(out, rows, cols), () if fused else factors)
    if not parts[1:]:
        return plus_product(fp8_matmul(product, a, a_scale_inv, b[0], b_scale_inv[0], bias, rows, cols), factors)
    unrounded = product if bias is None else product._replace(out_dtype=torch.float32)
    results = [fp8_matmul(unrounded, a, a_scale_inv, *part[1:], None, rows, part.data.shape[0]) for part in parts]
    out = from_torch((rows, cols), unrounded.out_dtype, _side_by_side, bias, *results)
    return plus_product(out.to(product.out_dtype), factors)


def fp8_matmul_with_peaks(
    product: Product, a: Operand, parts: list[Operand], bias: Tensor | None, factors: Factors, rows: int, cols: int
) -> WithPeaks | None:
    """`fp8_matmul_parts` with its result's peaks, or `None` if no GEMM here finds them.

    Under a dispatch mode none does, so that graphs, checkpoint policies and `monitor` see the ops that they know.
    """
    if dispatch_mode_count() or not (holds_data(a.data) and a.data.numel() and is_direct(a.data.device)):
        return None
    shape, heights = peaks_shape(rows, cols), [part.data.shape[0] for part in parts]
    if a.data.shape[0] != shape[1] or sum(heights) != cols or any([height % SEGMENT for height in heights]):
        return None
    if factors and not _takes_factors(product, bias is not None, factors[0], True):
        return None
    peaks = empty(shape, product.out_dtype, a.data.device)
    return WithPeaks(_without_padding(_on_fp8_units(product, a, parts, bias, factors, peaks), rows, cols), peaks)
