"""Adds up the partial column sums of a kernel's programs in a fixed order, so that results repeat bit for bit."""

import triton
import triton.language as tl
from torch import Tensor

from te_norms.runtime.launch import Launch
from te_norms.runtime.shapes import ceil_div

_BLOCK_ROWS, _BLOCK_COLS = 256, 16


@triton.jit
def sum_partials_kernel(
    partials: tl.tensor, totals: tl.tuple, count: tl.tensor, cols: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> None:
    blocks = tl.cdiv(cols, COLS)
    which = tl.program_id(0) // blocks
    col = tl.program_id(0) % blocks * COLS + tl.arange(0, COLS)
    total = tl.zeros((ROWS, COLS), tl.float32)
    for first in range(0, count, ROWS):
        row = first + tl.arange(0, ROWS)
        offset = (which.to(tl.int64) * count + row)[:, None] * cols + col[None, :]
        total += tl.load(partials + offset, (row < count)[:, None] & (col < cols)[None, :], other=0.0)
    column_totals = tl.sum(total, 0)
    for i in tl.static_range(len(totals)):
        tl.store(totals[i] + col, column_totals, (col < cols) & (which == i))


_SUM = Launch(sum_partials_kernel, (_BLOCK_ROWS, _BLOCK_COLS), 4)


def sum_partials(partials: Tensor, totals: tuple[Tensor, ...]) -> None:
    """Sets `totals[i]` to `partials[i].sum(0)`, for contiguous fp32 `partials` of shape (len(totals), count, cols)."""
    _, count, cols = partials.shape
    _SUM(len(totals) * ceil_div(cols, _BLOCK_COLS), partials.device, (partials, totals, count, cols))
