"""The casts of an `Ending`. They give the bytes of `store.py`, whose tiles have no layout that Gluon could use."""

from typing import NamedTuple

from te_norms.gemm.hopper_sums import HALF
from te_norms.quantization.codec import (
    encode,
    encode_packed,
    larger,
    magnitude_bits,
    reciprocal,
    scales_from_amax,
    widen,
    without_infinities,
)
from te_norms.quantization.store import PAIRWISE_ROWS, pairwise_sums
from te_norms.runtime.gluon import gl, jit

# In each of these, a warp's stores fill whole sectors. Along a scale block there is only one warp.
BOTH_WAYS = gl.constexpr(gl.BlockedLayout([4, 8], [8, 4], [2, 2], [1, 0]))
BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0]))
BY_COLUMNS = gl.constexpr(gl.BlockedLayout([4, 8], [16, 2], [1, 4], [1, 0]))


class Place(NamedTuple):
    """The corner of some values, and the size of their matrix with its padding."""

    row: gl.tensor
    col: gl.tensor
    rows: gl.tensor
    cols: gl.tensor


@jit
def _store(pointer: gl.tensor, values: gl.tensor, corner: gl.tuple, strides: gl.tuple, row_end: gl.tensor) -> None:
    LAYOUT: gl.constexpr = values.type.layout
    down = gl.arange(0, values.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    across = gl.arange(0, values.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    start = pointer + (corner[0].to(gl.int64) * strides[0] + corner[1].to(gl.int64) * strides[1])
    gl.store(start + (down * strides[0] + across * strides[1]), values, down < row_end - corner[0])


@jit
def _store_transposed(scaled: gl.tensor, place: Place, target: gl.tuple, FORMAT: gl.constexpr) -> None:
    row, col, rows, _ = place
    groups = gl.permute(gl.reshape(scaled, (scaled.shape[0] // 4, 4, scaled.shape[1])), (0, 2, 1))
    pointer = target.data_t.to(gl.pointer_type(gl.uint32), bitcast=True)
    _store(pointer, encode_packed(groups, FORMAT), (row >> 2, col), (1, rows >> 2), rows >> 2)


@jit
def given_scale(target: gl.tuple, is_first: gl.tensor, FORMAT: gl.constexpr) -> gl.tensor:
    scale = gl.to_tensor(1.0)  # for a delayed scale that was reset under a captured graph
    if FORMAT.block_rows == 0 and (FORMAT.rowwise or FORMAT.columnwise):
        given = gl.load(target.given_scale)
        scale = gl.where(given > 0, given, scale)
        if is_first:
            gl.store(target.scale_inv, reciprocal(scale))
    return scale


@jit
def cast_with_scale(rounded: gl.tensor, scale: gl.tensor, place: Place, target: gl.tuple, FORMAT: gl.constexpr) -> None:
    row, col, rows, cols = place
    scaled = without_infinities(rounded) * scale
    if FORMAT.rowwise:
        _store(target.data, encode(scaled, FORMAT), (row, col), (cols, 1), rows)
    if FORMAT.columnwise:
        _store_transposed(scaled, place, target, FORMAT)
    if FORMAT.sums:
        corner = row // PAIRWISE_ROWS, col
        _store(target.partial_sums, pairwise_sums(rounded), corner, (cols, 1), gl.cdiv(rows, PAIRWISE_ROWS))


@jit
def largest_in_threads(values: gl.tensor) -> gl.tensor:
    """The `magnitude_bits` of each thread's largest value, in the layout `BOTH_WAYS`."""
    by_thread = gl.reshape(gl.abs(values), (values.shape[0] // 4, 4, values.shape[1] // 8, 8))
    return magnitude_bits(gl.reduce(gl.reduce(by_thread, 3, larger), 1, larger))


@jit
def cast_rows(buffers: gl.tuple, place: Place, target: gl.tuple, FORMAT: gl.constexpr) -> None:
    """With 1x128 scales. The two `buffers` hold the left and the right half of each block."""
    row, col, rows, cols = place
    left, right = (
        without_infinities(widen(buffers[0].load(BY_ROWS))),
        without_infinities(widen(buffers[1].load(BY_ROWS))),
    )
    amax = magnitude_bits(gl.reduce(larger(gl.abs(left), gl.abs(right)), 1, larger))
    scale, scale_inv = scales_from_amax(amax[:, None], FORMAT)
    _store(target.scale_inv, scale_inv, (row, col >> 7), (1, rows), rows)
    _store(target.data, encode(left * scale, FORMAT), (row, col), (cols, 1), rows)
    _store(target.data, encode(right * scale, FORMAT), (row, col + HALF), (cols, 1), rows)


@jit
def cast_columns(buffer: gl.tensor, place: Place, target: gl.tuple, FORMAT: gl.constexpr) -> None:
    """With 128x1 scales."""
    row, col, rows, cols = place
    values = without_infinities(widen(buffer.load(BY_COLUMNS)))
    scale, scale_inv = scales_from_amax(magnitude_bits(gl.reduce(gl.abs(values), 0, larger))[None, :], FORMAT)
    _store(target.scale_inv_t, scale_inv, (row >> 7, col), (cols, 1), rows >> 7)
    _store_transposed(values * scale, place, target, FORMAT)
