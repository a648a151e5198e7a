"""Chooses and launches the norm kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from te_norms.norms.backward_kernels import (
    norm_backward_kernel,
    rereading_backward_kernel,
    wide_backward_kernel,
    wide_projections_kernel,
)
from te_norms.norms.forward_kernels import norm_forward_kernel, norm_rebuild_kernel, wide_statistics_kernel
from te_norms.norms.rows import RowPlan, row_grid
from te_norms.norms.types import NormGradients, NormOptions, NormResult
from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.sink import dtype_name
from te_norms.quantization.tiles import TilePlan
from te_norms.runtime.device import Capabilities, capabilities
from te_norms.runtime.launch import Launch
from te_norms.runtime.reduce import sum_partials
from te_norms.runtime.shapes import ceil_div, packed, row_count, strided_rows
from te_norms.runtime.sizes import derived
from te_norms.runtime.steps import empty
from te_norms.runtime.tuning import MAX_HELD_WIDTHS, MAX_RESIDENT_WIDTH, RowTile, plan_cache, row_tile_for

_WIDE_CHUNK = 4096
_REREAD_ROW = RowTile(rows=1, chunk=4096, warps=16)
_WIDE_STRIP = RowTile(rows=4, chunk=1024, warps=8, programs_per_sm=4)
_WIDE_STATISTICS = Launch(wide_statistics_kernel, (_WIDE_CHUNK,), 8)


class NormConstants(NamedTuple):
    weight_offset: float
    unit_dtype: str  # the normalised value is rounded to this
    step_dtype: str  # and every other step to this


class BackwardInputs(NamedTuple):
    dy: Tensor | None
    dy_stride: int
    x: Tensor | None
    x_stride: int
    dsummed: Tensor | None
    dsummed_stride: int
    mean: Tensor | None
    rstd: Tensor | None
    weight: Tensor | None


class BackwardTargets(NamedTuple):
    dx: Tensor | None
    dresidual: Tensor | None
    partials: Tensor | None


class ParameterSums(NamedTuple):
    weight: bool
    bias: bool


def _constants(options: NormOptions) -> NormConstants:
    low = dtype_name(options.casting_dtype)
    mode = options.casting_mode
    return NormConstants(
        options.weight_offset, "float32" if mode == "fp32" else low, low if mode == "none" else "float32"
    )


@plan_cache
def _forward_plan(
    options: NormOptions, request: Request, width: int, adds: bool, has_scale: bool, record: bool, device: Capabilities
) -> RowPlan:
    family = "add_norm_forward" if adds else "layer_norm_forward" if options.centered else "norm_forward"
    kernels = (norm_forward_kernel, norm_rebuild_kernel)
    return RowPlan(*kernels, family, (_constants(options),), request, width, has_scale, record, device)


@plan_cache
def _rebuild_plan(
    options: NormOptions, request: Request, has_scale: bool, record: bool, device: Capabilities
) -> TilePlan:
    return TilePlan.of(
        norm_rebuild_kernel, "norm_rebuild", (_constants(options),), device, (request, has_scale, record)
    )


def rebuild(
    options: NormOptions,
    request: Request,
    x: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    out: Outputs,
    scale: Tensor | None,
    amax: Tensor | None,
) -> None:
    plan = _rebuild_plan(options, request, scale is not None, amax is not None, capabilities(x.device))
    inputs = (*strided_rows(x), packed(weight), packed(bias), mean, rstd)
    plan.run(inputs, row_count(x), x.shape[-1], out, scale, amax, x.device)


def forward(
    options: NormOptions,
    request: Request,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    result: NormResult,
    scale: Tensor | None,
    amax: Tensor | None,
) -> None:
    out, summed, mean, rstd = result
    device, width, rows = x.device, int(x.shape[-1]), row_count(x)
    source = (*strided_rows(x), *strided_rows(residual), *strided_rows(summed))
    if width > MAX_RESIDENT_WIDTH:
        _WIDE_STATISTICS(rows, device, (source, mean, rstd, options.eps, width))
        rebuild(options, request, x if summed is None else summed, mean, rstd, weight, bias, out, scale, amax)
        return
    adds = residual is not None
    plan = _forward_plan(options, request, width, adds, scale is not None, amax is not None, capabilities(device))
    shared = (packed(weight), packed(bias), mean, rstd)
    normalised = source[:2] if summed is None else source[4:]
    plan.run((source, *shared, options.eps), (*normalised, *shared), rows, out, scale, amax, device)


@plan_cache
def _backward_plan(options: NormOptions, width: int, sums: ParameterSums) -> tuple[RowTile, Launch, Launch | None]:
    """The tile, the main launch and, for wide rows, the one before it."""
    norm = NormConstants(options.weight_offset, "float32", "float32")
    if width > MAX_RESIDENT_WIDTH:
        tile = _WIDE_STRIP
        main = Launch(wide_backward_kernel, (tile.rows, tile.chunk, norm, sums), tile.warps)
        return tile, main, Launch(wide_projections_kernel, (_WIDE_CHUNK, norm), 8)
    family = "layer_norm_backward" if options.centered else "norm_backward"
    if width > MAX_HELD_WIDTHS[family]:
        tile = _REREAD_ROW
        return tile, Launch(rereading_backward_kernel, (row_grid(tile, width), norm, sums), tile.warps), None
    tile = row_tile_for(family, "plain", width)
    return tile, Launch(norm_backward_kernel, (row_grid(tile, width), norm, sums), tile.warps), None


def backward(
    options: NormOptions,
    sm_margin: int,
    dy: Tensor,
    x: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
    dsummed: Tensor | None,
    grads: NormGradients,
) -> None:
    device, width, rows = x.device, int(x.shape[-1]), row_count(x)
    totals = tuple(grad for grad in grads[2:] if grad is not None)
    sums = ParameterSums(grads.weight is not None, grads.bias is not None)
    tile, main, projections = _backward_plan(options, width, sums)
    strips = 1 if projections is None else ceil_div(width, tile.chunk)
    programs = max(capabilities(device).multiprocessors - sm_margin, 1) * tile.programs_per_sm
    shares = derived(min, ceil_div(rows, tile.rows), ceil_div(programs, strips))
    partials = empty((len(totals), shares, width), torch.float32, device) if totals else None

    vectors = (packed(mean), packed(rstd), packed(weight))
    inputs = BackwardInputs(*strided_rows(dy), *strided_rows(x), *strided_rows(dsummed), *vectors)
    targets = BackwardTargets(grads.input, grads.residual, partials)
    if projections is None:
        main(shares, device, (inputs, targets, rows))
    else:
        row_terms = None
        if grads.input is not None:
            row_terms = empty((2, rows), torch.float32, device)
            projections(rows, device, (inputs, row_terms, rows, width))
        main(shares * strips, device, (inputs, targets, row_terms, rows, width))
    if partials is not None:
        sum_partials(partials, totals)
