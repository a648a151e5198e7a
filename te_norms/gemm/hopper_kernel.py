"""An FP8 GEMM for Hopper, in Gluon.

A program stays on its multiprocessor and takes 256x128 tiles one after another. One warp copies operands into a ring
in shared memory, 128 of the depth at a time. Two warpgroups multiply 128 rows each, in halves of 64: while one adds a
half's product to its fp32 totals, the tensor cores work for the other.

`MODE.scaling` is "tensor" or "row", whose scales are applied at the end; or "squares" or "strips", where `a` has 1x128
scales and `b` has 128x128 or 1x128 ones. 1x128 scales travel through the ring with their data.
`MODE.grouping` only changes `hopper_schedule`, and cuts each store off at its group's last row.
A low-rank term takes further stages: its 16-bit factors fill the same buffers, and add to the scaled totals.
With `MODE.peaks`, the largest magnitude in each row of each tile is written too.
With `MODE.ending`, the result is not stored, and goes on through `hopper_activation`.
"""

from te_norms.gemm.hopper_activation import Work, through_activation
from te_norms.gemm.hopper_ring import ONE_EACH, STAGES, WIDE_STEP, Cursor, Operands, Ring, announced, copy_in
from te_norms.gemm.hopper_schedule import COLS, ROWS, TILE_FIELDS, Schedule, Tile, line_starts, steps_of
from te_norms.gemm.hopper_store import Epilogue, store_half, store_peaks
from te_norms.gemm.hopper_sums import (
    ACROSS,
    DOWN,
    HALF,
    add_low_rank,
    begin_turns,
    end_turns,
    finish,
    pass_tile,
    sum_in_fp32,
    sum_in_tensor_cores,
)
from te_norms.runtime.gluon import condition, gl, hopper, jit, mbarrier, reinterpreted, tma


@jit
def _load_line(pointer: gl.tensor, size: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    index = gl.arange(0, HALF if LAYOUT == DOWN else COLS, LAYOUT)
    return gl.load(pointer + index, index < size, other=0.0)


@jit
def _multiply_tile(
    epilogue: Epilogue, ring: Ring, at: Cursor, schedule: Schedule, tile: Tile, MODE: gl.constexpr, ROW: gl.constexpr
) -> Cursor:
    steps, has_scales = steps_of(tile, MODE), tile.steps > 0  # no cast has written those of a group without rows
    # These loads arrive during the products. Nothing may use them sooner, and they must take few registers.
    if MODE.scaling == "tensor":
        a_scale, b_scale = gl.load(epilogue.a_scale + tile.group), gl.load(epilogue.b_scale + tile.group)
    elif MODE.scaling == "row":
        a_start, b_start = line_starts(schedule, tile, MODE)
        height, width = gl.where(has_scales, tile.height, 0), gl.where(has_scales, schedule.cols - tile.col, 0)
        b_scale = _load_line(epilogue.b_scale + b_start, width, ONE_EACH)
        upper_scale = _load_line(epilogue.a_scale + a_start + ROW, height - ROW, DOWN)
        lower_scale = _load_line(epilogue.a_scale + a_start + ROW + HALF, height - ROW - HALF, DOWN)
    bias = 0.0
    if MODE.bias:
        bias = _load_line(epilogue.bias + tile.group * schedule.cols + tile.col, schedule.cols - tile.col, ONE_EACH)
    if MODE.fast_accumulation:
        upper, unfinished, at = sum_in_tensor_cores(ring, at, steps, ROW)
    else:
        squares = epilogue.b_scale + tile.b_row // COLS * (gl.cdiv(steps, 4) * 4)
        upper, unfinished, at = sum_in_fp32(ring, at, steps, squares, schedule.cols < 0, MODE, ROW)

    if MODE.scaling == "tensor":
        scale = gl.where(has_scales, a_scale * b_scale, 0)
        upper *= scale
    elif MODE.scaling == "row":
        across = gl.convert_layout(b_scale, ACROSS)[None, :]
        upper = upper * upper_scale[:, None] * across
    if MODE.ending is not None:
        upper = upper.to(epilogue.out.dtype)
    elif not MODE.low_rank:
        upper = store_half(epilogue, upper, bias, tile, MODE, ROW)
    lower, at = finish(ring, at, unfinished, MODE, ROW)
    if MODE.scaling == "tensor":
        lower *= scale
    elif MODE.scaling == "row":
        lower = lower * lower_scale[:, None] * across
    if MODE.low_rank:
        upper, lower, at = add_low_rank(ring, at, epilogue.rank, upper, lower, ROW)
        upper = store_half(epilogue, upper, bias, tile, MODE, ROW)
    if MODE.ending is not None:
        work = Work(ring, schedule, tile.row + ROW, tile.col, epilogue.targets[0], epilogue.targets[1])
        at = through_activation(work, at, (upper, lower.to(upper.dtype)), MODE.ending, ROW)
    else:
        lower = store_half(epilogue, lower, bias, tile, MODE, ROW + HALF)
    if MODE.peaks:  # last, as the fence before a copy would wait for these stores
        rows = schedule.rows if MODE.grouping == "none" else gl.cdiv(epilogue.out.shape[0] - 1, 16) * 16
        peaks = epilogue.peaks + (tile.col // COLS).to(gl.int64) * rows + tile.row + ROW
        store_peaks(peaks, upper, tile.height - ROW)
        store_peaks(peaks + HALF, lower, tile.height - ROW - HALF)
    return at


@jit
def _multiply(epilogue: Epilogue, ring: Ring, schedule: Schedule, MODE: gl.constexpr, ROW: gl.constexpr) -> None:
    """One warpgroup's 128 rows of each tile, from `ROW` on. A group may end before them."""
    at = Cursor(gl.to_tensor(0), gl.to_tensor(0))
    begin_turns(MODE, ROW)
    tile = announced(ring, at, schedule, MODE)
    # Strips and endings leave no register for the addresses that the compiler would work out before the loop.
    while condition(tile.row >= 0, disable_licm=MODE.scaling == "strips" or MODE.ending is not None):
        if MODE.grouping == "none" or ROW == 0 or tile.height > ROW:
            at = _multiply_tile(epilogue, ring, at, schedule, tile, MODE, ROW)
        else:
            at = pass_tile(ring, at, steps_of(tile, MODE), MODE, ROW)
        tile = announced(ring, at, schedule, MODE)
    end_turns(MODE, ROW)
    tma.store_wait(0)


@jit
def _buffers_for(source: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.tensor:
    SHAPE: gl.constexpr = source.block_type.shape
    if len(SHAPE) == 1:
        return gl.allocate_shared_memory(source.dtype, (COUNT, SHAPE[0]), source.layout)
    elif len(SHAPE) == 2:
        return gl.allocate_shared_memory(source.dtype, (COUNT, SHAPE[0], SHAPE[1]), source.layout)
    else:
        return gl.allocate_shared_memory(source.dtype, (COUNT, SHAPE[0], SHAPE[1], SHAPE[2]), source.layout)


@jit
def hopper_gemm_kernel(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    a_strips: tma.tensor_descriptor,
    b_strips: tma.tensor_descriptor,
    left: tma.tensor_descriptor,
    right: tma.tensor_descriptor,
    a_scale: gl.tensor,
    b_scale: gl.tensor,
    bias: gl.tensor,
    peaks: gl.tensor,
    counter: gl.tensor,
    rows: gl.tensor,
    cols: gl.tensor,
    depth: gl.tensor,
    table: gl.tensor,
    targets: gl.tuple,
    MODE: gl.constexpr,
) -> None:
    """The sizes of a matrix are multiples of 16."""
    strips = a if a_strips is None else a_strips, b if b_strips is None else b_strips
    sources = Operands(a, b, strips[0], strips[1], a if left is None else left, b if right is None else right)
    a_buffers, b_buffers = _buffers_for(a, STAGES), _buffers_for(b, STAGES)
    buffers = Operands(
        a_buffers,
        b_buffers,
        a_buffers if a_strips is None else _buffers_for(a_strips, STAGES * ROWS // a_strips.block_type.shape[0]),
        b_buffers if b_strips is None else _buffers_for(b_strips, STAGES),
        a_buffers if left is None else reinterpreted(a_buffers, left, (STAGES, ROWS, WIDE_STEP)),
        b_buffers if right is None else reinterpreted(b_buffers, right, (STAGES, COLS, WIDE_STEP)),
    )
    staging = buffers.left if out is None else _buffers_for(out, 2)
    ring = Ring(
        buffers,
        gl.allocate_shared_memory(gl.int32, (STAGES * TILE_FIELDS, 1), gl.SwizzledSharedLayout(1, 1, 1, [0])),
        gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.full.index(stage), 1)
        mbarrier.init(ring.empty.index(stage), 2)
    hopper.fence_async_shared()

    schedule, rank = Schedule(rows, cols, depth, counter, table), depth if left is None else left.shape[1]
    result = left if out is None else out
    first = Epilogue(result, staging.index(0), a_scale, b_scale, bias, peaks, rank, targets)
    second = Epilogue(result, staging.index(1), a_scale, b_scale, bias, peaks, rank, targets)
    gl.warp_specialize(
        [
            (_multiply, (first, ring, schedule, MODE, 0)),
            (_multiply, (second, ring, schedule, MODE, 2 * HALF)),
            (copy_in, (sources, ring, schedule, MODE)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )
