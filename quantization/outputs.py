"""What a consumer asks of the op that produces its input, and the buffers that answer it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from te_norms.quantization import reference
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, TENSOR, Spec
from te_norms.runtime.options import encodable
from te_norms.runtime.shapes import as_matrix, round_up
from te_norms.runtime.steps import empty, from_torch


@encodable
class Request(NamedTuple):
    dtype: torch.dtype  # results are first rounded to this, so a fused cast gives the bytes of a separate one
    dense: bool = False
    spec: Spec | None = None
    rowwise: bool = False
    columnwise: bool = False
    pad: int = 1  # the FP8 matrices are zero-padded to multiples of this, as their GEMM needs
    sum_dtype: torch.dtype | None = None  # asks for column sums: a bias gradient
    keep_scale: bool = False  # asks for the whole-tensor scale, to cast the same values again in backward
    scale_may_be_unset: bool = False  # a given scale of 0 or less has the tensor measured: see `chosen_scale`
    ends_step: bool = False  # a gradient: even if it is all zeros, its amax rises to `STEP_WITHOUT_GRADIENT`


# None unless it was requested. Each caller knows what it requested, so the type checker is not asked to prove it.
Requested = Tensor | Any


class Matrix(NamedTuple):
    """One operand of a GEMM: FP8 data with its scales, or values in high precision."""

    data: Requested
    scale_inv: Requested


class Outputs(NamedTuple):
    """The parts that were asked for. FP8 data is 2-D, and E8M0 scales are uint8."""

    dense: Requested = None
    data: Requested = None
    scale_inv: Requested = None
    data_t: Requested = None
    scale_inv_t: Requested = None  # None for a whole-tensor scale: `scale_inv` serves both directions
    scale: Requested = None
    column_sums: Requested = None

    @property
    def columnwise_scale_inv(self) -> Requested:
        return self.scale_inv if self.scale_inv_t is None else self.scale_inv_t

    def for_backward(self) -> "Matrix":
        """What a backward GEMM reads."""
        return Matrix(self.dense, None) if self.data_t is None else Matrix(self.data_t, self.columnwise_scale_inv)


def _ones(shape: Sequence[int], device: torch.device) -> Tensor:
    return torch.ones(shape, dtype=torch.float32, device=device)


def empty_scales(
    spec: Spec, rows: int, cols: int, padded: bool, device: torch.device, stack: tuple[int, ...] = ()
) -> Tensor:
    """Block scales, laid out as their GEMM reads them. `stack` may hold a number of such matrices."""
    shape = *stack, *spec.scale_shape(rows, cols)
    if spec.block == BLOCK_1D:
        return empty(shape, torch.float32, device, (*[rows * shape[-1] for _ in stack], 1, rows))
    if spec.block == BLOCK_2D and padded and shape[-1] % 4:
        shape = *shape[:-1], round_up(shape[-1], 4)
        return from_torch(shape, torch.float32, _ones, shape, device)
    return empty(shape, torch.uint8 if spec.e8m0 else torch.float32, device)


def allocate(request: Request, shape: Sequence[int], device: torch.device) -> Outputs:
    dtype, wants_dense, spec, rowwise, columnwise, pad, sum_dtype, keep_scale, _, _ = request
    dense = empty(shape, dtype, device) if wants_dense else None
    sums = None if sum_dtype is None else empty(shape[-1:], sum_dtype, device)
    if spec is None or not (rowwise or columnwise):
        return Outputs(dense, None, None, None, None, None, sums)

    rows, cols = round_up(math.prod(shape[:-1]), pad), round_up(shape[-1], pad)
    data = empty((rows, cols), spec.dtype, device) if rowwise else None
    data_t = empty((cols, rows), spec.dtype, device) if columnwise else None
    if spec.block == TENSOR:
        scale = empty((1,), torch.float32, device) if keep_scale else None
        return Outputs(dense, data, empty((1,), torch.float32, device), data_t, None, scale, sums)
    scale_inv = empty_scales(spec, rows, cols, pad > 1, device) if rowwise else None
    scale_inv_t = empty_scales(spec, cols, rows, pad > 1, device) if columnwise else None
    return Outputs(dense, data, scale_inv, data_t, scale_inv_t, None, sums)


def write_outputs(values: Tensor, request: Request, out: Outputs, scale: Tensor | None, amax: Tensor | None) -> None:
    """The PyTorch twin of the kernels' quantizing store."""
    matrix = as_matrix(values.to(request.dtype))
    if out.dense is not None:
        out.dense.copy_(matrix.reshape(out.dense.shape))
    if out.column_sums is not None:
        out.column_sums.copy_(matrix.sum(0, dtype=torch.float32))
    if amax is not None:
        amax.copy_(torch.maximum(amax, reference.block_amax(matrix, TENSOR).view_as(amax)))
        if request.ends_step:
            amax.clamp_(min=reference.STEP_WITHOUT_GRADIENT)
    spec = request.spec
    if spec is None or (out.data is None and out.data_t is None):
        return

    if matrix.shape[0] % request.pad or matrix.shape[1] % request.pad:
        matrix = F.pad(matrix, (0, -matrix.shape[1] % request.pad, 0, -matrix.shape[0] % request.pad))
    if spec.block == TENSOR:
        _write_tensor_scaled(matrix, spec, request.scale_may_be_unset, out, scale)
        return
    for source, data, scale_inv in ((matrix, out.data, out.scale_inv), (matrix.T, out.data_t, out.scale_inv_t)):
        if data is not None and scale_inv is not None:
            codes, scales = reference.quantize(source, spec)
            scales = reference.swizzle(scales) if spec.swizzled else scales
            data.copy_(codes)
            scale_inv[:, : scales.shape[1]].copy_(scales.view(scale_inv.dtype))


def _write_tensor_scaled(matrix: Tensor, spec: Spec, may_be_unset: bool, out: Outputs, scale: Tensor | None) -> None:
    if scale is None or may_be_unset:
        fallback, _ = reference.scales_from_amax(reference.block_amax(matrix, TENSOR), spec)
    else:
        fallback = torch.ones_like(scale)
    scale = fallback if scale is None else reference.chosen_scale(scale, fallback).reshape(1)
    codes, scale_inv = reference.quantize(matrix, spec, scale)
    for target, source in ((out.data, codes), (out.data_t, codes.T), (out.scale_inv, scale_inv), (out.scale, scale)):
        if target is not None:
            target.copy_(source)
