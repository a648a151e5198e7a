"""Tile kernels that only change a tensor's format."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from te_norms.quantization.codec import INTERPRETED, decode, power_of_two, widen
from te_norms.quantization.formats import ENCODINGS
from te_norms.quantization.outputs import Matrix, Outputs, Request
from te_norms.quantization.sink import Sink
from te_norms.quantization.spec import TENSOR, Spec
from te_norms.quantization.store import padded, program_index, scale_is_set, store_tiles
from te_norms.quantization.tiles import (
    TilePlan,
    finish_sums,
    load_tile,
    locate_tile,
    tile_corner,
    tile_lanes,
    tiles_across,
)
from te_norms.runtime.device import Capabilities, capabilities
from te_norms.runtime.shapes import row_count, strided_rows
from te_norms.runtime.steps import submit
from te_norms.runtime.tuning import plan_cache


class _Cast(NamedTuple):
    x: Any
    stride: int
    cols: int
    sink: Sink
    below: Any  # if more matrices continue `x`, the pointer, the stride and the first row of each


@triton.jit
def _cast_tile(index: tl.tensor, job: tl.tuple, rows: tl.tensor, FORMAT: tl.constexpr, TILE: tl.constexpr) -> None:
    x, stride, cols, sink, below = job
    first_row, first_col, row, col = tile_lanes(tile_corner(index, cols, TILE), FORMAT, TILE)
    mask = (row < rows)[:, None] & (col < cols)[None, :]
    if below is None:
        values = load_tile(x, stride, row, col, mask)
    elif INTERPRETED or not tl.target_info.is_cuda():  # AMD's compiler cannot choose among tensors of pointers
        values = load_tile(x, stride, row, col, mask & (row < below[0][2])[:, None])
        for i in tl.static_range(len(below)):
            end = rows if i + 1 == len(below) else below[(i + 1) % len(below)][2]
            inside = ((row >= below[i][2]) & (row < end))[:, None]
            values = tl.where(
                inside, load_tile(below[i][0], below[i][1], row - below[i][2], col, mask & inside), values
            )
    else:
        starts = x + row * stride
        for i in tl.static_range(len(below)):
            starts = tl.where(row >= below[i][2], below[i][0] + (row - below[i][2]) * below[i][1], starts)
        values = widen(tl.load(starts[:, None] + col[None, :], mask, other=0.0))
    store_tiles((values,), first_row, first_col, padded(cols, FORMAT.pad), rows, cols, sink, FORMAT)


@triton.jit(do_not_specialize=["rows"])
def cast_kernel(jobs: tl.tuple, rows: tl.tuple, FORMAT: tl.constexpr, TILE: tl.constexpr) -> None:
    """Casts several matrices: the programs take the tiles of one after another."""
    index = program_index(FORMAT)
    for i in tl.static_range(len(rows)):
        tiles = tl.cdiv(padded(rows[i], TILE.pad), TILE.rows) * tiles_across(jobs[i].cols, TILE)
        if len(rows) == 1 or (index >= 0) & (index < tiles):
            if not FORMAT.skippable or not scale_is_set(jobs[i].sink):
                _cast_tile(index, jobs[i], rows[i], FORMAT, TILE)
        index -= tiles


@triton.jit(do_not_specialize=["scale_strides", "ends", "rows"])
def recast_kernel(
    data: tl.tuple,
    strides: tl.tuple,
    scale_inv: tl.tuple,
    scale_strides: tl.tuple,
    ends: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    sink: tl.tuple,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
    ENCODING: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    """The tuples have an entry for each matrix, and two in `scale_strides`. Each takes the rows up to its end."""
    first_row, first_col, row, col = locate_tile(cols, FORMAT, TILE)
    mask = (row < rows)[:, None] & (col < cols)[None, :]
    # One scale for each run of 32 columns, the narrowest block.
    run = first_col + tl.arange(0, TILE.cols // 32) * 32
    across = (run * 0 if BLOCK_COLS == 0 else run // BLOCK_COLS).to(tl.int64)
    codes = tl.zeros((TILE.rows, TILE.cols), tl.uint8)
    if scale_inv is not None:
        factor = tl.zeros((TILE.rows, TILE.cols // 32), scale_inv[0].dtype.element_ty)
    for i in tl.static_range(len(data)):
        own = row if i == 0 else row - ends[(i + len(data) - 1) % len(data)]
        inside = ((own >= 0) & (row < ends[i]))[:, None]
        offset = own[:, None] * strides[i] + col[None, :]
        if FORMAT.interleave > 1:
            offset = tl.max_contiguous(offset, (1, 8))  # the store's layout has as many in a thread
        codes = tl.load(data[i] + offset, inside & (col < cols)[None, :], other=codes)
        if scale_inv is not None:
            down = own * 0 if BLOCK_ROWS == 0 else own // BLOCK_ROWS
            scales = scale_inv[i] + down[:, None] * scale_strides[2 * i] + across[None, :] * scale_strides[2 * i + 1]
            factor = tl.load(scales, inside & (run < cols)[None, :], other=factor)
    if FORMAT.native_cast and not ENCODING.fnuz and not INTERPRETED:  # in software, decoding would bound a transpose
        values = codes.to(tl.float8e4nv if ENCODING.mantissa_bits == 3 else tl.float8e5, bitcast=True).to(tl.float32)
    else:
        values = decode(codes, ENCODING)
    if scale_inv is not None:
        if factor.dtype == tl.uint8:
            factor = tl.where(factor == 255, float("nan"), power_of_two(factor.to(tl.int32)))
        values = tl.reshape(tl.reshape(values, (TILE.rows, TILE.cols // 32, 32)) * factor[:, :, None], values.shape)
    store_tiles(
        (tl.where(mask, values, 0.0),), first_row, first_col, padded(cols, FORMAT.pad), rows, cols, sink, FORMAT
    )


def _launch_casts(plan: TilePlan, casts: list[tuple[_Cast, int, Outputs]]) -> None:
    jobs, rows, outs = zip(*casts, strict=True)
    for each in plan.passes:
        programs = sum(each.programs(count, job.cols) for job, count in zip(jobs, rows, strict=True))
        each.launch(programs, jobs[0].x.device, (jobs, rows))
    for job, out in zip(jobs, outs, strict=True):
        finish_sums(job.sink, out)


@plan_cache
def _cast_plan(request: Request, has_scale: bool, record: bool, device: Capabilities) -> tuple[TilePlan, Any]:
    """The plan, and the function that launches any number of its casts."""
    plan = TilePlan.of(cast_kernel, "cast", (), device, (request, has_scale, record))
    return plan, functools.partial(_launch_casts, plan)


@plan_cache
def _recast_plan(source: Spec, request: Request, has_scale: bool, device: Capabilities) -> TilePlan:
    options = (ENCODINGS[source.dtype], *source.block)
    return TilePlan.of(recast_kernel, "cast", options, device, (request, has_scale, False))


def cast(
    request: Request, x: Tensor, out: Outputs, scale: Tensor | None, amax: Tensor | None, below: tuple[Tensor, ...] = ()
) -> None:
    plan, launch = _cast_plan(request, scale is not None, amax is not None, capabilities(x.device))
    rows, cols, others = row_count(x), x.shape[-1], []
    for part in below:
        others.append((*strided_rows(part), rows))
        rows += part.shape[0]
    job = _Cast(*strided_rows(x), cols, plan.sink(out, rows, cols, scale, amax, x.device), tuple(others) or None)
    submit("casts", launch, (job, rows, out))


def recast(source: Spec, request: Request, parts: list[Matrix], out: Outputs, scale: Tensor | None) -> None:
    device, cols = parts[0].data.device, parts[0].data.shape[1]
    data, strides = zip(*[strided_rows(part.data.view(torch.uint8)) for part in parts], strict=True)
    scales = tuple([part.scale_inv for part in parts])
    scale_strides = sum([(0, 0) if source.block == TENSOR else each.stride() for each in scales], ())
    ends = tuple(itertools.accumulate([part.data.shape[0] for part in parts]))
    plan = _recast_plan(source, request, scale is not None, capabilities(device))
    plan.run(
        (data, strides, None if scales[0] is None else scales, scale_strides, ends),
        ends[-1],
        cols,
        out,
        scale,
        None,
        device,
    )
