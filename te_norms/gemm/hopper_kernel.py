"""An FP8 GEMM for Hopper, in Gluon.

A program stays on its multiprocessor and takes 256x128 tiles one after another. One warp copies operands into a ring
in shared memory, 128 of the depth at a time. Two warpgroups multiply 128 rows each, in halves of 64: while one adds a
half's product to its fp32 totals, the tensor cores work for the other.

`MODE.scaling` is "tensor" or "row", whose scales are applied at the end; or "squares" or "strips", where `a` has 1x128
scales and `b` has 128x128 or 1x128 ones. 1x128 scales travel through the ring with their data.
`MODE.grouping` only changes `hopper_schedule`, and cuts each store off at its group's last row.
A low-rank term takes further stages: its 16-bit factors fill the same buffers, and add to the scaled totals.
"""

from typing import NamedTuple

import triton

from te_norms.gemm import hopper as host
from te_norms.gemm.hopper_peaks import left_and_right, peak_bits, store_peaks
from te_norms.gemm.hopper_schedule import (
    COLS,
    ROWS,
    STEP,
    TILE_FIELDS,
    Schedule,
    Tile,
    data_corners,
    fields_of,
    first_tile,
    has_tile,
    line_starts,
    steps_of,
    strip_starts,
    tile_after,
    tile_at,
    tile_from,
)
from te_norms.runtime.gluon import (
    barrier,
    condition,
    gl,
    hopper,
    jit,
    mbarrier,
    reinterpreted,
    tma,
    tma_load,
    tma_store,
)

HALF, RANK_STEP = gl.constexpr(host.HALF), gl.constexpr(host.RANK_STEP)
STAGES = gl.constexpr(4)
TURN_BARRIERS = gl.constexpr(14)  # and 15: the last two of a program's, since Triton counts its own from 0
HALF_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
LOW_RANK_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
DOWN, ACROSS = gl.constexpr(gl.SliceLayout(1, HALF_LAYOUT.value)), gl.constexpr(gl.SliceLayout(0, HALF_LAYOUT.value))
ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # a column for each thread of a warpgroup


class Operands(NamedTuple):
    """Their descriptors, or their buffers in the ring. The data stands in for scales and factors that are absent."""

    a: gl.tensor
    b: gl.tensor
    a_strips: gl.tensor
    b_strips: gl.tensor
    left: gl.tensor
    right: gl.tensor


class Ring(NamedTuple):
    """Each field has an entry for each stage."""

    buffers: Operands
    tiles: gl.tensor  # the fields of the tile that starts at this stage
    full: gl.tensor  # the barrier on which the copies arrive
    empty: gl.tensor  # and the one on which both warpgroups give the stage back


class Cursor(NamedTuple):
    """A warp's place in the ring."""

    stage: gl.tensor
    phase: gl.tensor  # flips on each lap


class Unfinished(NamedTuple):
    """The lower half of a tile, whose last product is under way while the upper half is stored."""

    total: gl.tensor  # of the other products, unless the tensor cores keep that
    product: gl.tensor
    square: gl.tensor  # its 128x128 scale


class Epilogue(NamedTuple):
    out: tma.tensor_descriptor
    buffer: gl.tensor  # results pass through it on their way out
    a_scale: gl.tensor
    b_scale: gl.tensor
    bias: gl.tensor
    peaks: gl.tensor
    rank: gl.tensor


@jit
def _advance(at: Cursor) -> Cursor:
    wraps = at.stage == STAGES - 1
    return Cursor(gl.where(wraps, 0, at.stage + 1), gl.where(wraps, at.phase ^ 1, at.phase))


@jit
def _announce(ring: Ring, at: Cursor, fields: gl.tuple) -> None:
    """The copying warp has time to work out where a tile lies. The tensor cores would stand idle for that."""
    mbarrier.wait(ring.empty.index(at.stage), at.phase)
    for i in gl.static_range(len(fields)):
        field = gl.full((1,), fields[i], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        ring.tiles.index(at.stage * TILE_FIELDS + i).store(field)


@jit
def _announced(ring: Ring, at: Cursor, schedule: Schedule, MODE: gl.constexpr) -> Tile:
    mbarrier.wait(ring.full.index(at.stage), at.phase)
    fields = ()
    for i in gl.static_range(TILE_FIELDS):
        field = ring.tiles.index(at.stage * TILE_FIELDS + i).load(ONE_EACH)
        fields += (gl.max(field, 0),)
    return tile_from(schedule, fields, MODE)


@jit
def _copy_factors_in(sources: Operands, ring: Ring, at: Cursor, tile: Tile) -> Cursor:
    for start in range(0, sources.left.shape[1], RANK_STEP):
        full = ring.full.index(at.stage)
        mbarrier.wait(ring.empty.index(at.stage), at.phase)
        mbarrier.expect(full, (ROWS + COLS) * STEP)
        tma_load(sources.left, (tile.row, start), full, ring.buffers.left.index(at.stage))
        tma_load(sources.right, (tile.col, start), full, ring.buffers.right.index(at.stage))
        at = _advance(at)
    return at


@jit
def _copy_in(sources: Operands, ring: Ring, schedule: Schedule, MODE: gl.constexpr) -> None:
    """Ends by announcing a tile at row -1, which tells the warpgroups to stop."""
    A_STRIPS: gl.constexpr = MODE.scaling == "squares" or MODE.scaling == "strips"
    B_STRIPS: gl.constexpr = MODE.scaling == "strips"
    STAGE_BYTES: gl.constexpr = ROWS * (STEP + 4 * A_STRIPS) + COLS * (STEP + 4 * B_STRIPS)
    PIECES: gl.constexpr = ring.buffers.a_strips.shape[0] // STAGES  # by rows, each slab has scales of its own
    number, at = first_tile(), Cursor(gl.to_tensor(0), gl.to_tensor(1))
    while has_tile(schedule, number, MODE):
        tile = tile_at(schedule, number, MODE)
        _announce(ring, at, fields_of(tile, MODE))
        for step in range(steps_of(tile, MODE)):
            full = ring.full.index(at.stage)
            mbarrier.wait(ring.empty.index(at.stage), at.phase)
            mbarrier.expect(full, STAGE_BYTES)
            a_corner, b_corner = data_corners(schedule, tile, step, MODE)
            tma_load(sources.a, a_corner, full, ring.buffers.a.index(at.stage))
            tma_load(sources.b, b_corner, full, ring.buffers.b.index(at.stage))
            a_start, b_start = strip_starts(schedule, tile, step, MODE)
            for piece in gl.static_range(PIECES if A_STRIPS else 0):
                buffer = ring.buffers.a_strips.index(at.stage * PIECES + piece)
                tma_load(sources.a_strips, (a_start + piece * schedule.depth,), full, buffer)
            if B_STRIPS:
                tma_load(sources.b_strips, (b_start,), full, ring.buffers.b_strips.index(at.stage))
            at = _advance(at)
        if MODE.low_rank:
            at = _copy_factors_in(sources, ring, at, tile)
        number = tile_after(schedule, number)
    _announce(ring, at, (-1,))
    mbarrier.arrive(ring.full.index(at.stage))


@jit
def _start_product(ring: Ring, at: Cursor, total: gl.tensor, ROW: gl.constexpr, adds: gl.tensor) -> gl.tensor:
    a, b = ring.buffers.a.index(at.stage).slice(ROW, HALF), ring.buffers.b.index(at.stage).permute((1, 0))
    return hopper.warpgroup_mma(a, b, total, use_acc=adds, is_async=True)


@jit
def _start_both(
    ring: Ring, at: Cursor, upper: gl.tensor, lower: gl.tensor, ROW: gl.constexpr, ADDS: gl.constexpr
) -> gl.tuple:
    """Also waits for all products but these two."""
    started = _start_product(ring, at, upper, ROW, ADDS), _start_product(ring, at, lower, ROW + HALF, ADDS)
    return hopper.warpgroup_mma_wait(2, started)


@jit
def _sum_in_tensor_cores(ring: Ring, at: Cursor, steps: gl.tensor, ROW: gl.constexpr) -> gl.tuple:
    zero = gl.zeros((HALF, COLS), gl.float32, HALF_LAYOUT)
    upper, lower = _start_both(ring, at, zero, zero, ROW, False)
    for _ in range(1, steps):
        following = _advance(at)
        mbarrier.wait(ring.full.index(following.stage), following.phase)
        upper, lower = _start_both(ring, following, upper, lower, ROW, True)
        mbarrier.arrive(ring.empty.index(at.stage))
        at = following
    return hopper.warpgroup_mma_wait(1, (upper,)), Unfinished(zero, lower, gl.to_tensor(1.0)), at


@triton.constexpr_function
def _barrier_ptx(action: str, number: int) -> str:
    return f"bar.{action} {number}, 256;"


@jit
def _await_turn(ROW: gl.constexpr) -> None:
    PTX: gl.constexpr = _barrier_ptx("sync", TURN_BARRIERS + ROW // (2 * HALF))
    gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, is_pure=False, pack=1)


@jit
def _end_turn(ROW: gl.constexpr) -> None:
    PTX: gl.constexpr = _barrier_ptx("arrive", TURN_BARRIERS + 1 - ROW // (2 * HALF))
    gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, is_pure=False, pack=1)


@jit
def _start_in_turn(ring: Ring, at: Cursor, total: gl.tensor, ROW: gl.constexpr, adds: gl.tensor) -> gl.tensor:
    """Left alone, the warpgroups fall into step: both multiply at once, and then both add."""
    _await_turn(ROW)
    product = _start_product(ring, at, total, ROW, adds)
    _end_turn(ROW)
    return product


@jit
def _add_scaled(total: gl.tensor, product: gl.tensor, scales: gl.tuple) -> gl.tuple:
    """Waits for `product`. Returns the sum, and the values that are left in the product's registers."""
    product = hopper.warpgroup_mma_wait(0, (product,))
    if len(scales) == 2:
        product *= scales[0]
    total += product * scales[len(scales) - 1] if len(scales) else product
    # The empty instruction stops the compiler from moving the sum past the next product, which takes 64 more registers.
    return gl.inline_asm_elementwise("", "=r,0", [total], gl.float32, is_pure=False, pack=1), product


@jit
def _a_strip(ring: Ring, at: Cursor, ROW: gl.constexpr) -> gl.tensor:
    PIECE: gl.constexpr = ring.buffers.a_strips.shape[1]
    return ring.buffers.a_strips.index(at.stage * (ROWS // PIECE) + ROW // PIECE).slice(ROW % PIECE, HALF).load(DOWN)


@jit
def _b_scale(ring: Ring, at: Cursor, square: gl.tensor, MODE: gl.constexpr) -> gl.tensor:
    return ring.buffers.b_strips.index(at.stage).load(ACROSS) if MODE.scaling == "strips" else square


@jit
def _half_scales(ring: Ring, at: Cursor, b_scale: gl.tensor, MODE: gl.constexpr, ROW: gl.constexpr) -> gl.tuple:
    if MODE.scaling == "squares":
        scales = ((_a_strip(ring, at, ROW) * b_scale)[:, None],)
    elif MODE.scaling == "strips":
        scales = b_scale[None, :], _a_strip(ring, at, ROW)[:, None]
    else:
        scales = ()
    return scales


@jit
def _sum_in_fp32(
    ring: Ring,
    at: Cursor,
    steps: gl.tensor,
    squares: gl.tensor,
    never: gl.tensor,
    MODE: gl.constexpr,
    ROW: gl.constexpr,
) -> gl.tuple:
    """`squares` points at this tile's 128x128 scales, if it has them.

    From the end of one product to the start of its next, a warpgroup has only as long as the other's product takes.
    The additions fill that time, so the ring's barriers and the loop's branch come while a product is under way.

    A product seems to add to the one before, but `never` does. Otherwise ptxas gives it other registers, and spills.
    """
    zero = gl.zeros((HALF, COLS), gl.float32, HALF_LAYOUT)
    product = _start_in_turn(ring, at, zero, ROW, False)
    upper, lower, square = zero, zero, gl.load(squares) if MODE.scaling == "squares" else gl.to_tensor(1.0)
    for step in range(1, steps):
        b_scale, following = _b_scale(ring, at, square, MODE), _advance(at)
        if MODE.scaling == "squares":
            square = gl.load(squares + step)
        upper, spent = _add_scaled(upper, product, _half_scales(ring, at, b_scale, MODE, ROW))
        product = _start_in_turn(ring, at, spent, ROW + HALF, never)
        scales = _half_scales(ring, at, b_scale, MODE, ROW + HALF)
        mbarrier.wait(ring.full.index(following.stage), following.phase)
        lower, spent = _add_scaled(lower, product, scales)
        product = _start_in_turn(ring, following, spent, ROW, never)
        mbarrier.arrive(ring.empty.index(at.stage))
        barrier()  # or Triton puts one just before the next product
        at = following
    upper, spent = _add_scaled(upper, product, _half_scales(ring, at, _b_scale(ring, at, square, MODE), MODE, ROW))
    return upper, Unfinished(lower, _start_in_turn(ring, at, spent, ROW + HALF, never), square), at


@jit
def _finish(ring: Ring, at: Cursor, lower: Unfinished, MODE: gl.constexpr, ROW: gl.constexpr) -> gl.tuple:
    if MODE.fast_accumulation:
        total = hopper.warpgroup_mma_wait(0, (lower.product,))
    else:
        scales = _half_scales(ring, at, _b_scale(ring, at, lower.square, MODE), MODE, ROW + HALF)
        total, _ = _add_scaled(lower.total, lower.product, scales)
    mbarrier.arrive(ring.empty.index(at.stage))
    return total, _advance(at)


@jit
def _add_low_rank(
    ring: Ring, at: Cursor, rank: gl.tensor, upper: gl.tensor, lower: gl.tensor, ROW: gl.constexpr
) -> gl.tuple:
    upper, lower = gl.convert_layout(upper, LOW_RANK_LAYOUT, True), gl.convert_layout(lower, LOW_RANK_LAYOUT, True)
    for _ in range(0, rank, RANK_STEP):
        mbarrier.wait(ring.full.index(at.stage), at.phase)
        left, right = ring.buffers.left.index(at.stage), ring.buffers.right.index(at.stage).permute((1, 0))
        first = hopper.warpgroup_mma(left.slice(ROW, HALF), right, upper, is_async=True)
        second = hopper.warpgroup_mma(left.slice(ROW + HALF, HALF), right, lower, is_async=True)
        upper, lower = hopper.warpgroup_mma_wait(0, (first, second))
        mbarrier.arrive(ring.empty.index(at.stage))
        at = _advance(at)
    return gl.convert_layout(upper, HALF_LAYOUT, True), gl.convert_layout(lower, HALF_LAYOUT, True), at


@jit
def _copy_out(epilogue: Epilogue, values: gl.tensor, corner: gl.tuple, col: gl.tensor) -> None:
    WIDTH: gl.constexpr = values.shape[1]
    BOX: gl.constexpr = epilogue.buffer.shape[len(corner)]
    if WIDTH > BOX:
        left, right = left_and_right(values)
        _copy_out(epilogue, left, corner, col)
        _copy_out(epilogue, right, corner, col + WIDTH // 2)
    else:
        tma.store_wait(0)
        (epilogue.buffer if len(corner) == 1 else epilogue.buffer.reshape((HALF, BOX))).store(values)
        hopper.fence_async_shared()
        tma_store(epilogue.out, corner + (col,), epilogue.buffer)


@jit
def _corner_of_half(tile: Tile, MODE: gl.constexpr, ROW: gl.constexpr) -> gl.tuple:
    """With groups, the result is described as windows of 64 rows, one ending at each row: see `hopper.windows`."""
    if MODE.grouping == "none":
        return (tile.row + ROW,)
    else:
        rows = gl.minimum(gl.maximum(tile.height - ROW, 0), HALF)
        return tile.row + ROW + rows, HALF - rows


@jit
def _store_half(
    epilogue: Epilogue, values: gl.tensor, bias: gl.tensor, tile: Tile, MODE: gl.constexpr, ROW: gl.constexpr
) -> gl.tensor:
    """Returns the values as they are stored."""
    if MODE.bias:
        values += gl.convert_layout(bias.to(gl.float32), ACROSS)[None, :]
    values = values.to(epilogue.out.dtype)
    _copy_out(epilogue, values, _corner_of_half(tile, MODE, ROW), tile.col)
    return values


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
        upper, unfinished, at = _sum_in_tensor_cores(ring, at, steps, ROW)
    else:
        squares = epilogue.b_scale + tile.b_row // COLS * (gl.cdiv(steps, 4) * 4)
        upper, unfinished, at = _sum_in_fp32(ring, at, steps, squares, schedule.cols < 0, MODE, ROW)

    if MODE.scaling == "tensor":
        scale = gl.where(has_scales, a_scale * b_scale, 0)
        upper *= scale
    elif MODE.scaling == "row":
        across = gl.convert_layout(b_scale, ACROSS)[None, :]
        upper = upper * upper_scale[:, None] * across
    if not MODE.low_rank:
        upper = _store_half(epilogue, upper, bias, tile, MODE, ROW)
    lower, at = _finish(ring, at, unfinished, MODE, ROW)
    if MODE.scaling == "tensor":
        lower *= scale
    elif MODE.scaling == "row":
        lower = lower * lower_scale[:, None] * across
    if MODE.low_rank:
        upper, lower, at = _add_low_rank(ring, at, epilogue.rank, upper, lower, ROW)
        upper = _store_half(epilogue, upper, bias, tile, MODE, ROW)
    lower = _store_half(epilogue, lower, bias, tile, MODE, ROW + HALF)
    if MODE.peaks:  # last, as the fence before a copy would wait for these stores
        peaks = epilogue.peaks + (tile.col // COLS).to(gl.int64) * schedule.rows + tile.row + ROW
        store_peaks(peaks, peak_bits(upper), tile.height - ROW)
        store_peaks(peaks + HALF, peak_bits(lower), tile.height - ROW - HALF)
    return at


@jit
def _pass_tile(ring: Ring, at: Cursor, steps: gl.tensor, MODE: gl.constexpr, ROW: gl.constexpr) -> Cursor:
    for _ in range(steps):
        mbarrier.wait(ring.full.index(at.stage), at.phase)
        for _half in gl.static_range(0 if MODE.fast_accumulation else 2):
            _await_turn(ROW)
            _end_turn(ROW)
        mbarrier.arrive(ring.empty.index(at.stage))
        at = _advance(at)
    return at


@jit
def _multiply(epilogue: Epilogue, ring: Ring, schedule: Schedule, MODE: gl.constexpr, ROW: gl.constexpr) -> None:
    """One warpgroup's 128 rows of each tile, from `ROW` on. A group may end before them."""
    at = Cursor(gl.to_tensor(0), gl.to_tensor(0))
    if ROW > 0 and not MODE.fast_accumulation:
        _end_turn(ROW)
    tile = _announced(ring, at, schedule, MODE)
    # Strips leave no register for the addresses that the compiler would work out before the loop.
    while condition(tile.row >= 0, disable_licm=MODE.scaling == "strips"):
        if MODE.grouping == "none" or ROW == 0 or tile.height > ROW:
            at = _multiply_tile(epilogue, ring, at, schedule, tile, MODE, ROW)
        else:
            at = _pass_tile(ring, at, steps_of(tile, MODE), MODE, ROW)
        tile = _announced(ring, at, schedule, MODE)
    if ROW == 0 and not MODE.fast_accumulation:
        _await_turn(ROW)  # so that no barrier is left half passed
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
        a_buffers if left is None else reinterpreted(a_buffers, left),
        b_buffers if right is None else reinterpreted(b_buffers, right),
    )
    staging = _buffers_for(out, 2)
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
    first = Epilogue(out, staging.index(0), a_scale, b_scale, bias, peaks, rank)
    second = Epilogue(out, staging.index(1), a_scale, b_scale, bias, peaks, rank)
    gl.warp_specialize(
        [
            (_multiply, (first, ring, schedule, MODE, 0)),
            (_multiply, (second, ring, schedule, MODE, 2 * HALF)),
            (_copy_in, (sources, ring, schedule, MODE)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )
