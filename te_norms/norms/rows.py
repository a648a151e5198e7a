"""The row skeleton: the passes by which a kernel that holds whole rows answers a request.

A row kernel's parameters are its inputs, then `rows, sink`, then `FORMAT, TILE` and its own options. It saves its
statistics, and a tile kernel that rebuilds them does what a row cannot: transposes, square blocks, and the cast after
a whole-tensor amax.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.sink import StoreFormat, make_sink, measuring_format, store_format
from te_norms.quantization.spec import WHOLE
from te_norms.quantization.tiles import TilePlan, pass_kind
from te_norms.runtime.device import Capabilities
from te_norms.runtime.launch import Launch
from te_norms.runtime.shapes import ceil_div, round_up
from te_norms.runtime.tuning import RowTile, row_tile_for

_PREFETCH_DISTANCE = 2**21  # elements
_ELEMENTS_PER_WARP_LOAD = 256


class RowGrid(NamedTuple):
    width: int
    rows: int
    chunk: int
    chunks: int
    stages: int
    ahead: int  # rows between a program's own and those that it prefetches
    spread: bool  # each row loads the parameters itself: a shorter chunk would reach it through shared memory


def row_grid(tile: RowTile, width: int, pad: int = 1, block: int = 1) -> RowGrid:
    chunk = max(tile.chunk, block)
    ahead = ceil_div(_PREFETCH_DISTANCE, width)
    spread = tile.rows > 1 and chunk < tile.warps * _ELEMENTS_PER_WARP_LOAD
    return RowGrid(width, tile.rows, chunk, ceil_div(round_up(width, pad), chunk), tile.stages, ahead, spread)


def _divide_work(full: StoreFormat, measuring: StoreFormat) -> tuple[list[StoreFormat], StoreFormat, StoreFormat]:
    """The row passes, then the tile pass and the measuring that it needs."""
    idle = full.only()
    uncast = full.only(dense=full.dense, record=full.record)
    casts = full.only(rowwise=full.rowwise, columnwise=full.columnwise)
    columns = full.only(columnwise=full.columnwise)
    in_row = full._replace(columnwise=False, whole_rows=True)
    if full.block_rows > 1:
        return [uncast], casts, idle
    if not measuring.measure:
        return [in_row], columns, idle
    if full.block_rows != WHOLE:
        return [in_row], columns, measuring._replace(rowwise=False) if full.columnwise else idle
    if measuring.skippable:
        return [measuring, in_row], columns, idle
    return [measuring._replace(dense=full.dense, record=full.record)], casts, idle


class RowPlan:
    def __init__(
        self,
        row_kernel: Any,
        tile_kernel: Any,
        family: str,
        options: tuple[Any, ...],
        request: Request,
        width: int,
        has_scale: bool,
        record: bool,
        device: Capabilities,
    ) -> None:
        self.width = width
        self.full = store_format(request, record, device)
        measuring = measuring_format(self.full, request, has_scale)
        row_passes, tiled, tile_measuring = _divide_work(self.full, measuring)
        self.measures = row_passes[0].measure or tile_measuring.measure
        self.launches: list[tuple[Launch, int]] = []
        for fmt in row_passes:
            tile = row_tile_for(family, pass_kind((fmt,)), width)
            grid = row_grid(tile, width, fmt.pad, fmt.block_cols if fmt.rowwise else 1)
            self.launches.append((Launch(row_kernel, (fmt, grid, *options), tile.warps), tile.rows))
        self.tiles = None if tiled.idle else TilePlan(tile_kernel, "norm_rebuild", options, (tiled,), (tile_measuring,))

    def run(
        self,
        row_inputs: tuple[Any, ...],
        tile_inputs: tuple[Any, ...],
        rows: int,
        out: Outputs,
        scale: Tensor | None,
        amax: Tensor | None,
        device: torch.device,
    ) -> None:
        sink = make_sink(self.full, self.measures, out, self.width, scale, amax, None, device)
        padded_rows = round_up(rows, self.full.pad)
        for launch, tile_rows in self.launches:
            launch(ceil_div(padded_rows, tile_rows), device, (*row_inputs, rows, sink))
        if self.tiles is not None:
            self.tiles.launch(rows, self.width, device, (*tile_inputs, rows, self.width, sink))
