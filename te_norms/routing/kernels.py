"""The kernels that gather rows."""

import functools
import operator

import triton
import triton.language as tl
from torch import Tensor

from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.store import padded, store_tiles
from te_norms.quantization.tiles import TilePlan, load_tile, load_vector, locate_tile
from te_norms.runtime.device import Capabilities, capabilities
from te_norms.runtime.launch import Launch
from te_norms.runtime.shapes import next_power_of_2, strided_rows
from te_norms.runtime.tuning import plan_cache

_FEW_SLOTS = tl.constexpr(8)
_BYTES_IN_FLIGHT = 2**16  # half the registers that four warps can have
_SCANNED_SLOTS = tl.constexpr(32)
_DOT_ELEMENTS = 4096


@triton.jit
def _add_slots(
    total: tl.tensor, inputs: tl.tuple, weights: tl.tensor, first: tl.tensor, end: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """Adds the terms of `COUNT` slots. All their loads come before any sum, so that they are in flight together."""
    x, stride, sources, index, in_rows, col, in_cols = inputs
    tiles = ()
    factors = ()
    for i in tl.static_range(COUNT):
        source = tl.load(index + first + i, in_rows & (first + i < end), other=-1)
        named = (source >= 0) & (source < sources)
        tile = load_tile(x, stride, source.to(tl.int64), col, named[:, None] & in_cols[None, :])
        tiles += (tile,)  # type: ignore[assignment]
        if weights is not None:
            factors += (tl.load(weights + first + i, named, other=0.0).to(tl.float32),)  # type: ignore[assignment]
    for i in tl.static_range(COUNT):
        total += tiles[i] if weights is None else tiles[i] * factors[i][:, None]
    return total


@triton.jit
def _slots_in_use(index: tl.tensor, in_rows: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """A map made from a mask has a slot for each expert, and all but the first few hold -1."""
    ends = tl.zeros((index.shape[0], _SCANNED_SLOTS), tl.int32)
    for first in range(0, slots, _SCANNED_SLOTS):
        slot = first + tl.arange(0, _SCANNED_SLOTS)[None, :]
        source = tl.load(index[:, None] + slot, in_rows[:, None] & (slot < slots), other=-1)
        ends = tl.where(source >= 0, slot + 1, ends)
    return tl.max(tl.max(ends, 1), 0)


@triton.jit(do_not_specialize=["sources", "index_stride", "weights_stride", "rows"])
def gather_sum_kernel(
    x: tl.tensor,
    stride: tl.tensor,
    sources: tl.tensor,
    index: tl.tensor,
    index_stride: tl.tensor,
    weights: tl.tensor,
    weights_stride: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    sink: tl.tuple,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    SLOTS: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
) -> None:
    """`SLOTS` is `slots`, but one binary serves every count over `_FEW_SLOTS`."""
    first_row, first_col, row, col = locate_tile(cols, FORMAT, TILE)
    STEP: tl.constexpr = max(1, min(IN_FLIGHT // (TILE.rows * TILE.cols), SLOTS, _FEW_SLOTS))
    if weights is not None:
        weights += row * weights_stride
    index += row * index_stride
    inputs = x, stride, sources, index, row < rows, col, col < cols
    total = tl.zeros((TILE.rows, TILE.cols), tl.float32)
    if SLOTS <= STEP:
        total = _add_slots(total, inputs, weights, 0, SLOTS, SLOTS)
    else:
        end = slots if SLOTS <= _FEW_SLOTS else _slots_in_use(index, row < rows, slots)
        for first in range(0, end, STEP):
            total = _add_slots(total, inputs, weights, first, end, STEP)
    if weights is not None:  # an infinite weight makes NaN of the padding
        total = tl.where((col < cols)[None, :], total, 0.0)
    store_tiles((total,), first_row, first_col, padded(cols, FORMAT.pad), rows, cols, sink, FORMAT)


@triton.jit(do_not_specialize=["sources", "index_stride"])
def gather_dot_kernel(
    x: tl.tensor,
    stride: tl.tensor,
    sources: tl.tensor,
    index: tl.tensor,
    index_stride: tl.tensor,
    other: tl.tensor,
    other_stride: tl.tensor,
    slots: tl.tensor,
    cols: tl.tensor,
    out: tl.tensor,
    STEP: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """A program takes one row of `other`, and `STEP` of its slots at a time."""
    row = tl.program_id(0).to(tl.int64)
    for first in range(0, slots, STEP):
        slot = first + tl.arange(0, STEP)
        source = tl.load(index + row * index_stride + slot, slot < slots, other=-1)
        named = (source >= 0) & (source < sources)
        dots = tl.zeros((STEP,), tl.float32)
        if tl.max(named.to(tl.int32), 0) > 0:
            sums = tl.zeros((STEP, COLS), tl.float32)
            for first_col in range(0, cols, COLS):
                col = first_col + tl.arange(0, COLS)
                rows = load_tile(x, stride, source.to(tl.int64), col, named[:, None] & (col < cols)[None, :])
                sums += rows * load_vector(other + row * other_stride, col, cols)[None, :]
            dots = tl.where(named, tl.sum(sums, 1), 0.0)
        tl.store(out + row * slots + slot, dots, slot < slots)


@plan_cache
def _gather_plan(request: Request, slots: int, itemsize: int, aligned: bool, device: Capabilities) -> TilePlan:
    # A cast needs registers of its own, and an unaligned load takes one for each element.
    in_flight = _BYTES_IN_FLIGHT // itemsize // (1 if request.spec is None else 2) // (1 if aligned else 8)
    return TilePlan.of(gather_sum_kernel, "gather", (slots, in_flight), device, (request, False, False))


def gather_sum(request: Request, x: Tensor, index: Tensor, weights: Tensor | None, out: Outputs) -> None:
    (sources, cols), (rows, slots) = x.shape, index.shape
    compiled_slots = min(operator.index(slots), _FEW_SLOTS.value + 1)
    plan = _gather_plan(request, compiled_slots, x.dtype.itemsize, bool(cols % 16 == 0), capabilities(x.device))
    inputs = *strided_rows(x), sources, *strided_rows(index), *strided_rows(weights), slots
    plan.run(inputs, rows, cols, out, None, None, x.device)


@functools.cache
def _dot_launch(step: int) -> Launch:
    return Launch(gather_dot_kernel, (step, _DOT_ELEMENTS // step), 4)


def gather_dot(x: Tensor, index: Tensor, other: Tensor, out: Tensor) -> None:
    (sources, cols), (rows, slots) = x.shape, index.shape
    launch = _dot_launch(min(max(next_power_of_2(operator.index(slots)), 2), _FEW_SLOTS.value))
    launch(rows, x.device, (*strided_rows(x), sources, *strided_rows(index), *strided_rows(other), slots, cols, out))
