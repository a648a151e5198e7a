"""The tile skeleton: how an elementwise kernel finds its tile, and the passes that answer a request.

A tile kernel's parameters are its inputs, then `rows, cols, sink`, then `FORMAT, TILE` and its own options.
One with a second result has `sink, side_sink` and `FORMAT, SIDE_FORMAT`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from te_norms.quantization.codec import widen
from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.sink import PAIRWISE_ROWS, Sink, StoreFormat, make_sink, measuring_format, store_format
from te_norms.quantization.store import padded, program_index, tile_rows
from te_norms.runtime.device import Capabilities
from te_norms.runtime.launch import Launch
from te_norms.runtime.reduce import sum_partials
from te_norms.runtime.shapes import ceil_div, round_up
from te_norms.runtime.steps import empty
from te_norms.runtime.tuning import Tile, tile_for

# These start a launch's programs in order, so one may wait for those before it. "cpu" is Triton's interpreter.
_ORDERED_TARGETS = ("sm_90", "cpu")


@triton.jit
def tiles_across(cols: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return (padded(cols, TILE.pad) + (TILE.cols - 1)) // TILE.cols


@triton.jit
def tile_corner(index: tl.tensor, cols: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The first row and the first column of a tile."""
    across = tiles_across(cols, TILE)
    down = (tl.cast(index, tl.uint32) // tl.cast(across, tl.uint32)).to(tl.int32)  # a signed division takes longer
    return down.to(tl.int64) * TILE.rows, (index - down * across) * TILE.cols


@triton.jit
def tile_lanes(corner: tl.tuple, FORMAT: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """The first row and column of a tile, then all its rows and all its columns."""
    first_row, first_col = corner
    return first_row, first_col, tile_rows(first_row, TILE.rows, FORMAT), first_col + tl.arange(0, TILE.cols)


@triton.jit
def locate_tile(cols: tl.tensor, FORMAT: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """`tile_lanes` of this program's tile."""
    return tile_lanes(tile_corner(program_index(FORMAT), cols, TILE), FORMAT, TILE)


@triton.jit
def locate_strip(program: tl.tensor, cols: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """Whether a program's strip is cast along its rows; its corner if so; and its corner if not."""
    row, col = tile_corner(program // (2 * TILE.strips), cols, TILE)
    strip = program % TILE.strips
    is_wide = program // TILE.strips % 2 == 0
    return is_wide, (row + strip * TILE.by_rows.rows, col), (row, col + strip * TILE.by_columns.cols)


@triton.jit
def load_tile(pointer: tl.tensor, stride: tl.tensor, row: tl.tensor, col: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widen(tl.load(pointer + row[:, None] * stride + col[None, :], mask, other=0.0))


@triton.jit
def load_vector(pointer: tl.tensor, index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.load(pointer + index, index < size, other=0.0).to(tl.float32)


class TileGrid(NamedTuple):
    rows: int
    cols: int
    pad: int
    strips: int = 0  # the programs that share a tile for each direction; 0 if one program does both
    by_rows: Any = None  # the `TileGrid` of a strip that is cast along its rows
    by_columns: Any = None
    in_turn: bool = False  # in a measuring pass, one program takes all the strips `by_rows`


class ByDirection(NamedTuple):
    """Takes the place of a `StoreFormat` when tiles are split into strips."""

    by_rows: StoreFormat
    by_columns: StoreFormat


class TilePass(NamedTuple):
    launch: Launch
    grid: TileGrid

    def programs(self, rows: int, cols: int) -> int:
        grid = self.grid
        tiles = ceil_div(round_up(rows, grid.pad), grid.rows) * ceil_div(round_up(cols, grid.pad), grid.cols)
        return tiles * 2 * grid.strips if grid.strips and not grid.in_turn else tiles


def pass_kind(formats: tuple[StoreFormat, ...]) -> str:
    """The row of the tuning table that a pass belongs to."""
    casting = [fmt for fmt in formats if fmt.casts]
    if not casting:
        return "plain"
    if any(fmt.measure for fmt in casting):
        return "measure_lines" if casting[0].block_rows == 1 else "measure"
    direction = "both" if any(fmt.rowwise for fmt in casting) else "columns"
    direction = direction if any(fmt.columnwise for fmt in casting) else "rows"
    block_rows, block_cols = max((fmt.block_rows, fmt.block_cols) for fmt in casting)
    if block_rows == 128:
        return "squares"
    return direction + {0: "_lines" if block_rows else "", 32: "_32", 128: "_128"}[block_cols]


def _covering(tile: Tile, formats: tuple[StoreFormat, ...]) -> Tile:
    """`tile`, grown to hold whole blocks, and as high as its sums must be."""
    rows, cols = PAIRWISE_ROWS if formats[0].pairwise and formats[0].sums else tile.rows, tile.cols
    for fmt in formats:
        if fmt.rowwise:
            rows, cols = max(rows, fmt.block_rows), max(cols, fmt.block_cols)
        if fmt.columnwise:
            rows, cols = max(rows, fmt.block_cols), max(cols, fmt.block_rows)
    return tile._replace(rows=rows, cols=cols)


def _interleave(tile: Tile, formats: tuple[StoreFormat, ...]) -> int:
    transposing = [fmt for fmt in formats if fmt.columnwise and not fmt.measure]
    # A thread stores several rows' bytes at once. That needs aligned rows, all of them within one scale block.
    aligned = all(fmt.pad % 16 == 0 and fmt.block_cols in (0, tile.rows) for fmt in transposing)
    if not transposing or not aligned or any(1 < fmt.block_rows < tile.rows for fmt in formats):
        return 1
    rows_per_thread = tile.rows * tile.cols // (tile.warps * 32 * 8)
    return max(1, min(4, rows_per_thread))


def _interleaved(tile: Tile, formats: tuple[StoreFormat, ...]) -> list[StoreFormat]:
    return [fmt._replace(interleave=_interleave(tile, formats)) for fmt in formats]


def _pass_constants(tile: Tile, formats: tuple[StoreFormat, ...], pad: int) -> tuple[list[Any], TileGrid]:
    if not tile.strip:
        return _interleaved(tile, formats), TileGrid(tile.rows, tile.cols, pad)
    wide, tall = tile._replace(rows=tile.strip), tile._replace(cols=tile.strip)
    by_rows = _interleaved(wide, tuple(fmt._replace(columnwise=False) for fmt in formats))
    by_columns = _interleaved(tall, tuple(fmt.only(columnwise=fmt.columnwise, measure=fmt.measure) for fmt in formats))
    strips = TileGrid(wide.rows, wide.cols, pad), TileGrid(tall.rows, tall.cols, pad)
    grid = TileGrid(*tile[:2], pad, tile.rows // tile.strip, *strips, any(fmt.measure for fmt in formats))
    return list(map(ByDirection, by_rows, by_columns)), grid


class TilePlan:
    """The launches of one tile kernel that do all that some formats ask."""

    def __init__(
        self,
        kernel: Any,
        family: str,
        options: tuple[Any, ...],
        formats: tuple[StoreFormat, ...],
        measuring: tuple[StoreFormat, ...],
        width: int | None = None,
        may_phase: bool = False,
    ) -> None:
        """With `may_phase`, a measuring pass that cannot be skipped shares the launch of the other."""
        self.formats = formats
        self.measures = [fmt.measure for fmt in measuring]
        all_formats = [formats]
        self.phased = may_phase and any(self.measures) and not any(fmt.skippable for fmt in measuring)
        if self.phased:
            pairs = zip(formats, measuring, strict=True)
            all_formats = [tuple(fmt._replace(phased=True, measuring=first) for fmt, first in pairs)]
        elif any(self.measures):
            skippable = all(fmt.skippable for fmt in measuring if fmt.measure) and measuring[0].measure
            all_formats.insert(0, tuple(fmt._replace(skippable=skippable) for fmt in measuring))
        self.passes: list[TilePass] = []
        for pass_formats in all_formats:
            tile = tile_for("phased_" * self.phased + family, pass_kind(pass_formats))
            tile = _covering(tile if width is None else tile.with_width(width), pass_formats)
            constants, grid = _pass_constants(tile, pass_formats, max(fmt.pad for fmt in formats))
            registers = tile.registers if pass_formats[0].native_cast else None  # tuned for the short, native casts
            self.passes.append(TilePass(Launch(kernel, (*constants, grid, *options), tile.warps, registers), grid))
        self.rows_per_sum = tile.strip or tile.rows

    @classmethod
    def of(
        cls,
        kernel: Any,
        family: str,
        options: tuple[Any, ...],
        device: Capabilities,
        *results: tuple[Request, bool, bool],
        width: int | None = None,
        stacked: bool = False,
        backwards: bool = False,
        measured: bool = False,
        whole_rows: bool = False,
        pairwise: bool = False,
    ) -> "TilePlan":
        """Each of `results` is a request, whether its scale is given, and whether its amax is recorded.

        A kernel may need its tiles to have a `width`, which must hold whole scale blocks, or `whole_rows`. One that is
        `stacked` follows `stack_tiles.py`. With `backwards`, its first pass starts with the last rows, which a GEMM has
        just left in L2. If the first result is `measured`, the caller puts its amax in the sink. Its sums may be
        `pairwise`.
        """
        formats = tuple(store_format(request, record, device) for request, _, record in results)
        measuring = tuple(
            measuring_format(fmt, request, has_scale)
            for fmt, (request, has_scale, _) in zip(formats, results, strict=True)
        )
        formats = formats[0]._replace(whole_rows=whole_rows, pairwise=pairwise), *formats[1:]
        if measured or whole_rows:
            measuring = formats[0].only(), *measuring[1:]
        if backwards and not any(fmt.measure for fmt in measuring):
            formats = tuple(fmt._replace(backwards=True) for fmt in formats)
        return cls(kernel, family, options, formats, measuring, width, stacked and device.target in _ORDERED_TARGETS)

    def sink(
        self,
        out: Outputs,
        rows: int,
        cols: int,
        scale: Tensor | None,
        amax: Tensor | None,
        device: torch.device,
        measured: Tensor | None = None,
    ) -> Sink:
        """The sink of the first result."""
        partials = None
        if out.column_sums is not None:
            partials = empty((1, ceil_div(rows, self.rows_per_sum), cols), torch.float32, device)
        sink = make_sink(self.formats[0], self.measures[0], out, cols, scale, amax, partials, device)
        return sink if measured is None else sink._replace(measured=measured)

    def launch(self, rows: int, grid_cols: int, device: torch.device, arguments: tuple[Any, ...]) -> None:
        for each in self.passes:
            each.launch(each.programs(rows, grid_cols), device, arguments)

    def run(
        self,
        inputs: tuple[Any, ...],
        rows: int,
        cols: int,
        out: Outputs,
        scale: Tensor | None,
        amax: Tensor | None,
        device: torch.device,
    ) -> None:
        """Runs a kernel that has one result."""
        sink = self.sink(out, rows, cols, scale, amax, device)
        self.launch(rows, cols, device, (*inputs, rows, cols, sink))
        finish_sums(sink, out)


def finish_sums(sink: Sink, out: Outputs) -> None:
    if sink.partial_sums is not None and out.column_sums is not None:
        sum_partials(sink.partial_sums, (out.column_sums,))
