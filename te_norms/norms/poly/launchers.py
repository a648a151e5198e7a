"""Chooses and launches the PolyNorm kernels."""

import functools

import torch
from torch import Tensor

from te_norms.norms.poly import kernels
from te_norms.norms.rows import RowPlan
from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.tiles import TilePlan
from te_norms.runtime.device import Capabilities, capabilities
from te_norms.runtime.launch import Launch
from te_norms.runtime.reduce import sum_partials
from te_norms.runtime.shapes import ceil_div, next_power_of_2, packed, row_count, strided_rows
from te_norms.runtime.tuning import MAX_RESIDENT_WIDTH, plan_cache

_WIDE_STATISTICS = Launch(kernels.poly_wide_statistics_kernel, (4096,), 8)
_BACKWARD_TILE = 1024  # elements: one 16-byte load of bf16 for each thread of four warps
_MIN_BACKWARD_CHUNK = 128
_BACKWARD_PROGRAMS_PER_SM = 24  # several waves, so that the last one is short


@plan_cache
def _row_plan(request: Request, width: int, has_scale: bool, record: bool, device: Capabilities) -> RowPlan:
    both = (kernels.poly_forward_kernel, kernels.poly_rebuild_kernel)
    return RowPlan(*both, "poly_norm_forward", (), request, width, has_scale, record, device)


@plan_cache
def _wide_plan(request: Request, has_scale: bool, record: bool, device: Capabilities) -> TilePlan:
    return TilePlan.of(kernels.poly_rebuild_kernel, "norm_rebuild", (), device, (request, has_scale, record))


def forward(
    eps: float,
    request: Request,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    out: Outputs,
    stats: Tensor,
    scale: Tensor | None,
    amax: Tensor | None,
) -> None:
    device, width, rows = x.device, x.shape[-1], row_count(x)
    inputs = (*strided_rows(x), packed(weight), packed(bias), stats)
    kind = (scale is not None, amax is not None, capabilities(device))
    if width > MAX_RESIDENT_WIDTH:
        _WIDE_STATISTICS(rows, device, (*inputs[:2], stats, eps, rows, width))
        _wide_plan(request, *kind).run(inputs, rows, width, out, scale, amax, device)
    else:
        _row_plan(request, width, *kind).run((*inputs, eps), inputs, rows, out, scale, amax, device)


@functools.cache
def _backward_launch(chunk: int) -> Launch:
    return Launch(kernels.poly_backward_kernel, (_BACKWARD_TILE // chunk, chunk), 4)


def backward(
    dy: Tensor,
    x: Tensor,
    stats: Tensor,
    weight: Tensor,
    dx: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
) -> None:
    device, width, rows = x.device, x.shape[-1], row_count(x)
    chunk = min(max(next_power_of_2(width), _MIN_BACKWARD_CHUNK), _BACKWARD_TILE)
    blocks = ceil_div(rows, _BACKWARD_TILE // chunk)
    programs = min(blocks, capabilities(device).multiprocessors * _BACKWARD_PROGRAMS_PER_SM)
    totals = (() if dweight is None else dweight.unbind()) + (() if dbias is None else (dbias,))
    partials = torch.empty(4, programs, 1, dtype=torch.float32, device=device) if totals else None
    sources = (*strided_rows(dy), *strided_rows(x))
    _backward_launch(chunk)(programs, device, (sources, packed(weight), stats, dx, partials, rows, width))
    if partials is not None:
        sum_partials(partials[3:] if dweight is None else partials, totals)
