"""Adds up the partial column sums of a kernel's programs in a fixed order, so that results repeat bit for bit."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from te_norms.runtime.launch import Launch
from te_norms.runtime.shapes import ceil_div
from te_norms.runtime.steps import submit

_TILE_ROWS, _TILE_COLS = 256, 16


class Sum(NamedTuple):
    partials: Tensor
    totals: tuple[Tensor, ...]
    cols: int


@triton.jit
def sum_strip(index: tl.tensor, job: tl.tuple, count: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    """Sums strip `index` of a job, if it has so many. Returns the number of its strips."""
    strips = tl.cdiv(job.cols, COLS)
    if (index >= 0) & (index < strips * len(job.totals)):
        which = index // strips
        col = index % strips * COLS + tl.arange(0, COLS)
        total = tl.zeros((ROWS, COLS), tl.float32)
        for first in range(0, count, ROWS):
            row = first + tl.arange(0, ROWS)
            offset = (which.to(tl.int64) * count + row)[:, None] * job.cols + col[None, :]
            total += tl.load(job.partials + offset, (row < count)[:, None] & (col < job.cols)[None, :], other=0.0)
        column_totals = tl.sum(total, 0)
        for i in tl.static_range(len(job.totals)):
            tl.store(job.totals[i] + col, column_totals, (col < job.cols) & (which == i))
    return strips * len(job.totals)


@triton.jit(do_not_specialize=["counts"])
def sum_partials_kernel(jobs: tl.tuple, counts: tl.tuple, ROWS: tl.constexpr, COLS: tl.constexpr) -> None:
    index = tl.program_id(0)
    for i in tl.static_range(len(counts)):
        index -= sum_strip(index, jobs[i], counts[i], ROWS, COLS)


_SUM = Launch(sum_partials_kernel, (_TILE_ROWS, _TILE_COLS), 4)


def _launch(jobs: list[Sum]) -> None:
    programs = sum(len(job.totals) * ceil_div(job.cols, _TILE_COLS) for job in jobs)
    _SUM(programs, jobs[0].partials.device, (tuple(jobs), tuple(job.partials.shape[1] for job in jobs)))


def sum_partials(partials: Tensor, totals: tuple[Tensor, ...]) -> None:
    """Sets `totals[i]` to `partials[i].sum(0)`, for contiguous fp32 `partials` of shape (len(totals), count, cols)."""
    submit("sums", _launch, Sum(partials, totals, partials.shape[2]))
