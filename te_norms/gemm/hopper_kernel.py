"""An FP8 GEMM for Hopper, in Gluon.

A program stays on its multiprocessor and takes 256x128 tiles one after another. One warp copies operands into a ring
in shared memory, 128 of the depth at a time. Two warpgroups multiply 128 rows each, in halves of 64: while one adds a
half's product to its fp32 totals, the tensor cores work for the other.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

ROWS, COLS, STEP, HALF = gl.constexpr(256), gl.constexpr(128), gl.constexpr(128), gl.constexpr(64)
STAGES = gl.constexpr(4)
BAND = gl.constexpr(8)  # rows of tiles that are taken together, so that the operands in use fit L2
HALF_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
DOWN, ACROSS = gl.constexpr(gl.SliceLayout(1, HALF_LAYOUT.value)), gl.constexpr(gl.SliceLayout(0, HALF_LAYOUT.value))


@gluon.jit
def _tile_count(sizes: gl.tuple) -> gl.tensor:
    return gl.cdiv(sizes[0], ROWS) * gl.cdiv(sizes[1], COLS)


@gluon.jit
def _corner(tile: gl.tensor, sizes: gl.tuple) -> gl.tuple:
    per_band = BAND * gl.cdiv(sizes[1], COLS)
    first, inside = tile // per_band * BAND, tile % per_band
    height = gl.minimum(gl.cdiv(sizes[0], ROWS) - first, BAND)
    return (first + inside % height) * ROWS, inside // height * COLS


@gluon.jit
def _advance(stage: gl.tensor, phase: gl.tensor) -> gl.tuple:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def _announce(tile: gl.tensor, stage: gl.tensor, phase: gl.tensor, signals: gl.tuple) -> None:
    """A tile's number travels with its first stage."""
    tiles, _, empty = signals
    mbarrier.wait(empty.index(stage), phase)
    tiles.index(stage).store(gl.full((1,), tile, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))


@gluon.jit
def _announced(stage: gl.tensor, phase: gl.tensor, signals: gl.tuple) -> gl.tensor:
    tiles, full, _ = signals
    mbarrier.wait(full.index(stage), phase)
    return gl.max(tiles.index(stage).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def _copy_in(
    sources: gl.tuple, rings: gl.tuple, signals: gl.tuple, counter: gl.tensor, sizes: gl.tuple, MODE: gl.constexpr
) -> None:
    _, full, empty = signals
    rows, cols, depth = sizes
    SCALES: gl.constexpr = (ROWS if len(rings) > 2 else 0) + (COLS if len(rings) > 3 else 0)
    tile, stage, phase = gl.program_id(0), 0, 1
    while tile < _tile_count(sizes):
        _announce(tile, stage, phase, signals)
        row, col = _corner(tile, sizes)
        for step in range(gl.cdiv(depth, STEP)):
            mbarrier.wait(empty.index(stage), phase)
            mbarrier.expect(full.index(stage), (ROWS + COLS) * STEP + 4 * SCALES)
            places = (row, step * STEP), (col, step * STEP), (step * rows + row,), (step * cols + col,)
            for i in gl.static_range(len(rings)):
                tma.async_copy_global_to_shared(sources[i], places[i], full.index(stage), rings[i].index(stage))
            stage, phase = _advance(stage, phase)
        tile = gl.num_programs(0) + (gl.atomic_add(counter, 1, sem="relaxed") if MODE.counted else tile)
    _announce(tile, stage, phase, signals)
    mbarrier.arrive(full.index(stage))


@gluon.jit
def _start_product(
    rings: gl.tuple, stage: gl.tensor, total: gl.tensor, ROW: gl.constexpr, ADD: gl.constexpr
) -> gl.tensor:
    a, b = rings[0].index(stage).slice(ROW, HALF), rings[1].index(stage).permute((1, 0))
    return hopper.warpgroup_mma(a, b, total, use_acc=ADD, is_async=True)


@gluon.jit
def _sum_in_tensor_cores(
    rings: gl.tuple, signals: gl.tuple, stage: gl.tensor, phase: gl.tensor, steps: gl.tensor, ROW: gl.constexpr
) -> gl.tuple:
    _, full, empty = signals
    zero = gl.zeros((HALF, COLS), gl.float32, HALF_LAYOUT)
    upper, lower, previous = zero, zero, 0  # were it `stage`, Triton would not see that the loop changes it
    for step in range(steps):
        mbarrier.wait(full.index(stage), phase)
        started = _start_product(rings, stage, upper, ROW, True), _start_product(rings, stage, lower, ROW + HALF, True)
        upper, lower = hopper.warpgroup_mma_wait(2, started)
        mbarrier.arrive(empty.index(previous), pred=step > 0)
        previous = stage
        stage, phase = _advance(stage, phase)
    upper, lower = hopper.warpgroup_mma_wait(0, (upper, lower))
    mbarrier.arrive(empty.index(previous))
    return upper, lower, stage, phase


@gluon.jit
def _add_scaled(total: gl.tensor, product: gl.tensor, scales: gl.tuple) -> gl.tensor:
    for i in gl.static_range(len(scales)):
        product *= scales[i]
    # The empty instruction keeps the sum here. Moved past the next product, it would need 64 more registers.
    return gl.inline_asm_elementwise("", "=r,0", [total + product], gl.float32, is_pure=False, pack=1)


@gluon.jit
def _half_scales(rings: gl.tuple, stage: gl.tensor, b_scale: gl.tensor, ROW: gl.constexpr) -> gl.tuple:
    if len(rings) == 2:
        scales = ()
    elif len(rings) == 3:
        scales = ((rings[2].index(stage).slice(ROW, HALF).load(DOWN) * b_scale)[:, None],)
    else:
        scales = b_scale[None, :], rings[2].index(stage).slice(ROW, HALF).load(DOWN)[:, None]
    return scales


@gluon.jit
def _sum_in_fp32(
    rings: gl.tuple,
    signals: gl.tuple,
    stage: gl.tensor,
    phase: gl.tensor,
    steps: gl.tensor,
    squares: gl.tensor,
    ROW: gl.constexpr,
) -> gl.tuple:
    """`squares` points at this tile's 128x128 scales, if it has them."""
    _, full, empty = signals
    zero = gl.zeros((HALF, COLS), gl.float32, HALF_LAYOUT)
    upper, lower = zero, zero
    for step in range(steps):
        mbarrier.wait(full.index(stage), phase)
        product = _start_product(rings, stage, zero, ROW, False)
        if len(rings) == 4:
            b_scale = rings[3].index(stage).load(ACROSS)
        else:
            b_scale = gl.load(squares + step) if len(rings) == 3 else 1.0
        scales = _half_scales(rings, stage, b_scale, ROW)
        upper = _add_scaled(upper, hopper.warpgroup_mma_wait(0, (product,)), scales)
        if len(rings) == 3:
            mbarrier.wait(full.index(stage), phase)  # passes at once; ptxas would else overlap the halves, and spill
        product = _start_product(rings, stage, zero, ROW + HALF, False)
        scales = _half_scales(rings, stage, b_scale, ROW + HALF)
        product = hopper.warpgroup_mma_wait(0, (product,))
        mbarrier.arrive(empty.index(stage))
        lower = _add_scaled(lower, product, scales)
        stage, phase = _advance(stage, phase)
    return upper, lower, stage, phase


@gluon.jit
def _copy_out(out: tma.tensor_descriptor, buffer: gl.tensor, values: gl.tensor, row: gl.tensor, col: gl.tensor) -> None:
    WIDTH: gl.constexpr = values.shape[1]
    if WIDTH > buffer.shape[1]:
        left, right = gl.split(gl.permute(gl.reshape(values, (HALF, 2, WIDTH // 2)), (0, 2, 1)))
        _copy_out(out, buffer, left, row, col)
        _copy_out(out, buffer, right, row, col + WIDTH // 2)
    else:
        values = values.to(out.dtype)
        tma.store_wait(0)
        buffer.store(values)
        hopper.fence_async_shared()
        tma.async_copy_shared_to_global(out, (row, col), buffer)


@gluon.jit
def _load_line(pointer: gl.tensor, first: gl.tensor, size: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    index = first + gl.arange(0, HALF if LAYOUT == DOWN else COLS, LAYOUT)
    return gl.load(pointer + index, index < size, other=0.0)


@gluon.jit
def _multiply(
    out: tma.tensor_descriptor,
    buffer: gl.tensor,
    vectors: gl.tuple,
    rings: gl.tuple,
    signals: gl.tuple,
    sizes: gl.tuple,
    MODE: gl.constexpr,
    ROW: gl.constexpr,
) -> None:
    a_scale, b_scale, bias = vectors
    rows, cols, depth = sizes
    steps = gl.cdiv(depth, STEP)
    if MODE.scaling == "tensor":
        scale = gl.load(a_scale) * gl.load(b_scale)
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    tile = _announced(stage, phase, signals)
    while tile < _tile_count(sizes):
        row, col = _corner(tile, sizes)
        if MODE.bias:
            added = _load_line(bias, col, cols, ACROSS)
        if MODE.fast_accumulation:
            upper, lower, stage, phase = _sum_in_tensor_cores(rings, signals, stage, phase, steps, ROW)
        else:
            squares = b_scale + col // COLS * (gl.cdiv(steps, 4) * 4)
            upper, lower, stage, phase = _sum_in_fp32(rings, signals, stage, phase, steps, squares, ROW)
        if MODE.scaling == "row":
            across = _load_line(b_scale, col, cols, ACROSS)[None, :]
            upper = upper * _load_line(a_scale, row + ROW, rows, DOWN)[:, None] * across
            lower = lower * _load_line(a_scale, row + ROW + HALF, rows, DOWN)[:, None] * across
        for half in gl.static_range(2):
            values = lower if half else upper
            if MODE.scaling == "tensor":
                values *= scale
            if MODE.bias:
                values += added.to(gl.float32)[None, :]
            _copy_out(out, buffer, values, row + ROW + half * HALF, col)
        tile = _announced(stage, phase, signals)
    tma.store_wait(0)


@gluon.jit
def _ring_for(source: tma.tensor_descriptor) -> gl.tensor:
    SHAPE: gl.constexpr = source.block_type.shape
    if len(SHAPE) == 1:
        return gl.allocate_shared_memory(source.dtype, (STAGES, SHAPE[0]), source.layout)
    else:
        return gl.allocate_shared_memory(source.dtype, (STAGES, SHAPE[0], SHAPE[1]), source.layout)


@gluon.jit
def hopper_gemm_kernel(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    a_strips: tma.tensor_descriptor,
    b_strips: tma.tensor_descriptor,
    a_scale: gl.tensor,
    b_scale: gl.tensor,
    bias: gl.tensor,
    counter: gl.tensor,
    rows: gl.tensor,
    cols: gl.tensor,
    depth: gl.tensor,
    MODE: gl.constexpr,
) -> None:
    """1x128 scales come as `strips`, through the ring. A zeroed `counter` deals out the tiles, if the mode has one."""
    sources, rings = (a, b), (_ring_for(a), _ring_for(b))
    if a_strips is not None:
        sources, rings = sources + (a_strips,), rings + (_ring_for(a_strips),)
    if b_strips is not None:
        sources, rings = sources + (b_strips,), rings + (_ring_for(b_strips),)
    buffers = gl.allocate_shared_memory(out.dtype, (2, HALF, out.block_type.shape[1]), out.layout)
    tiles = gl.allocate_shared_memory(gl.int32, (STAGES, 1), gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full = gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, (STAGES, 1), mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(empty.index(stage), 2)
    hopper.fence_async_shared()

    vectors, signals, sizes = (a_scale, b_scale, bias), (tiles, full, empty), (rows, cols, depth)
    gl.warp_specialize(
        [
            (_multiply, (out, buffers.index(0), vectors, rings, signals, sizes, MODE, 0)),
            (_multiply, (out, buffers.index(1), vectors, rings, signals, sizes, MODE, 2 * HALF)),
            (_copy_in, (sources, rings, signals, counter, sizes, MODE)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )
