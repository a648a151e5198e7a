"""Forward kernels of LayerNorm and RMSNorm."""

import triton
import triton.language as tl

from te_norms.quantization.codec import INTERPRETED, round_to, widen
from te_norms.quantization.store import padded, program_index, scale_is_set, store_tiles
from te_norms.quantization.tiles import load_tile, load_vector, locate_tile


@triton.jit
def _load_parameter(pointer: tl.tensor, col: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """`col` is a vector, or already a tile."""
    values = widen(tl.load(pointer + col, col < cols, other=0.0))
    return values[None, :] if len(col.shape) == 1 else values


@triton.jit
def load_gain(weight: tl.tensor, col: tl.tensor, cols: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    gain = _load_parameter(weight, col, cols)
    if NORM.weight_offset != 0:
        gain += NORM.weight_offset
    return gain


@triton.jit
def _affine(
    centered: tl.tensor,
    rstd: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    col: tl.tensor,
    cols: tl.tensor,
    bias_cols: tl.tensor,
    NORM: tl.constexpr,
) -> tl.tensor:
    y = round_to(centered, NORM.step_dtype) * round_to(rstd, NORM.step_dtype)[:, None]
    y = round_to(y, NORM.unit_dtype)
    if weight is not None:
        y = round_to(y * round_to(load_gain(weight, col, cols, NORM), NORM.step_dtype), NORM.step_dtype)
    if bias is not None:
        y += _load_parameter(bias, col, bias_cols)
    return y


@triton.jit
def _load_sum(source: tl.tuple, row: tl.tensor, col: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`x + residual`, rounded as it is stored."""
    x, x_stride, residual, residual_stride, summed, _ = source
    values = load_tile(x, x_stride, row, col, mask)
    if residual is not None:
        values += load_tile(residual, residual_stride, row, col, mask)
    if summed is not None:
        values = values.to(summed.dtype.element_ty).to(tl.float32)
    return values


@triton.jit
def _store_sum(source: tl.tuple, values: tl.tensor, row: tl.tensor, col: tl.tensor, mask: tl.tensor) -> None:
    if source[4] is not None:
        tl.store(source[4] + row[:, None] * source[5] + col[None, :], values, mask)


@triton.jit
def _prefetch(x: tl.tensor, stride: tl.tensor, first_row: tl.tensor, rows: tl.tensor, TILE: tl.constexpr) -> None:
    """Asks L2 for a later program's rows. This one spends too long on arithmetic to keep the memory busy itself."""
    BYTES: tl.constexpr = TILE.rows * TILE.width * x.dtype.element_ty.primitive_bitwidth // 128 * 16
    if BYTES > 0 and not INTERPRETED and tl.target_info.cuda_capability_geq(9):
        ptx: tl.constexpr = (
            "{ .reg .pred first; .reg .b32 thread; mov.u32 thread, %tid.x; setp.lt.u32 first, thread, $3; "
            "@first cp.async.bulk.prefetch.L2.global [$1], $2; }"
        )
        wanted = (first_row >= 0) & (first_row + TILE.rows <= rows) & ((stride == TILE.width) | (TILE.rows == 1))
        address = (x + first_row * stride).to(tl.int64, bitcast=True) & -16
        operands = address, tl.full((), BYTES, tl.int32), wanted.to(tl.int32)
        tl.inline_asm_elementwise(ptx, "=r,l,r,r", operands, tl.int32, is_pure=False, pack=1)


@triton.jit
def _row_mean(terms: tl.tensor, cols: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.sum(terms, 1), tl.zeros((terms.shape[0],), tl.float32) + cols)


@triton.jit
def _as_measured(
    statistic: tl.tensor, saved: tl.tensor, row: tl.tensor, rows: tl.tensor, sink: tl.tuple, FORMAT: tl.constexpr
) -> tl.tensor:
    """If a pass has just measured an unset scale, takes its statistic: this one may sum in another order."""
    if sink.measured is not None and sink.given_scale is not None and not FORMAT.measure:
        statistic = tl.where(scale_is_set(sink), statistic, load_vector(saved, row, rows))
    return statistic


@triton.jit(do_not_specialize=["rows"])
def norm_forward_kernel(
    source: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    sink: tl.tuple,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    """Add, norm, amax and cast, on rows held in registers. `source` is x, residual and sum, each with its stride."""
    if FORMAT.skippable and scale_is_set(sink):
        return
    first_row = program_index(FORMAT).to(tl.int64) * TILE.rows
    row = first_row + tl.arange(0, TILE.rows)
    if source[2] is None:  # a residual doubles the loads in flight
        _prefetch(source[0], source[1], first_row + (-TILE.ahead if FORMAT.measure else TILE.ahead), rows, TILE)
    chunks, cols, masks = (), (), ()
    for i in tl.static_range(TILE.chunks):
        cols += (i * TILE.chunk + tl.arange(0, TILE.chunk),)
        masks += ((row < rows)[:, None] & (cols[i] < TILE.width)[None, :],)
        chunks += (_load_sum(source, row, cols[i], masks[i]),)
    # Stores come after every load: the compiler would not move a load above one.
    for i in tl.static_range(TILE.chunks):
        _store_sum(source, chunks[i], row, cols[i], masks[i])

    if means is not None:
        total = chunks[0]
        for i in tl.static_range(1, TILE.chunks):
            total += chunks[i]
        mean = _as_measured(_row_mean(total, TILE.width), means, row, rows, sink, FORMAT)
        centered = ()
        for i in tl.static_range(TILE.chunks):
            deviation = chunks[i] - mean[:, None]
            centered += (deviation if (i + 1) * TILE.chunk <= TILE.width else tl.where(masks[i], deviation, 0.0),)
        chunks = centered
    squares = chunks[0] * chunks[0]
    for i in tl.static_range(1, TILE.chunks):
        squares += chunks[i] * chunks[i]
    rstd = tl.where(row < rows, tl.rsqrt(tl.sum(squares, 1) * (1.0 / TILE.width) + eps), 0.0)
    rstd = _as_measured(rstd, rstds, row, rows, sink, FORMAT)

    # Only the bias reaches past the last row. A program with one row can leave it unread there.
    bias_cols = tl.where(first_row < rows, TILE.width, 0) if TILE.rows == 1 and FORMAT.pad > 1 else TILE.width
    results = ()
    for i in tl.static_range(TILE.chunks):
        col = tl.broadcast_to(cols[i][None, :], (TILE.rows, TILE.chunk)) if TILE.spread else cols[i]
        y = _affine(chunks[i], rstd, weight, bias, col, TILE.width, bias_cols, NORM)
        if bias is not None and TILE.rows > 1:
            y = tl.where(masks[i], y, 0.0)
        results += (y,)
    store_tiles(results, first_row, 0, TILE.chunk, rows, TILE.width, sink, FORMAT)
    tl.store(rstds + row, rstd, row < rows)
    if means is not None:
        tl.store(means + row, mean, row < rows)


@triton.jit
def wide_statistics_kernel(
    source: tl.tuple, means: tl.tensor, rstds: tl.tensor, eps: tl.tensor, cols: tl.tensor, CHUNK: tl.constexpr
) -> None:
    """The sum and statistics of a row too wide for registers."""
    row = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    mean = tl.zeros((1,), tl.float32)
    if means is not None:
        total = tl.zeros((1, CHUNK), tl.float32)
        for first in range(0, cols, CHUNK):
            col = first + tl.arange(0, CHUNK)
            total += _load_sum(source, row, col, (col < cols)[None, :])
        mean = _row_mean(total, cols)
        tl.store(means + row, mean)
    squares = tl.zeros((1, CHUNK), tl.float32)
    for first in range(0, cols, CHUNK):
        col = first + tl.arange(0, CHUNK)
        values = _load_sum(source, row, col, (col < cols)[None, :])
        _store_sum(source, values, row, col, (col < cols)[None, :])
        deviation = tl.where((col < cols)[None, :], values - mean[:, None], 0.0)
        squares += deviation * deviation
    tl.store(rstds + row, tl.rsqrt(_row_mean(squares, cols) + eps))


@triton.jit(do_not_specialize=["rows"])
def norm_rebuild_kernel(
    x: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    sink: tl.tuple,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    """The norm's output from known statistics, tile by tile."""
    if FORMAT.skippable and scale_is_set(sink):
        return
    first_row, first_col, row, col = locate_tile(cols, FORMAT, TILE)
    mask = (row < rows)[:, None] & (col < cols)[None, :]
    values = load_tile(x, stride, row, col, mask)
    if means is not None:
        values -= load_vector(means, row, rows)[:, None]
    y = _affine(values, load_vector(rstds, row, rows), weight, bias, col, cols, cols, NORM)
    if means is not None or bias is not None:  # without them, zeros outside the matrix give zero
        y = tl.where(mask, y, 0.0)
    store_tiles((y,), first_row, first_col, padded(cols, FORMAT.pad), rows, cols, sink, FORMAT)
