"""The quantizing store, which every Triton kernel that produces a tensor ends with. Gluon's is `hopper_casts.py`.

`sink` holds the pointers and `FORMAT` says what this launch does with them; both are described in `sink.py`.
"""

import triton
import triton.language as tl

from te_norms.quantization import reference
from te_norms.quantization import sink as host
from te_norms.quantization.codec import (
    as_float,
    encode,
    encode_packed,
    largest_magnitude,
    magnitude_bits,
    reciprocal,
    round_to,
    scales_from_amax,
    without_infinities,
)
from te_norms.quantization.sink import Sink

FIT_MOST, FIT_LEAST = tl.constexpr(reference.FIT_MOST), tl.constexpr(reference.FIT_LEAST)
PAIRWISE_ROWS = tl.constexpr(host.PAIRWISE_ROWS)


@triton.jit
def padded(size: tl.tensor, PAD: tl.constexpr) -> tl.tensor:
    return (size + (PAD - 1)) // PAD * PAD


@triton.jit
def program_index(FORMAT: tl.constexpr) -> tl.tensor:
    """A measuring pass runs backwards, so that what it leaves in L2 is what the casting pass reads first."""
    return tl.num_programs(0) - 1 - tl.program_id(0) if FORMAT.measure or FORMAT.backwards else tl.program_id(0)


@triton.jit
def tile_rows(first_row: tl.tensor, HEIGHT: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """The rows of a tile. A thread gets rows that are far apart in the tile; interleaving makes those neighbours in
    the matrix, so that the thread can pack them into one word of the transposed copy."""
    lane = tl.arange(0, HEIGHT)
    if FORMAT.interleave > 1:
        lane = lane % (HEIGHT // FORMAT.interleave) * FORMAT.interleave + lane // (HEIGHT // FORMAT.interleave)
    return (first_row.to(tl.int32) + lane).to(tl.int64)  # so the compiler knows that 32 bits hold each


@triton.jit
def raise_amax(pointers: tl.tensor, bits: tl.tensor, mask: tl.tensor) -> None:
    tl.atomic_max(pointers.to(tl.pointer_type(tl.int32), bitcast=True), bits, mask, sem="relaxed")


@triton.jit
def _record_amax(tiles: tl.tuple, sink: tl.tuple, FORMAT: tl.constexpr) -> None:
    raise_amax(sink.amax, tl.maximum(largest_magnitude(tiles, None), FORMAT.least_amax_bits), None)


@triton.jit
def _rounded_amax(tiles: tl.tuple, AXIS: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """Rounding keeps the order, so a pass that casts nothing need only round its amaxes."""
    return magnitude_bits(round_to(as_float(largest_magnitude(tiles, AXIS)), FORMAT.dtype))


@triton.jit
def pairwise_sums(values: tl.tensor, ROWS: tl.constexpr = PAIRWISE_ROWS) -> tl.tensor:
    """Of each `ROWS` rows. Neighbours are added first, so that no layout changes a bit of them."""
    if ROWS == 1:
        return values
    else:
        return pairwise_sums(tl.sum(tl.reshape(values, (values.shape[0] // 2, 2, values.shape[1])), 1), ROWS // 2)


@triton.jit
def _column_sums(tile: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.pairwise:
        lanes = tl.reshape(tile, (FORMAT.interleave, tile.shape[0] // FORMAT.interleave, tile.shape[1]))
        tile = pairwise_sums(tl.reshape(tl.permute(lanes, (1, 0, 2)), tile.shape))
    return tl.sum(tile, 0)


@triton.jit
def _add_to_progress(sink: tl.tuple, shift: tl.tuple, amount: tl.constexpr, ORDER: tl.constexpr) -> tl.tensor:
    return tl.atomic_add(sink.progress.to(tl.pointer_type(tl.int32), bitcast=True) + shift.progress, amount, sem=ORDER)


@triton.jit
def announce_measured(sink: tl.tuple, shift: tl.tuple) -> None:
    """Ends a measuring program of a phased launch."""
    tl.debug_barrier()  # one thread counts for all
    _add_to_progress(sink, shift, 1, "release")


@triton.jit
def _measured(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.int32, bitcast=True)


@triton.jit
def _tensor_scale(sink: tl.tuple, is_first: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if sink.measured is None:
        scale = tl.full((), 1.0, tl.float32)  # for a delayed scale that was reset under a captured graph
    else:
        scale, _ = scales_from_amax(tl.load(sink.measured).to(tl.int32, bitcast=True), FORMAT)
    if sink.given_scale is not None:
        given = tl.load(sink.given_scale)
        if sink.measured is not None:
            scale = tl.where((-given <= scale * FIT_MOST) & (-given >= scale * FIT_LEAST), -given, scale)
        scale = tl.where(given > 0, given, scale)
    if is_first:
        tl.store(sink.scale_inv, reciprocal(scale))
        if sink.scale is not None:
            tl.store(sink.scale, scale)
    return scale


@triton.jit
def _scale_blocks(tile: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, FORMAT: tl.constexpr) -> tl.tuple:
    """`tile` scaled for its cast, and the `scale_inv` of each of its HEIGHT x WIDTH blocks."""
    blocks = tl.reshape(tile, (tile.shape[0] // HEIGHT, HEIGHT, tile.shape[1] // WIDTH, WIDTH))
    amax = tl.max(largest_magnitude((blocks,), 3), 1) if WIDTH > 1 else tl.max(largest_magnitude((blocks,), 1), 2)
    scale, scale_inv = scales_from_amax(amax, FORMAT)
    return tl.reshape(blocks * scale[:, None, :, None], tile.shape), scale_inv


@triton.jit
def _scale_offset(i: tl.tensor, j: tl.tensor, rows: tl.tensor, cols: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Where the scale of block (i, j) of a rows x cols FP8 matrix lies."""
    i, j = i.to(tl.int64), j.to(tl.int64)
    across = (cols + (FORMAT.block_cols - 1)) // FORMAT.block_cols
    if FORMAT.scale_layout == "column_major":
        offset = j * rows + i
    elif FORMAT.scale_layout == "swizzled":
        offset = (i // 128 * (across // 4) + j // 4) * 512 + i % 32 * 16 + i % 128 // 32 * 4 + j % 4
    elif FORMAT.scale_layout == "padded_rows":
        offset = i * padded(across, 4) + j
    else:
        offset = i * across + j
    return offset


@triton.jit
def _store_block_scales(
    pointer: tl.tensor, scale_inv: tl.tensor, place: tl.tuple, TRANSPOSED: tl.constexpr, FORMAT: tl.constexpr
) -> None:
    first_row, first_col, col_end, rows, cols = place
    HEIGHT: tl.constexpr = FORMAT.block_cols if TRANSPOSED else FORMAT.block_rows
    WIDTH: tl.constexpr = FORMAT.block_rows if TRANSPOSED else FORMAT.block_cols
    if HEIGHT == 1:
        down = tile_rows(first_row, scale_inv.shape[0], FORMAT)[:, None]
    else:
        down = (first_row // HEIGHT + tl.arange(0, scale_inv.shape[0]))[:, None]
    across = (first_col // WIDTH + tl.arange(0, scale_inv.shape[1]))[None, :]
    if TRANSPOSED:
        offset = _scale_offset(across, down, cols, rows, FORMAT)
    else:
        offset = _scale_offset(down, across, rows, cols, FORMAT)
    tl.store(pointer + offset, scale_inv, (down * HEIGHT < rows) & (across * WIDTH < col_end))


@triton.jit
def _store_rowwise(tile: tl.tensor, scale: tl.tensor, place: tl.tuple, sink: tl.tuple, FORMAT: tl.constexpr) -> None:
    first_row, first_col, col_end, rows, cols = place
    row, col = tile_rows(first_row, tile.shape[0], FORMAT), first_col + tl.arange(0, tile.shape[1])
    if FORMAT.block_cols == 0:
        scaled = tile * scale
    else:
        scaled, scale_inv = _scale_blocks(tile, FORMAT.block_rows, FORMAT.block_cols, FORMAT)
        _store_block_scales(sink.scale_inv, scale_inv, place, False, FORMAT)
    offset = row[:, None] * cols + col[None, :]
    if FORMAT.interleave > 1:
        offset = tl.max_contiguous(offset, (1, 8))  # longer runs would leave a thread fewer rows
    tl.store(sink.data + offset, encode(scaled, FORMAT), (row < rows)[:, None] & (col < col_end)[None, :])


@triton.jit
def _store_transposed(
    target: tl.tensor, codes: tl.tensor, first_row: tl.tensor, col: tl.tensor, col_end: tl.tensor, rows: tl.tensor
) -> None:
    row = first_row + tl.arange(0, codes.shape[0])
    mask = (col < col_end)[:, None] & (row < rows)[None, :]
    tl.store(target + col.to(tl.int64)[:, None] * rows + row[None, :], tl.trans(codes), mask)


@triton.jit
def _column_scale(amax: tl.tensor, place: tl.tuple, sink: tl.tuple, FORMAT: tl.constexpr) -> tl.tensor:
    first_row, first_col, col_end, _, _ = place
    col = first_col + tl.arange(0, amax.shape[0])
    scale, scale_inv = scales_from_amax(amax, FORMAT)
    if first_row == 0:
        tl.store(sink.scale_inv_t + col, scale_inv, col < col_end)
    return scale[None, :]


@triton.jit
def _store_columnwise(tile: tl.tensor, scale: tl.tensor, place: tl.tuple, sink: tl.tuple, FORMAT: tl.constexpr) -> None:
    first_row, first_col, col_end, rows, _ = place
    col = first_col + tl.arange(0, tile.shape[1])
    if FORMAT.block_cols == 0:
        scaled = tile * scale
    else:
        scaled, scale_inv = _scale_blocks(tile, FORMAT.block_cols, FORMAT.block_rows, FORMAT)
        _store_block_scales(sink.scale_inv_t, scale_inv, place, True, FORMAT)

    PACK: tl.constexpr = FORMAT.interleave
    if PACK > 1:
        groups = tl.permute(tl.reshape(scaled, (PACK, tile.shape[0] // PACK, tile.shape[1])), (1, 2, 0))
        codes = encode_packed(groups, FORMAT)
        target = sink.data_t.to(tl.pointer_type(codes.dtype), bitcast=True)
        first_row, rows = first_row // PACK, tl.multiple_of(rows // PACK, 16 // PACK)
    else:
        codes, target = encode(scaled, FORMAT), sink.data_t
    if FORMAT.pad % 16 == 0:
        _store_transposed(target, codes, first_row, col, col_end, rows)
    elif rows % 16 == 0:  # the row count is not compiled in, and wide stores need aligned rows
        _store_transposed(target, codes, first_row, col, col_end, rows // 16 * 16)
    else:
        _store_transposed(target, codes, first_row, col, col_end, rows)


@triton.jit
def store_tiles(
    tiles: tl.tuple,
    first_row: tl.tensor,
    first_col: tl.tensor,
    step: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    sink: tl.tuple,
    FORMAT: tl.constexpr,
    shift: tl.tuple = None,
) -> None:
    """Stores fp32 `tiles` of a rows x cols result. They must be zero outside it, and `first_row` is 64-bit.

    Their rows are `tile_rows`. Tile `i` starts at column `first_col + i * step` and owns no column from
    `(i + 1) * step` on. A `Shift` makes the result one matrix of a stack.
    """
    if shift is not None:  # here, since no Triton function can return a `None`
        sink = Sink(
            None if sink.dense is None else sink.dense + shift.row * sink.dense_stride,
            sink.dense_stride,
            None if sink.data is None else sink.data + shift.codes,
            None if sink.scale_inv is None else sink.scale_inv + shift.scales,
            None if sink.data_t is None else sink.data_t + shift.codes,
            None if sink.scale_inv_t is None else sink.scale_inv_t + shift.scales_t,
            None if sink.scale is None else sink.scale + shift.group,
            None if sink.given_scale is None else sink.given_scale + shift.given_scale,
            sink.amax,
            None if sink.measured is None else sink.measured + shift.scales,
            None if sink.measured_t is None else sink.measured_t + shift.scales_t,
            None if sink.partial_sums is None else sink.partial_sums + shift.partial_sums,
            sink.progress,
        )
    HEIGHT: tl.constexpr = tiles[0].shape[0]
    WIDTH: tl.constexpr = tiles[0].shape[1]
    row = tile_rows(first_row, HEIGHT, FORMAT)
    fp8_rows, fp8_cols = padded(rows, FORMAT.pad), padded(cols, FORMAT.pad)
    rounded = ()
    for i in tl.static_range(len(tiles)):
        rounded += (round_to(tiles[i], FORMAT.dtype),)
    if FORMAT.record and not FORMAT.whole_rows:  # first, or every value would keep its register until the end
        _record_amax(rounded, sink, FORMAT)

    if FORMAT.phased and sink.progress is not None:  # as late as can be, with the tile's loads under way
        while _add_to_progress(sink, shift, 0, "acquire") < shift.awaited:
            pass
    column_amaxes = ()  # no load can move up past a store, and each would wait for L2 in its turn
    BY_LINES: tl.constexpr = FORMAT.block_rows == 1 and FORMAT.block_cols == 0
    for i in tl.static_range(len(tiles) if BY_LINES and FORMAT.columnwise and not FORMAT.measure else 0):
        col = first_col + i * step + tl.arange(0, WIDTH)
        column_amaxes += (_measured(sink.measured_t + col, col < tl.minimum(fp8_cols, (i + 1) * step)),)
    scale = tl.full((), 1.0, tl.float32)
    if FORMAT.block_rows == 0 and (FORMAT.rowwise or FORMAT.columnwise) and not FORMAT.measure:
        scale = _tensor_scale(sink, (first_row == 0) & (first_col == 0), FORMAT)
    elif FORMAT.block_cols == 0 and FORMAT.rowwise and not FORMAT.measure:
        row_amax = (
            largest_magnitude(rounded, 1) if FORMAT.whole_rows else _measured(sink.measured + row, row < fp8_rows)
        )
        row_scale, row_scale_inv = scales_from_amax(row_amax, FORMAT)
        if first_col == 0:
            tl.store(sink.scale_inv + row, row_scale_inv, row < fp8_rows)
        scale = row_scale[:, None]

    for i in tl.static_range(len(tiles)):
        start = first_col + i * step
        col = start + tl.arange(0, WIDTH)
        owned = col < tl.minimum(cols, (i + 1) * step)
        if FORMAT.dense:
            pointers = sink.dense + row[:, None] * sink.dense_stride + col[None, :]
            tl.store(pointers, tiles[i], (row < rows)[:, None] & owned[None, :])
        if FORMAT.sums:
            sums = sink.partial_sums + first_row // HEIGHT * cols + col
            tl.store(sums, _column_sums(rounded[i], FORMAT), owned & (first_row < rows))
        if not FORMAT.measure:
            place = (first_row, start, tl.minimum(fp8_cols, (i + 1) * step), fp8_rows, fp8_cols)
            values = without_infinities(rounded[i])
            if FORMAT.rowwise:
                _store_rowwise(values, scale, place, sink, FORMAT)
            if FORMAT.columnwise:
                own_scale = _column_scale(column_amaxes[i], place, sink, FORMAT) if BY_LINES else scale
                _store_columnwise(values, own_scale, place, sink, FORMAT)
        elif FORMAT.block_rows == 1 and FORMAT.columnwise:
            raise_amax(sink.measured_t + col, _rounded_amax((tiles[i],), 0, FORMAT), owned)

    if FORMAT.record and FORMAT.whole_rows:  # last, or a norm's stores would wait for a second reduction
        _record_amax(rounded, sink, FORMAT)
    if FORMAT.measure and FORMAT.block_rows == 0:
        raise_amax(sink.measured, _rounded_amax(tiles, None, FORMAT), None)
    elif FORMAT.measure and FORMAT.rowwise:
        raise_amax(sink.measured + row, _rounded_amax(tiles, 1, FORMAT), row < rows)


@triton.jit
def scale_is_set(sink: tl.tuple) -> tl.tensor:
    """Lets a pass that measures for a delayed scale return at once when that scale is to be taken on trust."""
    return tl.load(sink.given_scale) > 0
