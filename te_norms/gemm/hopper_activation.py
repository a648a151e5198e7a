"""How a warpgroup of the Hopper GEMM takes its 128 x 128 of a tile on through an activation's backward.

Each *side* of the tile, 64 columns wide, takes two stages of the ring. Their buffers for `a` bring the halves of the
activation's input, and each warpgroup lays its product in one of their buffers for `b`. Results with a given scale are
cast at once. Those with 1x128 scales first replace these three inputs, until whole blocks are there.

The loops are real ones, since a copy of their body for each turn would overflow the instruction cache.
"""

from typing import NamedTuple

from te_norms.activations.functions import value_and_derivatives
from te_norms.gemm.hopper_casts import (
    BOTH_WAYS,
    Place,
    cast_columns,
    cast_rows,
    cast_with_scale,
    given_scale,
    largest_in_threads,
)
from te_norms.gemm.hopper_ring import STAGES, WIDE_STEP, Cursor, Ring, advance
from te_norms.gemm.hopper_schedule import COLS, ROWS, Schedule
from te_norms.gemm.hopper_store import left_and_right
from te_norms.gemm.hopper_sums import HALF
from te_norms.quantization.codec import round_to, widen
from te_norms.quantization.store import raise_amax
from te_norms.runtime.gluon import barrier, gl, hopper, jit, mbarrier, reinterpreted


class Work(NamedTuple):
    ring: Ring
    schedule: Schedule
    row: gl.tensor  # the warpgroup's corner
    col: gl.tensor
    target: gl.tuple  # of the activation's input gradient
    y_target: gl.tuple  # and of its result


@jit
def _input_buffer(ring: Ring, stage: gl.tensor, part: gl.tensor, HEIGHT: gl.constexpr, ROW: gl.constexpr) -> gl.tensor:
    """One `part` of the warpgroup's rows."""
    parts = reinterpreted(ring.buffers.a, ring.buffers.left, (STAGES * ROWS // HEIGHT, HEIGHT, WIDE_STEP))
    return parts.index(stage % STAGES * (ROWS // HEIGHT) + ROW // HEIGHT + part)


@jit
def _product_buffer(
    ring: Ring, first_stage: gl.tensor, part: gl.tensor, HEIGHT: gl.constexpr, ROW: gl.constexpr
) -> gl.tensor:
    parts = reinterpreted(ring.buffers.b, ring.buffers.left, (STAGES * COLS // HEIGHT, HEIGHT, WIDE_STEP))
    return parts.index((first_stage + ROW // COLS) % STAGES * (COLS // HEIGHT) + part)


@jit
def _opaque(size: gl.tensor, MULTIPLE: gl.constexpr) -> gl.tensor:
    """Or the compiler works out every address before the products, and spills."""
    return gl.inline_asm_elementwise("", "=r,0", [size // MULTIPLE], gl.int32, is_pure=False, pack=1) * MULTIPLE


@jit
def _place(work: Work, down: gl.tensor, side: gl.tensor, index: gl.tensor, MATRICES: gl.constexpr) -> Place:
    """In one of so many matrices of the product's size, which lie side by side."""
    rows, cols = _opaque(work.schedule.rows, 16), _opaque(work.schedule.cols, COLS)
    col = (work.col >> 7) * COLS + side * WIDE_STEP + index * cols
    return Place(work.row + down * HALF, col, rows, MATRICES * cols)


@jit
def _give_back(ring: Ring, at: Cursor) -> Cursor:
    """The two stages of a side."""
    hopper.fence_async_shared()
    barrier()
    for _ in gl.static_range(2):
        mbarrier.arrive(ring.empty.index(at.stage))
        at = advance(at)
    return at


@jit
def _cast_blocks(work: Work, at: Cursor, ENDING: gl.constexpr, ROW: gl.constexpr) -> Cursor:
    HALVES: gl.constexpr = 2 if ENDING.activation.gated else 1
    ring = work.ring
    barrier()
    for turn in range(2 * HALVES if ENDING.gradient.rowwise else 0):
        stage, down = at.stage + (turn >> 1), turn & 1
        sides = _input_buffer(ring, stage, down, HALF, ROW), _input_buffer(ring, stage + 2, down, HALF, ROW)
        cast_rows(sides, _place(work, down, 0, turn >> 1, HALVES), work.target, ENDING.gradient)
    for side in range(2):
        for half in range(HALVES if ENDING.gradient.columnwise else 0):
            dx = _input_buffer(ring, at.stage + half, 0, 2 * HALF, ROW)
            cast_columns(dx, _place(work, 0, side, half, HALVES), work.target, ENDING.gradient)
        if ENDING.rebuilt.columnwise:
            y = _product_buffer(ring, at.stage, 0, 2 * HALF, ROW)
            cast_columns(y, _place(work, 0, side, 0, 1), work.y_target, ENDING.rebuilt)
        at = _give_back(ring, at)
    return at


@jit
def through_activation(work: Work, at: Cursor, product: gl.tuple, ENDING: gl.constexpr, ROW: gl.constexpr) -> Cursor:
    """`product` is the upper and the lower half, rounded as they would be stored."""
    ACT: gl.constexpr = ENDING.activation
    HALVES: gl.constexpr = 2 if ACT.gated else 1
    IN_BLOCKS: gl.constexpr = ENDING.gradient.block_rows > 0
    ring, start, is_first = work.ring, at, work.row + work.col == 0
    scale = given_scale(work.target, is_first, ENDING.gradient)
    y_scale = given_scale(work.y_target, is_first, ENDING.rebuilt)
    upper, upper_right = left_and_right(product[0])
    lower, lower_right = left_and_right(product[1])
    amax = largest_in_threads(gl.zeros((HALF, WIDE_STEP), gl.float32, BOTH_WAYS))
    for side in range(2):
        second = advance(at)
        mbarrier.wait(ring.full.index(at.stage), at.phase)
        mbarrier.wait(ring.full.index(second.stage), second.phase)
        _product_buffer(ring, at.stage, 0, HALF, ROW).store(upper)
        _product_buffer(ring, at.stage, 1, HALF, ROW).store(lower)
        upper, lower = upper_right, lower_right
        barrier()
        for down in range(2):
            inputs = _input_buffer(ring, at.stage, down, HALF, ROW), _input_buffer(ring, second.stage, down, HALF, ROW)
            of_product = _product_buffer(ring, at.stage, down, HALF, ROW)
            a, grad = widen(inputs[0].load(BOTH_WAYS)), widen(of_product.load(BOTH_WAYS))
            y, by_a, by_b = value_and_derivatives(a, widen(inputs[1].load(BOTH_WAYS)) if ACT.gated else a, ACT)
            for half in gl.static_range(HALVES):
                dx = grad * (by_b if half else by_a)
                if IN_BLOCKS:
                    inputs[half].store(dx.to(upper.dtype))
                else:
                    dx = round_to(dx, ENDING.gradient.dtype)
                    amax = gl.maximum(amax, largest_in_threads(dx))
                    cast_with_scale(dx, scale, _place(work, down, side, half, HALVES), work.target, ENDING.gradient)
            if not IN_BLOCKS:
                y = round_to(y, ENDING.rebuilt.dtype)
                cast_with_scale(y, y_scale, _place(work, down, side, 0, 1), work.y_target, ENDING.rebuilt)
            elif ENDING.rebuilt.columnwise:
                of_product.store(y.to(upper.dtype))
        at = advance(second) if IN_BLOCKS else _give_back(ring, at)
    if IN_BLOCKS:
        at = _cast_blocks(work, start, ENDING, ROW)
    else:
        by_warp = gl.max(gl.max(gl.reshape(amax, (2, 8, 2, 4)), 3), 1)  # to join these would take barriers
        raise_amax(work.target.amax + by_warp * 0, gl.maximum(by_warp, ENDING.gradient.least_amax_bits), None)
    return at
