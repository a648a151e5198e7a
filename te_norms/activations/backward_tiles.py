"""What a program of the activations' backward does, for one matrix or for a slab of a group."""

import triton
import triton.language as tl

from te_norms.activations.inputs import evaluate, row_factors
from te_norms.quantization.codec import larger
from te_norms.quantization.store import padded, scale_is_set, store_tiles
from te_norms.quantization.tiles import (
    load_tile,
    locate_strip,
    tile_corner,
    tile_lanes,
)


@triton.jit
def _gradients(
    lanes: tl.tuple, operands: tl.tuple, ACT: tl.constexpr, STRADDLE: tl.constexpr, SUMS_ROWS: tl.constexpr
) -> tl.tuple:
    """The tiles of the input's gradient, and that of the result.

    A gated gradient is two tiles, `cols` apart. If scale blocks or padding STRADDLE the seam between the halves,
    programs cover the whole gradient instead, and each column picks its half.
    """
    source, factors, dy, dy_stride, rows, cols, _sink, shift, _side_sink, _side_shift = operands
    first_row, first_col, row, col = lanes
    source_col = tl.where(col < cols, col, col - cols) if STRADDLE else col
    mask = (row < rows)[:, None] & (source_col < cols)[None, :]
    y, by_a, by_b = evaluate(source, (first_row, first_col, row, source_col), rows, cols, ACT)
    if STRADDLE:
        first_half = (col < cols)[None, :]
        y = tl.where(first_half, y, 0.0)
    grad = load_tile(dy, dy_stride, row, source_col, mask)
    if shift is not None and factors.weights is not None:
        slot, factor = row_factors(factors, shift.row, row, row < rows)
        if SUMS_ROWS and factors.partial_sums is not None:
            sums = factors.partial_sums + (first_col // col.shape[0]).to(tl.int64) * factors.size + slot
            tl.store(sums, tl.sum(grad * y, 1), (row < rows) & (first_col < cols))
        grad, y = grad * factor[:, None], y * factor[:, None]
    if STRADDLE:
        tiles = (tl.where(mask, grad * tl.where(first_half, by_a, by_b), 0.0),)
    elif ACT.interleaved:
        tiles = (tl.interleave(grad * by_a, grad * by_b),)
    elif ACT.gated:
        tiles = (grad * by_a, grad * by_b)
    else:
        tiles = (grad * by_a,)
    return tiles + (y,)


@triton.jit
def _store_gradients(
    tiles: tl.tuple,
    corner: tl.tuple,
    operands: tl.tuple,
    FORMAT: tl.constexpr,
    SIDE_FORMAT: tl.constexpr,
    ACT: tl.constexpr,
) -> None:
    rows, cols, sink, shift, side_sink, side_shift = operands[4:]
    first_row, first_col = corner
    width, start = 2 * cols if ACT.gated else cols, 2 * first_col if ACT.interleaved else first_col
    step = cols if len(tiles) == 3 else padded(width, FORMAT.pad)
    store_tiles(tiles[: len(tiles) - 1], first_row, start, step, rows, width, sink, FORMAT, shift)
    step = padded(cols, SIDE_FORMAT.pad)
    store_tiles(tiles[len(tiles) - 1 :], first_row, first_col, step, rows, cols, side_sink, SIDE_FORMAT, side_shift)


@triton.jit
def _backward_tile(
    corner: tl.tuple,
    operands: tl.tuple,
    FORMAT: tl.constexpr,
    SIDE_FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ACT: tl.constexpr,
    STRADDLE: tl.constexpr,
    SUMS_ROWS: tl.constexpr,
) -> None:
    tiles = _gradients(tile_lanes(corner, FORMAT, TILE), operands, ACT, STRADDLE, SUMS_ROWS)
    _store_gradients(tiles, corner, operands, FORMAT, SIDE_FORMAT, ACT)


@triton.jit
def _measure_strips(
    corner: tl.tuple,
    operands: tl.tuple,
    FORMAT: tl.constexpr,
    SIDE_FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ACT: tl.constexpr,
    STRADDLE: tl.constexpr,
) -> None:
    """A thin strip takes few registers. Its columns' amaxes wait, so that threads compare theirs only once."""
    zero = tl.zeros((TILE.by_rows.rows, TILE.cols), tl.float32)
    if ACT.interleaved:
        largest = tl.interleave(zero, zero), zero
    else:
        largest = (zero, zero, zero) if ACT.gated and not STRADDLE else (zero, zero)
    for strip in range(TILE.strips):
        own = corner[0] + strip * TILE.by_rows.rows, corner[1]
        tiles = _gradients(tile_lanes(own, FORMAT.by_rows, TILE.by_rows), operands, ACT, STRADDLE, False)
        _store_gradients(tiles, own, operands, FORMAT.by_rows, SIDE_FORMAT.by_rows, ACT)
        raised = ()
        for i in tl.static_range(len(tiles)):
            raised += (larger(largest[i], tl.abs(tiles[i])),)
        largest = raised
    _store_gradients(largest, corner, operands, FORMAT.by_columns, SIDE_FORMAT.by_columns, ACT)


@triton.jit
def backward_tile(
    program: tl.tensor,
    operands: tl.tuple,
    FORMAT: tl.constexpr,
    SIDE_FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ACT: tl.constexpr,
    STRADDLE: tl.constexpr,
) -> None:
    """The strips of one tile go to neighbouring programs, so that the second direction reads it from L2."""
    cols, sink = operands[5], operands[6]
    width = 2 * cols if STRADDLE else cols
    if TILE.strips == 0:
        if not FORMAT.skippable or not scale_is_set(sink):
            CASTS: tl.constexpr = not (FORMAT.measure or SIDE_FORMAT.measure)
            corner = tile_corner(program, width, TILE)
            _backward_tile(corner, operands, FORMAT, SIDE_FORMAT, TILE, ACT, STRADDLE, CASTS)
    elif TILE.in_turn:
        _measure_strips(tile_corner(program, width, TILE), operands, FORMAT, SIDE_FORMAT, TILE, ACT, STRADDLE)
    else:
        is_wide, wide, tall = locate_strip(program, width, TILE)
        if is_wide:
            _backward_tile(wide, operands, FORMAT.by_rows, SIDE_FORMAT.by_rows, TILE.by_rows, ACT, STRADDLE, True)
        else:
            _backward_tile(
                tall, operands, FORMAT.by_columns, SIDE_FORMAT.by_columns, TILE.by_columns, ACT, STRADDLE, False
            )
