"""Peaks: for each segment of a matrix's rows, a magnitude that none of its values exceeds. NaN says nothing.

A GEMM finds them as it writes its result. They show where an amax cannot lie, so a measuring pass need not look there.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from te_norms.runtime.shapes import round_up
from te_norms.runtime.steps import from_torch

SEGMENT = 128  # the width of the GEMM's tile
UNKNOWN_BITS = 0x7FFF  # NaN in both 16-bit formats


class WithPeaks(NamedTuple):
    values: Tensor
    peaks: Tensor | None = None  # in the dtype of the values


def peaks_shape(rows: int, cols: int) -> tuple[int, int]:
    """A tile's peaks are neighbours. The rows are padded as the GEMM's are."""
    return cols // SEGMENT, round_up(rows, 16)


def peaks_of(matrix: Tensor) -> Tensor:
    """The PyTorch twin of what the GEMM writes, without the padding."""
    return matrix.unflatten(1, (-1, SEGMENT)).abs().amax(2).T


def _nans(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


def unknown_peaks(matrix: Tensor) -> Tensor:
    shape = peaks_shape(*matrix.shape)
    return from_torch(shape, matrix.dtype, _nans, shape, matrix.dtype, matrix.device)
