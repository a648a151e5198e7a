"""The tile skeleton for stacks. A program finds its matrix, and then works as on a lone one, with a `Shift`.

A scale that spans a group needs a measuring pass. A *phased* launch holds both passes: its programs measure one group
while others cast an earlier one, which L2 still holds. A program waits only for programs that come before it.
"""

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
from te_norms.quantization.slots import Slot
from te_norms.quantization.store import padded, program_index
from te_norms.quantization.tiles import TilePass, TilePlan, tiles_across
from te_norms.runtime.launch import Launch
from te_norms.runtime.reduce import Sum, sum_strip
from te_norms.runtime.shapes import ceil_div, round_up
from te_norms.runtime.steps import empty, zeros

SLAB = tl.constexpr(layout.SLAB)
BOUND_FIELDS, SLAB_FIELDS = tl.constexpr(layout.BOUND_FIELDS), tl.constexpr(layout.SLAB_FIELDS)
PHASE_FIELDS = tl.constexpr(layout.PHASE_FIELDS)
_LAG_ELEMENTS = 2**21  # as `groups.LAG`, for a stack of weights
_PROGRESS_STEP = 32  # a cache line for each group's count
LAG_ELEMENTS, PROGRESS_STEP = tl.constexpr(_LAG_ELEMENTS), tl.constexpr(_PROGRESS_STEP)
_SUM_ROWS, _SUM_COLS = 32, 128


class Part(NamedTuple):
    """The matrix that a program works on."""

    program: Any  # counted from the matrix's first
    matrix: Any
    group: Any
    first_row: Any  # among the packed rows of high precision
    rows: Any
    height: Any  # its rows with their padding
    awaited: Any  # in a phased launch, the programs that measure its group; 0 if it is one of them


class StackSink(NamedTuple):
    sink: Sink
    scale_step: int  # 1 if the given scale has an entry for each group, and 0 if they share one


@triton.jit
def _programs_for(height: tl.tensor, cols: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return height // TILE.rows * tiles_across(cols, TILE) * (2 * TILE.strips if TILE.strips and not TILE.in_turn else 1)


@triton.jit
def locate_slab(table: tl.tensor, cols: tl.tensor, FORMAT: tl.constexpr, TILE: tl.constexpr) -> Part:
    """`table` is what `slab_table` gives."""
    index, programs = program_index(FORMAT), _programs_for(SLAB, cols, TILE)
    entry = table + index // programs * (PHASE_FIELDS if FORMAT.phased else SLAB_FIELDS)
    first_row, rows, group = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2).to(tl.int64)
    slab = tl.load(entry + 3) if FORMAT.phased else index // programs
    awaited = tl.load(entry + 4) * programs if FORMAT.phased else 0
    return Part(index % programs, slab.to(tl.int64), group, first_row, rows, SLAB, awaited)


@triton.jit
def locate_matrix(count: tl.tensor, rows: tl.tensor, cols: tl.tensor, FORMAT: tl.constexpr, TILE: tl.constexpr) -> Part:
    """In a stack of `count`, one for each group. Phased programs take turns, and those at the ends get no rows."""
    index, height, awaited = program_index(FORMAT), padded(rows, SLAB), 0
    programs = _programs_for(height, cols, TILE)
    if FORMAT.phased:
        awaited = index % 2 * programs
        index = index // 2 - index % 2 * (programs + LAG_ELEMENTS // (TILE.rows * TILE.cols))
    group, inside = (index // programs).to(tl.int64), (index >= 0) & (index < count * programs)
    return Part(index % programs, group, group, group * rows, tl.where(inside, rows, 0), height, awaited)


def matrix_programs(each: TilePass, phased: bool, count: int, rows: int, cols: int) -> int:
    """The size of the launch that `locate_matrix` expects."""
    programs = each.programs(round_up(rows, layout.SLAB), cols)
    lag = programs + _LAG_ELEMENTS // (each.grid.rows * each.grid.cols)
    return 2 * (count * programs + lag) if phased else count * programs


def slab_table(plan: TilePlan, groups: Groups) -> Tensor:
    return groups.phases if plan.phased else groups.slabs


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
    codes, progress = part.matrix * part.height * width, part.group * PROGRESS_STEP
    return Shift(part.first_row, codes, scales, scales_t, part.group, given, sums, progress, part.awaited)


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
    plan: TilePlan, result: int, out: Outputs, cols: int, slot: Slot, groups: int, matrices: int, device: torch.device
) -> StackSink:
    """For result number `result` of the plan's kernel. The first one's sink counts the progress for all."""
    partials = None
    if out.column_sums is not None:
        partials = empty((matrices * (layout.SLAB // plan.rows_per_sum), cols), torch.float32, device)
    sink = make_sink(plan.formats[result], plan.measures[result], out, cols, *slot, partials, device)
    if plan.phased and result == 0:
        sink = sink._replace(progress=zeros(groups * _PROGRESS_STEP, device))
    return StackSink(sink, 1 if slot.scale is not None and slot.scale.shape[0] > 1 else 0)


def slab_sink(
    plan: TilePlan, result: int, out: Outputs, cols: int, slot: Slot, groups: Groups, measured: Tensor | None = None
) -> StackSink:
    counts = groups.bounds.shape[0], groups.slabs.shape[0]
    stack = stack_sink(plan, result, out, cols, slot, *counts, groups.slabs.device)
    return stack if measured is None else stack._replace(sink=stack.sink._replace(measured=measured))


def run_on_slabs(
    plan: TilePlan, groups: Groups, cols: int, arguments: tuple[Any, ...], sink: Sink, out: Outputs
) -> None:
    """Launches programs for `cols` columns of every slab, and finishes the column sums of `out`."""
    device = groups.slabs.device
    plan.launch(slab_table(plan, groups).shape[0] * layout.SLAB, cols, device, arguments)
    if out.column_sums is not None:
        count, width = out.column_sums.shape
        arguments = sink.partial_sums, groups.bounds, out.column_sums, width
        _sum_by_group(plan.rows_per_sum)(count * ceil_div(width, _SUM_COLS), device, arguments)
