"""The adapter kernels. Each reads a wide matrix once, so bandwidth bounds them, and none splits a sum over programs.

A launch has a job for each adapter. Jobs that read one tile of a matrix are neighbours, and so share it through L2.
Ranks beyond `TILE.ranks` are taken in further chunks.
"""

import triton
import triton.language as tl

from te_norms.adapters import types
from te_norms.quantization.codec import INTERPRETED
from te_norms.runtime import shapes

FIRST, SECOND = map(tl.constexpr, types.MULTIPLIERS)
COLUMN_STEP, DRAW_BITS = tl.constexpr(types.COLUMN_STEP), tl.constexpr(types.DRAW_BITS)
RANK_PADDING = tl.constexpr(shapes.RANK_PADDING)


@triton.jit
def _mixed(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * FIRST
    return (bits ^ (bits >> 16)) * SECOND


@triton.jit
def _dropped(values: tl.tensor, seed: tl.tensor, job: tl.tuple, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    if seed is not None:
        keys = _mixed(_mixed((tl.load(seed) + job.number).to(tl.uint32)) + row.to(tl.uint32))
        draws = _mixed(keys[:, None] + col.to(tl.uint32)[None, :] * COLUMN_STEP) >> (32 - DRAW_BITS)
        values = tl.where(draws.to(tl.int32) >= job.threshold, values, tl.zeros_like(values))
    return values


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    b = b.to(a.dtype)
    if INTERPRETED:  # it cannot multiply bf16
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def _in_steps(size: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Tells the compiler what divides a rank or a slot. It only knows of multiples of 16."""
    return size // STEP * STEP


@triton.jit
def _load_factor(
    job: tl.tuple, line: tl.tensor, own: tl.tensor, IS_DOWN: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """These lines of `up`, or of `down.T`, at the ranks `own`."""
    rank = _in_steps(job.rank, TILE.rank_step)
    if IS_DOWN:
        mask = (line < job.inputs)[:, None] & (own < rank)[None, :]
        return tl.load(job.down + line[:, None] + own.to(tl.int64)[None, :] * job.inputs, mask, other=0.0)
    else:
        mask = ((line >= 0) & (line < job.outputs))[:, None] & (own < rank)[None, :]
        return tl.load(job.up + line.to(tl.int64)[:, None] * rank + own[None, :], mask, other=0.0)


@triton.jit
def _in_slot(thin: tl.tuple, job: tl.tuple, row: tl.tensor, own: tl.tensor) -> tl.tuple:
    """The pointers and the mask for a job's part of a thin matrix, with the slot's padding."""
    pointer, rows, width = thin
    offset = row.to(tl.int64)[:, None] * _in_steps(width, RANK_PADDING) + _in_steps(job.slot, RANK_PADDING)
    mask = (row < rows)[:, None] & (own < _in_steps(job.rank + (RANK_PADDING - 1), RANK_PADDING))[None, :]
    return pointer + offset + own[None, :], mask


@triton.jit
def _first_product(
    wide: tl.tuple,
    seed: tl.tensor,
    left: tl.tuple,
    job: tl.tuple,
    row: tl.tensor,
    own: tl.tensor,
    BACKWARD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    starts = wide[0] + row.to(tl.int64) * wide[1] + (job.first_row if BACKWARD else 0)
    depth = job.outputs if BACKWARD else job.inputs
    total = tl.zeros((TILE.rows, TILE.ranks), tl.float32)
    for first in tl.range(0, depth, TILE.cols, num_stages=TILE.stages):
        col = first + tl.arange(0, TILE.cols)
        values = tl.load(starts[:, None] + col[None, :], (row < left[1])[:, None] & (col < depth)[None, :], other=0.0)
        total = _dot(_dropped(values, seed, job, row, col), _load_factor(job, col, own, not BACKWARD, TILE), total)
    pointers, mask = _in_slot(left, job, row, own)
    tl.store(pointers, total * job.gain, mask)


@triton.jit(do_not_specialize=["rows"])
def adapter_inner_kernel(
    wide: tl.tuple,
    seed: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    rows: tl.tensor,
    right_rows: tl.tensor,
    width: tl.tensor,
    jobs: tl.tuple,
    BACKWARD: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The first programs multiply rows of `wide`, a pointer with its stride. The others copy factors into `right`."""
    program = tl.program_id(0) // len(jobs)
    own, tile = program % TILE.chunks * TILE.ranks + tl.arange(0, TILE.ranks), program // TILE.chunks
    tiles = tl.cdiv(rows, TILE.rows)
    for i in tl.static_range(len(jobs)):
        if tl.program_id(0) % len(jobs) == i:
            if tile < tiles:
                row = tile * TILE.rows + tl.arange(0, TILE.rows)
                _first_product(wide, seed, (left, rows, width), jobs[i], row, own, BACKWARD, TILE)
            elif right is not None:
                line = (tile - tiles) * TILE.cols + tl.arange(0, TILE.cols)
                factor = _load_factor(jobs[i], line if BACKWARD else line - jobs[i].first_row, own, BACKWARD, TILE)
                pointers, mask = _in_slot((right, right_rows, width), jobs[i], line, own)
                tl.store(pointers, factor, mask)


@triton.jit(do_not_specialize=["rows"])
def add_dropped_kernel(
    dx: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    dinner: tl.tensor,
    seed: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    jobs: tl.tuple,
    TILE: tl.constexpr,
) -> None:
    cols = jobs[0].inputs
    across = tl.cdiv(cols, TILE.cols)
    row = tl.program_id(0) // across * TILE.rows + tl.arange(0, TILE.rows)
    col = tl.program_id(0) % across * TILE.cols + tl.arange(0, TILE.cols)
    mask = (row < rows)[:, None] & (col < cols)[None, :]
    values = tl.load(dx + row.to(tl.int64)[:, None] * stride + col[None, :], mask, other=0.0)
    total = tl.zeros((TILE.rows, TILE.cols), tl.float32)
    for i in tl.static_range(len(jobs)):
        product = tl.zeros((TILE.rows, TILE.cols), tl.float32)
        for chunk in tl.static_range(TILE.chunks):
            own = chunk * TILE.ranks + tl.arange(0, TILE.ranks)
            pointers, inside = _in_slot((dinner, rows, width), jobs[i], row, own)
            down = tl.trans(_load_factor(jobs[i], col, own, True, TILE))
            product = _dot(tl.load(pointers, inside, other=0.0), down, product)
        total += _dropped(product, seed, jobs[i], row, col)
    tl.store(out + row.to(tl.int64)[:, None] * cols + col[None, :], total + values.to(tl.float32), mask)


@triton.jit
def _sum_over_rows(program: tl.tensor, job: tl.tuple, rows: tl.tensor, TILE: tl.constexpr) -> None:
    own = program % TILE.chunks * TILE.ranks + tl.arange(0, TILE.ranks)
    col = program // TILE.chunks * TILE.cols + tl.arange(0, TILE.cols)
    total = tl.zeros((TILE.cols, TILE.ranks), tl.float32)
    for first in tl.range(0, rows, TILE.rows, num_stages=TILE.stages):
        row = first + tl.arange(0, TILE.rows)
        offset = row.to(tl.int64)[:, None] * job.stride + (job.first_col + col)[None, :]
        values = tl.load(job.wide + offset, (row < rows)[:, None] & (col < job.cols)[None, :], other=0.0)
        pointers, mask = _in_slot((job.thin, rows, job.width), job, row, own)
        total = _dot(tl.trans(_dropped(values, job.seed, job, row, col)), tl.load(pointers, mask, other=0.0), total)
    offset = col.to(tl.int64)[:, None] * job.col_stride + own.to(tl.int64)[None, :] * job.rank_stride
    tl.store(job.out + offset, total, (col < job.cols)[:, None] & (own < job.rank)[None, :])


@triton.jit(do_not_specialize=["rows"])
def factor_gradients_kernel(jobs: tl.tuple, rows: tl.tuple, TILE: tl.constexpr) -> None:
    """Each job is `wide.T @ thin`, for some columns of each. The programs take the tiles of one after another."""
    program = tl.program_id(0)
    for i in tl.static_range(len(rows)):
        programs = tl.cdiv(jobs[i].cols, TILE.cols) * TILE.chunks
        if (program >= 0) & (program < programs):
            _sum_over_rows(program, jobs[i], rows[i], TILE)
        program -= programs
