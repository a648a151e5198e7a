"""The tile skeleton for stacks. A program finds its matrix, and then works as on a lone one, with a `Shift`."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from te_norms.quantization import groups as layout
from te_norms.quantization.groups import Groups
from te_norms.quantization.outputs import Outputs
from te_norms.quantization.sink import Shift, Sink, make_sink
from te_norms.quantization.store import padded
from te_norms.quantization.tiles import TilePlan, tiles_across
from te_norms.runtime.launch import Launch
from te_norms.runtime.reduce import Sum, sum_strip
from te_norms.runtime.shapes import ceil_div
from te_norms.runtime.steps import empty

SLAB = tl.constexpr(layout.SLAB)
BOUND_FIELDS, SLAB_FIELDS = tl.constexpr(layout.BOUND_FIELDS), tl.constexpr(layout.SLAB_FIELDS)
_SUM_ROWS, _SUM_COLS = 32, 128


class Part(NamedTuple):
    """The matrix that a program works on."""

    program: Any  # counted from the matrix's first
    matrix: Any
    group: Any
    first_row: Any  # among the packed rows of high precision
    rows: Any
    height: Any  # its rows with their padding


class StackSink(NamedTuple):
    sink: Sink
    scale_step: int  # 1 if the given scale has an entry for each group, and 0 if they share one


@triton.jit
def _programs_for(height: tl.tensor, cols: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return height // TILE.rows * tiles_across(cols, TILE) * (2 * TILE.strips if TILE.strips else 1)


@triton.jit
def locate_slab(index: tl.tensor, slabs: tl.tensor, cols: tl.tensor, TILE: tl.constexpr) -> Part:
    programs = _programs_for(SLAB, cols, TILE)
    slab = index // programs
    entry = slabs + slab * SLAB_FIELDS
    first_row, rows, group = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    return Part(index % programs, slab.to(tl.int64), group.to(tl.int64), first_row.to(tl.int64), rows, SLAB)


@triton.jit
def locate_matrix(index: tl.tensor, rows: tl.tensor, cols: tl.tensor, TILE: tl.constexpr) -> Part:
    """In a stack that has one for each group."""
    height = padded(rows, SLAB)
    programs = _programs_for(height, cols, TILE)
    group = (index // programs).to(tl.int64)
    return Part(index % programs, group, group, group * rows, rows, height)


@triton.jit
def _block_scale_count(rows: tl.tensor, cols: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    across = cols // FORMAT.block_cols
    return rows // FORMAT.block_rows * (padded(across, 4) if FORMAT.scale_layout == "padded_rows" else across)


@triton.jit
def shift_of(part: Part, stack: tl.tuple, cols: tl.tensor, FORMAT: tl.constexpr, TILE: tl.constexpr) -> Shift:
    width = padded(cols, SLAB)
    if FORMAT.block_rows == 0:
        scales, scales_t = part.group, part.group
    elif FORMAT.block_cols == 0:
        scales, scales_t = part.matrix * part.height, part.group * width
    else:
        scales = part.matrix * _block_scale_count(part.height, width, FORMAT)
        scales_t = part.matrix * _block_scale_count(width, part.height, FORMAT)
    given, sums = part.group * stack.scale_step, part.matrix * (SLAB // TILE.rows) * cols
    return Shift(part.first_row, part.matrix * part.height * width, scales, scales_t, part.group, given, sums)


@triton.jit
def sum_by_group_kernel(
    partials: tl.tensor,
    bounds: tl.tensor,
    totals: tl.tensor,
    cols: tl.tensor,
    ROWS_PER_SUM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    strips = tl.cdiv(cols, COLS)
    group = (tl.program_id(0) // strips).to(tl.int64)
    rows, first_slab = tl.load(bounds + group * BOUND_FIELDS + 1), tl.load(bounds + group * BOUND_FIELDS + 2)
    job = Sum(partials + first_slab.to(tl.int64) * (SLAB // ROWS_PER_SUM) * cols, (totals + group * cols,), cols)
    sum_strip(tl.program_id(0) % strips, job, tl.cdiv(rows, ROWS_PER_SUM), ROWS, COLS)


@functools.cache
def _sum_by_group(rows_per_sum: int) -> Launch:
    return Launch(sum_by_group_kernel, (rows_per_sum, _SUM_ROWS, _SUM_COLS), 4)


def stack_sink(
    plan: TilePlan, result: int, out: Outputs, cols: int, scale: Tensor | None, amax: Tensor | None, stack: Any
) -> StackSink:
    """For result number `result` of the plan's kernel. `stack` is a tensor with an entry for each matrix."""
    partials = None
    if out.column_sums is not None:
        partials = empty((stack.shape[0] * (layout.SLAB // plan.rows_per_sum), cols), torch.float32, stack.device)
    sink = make_sink(plan.formats[result], plan.measures[result], out, cols, scale, amax, partials, stack.device)
    return StackSink(sink, 1 if scale is not None and scale.shape[0] > 1 else 0)


def run_on_slabs(
    plan: TilePlan, groups: Groups, cols: int, arguments: tuple[Any, ...], sink: Sink, out: Outputs
) -> None:
    """Launches programs for `cols` columns of every slab, and finishes the column sums of `out`."""
    device = groups.slabs.device
    plan.launch(groups.slabs.shape[0] * layout.SLAB, cols, device, arguments)
    if out.column_sums is not None:
        count, width = out.column_sums.shape
        arguments = sink.partial_sums, groups.bounds, out.column_sums, width
        _sum_by_group(plan.rows_per_sum)(count * ceil_div(width, _SUM_COLS), device, arguments)
