"""The activations' tiles over all groups of rows in one launch, with each row's routing weight."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from te_norms.activations.backward_tiles import backward_tile
from te_norms.activations.kernels import backward_plan, forward_plan, forward_tile
from te_norms.activations.types import Activation, ActivationGradients
from te_norms.quantization.groups import Groups
from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.slots import Slot
from te_norms.quantization.stack_tiles import locate_slab, run_on_slabs, shift_of, slab_sink, slab_table
from te_norms.quantization.store import announce_measured
from te_norms.runtime.device import capabilities
from te_norms.runtime.shapes import ceil_div, packed, strided_rows
from te_norms.runtime.steps import from_torch, zeros


class Factors(NamedTuple):
    slots: Any  # for each row, where its factor lies in `weights`
    weights: Any  # None if the rows have none
    partial_sums: Any  # of their gradient: a row of `size` for each column of tiles
    size: Any


@triton.jit(do_not_specialize=["factors"])
def grouped_activation_kernel(
    x: tl.tensor,
    stride: tl.tensor,
    slabs: tl.tensor,
    factors: tl.tuple,
    cols: tl.tensor,
    stack: tl.tuple,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ACT: tl.constexpr,
) -> None:
    part = locate_slab(slabs, cols, FORMAT, TILE)
    if part.rows > 0:
        shift = shift_of(part, stack, cols, FORMAT, TILE)
        operands = (x + part.first_row * stride, stride, None, 0, None), factors, part.rows, cols, stack.sink, shift
        if FORMAT.phased and part.awaited == 0:
            forward_tile(part.program, operands, FORMAT.measuring, TILE, ACT)
            announce_measured(stack.sink, shift)
        else:
            forward_tile(part.program, operands, FORMAT, TILE, ACT)


@triton.jit(do_not_specialize=["factors"])
def grouped_activation_backward_kernel(
    x: tl.tensor,
    stride: tl.tensor,
    dy: tl.tensor,
    dy_stride: tl.tensor,
    slabs: tl.tensor,
    factors: tl.tuple,
    cols: tl.tensor,
    stack: tl.tuple,
    side_stack: tl.tuple,
    FORMAT: tl.constexpr,
    SIDE_FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ACT: tl.constexpr,
    STRADDLE: tl.constexpr,
) -> None:
    LAYOUT: tl.constexpr = FORMAT.by_rows if TILE.strips else FORMAT
    SIDE_LAYOUT: tl.constexpr = SIDE_FORMAT.by_rows if TILE.strips else SIDE_FORMAT
    SUMMED: tl.constexpr = TILE.by_rows if TILE.strips else TILE
    part = locate_slab(slabs, 2 * cols if STRADDLE else cols, LAYOUT, TILE)
    if part.rows > 0:
        shift = shift_of(part, stack, 2 * cols if ACT.gated else cols, LAYOUT, SUMMED)
        operands = (
            (x + part.first_row * stride, stride, None, 0, None),
            factors,
            dy + part.first_row * dy_stride,
            dy_stride,
            part.rows,
            cols,
            stack.sink,
            shift,
            side_stack.sink,
            shift_of(part, side_stack, cols, SIDE_LAYOUT, SUMMED),
        )
        if LAYOUT.phased and part.awaited == 0:
            backward_tile(part.program, operands, FORMAT.measuring, SIDE_FORMAT.measuring, TILE, ACT, STRADDLE)
            announce_measured(stack.sink, shift)
        else:
            backward_tile(part.program, operands, FORMAT, SIDE_FORMAT, TILE, ACT, STRADDLE)


def factors_of(groups: Groups, weights: Tensor | None, partial_sums: Tensor | None = None) -> Factors:
    return Factors(groups.slots, packed(weights), partial_sums, None if weights is None else weights.numel())


def forward(
    act: Activation,
    request: Request,
    groups: Groups,
    x: Tensor,
    factors: Tensor | None,
    out: Outputs,
    scale: Tensor | None,
    amax: Tensor | None,
    measured: Tensor | None = None,
) -> None:
    """`measured` has each group's amax, if those are known."""
    cols, result = x.shape[1] // (1 + act.gated), (request, scale is not None, amax is not None)
    kind = {"grouped": True, "measured": measured is not None}
    plan = forward_plan(grouped_activation_kernel, act, int(cols), capabilities(x.device), result, **kind)
    stack = slab_sink(plan, 0, out, cols, Slot(scale, amax), groups, measured)
    arguments = *strided_rows(x), slab_table(plan, groups), factors_of(groups, factors), cols, stack
    run_on_slabs(plan, groups, cols, arguments, stack.sink, out)


def _summed(partial_sums: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return partial_sums.view(-1, *shape).sum(0).to(dtype)


def backward(
    act: Activation,
    requests: tuple[Request, Request],
    groups: Groups,
    dy: Tensor,
    x: Tensor,
    factors: Any,
    for_factors: bool,
    grads: ActivationGradients,
    rebuild_scale: Tensor | None,
    scale: Tensor | None,
    amax: Tensor | None,
    measured: Tensor | None = None,
) -> Tensor | None:
    """Returns the gradient of `factors`, if it is asked for."""
    device, cols = x.device, int(dy.shape[1])
    results = (requests[0], scale is not None, amax is not None), (requests[1], rebuild_scale is not None, False)
    kind = {"grouped": True, "measured": measured is not None}
    plan, straddle = backward_plan(
        grouped_activation_backward_kernel, act, cols, capabilities(device), *results, **kind
    )
    stack = slab_sink(plan, 0, grads.input, x.shape[1], Slot(scale, amax), groups, measured)
    side = slab_sink(plan, 1, grads.rebuilt, cols, Slot(rebuild_scale), groups)
    # Zeros, since no row writes those of a skipped choice.
    sums = zeros(ceil_div(cols, plan.passes[-1].grid.cols) * factors.numel(), device) if for_factors else None
    inputs = *strided_rows(x), *strided_rows(dy), slab_table(plan, groups), factors_of(groups, factors, sums)
    run_on_slabs(plan, groups, 2 * cols if straddle else cols, (*inputs, cols, stack, side), stack.sink, grads.input)
    return (
        None if sums is None else from_torch(factors.shape, factors.dtype, _summed, sums, factors.shape, factors.dtype)
    )
