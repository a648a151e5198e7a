"""Backward kernels of LayerNorm and RMSNorm.

With `unit = (x - mean) * rstd` and `dunit = dy * gain`:

    dx = rstd * (dunit - unit * mean(dunit * unit) - mean(dunit)) + dsummed

RMSNorm has neither `mean` nor `mean(dunit)`. Each program sums its own rows' share of the weight and bias gradients.
"""

import triton
import triton.language as tl

from te_norms.norms.forward_kernels import load_gain
from te_norms.quantization.codec import widen
from te_norms.quantization.tiles import load_tile, load_vector


@triton.jit
def _load_terms(inputs: tl.tuple, row: tl.tensor, col: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """`(dy, unit)`. Outside the matrix `dy` is zero, and so is every product with it."""
    unit = load_tile(inputs.x, inputs.x_stride, row, col, mask)
    if inputs.mean is not None:
        unit -= load_vector(inputs.mean, row, rows)[:, None]
    unit *= load_vector(inputs.rstd, row, rows)[:, None]
    return load_tile(inputs.dy, inputs.dy_stride, row, col, mask), unit


@triton.jit
def _store_dx(targets: tl.tuple, dx: tl.tensor, offset: tl.tensor, mask: tl.tensor) -> None:
    tl.store(targets.dx + offset, dx, mask)
    if targets.dresidual is not None:
        tl.store(targets.dresidual + offset, dx, mask)


@triton.jit
def _store_partials(
    partials: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    col: tl.tensor,
    cols: tl.tensor,
    SUMS: tl.constexpr,
) -> None:
    """Writes share `index` of `count`: the weight's shares come first, then the bias's."""
    index = index.to(tl.int64)
    if SUMS.weight:
        tl.store(partials + index * cols + col, tl.sum(dweight, 0), col < cols)
        index += count
    if SUMS.bias:
        tl.store(partials + index * cols + col, tl.sum(dbias, 0), col < cols)


@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    inputs: tl.tuple, targets: tl.tuple, rows: tl.tensor, TILE: tl.constexpr, NORM: tl.constexpr, SUMS: tl.constexpr
) -> None:
    """A few programs on each multiprocessor loop over the rows, with the parameter gradients in registers."""
    cols, gains, dweights, dbiases = (), (), (), ()
    for i in tl.static_range(TILE.chunks):
        cols += (i * TILE.chunk + tl.arange(0, TILE.chunk),)
        if inputs.weight is not None:
            gains += (load_gain(inputs.weight, cols[i], TILE.width, NORM),)
        dweights += (tl.zeros((TILE.rows, TILE.chunk), tl.float32),)
        dbiases += (tl.zeros((TILE.rows, TILE.chunk), tl.float32),)

    groups = (rows + (TILE.rows - 1)) // TILE.rows
    for group in tl.range(tl.program_id(0), groups, tl.num_programs(0), num_stages=TILE.stages):
        row = (group + tl.zeros((), tl.int64)) * TILE.rows + tl.arange(0, TILE.rows)
        masks, units, dunits, added, next_dweights, next_dbiases = (), (), (), (), (), ()
        for i in tl.static_range(TILE.chunks):
            masks += ((row < rows)[:, None] & (cols[i] < TILE.width)[None, :],)
            dy, unit = _load_terms(inputs, row, cols[i], rows, masks[i])
            if inputs.dsummed is not None:
                added += (load_tile(inputs.dsummed, inputs.dsummed_stride, row, cols[i], masks[i]),)
            units += (unit,)
            dunits += (dy if inputs.weight is None else dy * gains[i],)
            next_dweights += (dweights[i] + dy * unit,)
            next_dbiases += (dbiases[i] + dy,)
        dweights, dbiases = next_dweights, next_dbiases

        if targets.dx is not None:
            products, total = dunits[0] * units[0], dunits[0]
            for i in tl.static_range(1, TILE.chunks):
                products += dunits[i] * units[i]
                total += dunits[i]
            projection = (tl.sum(products, 1) * (1.0 / TILE.width))[:, None]
            shift = (tl.sum(total, 1) * (1.0 / TILE.width))[:, None]
            rstd = load_vector(inputs.rstd, row, rows)[:, None]
            for i in tl.static_range(TILE.chunks):
                dx = dunits[i] - units[i] * projection
                dx = (dx if inputs.mean is None else dx - shift) * rstd
                if inputs.dsummed is not None:
                    dx += added[i]
                _store_dx(targets, dx, row[:, None] * TILE.width + cols[i][None, :], masks[i])

    for i in tl.static_range(TILE.chunks):
        share, count = tl.program_id(0), tl.num_programs(0)
        _store_partials(targets.partials, dweights[i], dbiases[i], share, count, cols[i], TILE.width, SUMS)


@triton.jit
def _last_load(pointer: tl.tensor, stride: tl.tensor, row: tl.tensor, col: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The eviction policy also stops the compiler from keeping an earlier load of these values in registers."""
    return tl.load(pointer + row[:, None] * stride + col[None, :], mask, other=0.0, eviction_policy="evict_first")


@triton.jit(do_not_specialize=["rows"])
def rereading_backward_kernel(
    inputs: tl.tuple, targets: tl.tuple, rows: tl.tensor, TILE: tl.constexpr, NORM: tl.constexpr, SUMS: tl.constexpr
) -> None:
    """For rows whose parameter gradients fill the registers. Each is read twice, the second time from the cache."""
    cols, masks, dweights, dbiases = (), (), (), ()
    for i in tl.static_range(TILE.chunks):
        cols += (i * TILE.chunk + tl.arange(0, TILE.chunk),)
        masks += ((cols[i] < TILE.width)[None, :],)
        dweights += (tl.zeros((1, TILE.chunk), tl.float32),)
        dbiases += (tl.zeros((1, TILE.chunk), tl.float32),)

    for index in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = index + tl.zeros((1,), tl.int64)
        added, next_dweights, next_dbiases = (), (), ()
        products, total = tl.zeros((1, TILE.chunk), tl.float32), tl.zeros((1, TILE.chunk), tl.float32)
        for i in tl.static_range(TILE.chunks):
            dy, unit = _load_terms(inputs, row, cols[i], rows, masks[i])
            dunit = dy if inputs.weight is None else dy * load_gain(inputs.weight, cols[i], TILE.width, NORM)
            next_dweights += (dweights[i] + dy * unit,)
            next_dbiases += (dbiases[i] + dy,)
            products += dunit * unit
            total += dunit
        dweights, dbiases = next_dweights, next_dbiases

        if targets.dx is not None:
            if inputs.dsummed is not None:  # now, so that the sums below hide the wait
                for i in tl.static_range(TILE.chunks):
                    added += (_last_load(inputs.dsummed, inputs.dsummed_stride, row, cols[i], masks[i]),)
            projection = (tl.sum(products, 1) * (1.0 / TILE.width))[:, None]
            shift = (tl.sum(total, 1) * (1.0 / TILE.width))[:, None]
            rstd = load_vector(inputs.rstd, row, rows)[:, None]
            for i in tl.static_range(TILE.chunks):
                centered = widen(_last_load(inputs.x, inputs.x_stride, row, cols[i], masks[i]))
                if inputs.mean is not None:
                    centered -= load_vector(inputs.mean, row, rows)[:, None]
                dx = widen(_last_load(inputs.dy, inputs.dy_stride, row, cols[i], masks[i]))
                if inputs.weight is not None:
                    gain = widen(_last_load(inputs.weight, 0, row, cols[i], masks[i]))
                    dx *= gain if NORM.weight_offset == 0 else gain + NORM.weight_offset
                dx -= centered * rstd * projection
                dx = (dx if inputs.mean is None else dx - shift) * rstd
                if inputs.dsummed is not None:
                    dx += widen(added[i])
                _store_dx(targets, dx, row[:, None] * TILE.width + cols[i][None, :], masks[i])

    for i in tl.static_range(TILE.chunks):
        share, count = tl.program_id(0), tl.num_programs(0)
        _store_partials(targets.partials, dweights[i], dbiases[i], share, count, cols[i], TILE.width, SUMS)


@triton.jit(do_not_specialize=["rows"])
def wide_projections_kernel(
    inputs: tl.tuple, row_terms: tl.tensor, rows: tl.tensor, cols: tl.tensor, CHUNK: tl.constexpr, NORM: tl.constexpr
) -> None:
    """The two means that `dx` needs, for a row too wide for registers."""
    row = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    products = tl.zeros((1, CHUNK), tl.float32)
    total = tl.zeros((1, CHUNK), tl.float32)
    for first in range(0, cols, CHUNK):
        col = first + tl.arange(0, CHUNK)
        dunit, unit = _load_terms(inputs, row, col, rows, (col < cols)[None, :])
        if inputs.weight is not None:
            dunit *= load_gain(inputs.weight, col, cols, NORM)
        products += dunit * unit
        total += dunit
    tl.store(row_terms + row, tl.sum(products, 1) / cols)
    tl.store(row_terms + rows + row, tl.sum(total, 1) / cols)


@triton.jit(do_not_specialize=["rows"])
def wide_backward_kernel(
    inputs: tl.tuple,
    targets: tl.tuple,
    row_terms: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    NORM: tl.constexpr,
    SUMS: tl.constexpr,
) -> None:
    """Each program takes one strip of columns through its share of the rows."""
    strips = tl.cdiv(cols, CHUNK)
    share, count = tl.program_id(0) // strips, tl.num_programs(0) // strips
    col = tl.program_id(0) % strips * CHUNK + tl.arange(0, CHUNK)
    dweight = tl.zeros((ROWS, CHUNK), tl.float32)
    dbias = tl.zeros((ROWS, CHUNK), tl.float32)
    for group in range(share, (rows + (ROWS - 1)) // ROWS, count):
        row = (group + tl.zeros((), tl.int64)) * ROWS + tl.arange(0, ROWS)
        mask = (row < rows)[:, None] & (col < cols)[None, :]
        dy, unit = _load_terms(inputs, row, col, rows, mask)
        dweight += dy * unit
        dbias += dy
        if targets.dx is not None:
            dx = dy if inputs.weight is None else dy * load_gain(inputs.weight, col, cols, NORM)
            dx -= unit * load_vector(row_terms, row, rows)[:, None]
            if inputs.mean is not None:
                dx -= load_vector(row_terms + rows, row, rows)[:, None]
            dx *= load_vector(inputs.rstd, row, rows)[:, None]
            if inputs.dsummed is not None:
                dx += load_tile(inputs.dsummed, inputs.dsummed_stride, row, col, mask)
            _store_dx(targets, dx, row[:, None] * cols + col[None, :], mask)
    _store_partials(targets.partials, dweight, dbias, share, count, col, cols, SUMS)
