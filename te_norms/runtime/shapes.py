"""Size arithmetic, and the view of any tensor as a matrix of rows."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_norms.runtime.internals import is_zero_tensor
from te_norms.runtime.sizes import derived
from te_norms.runtime.stand_in import StandIn, packed_strides, view_of
from te_norms.runtime.steps import from_torch

RANK_PADDING = 8  # of a low-rank product: the bulk copy engine needs rows of a multiple of 16 bytes


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def row_count(x: Tensor) -> int:
    return x.numel() // x.shape[-1]


def as_matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


def _row_stride(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The distance from each row to the next; -1 if that varies, or if a row has gaps."""
    leading = [(size, stride) for size, stride in zip(shape[:-1], strides, strict=False) if size > 1]
    even = all(outer[1] == size * stride for outer, (size, stride) in itertools.pairwise(leading))
    if not even or (strides[-1] != 1 and shape[-1] > 1):
        return -1
    return leading[-1][1] if leading else shape[-1]


def has_even_rows(x: Tensor) -> bool:
    return _row_stride(x.shape, x.stride()) >= 0


def with_own_memory(x: Any) -> Any:
    """`x` with its values at its address, which is all that a kernel sees."""
    if not isinstance(x, Tensor):  # `None`, or a recording's stand-in
        return x
    if type(x).__name__ == "AsyncCollectiveTensor":
        x = x.trigger_wait()  # type: ignore[attr-defined]
    if type(x).__name__ == "FP8Weight":
        return x.dequantize()
    if is_zero_tensor(x):  # the gradient of `sgn`, for one
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    return x.resolve_neg()


def strided_rows(x: Tensor | None) -> tuple[Tensor | None, int]:
    """`x` as a kernel reads it: unit stride along each row, and the distance between rows. Copies only if it must."""
    if x is None:
        return None, 0
    x = with_own_memory(x)
    if not x.is_contiguous():
        if (stride := derived(_row_stride, x.shape, x.stride())) >= 0:
            return x, stride
        x = x.contiguous()
    return x, x.shape[-1]


def packed(x: Tensor | None) -> Tensor | None:
    return None if x is None else with_own_memory(x).contiguous()


def aligned(x: Tensor) -> Tensor:
    """Packed, and at a multiple of 16 bytes, which a part of a flat buffer need not be."""
    x = with_own_memory(x).contiguous()
    return from_torch(x.shape, x.dtype, Tensor.clone, x) if x.data_ptr() % 16 else x


def reshaped(fresh: Tensor, shape: Sequence[int]) -> Tensor:
    """A packed tensor under another shape, fit to be returned from a Function, which forbids changes to a view."""
    if isinstance(fresh, StandIn):
        if fresh.dim() == len(shape) and fresh.shape == (*shape,):
            return fresh
        view = view_of(fresh, fresh.dtype, 0, (*shape,), packed_strides(shape))
        if fresh is fresh.storage.tensor and fresh.storage.origin == "empty" and not fresh.storage.needs_tensor:
            fresh.storage.tensor = view  # the replay then allocates this shape, and builds no view
        return view
    return fresh.view(shape).detach()


def first_rows(matrix: Tensor, rows: int) -> Tensor:
    if isinstance(matrix, StandIn):
        return view_of(matrix, matrix.dtype, 0, (rows, matrix.shape[1]), matrix.stride())
    return matrix[:rows]
