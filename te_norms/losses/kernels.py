"""The kernels that read logits: one pass for each row's statistics, and one for the gradient."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from te_norms.losses.types import CHUNK_ALIGNMENT, Group, Loss, RowStatistics
from te_norms.quantization.codec import FLOAT32_MAX, widen
from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.sink import make_sink
from te_norms.quantization.store import padded, store_tiles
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
from te_norms.runtime.launch import Launch
from te_norms.runtime.shapes import ceil_div, next_power_of_2, packed, row_count, strided_rows
from te_norms.runtime.tuning import plan_cache

LOG2_E = tl.constexpr(math.log2(math.e))
ALIGNMENT = tl.constexpr(CHUNK_ALIGNMENT)
DEPTH = tl.constexpr(4)  # the logits that a lane takes in one step
STEP_LOGITS, STEP_WARPS = 4096, 4  # of one step along the rows


class _Terms(NamedTuple):
    """A term that is off is `None`, and so compiled out. Any value of the others takes the same binary."""

    smoothing: float | None
    uniform: float | None  # the share of the smoothing that each class gets
    cap: float | None
    inverse_cap: float | None
    z_loss: float | None


@triton.jit
def _capped(logits: tl.tensor, terms: tl.tuple) -> tl.tuple:
    """The logits under their cap, and its slope. The cap multiplies any error, so a small tanh is a series."""
    slope = 1.0
    if terms.cap is not None:
        a = logits * terms.inverse_cap
        square = a * a
        series = a + a * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        decay = tl.exp2(tl.abs(a) * (-2 * LOG2_E))
        unit = tl.where(square < 1 / 16, series, tl.where(a < 0, decay - 1.0, 1.0 - decay) / (1.0 + decay))
        logits, slope = unit * terms.cap, 1.0 - unit * unit
    return logits, slope


@triton.jit
def _softmax_factor(peak: tl.tensor, log_sum: tl.tensor, terms: tl.tuple) -> tl.tensor:
    return 1.0 if terms.z_loss is None else 1.0 + 2.0 * terms.z_loss * (peak + log_sum)


@triton.jit(do_not_specialize=["rows"])
def logit_statistics_kernel(
    logits: tl.tensor,
    stride: tl.tensor,
    labels: tl.tensor,
    terms: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    out: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Each lane keeps its own peak and sum, so that threads exchange nothing until the row ends."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    peaks = tl.full((ROWS, COLS // DEPTH), -FLOAT32_MAX, tl.float32)  # finite, so that a lane of -inf sums to 0
    sums = tl.zeros((ROWS, COLS // DEPTH), tl.float32)
    totals = tl.zeros((ROWS, COLS // DEPTH), tl.float32)
    for start in range(0, cols, COLS):
        col = start + tl.arange(0, COLS)
        inside = (row < rows)[:, None] & (col < cols)[None, :]
        values, _ = _capped(load_tile(logits, stride, row, col, inside), terms)
        if terms.smoothing is not None:
            totals += tl.sum(tl.reshape(values, (ROWS, DEPTH, COLS // DEPTH)), 1)
        lanes = tl.reshape(tl.where(inside, values, -float("inf")), (ROWS, DEPTH, COLS // DEPTH))
        raised = tl.maximum(peaks, tl.max(lanes, 1))
        sums = sums * tl.exp2((peaks - raised) * LOG2_E) + tl.sum(tl.exp2((lanes - raised[:, None, :]) * LOG2_E), 1)
        peaks = raised
    peak = tl.max(peaks, 1)
    log_sum = tl.log(tl.sum(sums * tl.exp2((peaks - peak[:, None]) * LOG2_E), 1))

    label = tl.load(labels + row, row < rows, other=-1)
    target, cap_slope = _capped(widen(tl.load(logits + row * stride + label, label >= 0, other=0.0)), terms)
    loss = log_sum - (target - peak)
    slope = tl.exp2(loss * -LOG2_E) * _softmax_factor(peak, log_sum, terms) - 1.0
    if terms.smoothing is not None:
        loss = (1.0 - terms.smoothing) * loss + terms.smoothing * (log_sum - (tl.sum(totals, 1) / cols - peak))
        slope += terms.smoothing - terms.uniform
    if terms.z_loss is not None:
        loss += terms.z_loss * (peak + log_sum) * (peak + log_sum)
    tl.store(out.loss + row, tl.where(label >= 0, loss, 0.0), row < rows)
    tl.store(out.peak + row, peak, row < rows)
    tl.store(out.log_sum + row, log_sum, row < rows)
    tl.store(out.target_slope + row, slope * cap_slope, row < rows)


@triton.jit
def _gradient_tile(
    corner: tl.tuple, operands: tl.tuple, FORMAT: tl.constexpr, SIDE_FORMAT: tl.constexpr, TILE: tl.constexpr
) -> None:
    logits, stride, vectors, terms, first_block, group_rows, rows, cols, sink, side_sink = operands
    labels, weights, peaks, log_sums, target_slopes = vectors
    first_row, first_col, row, col = tile_lanes(corner, FORMAT, TILE)
    inside = (row < rows)[:, None] & (col < cols)[None, :]
    values, cap_slope = _capped(load_tile(logits, stride, row, col, inside), terms)
    weight, peak = load_vector(weights, row, rows), load_vector(peaks, row, rows)
    log_sum = load_vector(log_sums, row, rows)
    # Left to choose which of two products to fuse, the compiler would round each variant differently.
    softmax = tl.exp2(tl.fma(values - peak[:, None], LOG2_E, (log_sum * -LOG2_E)[:, None]))
    factor = (weight * _softmax_factor(peak, log_sum, terms))[:, None]
    grad = softmax * factor if terms.smoothing is None else tl.fma(softmax, factor, (weight * -terms.uniform)[:, None])
    at_target = 0.0 if target_slopes is None else (weight * load_vector(target_slopes, row, rows))[:, None]
    is_target = col[None, :] == tl.load(labels + row, row < rows, other=-1)[:, None]
    grad = tl.where(inside, tl.where(is_target, at_target, grad * cap_slope), 0.0)
    store_tiles((grad,), first_row, first_col, padded(cols, FORMAT.pad), rows, cols, sink, FORMAT)
    group_row = first_row + first_block.to(tl.int64) * ALIGNMENT
    store_tiles((grad,), group_row, first_col, padded(cols, SIDE_FORMAT.pad), group_rows, cols, side_sink, SIDE_FORMAT)


@triton.jit(do_not_specialize=["first_block", "group_rows", "rows"])
def logit_gradient_kernel(
    logits: tl.tensor,
    stride: tl.tensor,
    vectors: tl.tuple,
    terms: tl.tuple,
    first_block: tl.tensor,
    group_rows: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    sink: tl.tuple,
    side_sink: tl.tuple,
    FORMAT: tl.constexpr,
    SIDE_FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The side result is the group's, in which these rows start `first_block` aligned blocks down."""
    operands = (logits, stride, vectors, terms, first_block, group_rows, rows, cols, sink, side_sink)
    if TILE.strips == 0:
        _gradient_tile(tile_corner(tl.program_id(0), cols, TILE), operands, FORMAT, SIDE_FORMAT, TILE)
    else:
        is_wide, wide, tall = locate_strip(tl.program_id(0), cols, TILE)
        if is_wide:
            _gradient_tile(wide, operands, FORMAT.by_rows, SIDE_FORMAT.by_rows, TILE.by_rows)
        else:
            _gradient_tile(tall, operands, FORMAT.by_columns, SIDE_FORMAT.by_columns, TILE.by_columns)


def _terms(loss: Loss, cols: int) -> _Terms:
    smoothing, cap = loss.label_smoothing or None, loss.softcap
    return _Terms(smoothing, smoothing and smoothing / cols, cap, cap and 1 / cap, loss.z_loss or None)


def _rows(logits: Tensor) -> tuple[Tensor | None, int]:
    """A last chunk of one row keeps the stride of the others, and so their binary."""
    source, stride = strided_rows(logits)
    return source, logits.stride(0) if logits.dim() == 2 and source is logits else stride


@plan_cache
def _statistics_launch(cols: int) -> tuple[Launch, int]:
    """And the rows of one program."""
    width = min(max(next_power_of_2(cols), 128), STEP_LOGITS)
    return Launch(logit_statistics_kernel, (STEP_LOGITS // width, width), STEP_WARPS), STEP_LOGITS // width


@plan_cache
def _gradient_plan(request: Request, group: Request, has_scale: bool, device: Capabilities) -> TilePlan:
    results = (request, has_scale, False), (group, has_scale, False)
    return TilePlan.of(logit_gradient_kernel, "logit_gradient", (), device, *results)


def statistics(loss: Loss, logits: Tensor, labels: Tensor, out: RowStatistics) -> None:
    rows, cols = row_count(logits), logits.shape[-1]
    launch, height = _statistics_launch(cols)
    launch(ceil_div(rows, height), logits.device, (*_rows(logits), labels, _terms(loss, cols), rows, cols, out))


def gradient(
    loss: Loss,
    request: Request,
    logits: Tensor,
    vectors: tuple[Tensor | None, ...],
    out: Outputs,
    group: Group,
    scale: Tensor | None,
) -> None:
    device, rows, cols = logits.device, row_count(logits), logits.shape[-1]
    plan = _gradient_plan(request, group.request, scale is not None, capabilities(device))
    sink = plan.sink(out, rows, cols, scale, None, device)
    side = make_sink(plan.formats[1], False, group.out, cols, scale, None, None, device)
    inputs = *_rows(logits), tuple(map(packed, vectors)), _terms(loss, cols)
    plan.launch(rows, cols, device, (*inputs, group.first_row // CHUNK_ALIGNMENT, group.rows, rows, cols, sink, side))
    finish_sums(sink, out)
