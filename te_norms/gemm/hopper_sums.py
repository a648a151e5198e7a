"""How a warpgroup of the Hopper GEMM sums the products of its 128 rows, which start at `ROW` of the tile.

The sums expect their first stage to have arrived. They return the upper half, the `Unfinished` lower one, and the
cursor at their last stage, which `finish` gives back.
"""

from typing import NamedTuple

import triton

from te_norms.gemm import hopper as host
from te_norms.gemm.hopper_ring import WIDE_STEP, Cursor, Ring, advance
from te_norms.gemm.hopper_schedule import COLS, ROWS
from te_norms.runtime.gluon import barrier, gl, hopper, jit, mbarrier

HALF = gl.constexpr(host.HALF)
HALF_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
LOW_RANK_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
DOWN, ACROSS = gl.constexpr(gl.SliceLayout(1, HALF_LAYOUT.value)), gl.constexpr(gl.SliceLayout(0, HALF_LAYOUT.value))
TURN_BARRIERS = gl.constexpr(14)  # and 15: the last two of a program's, since Triton counts its own from 0


class Unfinished(NamedTuple):
    """The lower half of a tile, whose last product is under way while the upper half is stored."""

    total: gl.tensor  # of the other products, unless the tensor cores keep that
    product: gl.tensor
    square: gl.tensor  # its 128x128 scale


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
def sum_in_tensor_cores(ring: Ring, at: Cursor, steps: gl.tensor, ROW: gl.constexpr) -> gl.tuple:
    zero = gl.zeros((HALF, COLS), gl.float32, HALF_LAYOUT)
    upper, lower = _start_both(ring, at, zero, zero, ROW, False)
    for _ in range(1, steps):
        following = advance(at)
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
def begin_turns(MODE: gl.constexpr, ROW: gl.constexpr) -> None:
    if ROW > 0 and not MODE.fast_accumulation:
        _end_turn(ROW)


@jit
def end_turns(MODE: gl.constexpr, ROW: gl.constexpr) -> None:
    """Leaves no barrier half passed."""
    if ROW == 0 and not MODE.fast_accumulation:
        _await_turn(ROW)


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
def sum_in_fp32(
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
        b_scale, following = _b_scale(ring, at, square, MODE), advance(at)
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
def finish(ring: Ring, at: Cursor, lower: Unfinished, MODE: gl.constexpr, ROW: gl.constexpr) -> gl.tuple:
    if MODE.fast_accumulation:
        total = hopper.warpgroup_mma_wait(0, (lower.product,))
    else:
        scales = _half_scales(ring, at, _b_scale(ring, at, lower.square, MODE), MODE, ROW + HALF)
        total, _ = _add_scaled(lower.total, lower.product, scales)
    mbarrier.arrive(ring.empty.index(at.stage))
    return total, advance(at)


@jit
def add_low_rank(
    ring: Ring, at: Cursor, rank: gl.tensor, upper: gl.tensor, lower: gl.tensor, ROW: gl.constexpr
) -> gl.tuple:
    upper, lower = gl.convert_layout(upper, LOW_RANK_LAYOUT, True), gl.convert_layout(lower, LOW_RANK_LAYOUT, True)
    for _ in range(0, rank, WIDE_STEP):
        mbarrier.wait(ring.full.index(at.stage), at.phase)
        left, right = ring.buffers.left.index(at.stage), ring.buffers.right.index(at.stage).permute((1, 0))
        first = hopper.warpgroup_mma(left.slice(ROW, HALF), right, upper, is_async=True)
        second = hopper.warpgroup_mma(left.slice(ROW + HALF, HALF), right, lower, is_async=True)
        upper, lower = hopper.warpgroup_mma_wait(0, (first, second))
        mbarrier.arrive(ring.empty.index(at.stage))
        at = advance(at)
    return gl.convert_layout(upper, HALF_LAYOUT, True), gl.convert_layout(lower, HALF_LAYOUT, True), at


@jit
def pass_tile(ring: Ring, at: Cursor, steps: gl.tensor, MODE: gl.constexpr, ROW: gl.constexpr) -> Cursor:
    for _ in range(steps):
        mbarrier.wait(ring.full.index(at.stage), at.phase)
        for _half in gl.static_range(0 if MODE.fast_accumulation else 2):
            _await_turn(ROW)
            _end_turn(ROW)
        mbarrier.arrive(ring.empty.index(at.stage))
        at = advance(at)
    return at
