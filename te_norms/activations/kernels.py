"""Tile kernels of the activations, and their launchers."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from te_norms.activations.functions import value_and_slope
from te_norms.activations.types import Activation, ActivationGradients
from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.sink import make_sink
from te_norms.quantization.spec import ROW
from te_norms.quantization.store import padded, program_index, scale_is_set, store_tiles
from te_norms.quantization.tiles import (
    TilePlan,
    finish_sums,
    load_tile,
    load_vector,
    locate_strip,
    tile_corner,
    tile_lanes,
)
from te_norms.runtime.device import Capabilities, capabilities
from te_norms.runtime.shapes import next_power_of_2, packed, row_count, strided_rows
from te_norms.runtime.tuning import MAX_RESIDENT_WIDTH, plan_cache

_LEAST_WIDTH = 128  # the most padding that a row gets


@triton.jit
def _load_halves(source: tl.tuple, lanes: tl.tuple, rows: tl.tensor, cols: tl.tensor, ACT: tl.constexpr) -> tl.tuple:
    x, x_stride, up, up_stride, _ = source
    _, first_col, row, col = lanes
    if ACT.interleaved:
        both = 2 * first_col + tl.arange(0, 2 * col.shape[0])
        pairs = load_tile(x, x_stride, row, both, (row < rows)[:, None] & (both < 2 * cols)[None, :])
        a, b = tl.split(tl.reshape(pairs, (row.shape[0], col.shape[0], 2)))
    else:
        mask = (row < rows)[:, None] & (col < cols)[None, :]
        a = load_tile(x, x_stride, row, col, mask)
        if not ACT.gated:
            b = a
        elif up is None:
            b = load_tile(x + cols, x_stride, row, col, mask)
        else:
            b = load_tile(up, up_stride, row, col, mask)
    return a, b


@triton.jit
def evaluate(source: tl.tuple, lanes: tl.tuple, rows: tl.tensor, cols: tl.tensor, ACT: tl.constexpr) -> tl.tuple:
    """The result, and its derivatives by the first and the second half of the input."""
    _, _, row, col = lanes
    a, b = _load_halves(source, lanes, rows, cols, ACT)
    bias = source[4]
    if bias is not None:
        a += load_vector(bias, col, cols)[None, :]
    if ACT.gated:
        if bias is not None:
            b += load_vector(bias + cols, col, cols)[None, :]
        if ACT.limit is None:
            value, slope = value_and_slope(a, ACT)
            y, by_a, by_b = value * b, slope * b, value
        else:
            value, slope = value_and_slope(tl.minimum(a, ACT.limit) + a * 0.0, ACT)
            linear = tl.minimum(tl.maximum(b, -ACT.limit), ACT.limit) + b * 0.0 + ACT.linear_offset
            y = value * linear
            by_a = slope * linear * tl.where(a <= ACT.limit, 1.0, 0.0)
            by_b = value * tl.where(tl.abs(b) <= ACT.limit, 1.0, 0.0)
    else:
        y, by_a = value_and_slope(a, ACT)
        by_b = by_a
    if bias is not None:  # without one, zeros outside the matrix give zero
        y = tl.where((row < rows)[:, None] & (col < cols)[None, :], y, 0.0)
    return y, by_a, by_b


@triton.jit
def row_factors(factors: tl.tuple, first_row: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Each row's slot, and the factor in that."""
    slot = tl.load(factors.slots + first_row + row, mask, other=0)
    return slot, tl.load(factors.weights + slot, mask, other=0.0).to(tl.float32)


@triton.jit
def forward_tile(
    program: tl.tensor, operands: tl.tuple, FORMAT: tl.constexpr, TILE: tl.constexpr, ACT: tl.constexpr
) -> None:
    source, factors, rows, cols, sink, shift = operands
    if not FORMAT.skippable or not scale_is_set(sink):
        lanes = tile_lanes(tile_corner(program, cols, TILE), FORMAT, TILE)
        y, _, _ = evaluate(source, lanes, rows, cols, ACT)
        if shift is not None and factors.weights is not None:
            y *= row_factors(factors, shift.row, lanes[2], lanes[2] < rows)[1][:, None]
        store_tiles((y,), lanes[0], lanes[1], padded(cols, FORMAT.pad), rows, cols, sink, FORMAT, shift)


@triton.jit(do_not_specialize=["rows"])
def activation_kernel(
    source: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    sink: tl.tuple,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ACT: tl.constexpr,
) -> None:
    forward_tile(program_index(FORMAT), (source, None, rows, cols, sink, None), FORMAT, TILE, ACT)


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
    """A gated gradient is stored as two tiles, `cols` apart. If scale blocks or padding STRADDLE the seam between the
    halves, programs cover the whole gradient instead, and each column picks its half."""
    source, factors, dy, dy_stride, rows, cols, sink, shift, side_sink, side_shift = operands
    first_row, first_col, row, col = tile_lanes(corner, FORMAT, TILE)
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
            sums = factors.partial_sums + (first_col // TILE.cols).to(tl.int64) * factors.size + slot
            tl.store(sums, tl.sum(grad * y, 1), (row < rows) & (first_col < cols))
        grad, y = grad * factor[:, None], y * factor[:, None]
    if STRADDLE:
        dx = tl.where(mask, grad * tl.where(first_half, by_a, by_b), 0.0)
        store_tiles((dx,), first_row, first_col, padded(2 * cols, FORMAT.pad), rows, 2 * cols, sink, FORMAT, shift)
    elif ACT.interleaved:
        dx = tl.interleave(grad * by_a, grad * by_b)
        store_tiles((dx,), first_row, 2 * first_col, padded(2 * cols, FORMAT.pad), rows, 2 * cols, sink, FORMAT, shift)
    elif ACT.gated:
        store_tiles((grad * by_a, grad * by_b), first_row, first_col, cols, rows, 2 * cols, sink, FORMAT, shift)
    else:
        store_tiles((grad * by_a,), first_row, first_col, padded(cols, FORMAT.pad), rows, cols, sink, FORMAT, shift)
    step = padded(cols, SIDE_FORMAT.pad)
    store_tiles((y,), first_row, first_col, step, rows, cols, side_sink, SIDE_FORMAT, side_shift)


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
    else:
        is_wide, wide, tall = locate_strip(program, width, TILE)
        if is_wide:
            _backward_tile(wide, operands, FORMAT.by_rows, SIDE_FORMAT.by_rows, TILE.by_rows, ACT, STRADDLE, True)
        else:
            _backward_tile(
                tall, operands, FORMAT.by_columns, SIDE_FORMAT.by_columns, TILE.by_columns, ACT, STRADDLE, False
            )


@triton.jit(do_not_specialize=["rows"])
def activation_backward_kernel(
    source: tl.tuple,
    dy: tl.tensor,
    dy_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    sink: tl.tuple,
    side_sink: tl.tuple,
    FORMAT: tl.constexpr,
    SIDE_FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ACT: tl.constexpr,
    STRADDLE: tl.constexpr,
) -> None:
    operands = source, None, dy, dy_stride, rows, cols, sink, None, side_sink, None
    program = program_index(FORMAT.by_rows if TILE.strips else FORMAT)
    backward_tile(program, operands, FORMAT, SIDE_FORMAT, TILE, ACT, STRADDLE)


def _family(act: Activation, grouped: bool) -> str:
    return "grouped_" * grouped + ("gated" if act.gated else "activation")


@plan_cache
def forward_plan(
    kernel: Any,
    act: Activation,
    width: int,
    device: Capabilities,
    result: tuple[Request, bool, bool],
    grouped: bool = False,
    measured: bool = False,
) -> TilePlan:
    """Scales of rows need no measuring pass if a program can hold its rows."""
    request, tile_width = result[0], max(next_power_of_2(width), _LEAST_WIDTH)
    has_row_scales = request.spec is not None and request.spec.block == ROW and request.rowwise
    whole_rows = has_row_scales and not request.columnwise and tile_width <= MAX_RESIDENT_WIDTH
    return TilePlan.of(
        kernel,
        _family(act, grouped),
        (act,),
        device,
        result,
        width=tile_width if whole_rows else None,
        stacked=grouped,
        backwards=not grouped,
        measured=measured,
        whole_rows=whole_rows,
    )


@plan_cache
def backward_plan(
    kernel: Any,
    act: Activation,
    width: int,
    device: Capabilities,
    *results: tuple[Request, bool, bool],
    grouped: bool = False,
    measured: bool = False,
) -> tuple[TilePlan, bool]:
    request = results[0][0]
    seam = max(request.pad, request.spec.block[1] if request.spec else 1)
    straddle = act.gated and not act.interleaved and width % seam != 0
    # A tile's shape orders the sums over it, which must not depend on who measured.
    family = "phased_" * (grouped and measured) + _family(act, grouped) + "_backward"
    return TilePlan.of(kernel, family, (act, straddle), device, *results, stacked=grouped, measured=measured), straddle


def source_of(x: Tensor, up: Tensor | None, bias: Tensor | None) -> tuple[Any, ...]:
    return (*strided_rows(x), *strided_rows(up), packed(bias))


def forward(
    act: Activation,
    request: Request,
    x: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    width: int,
    out: Outputs,
    scale: Tensor | None,
    amax: Tensor | None,
    measured: Tensor | None = None,
) -> None:
    """`measured` is the result's amax, if that is known."""
    device, rows, result = x.device, row_count(x), (request, scale is not None, amax is not None)
    plan = forward_plan(activation_kernel, act, int(width), capabilities(device), result, measured=measured is not None)
    sink = plan.sink(out, rows, width, scale, amax, device, measured)
    plan.launch(rows, width, device, (source_of(x, up, bias), rows, width, sink))
    finish_sums(sink, out)


def backward(
    act: Activation,
    request: Request,
    rebuild: Request,
    dy: Tensor,
    x: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    grads: ActivationGradients,
    rebuild_scale: Tensor | None,
    scale: Tensor | None,
    amax: Tensor | None,
    measured: Tensor | None = None,
) -> None:
    device, rows, width = x.device, row_count(x), int(dy.shape[-1])
    results = (request, scale is not None, amax is not None), (rebuild, rebuild_scale is not None, False)
    plan, straddle = backward_plan(
        activation_backward_kernel, act, width, capabilities(device), *results, measured=measured is not None
    )
    sink = plan.sink(grads.input, rows, 2 * width if act.gated else width, scale, amax, device, measured)
    side = make_sink(plan.formats[1], plan.measures[1], grads.rebuilt, width, rebuild_scale, None, None, device)
    arguments = (source_of(x, up, bias), *strided_rows(dy), rows, width, sink, side)
    plan.launch(rows, 2 * width if straddle else width, device, arguments)
    finish_sums(sink, grads.input)
