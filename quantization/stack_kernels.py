"""Tile kernels that cast all groups in one launch: their rows, or their weights."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from te_norms.quantization.groups import Groups
from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.slots import Slot
from te_norms.quantization.stack_tiles import (
    locate_matrix,
    locate_slab,
    matrix_programs,
    run_on_slabs,
    shift_of,
    slab_sink,
    slab_table,
    stack_sink,
)
from te_norms.quantization.store import announce_measured, padded, scale_is_set, store_tiles
from te_norms.quantization.tiles import TilePlan, load_tile, tile_corner, tile_lanes
from te_norms.runtime.device import Capabilities, capabilities
from te_norms.runtime.launch import Launch
from te_norms.runtime.shapes import aligned, strided_rows
from te_norms.runtime.steps import empty, keep_until_here
from te_norms.runtime.tuning import plan_cache

_ADDRESSES_PER_LAUNCH = 96  # a launch has room for 128 parameters


@triton.jit
def _cast_tile(operands: tl.tuple, part: tl.tuple, shift: tl.tuple, FORMAT: tl.constexpr, TILE: tl.constexpr) -> None:
    x, stride, first, slots, choices, cols, sink = operands
    first_row, first_col, row, col = tile_lanes(tile_corner(part.program, cols, TILE), FORMAT, TILE)
    source = first + row
    if slots is not None:
        source = (tl.load(slots + source, row < part.rows, other=0) // choices).to(tl.int64)
    values = load_tile(x, stride, source, col, (row < part.rows)[:, None] & (col < cols)[None, :])
    store_tiles((values,), first_row, first_col, padded(cols, FORMAT.pad), part.rows, cols, sink, FORMAT, shift)


@triton.jit
def _cast_part(operands: tl.tuple, part: tl.tuple, shift: tl.tuple, FORMAT: tl.constexpr, TILE: tl.constexpr) -> None:
    if part.rows > 0:
        if FORMAT.phased and part.awaited == 0:
            _cast_tile(operands, part, shift, FORMAT.measuring, TILE)
            announce_measured(operands[6], shift)
        elif not FORMAT.skippable or not scale_is_set(operands[6]):
            _cast_tile(operands, part, shift, FORMAT, TILE)


@triton.jit
def cast_groups_kernel(
    x: tl.tensor,
    stride: tl.tensor,
    slabs: tl.tensor,
    slots: tl.tensor,
    choices: tl.tensor,
    cols: tl.tensor,
    stack: tl.tuple,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    part = locate_slab(slabs, cols, FORMAT, TILE)
    operands = x, stride, part.first_row, slots, choices, cols, stack.sink
    _cast_part(operands, part, shift_of(part, stack, cols, FORMAT, TILE), FORMAT, TILE)


@triton.jit(do_not_specialize=["count"])
def cast_stack_kernel(
    x: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    stack: tl.tuple,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The matrices are packed. They follow one another, or start `offsets` times 16 bytes from `x`."""
    part = locate_matrix(count, rows, cols, FORMAT, TILE)
    if offsets is not None:
        x += tl.load(offsets + part.group, part.rows > 0, other=0) * (128 // x.dtype.element_ty.primitive_bitwidth)
    operands = x, cols, part.first_row if offsets is None else 0, None, None, cols, stack.sink
    _cast_part(operands, part, shift_of(part, stack, cols, FORMAT, TILE), FORMAT, TILE)


@triton.jit(do_not_specialize=["first"])
def write_offsets_kernel(offsets: tl.tensor, first: tl.tensor, origin: tl.tensor, parts: tl.tuple) -> None:
    """Addresses that come as parameters need no copy from the host, which a CUDA graph could not capture."""
    for i in tl.static_range(len(parts)):
        tl.store(offsets + first + i, (parts[i].to(tl.int64) - origin.to(tl.int64)) >> 4)


_WRITE_OFFSETS = Launch(write_offsets_kernel, (), 1)


@plan_cache
def _plan(kernel: Any, family: str, request: Request, has_scale: bool, record: bool, device: Capabilities) -> TilePlan:
    return TilePlan.of(kernel, family, (), device, (request, has_scale, record), stacked=True)


def cast_groups(
    request: Request, groups: Groups, x: Tensor, out: Outputs, scale: Tensor | None, amax: Tensor | None
) -> None:
    plan = _plan(
        cast_groups_kernel, "grouped_cast", request, scale is not None, amax is not None, capabilities(x.device)
    )
    cols, choices = x.shape[-1], None if groups.places is None else groups.places.shape[1]
    stack = slab_sink(plan, 0, out, cols, Slot(scale, amax), groups)
    arguments = *strided_rows(x), slab_table(plan, groups), groups.slots, choices, cols, stack
    run_on_slabs(plan, groups, cols, arguments, stack.sink, out)


def cast_stack(request: Request, parts: tuple[Tensor, ...], rows: int, out: Outputs, scale: Tensor | None) -> None:
    device, cols, offsets = parts[0].device, parts[0].shape[-1], None
    parts = tuple([aligned(part.view(torch.uint8) if part.dtype.itemsize == 1 else part) for part in parts])
    if len(parts) > 1:
        offsets = empty((len(parts),), torch.int64, device)
        for first in range(0, len(parts), _ADDRESSES_PER_LAUNCH):
            _WRITE_OFFSETS(1, device, (offsets, first, parts[0], parts[first : first + _ADDRESSES_PER_LAUNCH]))
    plan = _plan(cast_stack_kernel, "cast", request, scale is not None, False, capabilities(device))
    count = (out.data_t if out.data is None else out.data).shape[0]
    arguments = parts[0], offsets, count, rows, cols, stack_sink(plan, 0, out, cols, Slot(scale), count, count, device)
    for each in plan.passes:
        each.launch(matrix_programs(each, plan.phased, count, rows, cols), device, arguments)
    keep_until_here(parts[1:])
