"""Kernels of the heads stage. A program takes some tokens of one head.

A rotation mixes each lane with a partner, so values travel as pairs: the tile, and the tile of its partners. The
compiler drops the halves that nothing reads.
"""

import triton
import triton.language as tl

from te_norms.quantization.codec import widen
from te_norms.quantization.store import scale_is_set, store_tiles
from te_norms.quantization.tiles import locate_tile

QUERY, KEY, VALUE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _pick(kind: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.where(kind == QUERY, query, tl.where(kind == KEY, key, value))


@triton.jit
def _locate_head(head: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """Which kind a head of the projection is, its index among those, and how many there are."""
    QUERIES: tl.constexpr = HEADS.queries // HEADS.groups
    KEYS: tl.constexpr = HEADS.keys // HEADS.groups
    VALUES: tl.constexpr = HEADS.values // HEADS.groups
    group, member = head // (QUERIES + KEYS + VALUES), head % (QUERIES + KEYS + VALUES)
    kind = (member >= QUERIES).to(tl.int32) + (member >= QUERIES + KEYS).to(tl.int32)
    in_group = _pick(kind, QUERIES, KEYS, VALUES)
    return kind, group * in_group + member - _pick(kind, 0, QUERIES, QUERIES + KEYS), in_group * HEADS.groups


@triton.jit
def _load_pair(
    starts: tl.tensor, live: tl.tensor, END: tl.constexpr, LANES: tl.constexpr, HEADS: tl.constexpr
) -> tl.tuple:
    """The first END lanes of the rows at `starts`, and each lane's partner."""
    lane = tl.arange(0, LANES)[None, :]
    own = widen(tl.load(starts + lane, live & (lane < END), other=0.0))
    if HEADS.rotary == 0:
        other = own
    elif HEADS.interleaved:
        even, odd = tl.split(tl.reshape(own, (own.shape[0], LANES // 2, 2)))
        other = tl.reshape(tl.join(odd, even), own.shape)
    else:
        HALF: tl.constexpr = HEADS.rotary // 2
        partner = lane + tl.where(lane < HALF, HALF, -HALF)
        other = widen(tl.load(starts + partner, live & (lane < HEADS.rotary), other=0.0))
    return own, other


@triton.jit
def _load_turn(tables: tl.tuple, row: tl.tensor, rows: tl.tensor, LANES: tl.constexpr, HEADS: tl.constexpr) -> tl.tuple:
    """The cosines, and the sines with the sign that each lane gives its partner."""
    cos, sin, positions = tables
    token, lane = row.to(tl.int32), tl.arange(0, LANES)[None, :]
    position = token // (rows // positions) if HEADS.sequence_first else token % positions
    start, live = position.to(tl.int64)[:, None] * HEADS.rotary, (row < rows)[:, None]
    own, other = _load_pair(sin + start, live, HEADS.rotary, LANES, HEADS)
    leads = lane % 2 == 0 if HEADS.interleaved else lane < HEADS.rotary // 2
    sines = tl.where(leads, -own, own), tl.where(leads, other, -other)
    return _load_pair(cos + start, live, HEADS.rotary, LANES, HEADS), sines


@triton.jit
def _rotated(x: tl.tuple, turn: tl.tuple, TRANSPOSED: tl.constexpr, HEADS: tl.constexpr) -> tl.tuple:
    """Left to choose which product to fuse, the compiler would round each variant of a kernel differently."""
    cos, sin = turn
    own = tl.fma(x[0], cos[0], x[1] * (sin[1] if TRANSPOSED else sin[0]))
    other = tl.fma(x[1], cos[1], x[0] * (sin[0] if TRANSPOSED else sin[1]))
    return tl.where(tl.arange(0, own.shape[1])[None, :] < HEADS.rotary, own, x[0]), other


@triton.jit
def _load_parameter(
    of_query: tl.tensor, of_key: tl.tensor, kind: tl.tensor, LANES: tl.constexpr, HEADS: tl.constexpr
) -> tl.tuple:
    start = tl.zeros((1, 1), tl.int32)
    query = _load_pair(of_query + start, start == 0, HEADS.width, LANES, HEADS)
    key = _load_pair(of_key + start, start == 0, HEADS.width, LANES, HEADS)
    return tl.where(kind == QUERY, query[0], key[0]), tl.where(kind == QUERY, query[1], key[1])


@triton.jit
def _scaled(x: tl.tuple, weights: tl.tuple, kind: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    if weights[0] is not None:
        weight = _load_parameter(weights[0], weights[1], kind, x[0].shape[1], HEADS)
        x = x[0] * (weight[0] + HEADS.weight_offset), x[1] * (weight[1] + HEADS.weight_offset)
    return x


@triton.jit
def _averaged(x: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    return tl.sum(x, 1)[:, None] / (1 if HEADS.norm == "L2Normalization" else HEADS.width)


@triton.jit
def _unit(x: tl.tuple, mask: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """The normalised pair, which is zero outside the head, and the reciprocal of the deviation."""
    own, other = x
    if HEADS.norm == "LayerNorm":
        mean = _averaged(own, HEADS)
        own, other = tl.where(mask, own - mean, 0.0), other - mean
    rstd = tl.div_rn(1.0, tl.sqrt_rn(_averaged(own * own, HEADS) + HEADS.eps))
    return (tl.where(mask, own * rstd, 0.0), other * rstd), rstd


@triton.jit
def _normalized(
    x: tl.tuple, mask: tl.tensor, weights: tl.tuple, biases: tl.tuple, kind: tl.tensor, HEADS: tl.constexpr
) -> tl.tuple:
    unit, _ = _unit(x, mask, HEADS)
    y = _scaled(unit, weights, kind, HEADS)
    if biases[0] is not None:
        bias = _load_parameter(biases[0], biases[1], kind, x[0].shape[1], HEADS)
        y = y[0] + bias[0], y[1] + bias[1]
    return y


@triton.jit(do_not_specialize=["tables_rows", "rows", "length", "spacing", "places"])
def heads_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    tables_rows: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    spacing: tl.tensor,
    places: tl.tensor,
    out: tl.tuple,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """The results have `places` tokens. Their sequences start `spacing` apart, with zeros after `length`."""
    TOTAL: tl.constexpr = HEADS.queries + HEADS.keys + HEADS.values
    head, place = tl.program_id(0) % TOTAL, (tl.program_id(0) // TOTAL).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = place
    if spacing != length:
        row = tl.where(place % spacing < length, place - place // spacing * (spacing - length), rows)
    kind, index, count = _locate_head(head, HEADS)
    lane, live = tl.arange(0, LANES)[None, :], (row < rows)[:, None]
    mask, written = live & (lane < HEADS.width), (place < places)[:, None] & (lane < HEADS.width)
    source = x + row[:, None] * x_stride + head * HEADS.width
    target = _pick(kind, out[0], out[1], out[2]) + (place[:, None] * count + index) * HEADS.width + lane
    if kind == VALUE:
        tl.store(target, tl.load(source + lane, mask, other=0.0), written)
    else:
        pair = _load_pair(source, live, HEADS.width, LANES, HEADS)
        if HEADS.norm is not None and HEADS.norm_first:
            pair = _normalized(pair, mask, weights, biases, kind, HEADS)
        if HEADS.rotary != 0:
            pair = _rotated(pair, _load_turn((cos, sin, tables_rows), row, rows, LANES, HEADS), False, HEADS)
        if HEADS.norm is not None and not HEADS.norm_first:
            pair = _normalized(pair, mask, weights, biases, kind, HEADS)
        tl.store(target, tl.where(live, pair[0], 0.0), written)


@triton.jit
def _norm_backward(
    grad: tl.tuple, x: tl.tuple, mask: tl.tensor, weights: tl.tuple, kind: tl.tensor, HEADS: tl.constexpr
) -> tl.tuple:
    """The gradient of `x`, and each element's share of the weight's."""
    unit, rstd = _unit(x, mask, HEADS)
    dunit = _scaled(grad, weights, kind, HEADS)
    along = -_averaged(dunit[0] * unit[0], HEADS)
    own, other = tl.fma(unit[0], along, dunit[0]), tl.fma(unit[1], along, dunit[1])
    if HEADS.norm == "LayerNorm":
        mean = _averaged(dunit[0], HEADS)
        own, other = own - mean, other - mean
    return (own * rstd, other * rstd), grad[0] * unit[0]


@triton.jit
def _store_partial_sums(
    partials: tl.tuple, terms: tl.tensor, kind: tl.tensor, at: tl.tensor, inside: tl.tensor, HEADS: tl.constexpr
) -> None:
    lane, sums = tl.arange(0, terms.shape[1]), tl.sum(terms, 0)
    for i in tl.static_range(2):
        if partials[i] is not None:
            tl.store(partials[i] + at * HEADS.width + lane, sums, (lane < HEADS.width) & inside & (kind == i))


@triton.jit(do_not_specialize=["length", "spacing", "tables_rows", "rows"])
def heads_backward_kernel(
    grads: tl.tuple,
    length: tl.tensor,
    spacing: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weights: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    tables_rows: tl.tensor,
    weight_partials: tl.tuple,
    bias_partials: tl.tuple,
    rows: tl.tensor,
    sink: tl.tuple,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """The grid's columns are those of heads that are padded to a tile's width."""
    if FORMAT.skippable and scale_is_set(sink):
        return
    TOTAL: tl.constexpr = HEADS.queries + HEADS.keys + HEADS.values
    LANES: tl.constexpr = TILE.cols
    first_row, first_col, row, _ = locate_tile(TOTAL * LANES, FORMAT, TILE)
    head = first_col // LANES
    kind, index, count = _locate_head(head, HEADS)
    lane, live = tl.arange(0, LANES)[None, :], (row < rows)[:, None]
    mask = live & (lane < HEADS.width)
    place = row
    if spacing != length:
        place = row + (row.to(tl.int32) // length).to(tl.int64) * (spacing - length)
    source = _pick(kind, grads[0], grads[1], grads[2]) + (place[:, None] * count + index) * HEADS.width
    if kind == VALUE:
        dx = widen(tl.load(source + lane, mask, other=0.0))
    else:
        grad = _load_pair(source, live, HEADS.width, LANES, HEADS)
        if HEADS.rotary != 0:
            turn = _load_turn((cos, sin, tables_rows), row, rows, LANES, HEADS)
            if HEADS.norm is None or HEADS.norm_first:
                grad = _rotated(grad, turn, True, HEADS)
        if HEADS.norm is not None:
            normed = _load_pair(x + row[:, None] * x_stride + head * HEADS.width, live, HEADS.width, LANES, HEADS)
            if HEADS.rotary != 0 and not HEADS.norm_first:
                normed = _rotated(normed, turn, False, HEADS)
            bias_terms = grad[0]
            grad, weight_terms = _norm_backward(grad, normed, mask, weights, kind, HEADS)
            if not FORMAT.measure:
                at = first_row // TILE.rows * count + index
                _store_partial_sums(weight_partials, weight_terms, kind, at, first_row < rows, HEADS)
                _store_partial_sums(bias_partials, bias_terms, kind, at, first_row < rows, HEADS)
            if HEADS.rotary != 0 and not HEADS.norm_first:
                grad = _rotated(grad, turn, True, HEADS)
        dx = grad[0] if HEADS.norm is None else tl.where(mask, grad[0], 0.0)
    start = head * HEADS.width
    store_tiles((dx,), first_row, start, start + HEADS.width, rows, TOTAL * HEADS.width, sink, FORMAT)
