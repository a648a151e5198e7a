"""The product of two FP8 matrices, along the route that was planned for it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from te_norms.gemm import cublas, direct
from te_norms.gemm.problem import Problem
from te_norms.gemm.routes import Product, folded, padding_for
from te_norms.quantization import reference
from te_norms.quantization.cast import recast
from te_norms.quantization.outputs import Request
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, MX_BLOCK, ROW, TENSOR, WHOLE, Spec
from te_norms.runtime.device import capabilities, holds_data
from te_norms.runtime.dtensor import with_own_memory
from te_norms.runtime.ops import op
from te_norms.runtime.shapes import round_up

_SCALING_TYPES = {BLOCK_1D: F.ScalingType.BlockWise1x128.value, BLOCK_2D: F.ScalingType.BlockWise128x128.value}
# cuBLAS wants rows of 128x128 scales in fours. `_scaled_mm` cannot describe padded rows, so it needs a depth that is
# a multiple of this; `_scaled_mm_v2` can, but takes only E4M3.
_SQUARES_DEPTH = 512


class Operand(NamedTuple):
    spec: Spec
    data: Tensor
    scale_inv: Tensor


def _grown(matrix: Tensor, rows: int, cols: int, fill: float) -> Tensor:
    if matrix.shape == (rows, cols):
        return matrix
    return F.pad(matrix, (0, cols - matrix.shape[1], 0, rows - matrix.shape[0]), value=fill)


def _aligned(operand: Operand, depth: int, pad: int) -> Operand:
    """`operand` with the sizes and layouts that torch demands. What the modules produce already has them."""
    spec, data, scale_inv = operand
    rows = round_up(data.shape[0], pad)
    if data.shape != (rows, depth) or not data.is_contiguous() or data.storage_offset() % 16:
        aligned = torch.zeros(rows, depth, dtype=torch.uint8, device=data.device)
        kept = min(depth, data.shape[1])
        aligned[: data.shape[0], :kept] = data.view(torch.uint8)[:, :kept]
        data = aligned.view(data.dtype)
    if spec.block == MX_BLOCK:
        if not spec.swizzled:
            scale_inv = reference.swizzle(scale_inv)
    elif spec.block != TENSOR:
        down, across = spec.scale_shape(rows, depth)
        scale_inv = _grown(scale_inv, down, round_up(across, 4) if spec.block == BLOCK_2D else across, 1.0)
        if spec.block != BLOCK_1D:
            scale_inv = scale_inv.contiguous()
        elif scale_inv.stride() != (1, rows):
            scale_inv = scale_inv.new_empty_strided(scale_inv.shape, (1, rows)).copy_(scale_inv)
        if scale_inv.storage_offset() % 4:
            scale_inv = scale_inv.clone()
    return Operand(spec, data, scale_inv)


def _fold(operand: Operand) -> Operand:
    if operand.spec.block != MX_BLOCK:
        return operand
    spec = folded(operand.spec)
    out = recast(operand.spec, Request(torch.float32, spec=spec, rowwise=True, pad=16), operand.data, operand.scale_inv)
    return Operand(spec, out.data, out.scale_inv)


def _scales(operand: Operand, route: str) -> Tensor:
    """As `torch._scaled_mm` takes them for its left operand; for the right one they are transposed."""
    spec, data, scale_inv = operand
    if route == "row" and spec.block == TENSOR:
        return scale_inv.expand(data.shape[0], 1).contiguous()
    return scale_inv.view(torch.float8_e8m0fnu) if route == "mx" else scale_inv


def _scaled_mm(route: str, a: Operand, b: Operand, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
    left, right = _scales(a, route), _scales(b, route)
    if route == "block" and BLOCK_2D in (a.spec.block, b.spec.block) and a.data.shape[1] % _SQUARES_DEPTH:
        left, right = (scales.T if x.spec.block == BLOCK_2D else scales for x, scales in ((a, left), (b, right)))
        kinds = [_SCALING_TYPES[a.spec.block]], [_SCALING_TYPES[b.spec.block]]
        return torch._scaled_mm_v2(a.data, b.data.T, [left], kinds[0], [], [right], kinds[1], [], bias, dtype)
    right = right if route in ("tensor", "mx") else right.T
    return torch._scaled_mm(a.data, b.data.T, left, right, bias, None, dtype, fast)


def _on_hopper(route: str, a: Operand, b: Operand, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
    blocks = (ROW, ROW) if route == "row" else (a.spec.block, b.spec.block)
    (rows, depth), dtypes = a.data.shape, (a.data.dtype, b.data.dtype, dtype)
    problem = Problem(rows, b.data.shape[0], depth, dtypes, blocks, bias is not None, fast)
    tensors = a.data, _scales(a, route), b.data, _scales(b, route), bias
    return direct.matmul(problem, *map(with_own_memory, tensors))


def _on_fp8_units(product: Product, a: Operand, b: Operand, bias: Tensor | None) -> Tensor:
    route, dtype = product.route, product.out_dtype
    if route == "folded":
        route, a, b = "row", _fold(a), _fold(b)
    pad = 128 if route == "mx" else padding_for(a.spec)
    depth = round_up(min(a.data.shape[1], b.data.shape[1]), pad)  # past the shorter one's end lies only padding
    hopper = capabilities(a.data.device).block_gemm
    is_direct = hopper and a.data.is_cuda and cublas.library() is not None
    if not is_direct and BLOCK_2D in (a.spec.block, b.spec.block) and a.spec.dtype != b.spec.dtype:
        depth = round_up(depth, _SQUARES_DEPTH)
    a, b = _aligned(a, depth, pad), _aligned(b, depth, pad)
    if route == "row" and not hopper:
        dtype = torch.bfloat16  # all that torch's own per-row kernel writes; cuBLAS has taken over on Hopper only

    fused_bias = None
    if bias is not None:
        bias = F.pad(bias, (0, b.data.shape[0] - bias.shape[0])) if bias.shape[0] != b.data.shape[0] else bias
        if dtype == product.out_dtype != torch.float32:
            fused_bias, bias = bias, None
            if fused_bias.dtype != dtype or not fused_bias.is_contiguous() or fused_bias.storage_offset() % 8:
                fused_bias = fused_bias.to(dtype, copy=True, memory_format=torch.contiguous_format)
    out = (_on_hopper if is_direct else _scaled_mm)(route, a, b, fused_bias, dtype, product.fast_accumulation)
    out = out if dtype == product.out_dtype else out.to(product.out_dtype)
    return out if bias is None else out.add_(bias)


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
    with torch._C._DisableAutocast():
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


@op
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
    out = (_decoded if product.route == "decoded" else _on_fp8_units)(product, left, right, bias)
    return out if out.shape == (rows, cols) else out[:rows, :cols].contiguous()
