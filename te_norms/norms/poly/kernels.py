"""Kernels of PolyNorm. `stats` is a (4, rows) matrix.

With `unit = u^p * rstd` for each power `p`, whose weight's gradient is the total of `dy * unit`:

    dx = shrink * sum over p of (w * p * rstd * u^(p-1) * (dy - unit * mean(dy * unit)))
"""

# Kernels grow tuples from `()`, and Triton allows no annotation on them.
# mypy: disable-error-code="assignment, misc"
import triton
import triton.language as tl

from te_norms.quantization.store import padded, program_index, scale_is_set, store_tiles
from te_norms.quantization.tiles import load_tile, load_vector, locate_tile


@triton.jit
def _shrink(peaks: tl.tensor) -> tl.tensor:
    return 1.0 / tl.maximum(tl.max(peaks, 1), 1.0)


@triton.jit
def _add_powers(sums: tl.tuple, factor: tl.tensor, base: tl.tensor) -> tl.tuple:
    """Adds `factor` times the third, second and first power of `base`."""
    linear = factor * base
    return sums[0] + linear * base * base, sums[1] + linear * base, sums[2] + linear


@triton.jit
def _statistics(sums: tl.tuple, shrink: tl.tensor, eps: tl.tensor, cols: tl.tensor) -> tl.tuple:
    step, share = shrink * shrink, 1.0 / cols
    return (
        tl.rsqrt(tl.sum(sums[0], 1) * share + eps * step * step * step),
        tl.rsqrt(tl.sum(sums[1], 1) * share + eps * step * step),
        tl.rsqrt(tl.sum(sums[2], 1) * share + eps * step),
        shrink,
    )


@triton.jit
def _store_statistics(pointer: tl.tensor, stats: tl.tuple, row: tl.tensor, rows: tl.tensor) -> None:
    for i in tl.static_range(4):
        tl.store(pointer + row, stats[i], row < rows)
        pointer += rows


@triton.jit
def _load_statistics(pointer: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tl.tuple:
    return (
        load_vector(pointer, row, rows),
        load_vector(pointer + rows, row, rows),
        load_vector(pointer + rows + rows, row, rows),
        load_vector(pointer + rows + rows + rows, row, rows),
    )


@triton.jit
def _coefficient(weight: tl.tensor, stats: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    return (tl.load(weight + INDEX).to(tl.float32) * stats[INDEX])[:, None]


@triton.jit
def _coefficients(weight: tl.tensor, stats: tl.tuple) -> tl.tuple:
    return _coefficient(weight, stats, 0), _coefficient(weight, stats, 1), _coefficient(weight, stats, 2)


@triton.jit
def _polynomial(u: tl.tensor, coefficients: tl.tuple, bias: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The fused multiply-adds are explicit, so that every kernel rounds alike."""
    cubic, square, linear = coefficients
    y = tl.fma(tl.fma(tl.fma(cubic, u, square), u, linear), u, tl.load(bias).to(tl.float32))
    return tl.where(mask, y, 0.0)


@triton.jit(do_not_specialize=["rows"])
def poly_forward_kernel(
    x: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    stats_out: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    sink: tl.tuple,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Statistics, polynomial, amax and cast, on rows held in registers."""
    if FORMAT.skippable and scale_is_set(sink):
        return
    first_row = program_index(FORMAT).to(tl.int64) * TILE.rows
    row = first_row + tl.arange(0, TILE.rows)
    zeros = tl.zeros((TILE.rows, TILE.chunk), tl.float32)
    chunks, masks, peaks = (), (), zeros
    for i in tl.static_range(TILE.chunks):
        col = i * TILE.chunk + tl.arange(0, TILE.chunk)
        masks += ((row < rows)[:, None] & (col < TILE.width)[None, :],)
        chunks += (load_tile(x, stride, row, col, masks[i]),)
        peaks = tl.maximum(peaks, tl.abs(chunks[i]))
    shrink = _shrink(peaks)
    shrunk, sums = (), (zeros, zeros, zeros)
    for i in tl.static_range(TILE.chunks):
        shrunk += (chunks[i] * shrink[:, None],)
        sums = _add_powers(sums, 1.0, shrunk[i] * shrunk[i])
    stats = _statistics(sums, shrink, eps, TILE.width)

    coefficients, results = _coefficients(weight, stats), ()
    for i in tl.static_range(TILE.chunks):
        results += (_polynomial(shrunk[i], coefficients, bias, masks[i]),)
    store_tiles(results, first_row, 0, TILE.chunk, rows, TILE.width, sink, FORMAT)
    _store_statistics(stats_out, stats, row, rows)


@triton.jit(do_not_specialize=["rows"])
def poly_wide_statistics_kernel(
    x: tl.tensor,
    stride: tl.tensor,
    stats_out: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """The statistics of a row too wide for registers."""
    row = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    zeros = tl.zeros((1, CHUNK), tl.float32)
    peaks, sums = zeros, (zeros, zeros, zeros)
    for first in range(0, cols, CHUNK):
        col = first + tl.arange(0, CHUNK)
        peaks = tl.maximum(peaks, tl.abs(load_tile(x, stride, row, col, (col < cols)[None, :])))
    shrink = _shrink(peaks)
    for first in range(0, cols, CHUNK):
        col = first + tl.arange(0, CHUNK)
        u = load_tile(x, stride, row, col, (col < cols)[None, :]) * shrink[:, None]
        sums = _add_powers(sums, 1.0, u * u)
    _store_statistics(stats_out, _statistics(sums, shrink, eps, cols), row, rows)


@triton.jit(do_not_specialize=["rows"])
def poly_rebuild_kernel(
    x: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    saved_stats: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    sink: tl.tuple,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The output from known statistics, tile by tile."""
    if FORMAT.skippable and scale_is_set(sink):
        return
    first_row, first_col, row, col = locate_tile(cols, FORMAT, TILE)
    mask = (row < rows)[:, None] & (col < cols)[None, :]
    stats = _load_statistics(saved_stats, row, rows)
    y = _polynomial(load_tile(x, stride, row, col, mask) * stats[3][:, None], _coefficients(weight, stats), bias, mask)
    store_tiles((y,), first_row, first_col, padded(cols, FORMAT.pad), rows, cols, sink, FORMAT)


@triton.jit
def _load_terms(sources: tl.tuple, shrink: tl.tensor, row: tl.tensor, col: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """`(dy, u)`."""
    dy, dy_stride, x, x_stride = sources
    return load_tile(dy, dy_stride, row, col, mask), load_tile(x, x_stride, row, col, mask) * shrink[:, None]


@triton.jit(do_not_specialize=["rows"])
def poly_backward_kernel(
    sources: tl.tuple,
    weight: tl.tensor,
    saved_stats: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Reads each row twice, the second time from cache, so that one kernel serves every width.

    `partials` gets each program's share of the three weight gradients and of the bias gradient.
    """
    zeros = tl.zeros((ROWS, CHUNK), tl.float32)
    dcubic, dsquare, dlinear = (
        tl.zeros((ROWS,), tl.float32),
        tl.zeros((ROWS,), tl.float32),
        tl.zeros((ROWS,), tl.float32),
    )
    dbias = zeros
    for group in range(tl.program_id(0), (rows + (ROWS - 1)) // ROWS, tl.num_programs(0)):
        row = (group + tl.zeros((), tl.int64)) * ROWS + tl.arange(0, ROWS)
        stats = _load_statistics(saved_stats, row, rows)
        sums = (zeros, zeros, zeros)
        for first in range(0, cols, CHUNK):
            col = first + tl.arange(0, CHUNK)
            dy, u = _load_terms(sources, stats[3], row, col, (row < rows)[:, None] & (col < cols)[None, :])
            sums = _add_powers(sums, dy, u)
            dbias += dy
        totals = (tl.sum(sums[0], 1) * stats[0], tl.sum(sums[1], 1) * stats[1], tl.sum(sums[2], 1) * stats[2])
        dcubic, dsquare, dlinear = dcubic + totals[0], dsquare + totals[1], dlinear + totals[2]
        if dx is not None:
            _store_input_gradient(sources, weight, stats, totals, dx, row, rows, cols, CHUNK)

    if partials is not None:
        shares = (tl.sum(dcubic, 0), tl.sum(dsquare, 0), tl.sum(dlinear, 0), tl.sum(tl.sum(dbias, 1), 0))
        for i in tl.static_range(4):
            tl.store(partials + i * tl.num_programs(0) + tl.program_id(0), shares[i])


@triton.jit
def _store_input_gradient(
    sources: tl.tuple,
    weight: tl.tensor,
    stats: tl.tuple,
    totals: tl.tuple,
    dx: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    cubic, square, linear = _coefficients(weight, stats)
    pulls = ()
    for i in tl.static_range(3):
        pulls += ((stats[i] * totals[i] * (1.0 / cols))[:, None],)
    for first in range(0, cols, CHUNK):
        col = first + tl.arange(0, CHUNK)
        mask = (row < rows)[:, None] & (col < cols)[None, :]
        dy, u = _load_terms(sources, stats[3], row, col, mask)
        du = 3.0 * cubic * (u * u) * (dy - u * u * u * pulls[0])
        du += 2.0 * square * u * (dy - u * u * pulls[1]) + linear * (dy - u * pulls[2])
        tl.store(dx + row[:, None] * cols + col[None, :], du * stats[3][:, None], mask)
