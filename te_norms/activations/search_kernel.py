"""Finds the amax of an activation, or of its input's gradient, from the few segments in which it can lie.

The peaks of the inputs give a bound for each segment of the result. A program takes its segments from the largest
bound down, and stops at the amax that all programs have found so far. The order changes the work, never the result.
Sorted rows have an amax for each group, and a program then keeps to one slab.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from te_norms.activations.functions import value_and_slope
from te_norms.activations.group_kernels import Factors, factors_of
from te_norms.activations.inputs import evaluate, row_factors
from te_norms.activations.kernels import source_of
from te_norms.activations.types import Activation
from te_norms.quantization import peaks
from te_norms.quantization.codec import magnitude_bits, round_to
from te_norms.quantization.groups import SLAB, Groups
from te_norms.quantization.peaks import WithPeaks
from te_norms.quantization.sink import dtype_name
from te_norms.quantization.stack_tiles import SLAB_FIELDS
from te_norms.quantization.tiles import load_tile
from te_norms.runtime.device import capabilities
from te_norms.runtime.launch import Launch
from te_norms.runtime.shapes import ceil_div, packed, strided_rows
from te_norms.runtime.sizes import derived
from te_norms.runtime.tuning import plan_cache

SEGMENT = tl.constexpr(peaks.SEGMENT)
_LANES, _MOST_TURNS, _WARPS = 16, 16, 4  # on each turn, a program reads one segment for each lane
_PROGRAMS_PER_MULTIPROCESSOR = 8
SLACK = tl.constexpr(1.001)  # for the approximate instructions in the functions
OVERSHOOT = tl.constexpr(1.13)  # GELU's slope rises to 1.129 and that of swish to 1.1, before they settle at 1


@triton.jit
def _bounds(x_peaks: tl.tensor, dy_peaks: tl.tensor, place: tl.tuple, factor: tl.tensor, ACT: tl.constexpr) -> tl.tuple:
    """Of each half of the result. Every function is increasing above 0, and no larger in magnitude below it."""
    offset, second_half, mask = place
    value, slope = value_and_slope(tl.load(x_peaks + offset, mask, other=0.0).to(tl.float32), ACT)
    if ACT.function == "sigmoid":
        slope = slope * 0.0 + 0.25
    linear = tl.load(x_peaks + second_half + offset, mask, other=0.0).to(tl.float32) if ACT.gated else 1.0
    if dy_peaks is None:
        bounds = (value * SLACK * linear * factor,)
    else:
        grad = tl.load(dy_peaks + offset, mask, other=0.0).to(tl.float32) * factor
        bounds = (grad * (slope * OVERSHOOT * linear),)
        if ACT.gated:
            bounds += (grad * (value * SLACK),)
    return bounds


@triton.jit
def _magnitudes(parts: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    bits = magnitude_bits(round_to(parts[0], DTYPE))
    return bits if len(parts) == 1 else tl.maximum(bits, magnitude_bits(round_to(parts[len(parts) - 1], DTYPE)))


@triton.jit
def _factors_at(factors: tl.tuple, row: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return 1.0 if factors.weights is None else row_factors(factors, 0, row, mask)[1]


@triton.jit
def _share(slabs: tl.tensor, rows: tl.tensor, height: tl.tensor, segments: tl.tensor) -> tl.tuple:
    """A program's column of segments, its first row, the end of its matrix or slab, and its group."""
    if slabs is None:
        share = tl.program_id(0) % segments, (tl.program_id(0) // segments).to(tl.int64) * height, rows, 0
    else:  # a group's columns start far apart in time, so that the later ones find an amax to compare with
        count = tl.num_programs(0) // segments
        entry = slabs + tl.program_id(0) % count * SLAB_FIELDS
        start = tl.load(entry).to(tl.int64)
        share = tl.program_id(0) // count, start, start + tl.load(entry + 1), tl.load(entry + 2)
    return share


@triton.jit(do_not_specialize=["peaks_stride", "rows", "turns", "factors"])
def amax_search_kernel(
    source: tl.tuple,
    x_peaks: tl.tensor,
    dy: tl.tensor,
    dy_stride: tl.tensor,
    dy_peaks: tl.tensor,
    peaks_stride: tl.tensor,
    rows: tl.tensor,
    turns: tl.tensor,
    cols: tl.tensor,
    slabs: tl.tensor,
    factors: tl.tuple,
    measured: tl.tensor,
    ACT: tl.constexpr,
    DTYPE: tl.constexpr,
    LANES: tl.constexpr,
    MOST_TURNS: tl.constexpr,
) -> None:
    """Each lane has `turns` neighbouring rows, in one column of segments."""
    segments, turn = cols // SEGMENT, tl.arange(0, MOST_TURNS)[None, :]
    segment, start, end, group = _share(slabs, rows, LANES * turns, segments)
    amax = measured.to(tl.pointer_type(tl.int32), bitcast=True) + group
    first_rows = start + tl.arange(0, LANES) * turns
    col, stride = segment * SEGMENT + tl.arange(0, SEGMENT), peaks_stride.to(tl.int64)
    inside = (turn < turns) & (first_rows[:, None] + turn < end)
    place = segment * stride + first_rows[:, None] + turn, segments * stride, inside
    factor = _factors_at(factors, first_rows[:, None] + turn, inside)
    bounds = _magnitudes(_bounds(x_peaks, dy_peaks, place, factor, ACT), DTYPE)

    # An atomic gives all threads the same value, as their barriers need. Loads could see different moments.
    found = tl.atomic_max(amax, 0, sem="relaxed")
    highest, picked = tl.max(bounds, 1, return_indices=True)
    while tl.max(highest, 0) > found:
        row = tl.where(highest > found, first_rows + picked, end)
        y, by_a, by_b = evaluate(source, (0, 0, row, col), end, cols, ACT)
        row_factor = _factors_at(factors, row[:, None], (row < end)[:, None])
        if dy is None:
            parts = (y * row_factor,)
        else:
            grad = load_tile(dy, dy_stride, row, col, (row < end)[:, None]) * row_factor
            parts = (grad * by_a, grad * by_b) if ACT.gated else (grad * by_a,)
        seen = tl.max(tl.max(_magnitudes(parts, DTYPE), 1), 0)
        found = tl.maximum(seen, tl.atomic_max(amax, seen, sem="relaxed"))
        bounds = tl.where(turn == picked[:, None], 0, bounds)
        highest, picked = tl.max(bounds, 1, return_indices=True)


@plan_cache
def _launch_for(act: Activation, dtype: torch.dtype, most_turns: int) -> Launch:
    return Launch(amax_search_kernel, (act, dtype_name(dtype), _LANES, most_turns), _WARPS)


def search(
    act: Activation,
    dtype: torch.dtype,
    x: WithPeaks,
    dy: WithPeaks | None,
    measured: Tensor,
    groups: Groups | None = None,
    factors: Tensor | None = None,
) -> None:
    """Raises `measured` to the amax of the result, once that is rounded to `dtype`."""
    (rows, cols), device = x.values.shape, measured.device
    cols, x_peaks = cols // 2 if act.gated else cols, packed(x.peaks)
    assert x_peaks is not None
    segments = cols // peaks.SEGMENT
    if groups is None:
        # Where the peaks rule nothing out, a small matrix must still be spread over the whole GPU.
        wanted = _PROGRAMS_PER_MULTIPROCESSOR * capabilities(device).multiprocessors
        most_turns, turns = _MOST_TURNS, derived(min, ceil_div(rows * segments, _LANES * wanted), _MOST_TURNS)
        down, slabs = ceil_div(rows, _LANES * turns), None
    else:
        most_turns = turns = SLAB // _LANES
        down, slabs = groups.slabs.shape[0], packed(groups.slabs)
    routing = Factors(None, None, None, None) if groups is None else factors_of(groups, factors)
    of_dy = (None, 0, None) if dy is None else (*strided_rows(dy.values), dy.peaks)
    arguments = source_of(x.values, None, None), x_peaks, *of_dy, x_peaks.shape[1], rows, turns, cols
    _launch_for(act, dtype, most_turns)(down * segments, device, (*arguments, slabs, routing, measured))
