"""Tile kernels of the activations, and their launchers."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from te_norms.activations.backward_tiles import backward_tile
from te_norms.activations.inputs import evaluate, row_factors
from te_norms.activations.types import Activation, ActivationGradients
from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.sink import make_sink
from te_norms.quantization.spec import ROW
from te_norms.quantization.store import padded, program_index, scale_is_set, store_tiles
from te_norms.quantization.tiles import (
    TilePlan,
    finish_sums,
    tile_corner,
    tile_lanes,
)
from te_norms.runtime.device import Capabilities, capabilities
from te_norms.runtime.shapes import next_power_of_2, packed, row_count, strided_rows
from te_norms.runtime.tuning import MAX_RESIDENT_WIDTH, plan_cache

_LEAST_WIDTH = 128  # the most padding that a row gets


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
    pairwise = results[0][1] and not grouped  # with a given scale, the Hopper GEMM may do this kernel's work
    options = {"stacked": grouped, "measured": measured, "pairwise": pairwise}
    return TilePlan.of(kernel, family, (act, straddle), device, *results, **options), straddle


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
