"""Tile kernels of the activations, and their launchers."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from te_norms.activations import torch_path
from te_norms.activations.types import Activation, ActivationGradients
from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.sink import make_sink
from te_norms.quantization.store import padded, program_index, scale_is_set, store_tiles
from te_norms.quantization.tiles import (
    TilePlan,
    finish_sums,
    load_tile,
    load_vector,
    locate_strip,
    locate_tile,
    tile_corner,
    tile_lanes,
)
from te_norms.runtime.device import Capabilities, capabilities
from te_norms.runtime.shapes import packed, row_count, strided_rows
from te_norms.runtime.tuning import plan_cache

GELU_LINEAR = tl.constexpr(torch_path.GELU_LINEAR)
GELU_CUBIC = tl.constexpr(torch_path.GELU_CUBIC)
NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    # The square of an approximate rsqrt costs two instructions, where a division costs six.
    root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def _tail_over_bell(x: tl.tensor) -> tl.tensor:
    """The normal distribution beyond `x`, over `exp(-x^2 / 2)`. With `erf` the kernels are bound by arithmetic.

    It is formula 26.2.17 of Abramowitz and Stegun, whose tail is within 7.5e-8.
    """
    root = tl.rsqrt(tl.fma(x, 0.2316419, 1.0))
    t = root * root
    terms = tl.fma(tl.fma(tl.fma(tl.fma(t, 1.330274429, -1.821255978), t, 1.781477937), t, -0.356563782), t, 0.31938153)
    return terms * t * NORMAL_PEAK


@triton.jit
def _value_and_slope(a: tl.tensor, ACT: tl.constexpr) -> tl.tuple:
    """Adding `a * 0` keeps an infinity visible where the function would flatten it.

    A slope is a sum of two products. Left to choose which one to fuse, the compiler rounds each variant differently.
    """
    if ACT.function == "swish":
        gate = _sigmoid(a * ACT.alpha)
        value, slope = a * gate, tl.fma(gate * (1.0 - gate), a * ACT.alpha, gate)
    elif ACT.function == "gelu_tanh":
        gate = _sigmoid(a * (a * a * GELU_CUBIC + GELU_LINEAR))
        value, slope = a * gate, tl.fma(gate * (1.0 - gate) * a, a * a * (3 * GELU_CUBIC) + GELU_LINEAR, gate)
    elif ACT.function == "gelu_erf":
        bell = tl.exp2(a * a * (-0.5 * LOG2_E))
        tail = _tail_over_bell(tl.abs(a))
        gate = tl.where(a > 0, tl.fma(-tail, bell, 1.0), tail * bell)
        value, slope = a * gate, tl.fma(a * bell, NORMAL_PEAK, gate)
    elif ACT.function == "sigmoid":
        gate = _sigmoid(a)
        value, slope = gate + a * 0.0, gate * (1.0 - gate) + a * 0.0
    else:
        value = tl.where(a > 0, a, 0.0) + a * 0.0
        if ACT.function == "relu":
            slope = tl.where(a > 0, 1.0, 0.0) + a * 0.0
        else:
            value, slope = value * value, 2.0 * value
    return value, slope


@triton.jit
def _evaluate(
    source: tl.tuple, row: tl.tensor, col: tl.tensor, mask: tl.tensor, cols: tl.tensor, ACT: tl.constexpr
) -> tl.tuple:
    """The result, and its derivatives by the first and the second half of the input."""
    x, x_stride, up, up_stride, bias = source
    a = load_tile(x, x_stride, row, col, mask)
    if bias is not None:
        a += load_vector(bias, col, cols)[None, :]
    if ACT.gated:
        b = load_tile(x + cols, x_stride, row, col, mask) if up is None else load_tile(up, up_stride, row, col, mask)
        if bias is not None:
            b += load_vector(bias + cols, col, cols)[None, :]
        if ACT.limit is None:
            value, slope = _value_and_slope(a, ACT)
            y, by_a, by_b = value * b, slope * b, value
        else:
            value, slope = _value_and_slope(tl.minimum(a, ACT.limit) + a * 0.0, ACT)
            linear = tl.minimum(tl.maximum(b, -ACT.limit), ACT.limit) + b * 0.0 + ACT.linear_offset
            y = value * linear
            by_a = slope * linear * tl.where(a <= ACT.limit, 1.0, 0.0)
            by_b = value * tl.where(tl.abs(b) <= ACT.limit, 1.0, 0.0)
    else:
        y, by_a = _value_and_slope(a, ACT)
        by_b = by_a
    if bias is not None:  # without one, zeros outside the matrix give zero
        y = tl.where(mask, y, 0.0)
    return y, by_a, by_b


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
    if FORMAT.skippable and scale_is_set(sink):
        return
    first_row, first_col, row, col = locate_tile(cols, FORMAT, TILE)
    y, _, _ = _evaluate(source, row, col, (row < rows)[:, None] & (col < cols)[None, :], cols, ACT)
    store_tiles((y,), first_row, first_col, padded(cols, FORMAT.pad), rows, cols, sink, FORMAT)


@triton.jit
def _backward_tile(
    corner: tl.tuple,
    operands: tl.tuple,
    FORMAT: tl.constexpr,
    SIDE_FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ACT: tl.constexpr,
    STRADDLE: tl.constexpr,
) -> None:
    """A gated gradient is stored as two tiles, `cols` apart. If scale blocks or padding STRADDLE the seam between the
    halves, programs cover the whole gradient instead, and each column picks its half."""
    source, dy, dy_stride, rows, cols, sink, side_sink = operands
    first_row, first_col, row, col = tile_lanes(corner, FORMAT, TILE)
    source_col = tl.where(col < cols, col, col - cols) if STRADDLE else col
    mask = (row < rows)[:, None] & (source_col < cols)[None, :]
    y, by_a, by_b = _evaluate(source, row, source_col, mask, cols, ACT)
    grad = load_tile(dy, dy_stride, row, source_col, mask)
    if STRADDLE:
        first_half = (col < cols)[None, :]
        dx = tl.where(mask, grad * tl.where(first_half, by_a, by_b), 0.0)
        store_tiles((dx,), first_row, first_col, padded(2 * cols, FORMAT.pad), rows, 2 * cols, sink, FORMAT)
        y = tl.where(first_half, y, 0.0)
    elif ACT.gated:
        store_tiles((grad * by_a, grad * by_b), first_row, first_col, cols, rows, 2 * cols, sink, FORMAT)
    else:
        store_tiles((grad * by_a,), first_row, first_col, padded(cols, FORMAT.pad), rows, cols, sink, FORMAT)
    store_tiles((y,), first_row, first_col, padded(cols, SIDE_FORMAT.pad), rows, cols, side_sink, SIDE_FORMAT)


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
    """The strips of one tile go to neighbouring programs, so that the second direction reads it from L2."""
    operands, width = (source, dy, dy_stride, rows, cols, sink, side_sink), 2 * cols if STRADDLE else cols
    if TILE.strips == 0:
        if not FORMAT.skippable or not scale_is_set(sink):
            corner = tile_corner(program_index(FORMAT), width, TILE)
            _backward_tile(corner, operands, FORMAT, SIDE_FORMAT, TILE, ACT, STRADDLE)
    else:
        is_wide, wide, tall = locate_strip(width, TILE)
        if is_wide:
            _backward_tile(wide, operands, FORMAT.by_rows, SIDE_FORMAT.by_rows, TILE.by_rows, ACT, STRADDLE)
        else:
            _backward_tile(tall, operands, FORMAT.by_columns, SIDE_FORMAT.by_columns, TILE.by_columns, ACT, STRADDLE)


def _family(act: Activation) -> str:
    return "gated" if act.gated else "activation"


@plan_cache
def _forward_plan(act: Activation, request: Request, has_scale: bool, record: bool, device: Capabilities) -> TilePlan:
    return TilePlan.of(activation_kernel, _family(act), (act,), device, (request, has_scale, record))


@plan_cache
def _backward_plan(
    act: Activation, width: int, device: Capabilities, *results: tuple[Request, bool, bool]
) -> tuple[TilePlan, bool]:
    request = results[0][0]
    seam = max(request.pad, request.spec.block[1] if request.spec else 1)
    straddle = act.gated and width % seam != 0
    family = _family(act) + "_backward"
    return TilePlan.of(activation_backward_kernel, family, (act, straddle), device, *results), straddle


def _source(x: Tensor, up: Tensor | None, bias: Tensor | None) -> tuple[Any, ...]:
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
) -> None:
    plan = _forward_plan(act, request, scale is not None, amax is not None, capabilities(x.device))
    plan.run((_source(x, up, bias),), row_count(x), width, out, scale, amax, x.device)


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
) -> None:
    device, rows, width = x.device, row_count(x), int(dy.shape[-1])
    results = (request, scale is not None, amax is not None), (rebuild, rebuild_scale is not None, False)
    plan, straddle = _backward_plan(act, width, capabilities(device), *results)
    sink = plan.sink(grads.input, rows, 2 * width if act.gated else width, scale, amax, device)
    side = make_sink(plan.formats[1], plan.measures[1], grads.rebuilt, rows, width, rebuild_scale, None, None, device)
    arguments = (_source(x, up, bias), *strided_rows(dy), rows, width, sink, side)
    plan.launch(rows, 2 * width if straddle else width, device, arguments)
    finish_sums(sink, grads.input)
