"""A counting sort of the tokens' choices, and the tables of its groups. No result depends on an atomic's order."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from te_norms.quantization import groups as layout
from te_norms.quantization.groups import Groups
from te_norms.runtime.launch import Launch
from te_norms.runtime.shapes import ceil_div, next_power_of_2, packed
from te_norms.runtime.steps import empty

SLAB, TILE_ROWS, BAND = tl.constexpr(layout.SLAB), tl.constexpr(layout.TILE_ROWS), tl.constexpr(layout.BAND)
BOUND_FIELDS, LAG = tl.constexpr(layout.BOUND_FIELDS), tl.constexpr(layout.LAG)
_CHUNK, _WARPS = 8192, 16
_TABLE_ELEMENTS = 4096  # a program compares this many pairs of an entry and a group


@triton.jit(do_not_specialize=["size"])
def count_choices_kernel(index: tl.tensor, size: tl.tensor, counts: tl.tensor, CHUNK: tl.constexpr) -> None:
    """A program for each expert, and one for the skipped choices. An index out of range is counted by none."""
    found = tl.zeros((CHUNK,), tl.int32)
    for first in range(0, size, CHUNK):
        slot = first + tl.arange(0, CHUNK)
        found += (tl.load(index + slot, slot < size, other=-1) == tl.program_id(0)).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(found))


@triton.jit(do_not_specialize=["size"])
def place_choices_kernel(
    index: tl.tensor, size: tl.tensor, bounds: tl.tensor, slots: tl.tensor, places: tl.tensor, CHUNK: tl.constexpr
) -> None:
    """The last program puts the skipped choices after all rows in use."""
    expert = tl.program_id(0)
    skips = expert == tl.num_programs(0) - 1
    entry = bounds + (expert - skips.to(tl.int32)) * BOUND_FIELDS
    next_row = tl.load(entry) + tl.where(skips, tl.load(entry + 1), 0)
    for first in range(0, size, CHUNK):
        slot = first + tl.arange(0, CHUNK)
        chosen = tl.load(index + slot, slot < size, other=-1) == expert
        row = next_row + tl.cumsum(chosen.to(tl.int32), 0) - 1
        tl.store(slots + row, slot, chosen)
        tl.store(places + slot, tl.where(skips, -1, row), chosen)
        next_row += tl.sum(chosen.to(tl.int32))


@triton.jit
def _units(number: tl.tensor, counts: tl.tensor, groups: tl.tensor, UNIT: tl.constexpr) -> tl.tuple:
    """For pieces of UNIT rows: each one's group, its number within that, and the group's rows, first row and slab."""
    sizes, lane = tl.cdiv(counts, UNIT), tl.arange(0, counts.shape[0])[None, :]
    group = tl.minimum(tl.sum((tl.cumsum(sizes, 0)[None, :] <= number[:, None]).to(tl.int32), 1), groups - 1)
    before = (lane < group[:, None]).to(tl.int32)
    rows = tl.sum(tl.where(lane == group[:, None], counts[None, :], 0), 1)
    first_row, first_slab = tl.sum(before * counts[None, :], 1), tl.sum(before * tl.cdiv(counts, SLAB)[None, :], 1)
    return group, number - tl.sum(before * sizes[None, :], 1), rows, first_row, first_slab


@triton.jit
def _store_entries(table: tl.tensor, number: tl.tensor, mask: tl.tensor, fields: tl.tuple) -> None:
    for i in tl.static_range(len(fields)):
        tl.store(table + number * len(fields) + i, fields[i], mask)


@triton.jit
def _phase_entries(number: tl.tensor, group: tl.tensor, size: tl.tensor, counts: tl.tensor) -> tl.tuple:
    """Where slabs in use are measured and cast: after all that comes earlier in the order of `groups._phases`."""
    sizes, lane = tl.cdiv(counts, SLAB), tl.arange(0, counts.shape[0])[None, :]
    first_cast, time = (tl.cumsum(sizes, 0) + (LAG - 1))[None, :], number + size + (LAG - 1)
    before_measuring = number[:, None] - first_cast
    before_casting = time[:, None] - first_cast + (lane < group[:, None]).to(tl.int32)
    measuring = number + tl.sum(tl.minimum(tl.maximum(before_measuring, 0), sizes[None, :]), 1)
    casts = tl.sum(tl.minimum(tl.maximum(before_casting, 0), sizes[None, :]), 1)
    return measuring, tl.minimum(time + 1, tl.sum(sizes)) + casts


@triton.jit(do_not_specialize=["sizes"])
def group_tables_kernel(
    given: tl.tensor, tables: tl.tuple, valid: tl.tensor, sizes: tl.tuple, LANES: tl.constexpr, ENTRIES: tl.constexpr
) -> None:
    given_count, groups, total, slab_room, tile_room = sizes
    lane = tl.arange(0, LANES)
    wide = tl.load(given + lane, lane < given_count, other=0).to(tl.int64)
    adds_up = (tl.min(wide) >= 0) & (tl.max(wide) <= total) & (tl.sum(wide) == total)
    counts = tl.where(adds_up & (lane < groups), wide, 0).to(tl.int32)
    if tl.program_id(0) == 0:
        tl.store(valid, adds_up)
        slabs = tl.cdiv(counts, SLAB)
        bounds = tl.cumsum(counts, 0) - counts, counts, tl.cumsum(slabs, 0) - slabs
        _store_entries(tables[0], lane, lane < groups, bounds)

    number = tl.program_id(0) * ENTRIES + tl.arange(0, ENTRIES)
    group, within, rows, first_row, _ = _units(number, counts, groups, SLAB)
    height = tl.minimum(tl.maximum(rows - within * SLAB, 0), SLAB)
    start, size, has_room = first_row + within * SLAB, tl.cdiv(rows, SLAB), number < slab_room
    _store_entries(tables[1], number, has_room, (start, height, group))
    measuring, casting = _phase_entries(number, group, size, counts)
    measuring, casting = tl.where(height > 0, measuring, 2 * number), tl.where(height > 0, casting, 2 * number + 1)
    _store_entries(tables[3], measuring, has_room, (start, height, group, number, size * 0))
    _store_entries(tables[3], casting, has_room, (start, height, group, number, size))

    group, within, rows, first_row, first_slab = _units(number, counts, groups, TILE_ROWS)
    before = within // BAND * (BAND * TILE_ROWS)
    height = tl.where(within * TILE_ROWS < rows, tl.minimum(rows - before, BAND * TILE_ROWS), 0)
    band = first_row + before, height, group, first_slab + before // SLAB, number - within % BAND
    _store_entries(tables[2], number, number < tile_room, band)


_COUNT, _PLACE = Launch(count_choices_kernel, (_CHUNK,), _WARPS), Launch(place_choices_kernel, (_CHUNK,), _WARPS)


@functools.cache
def _tables_launch(given_count: int) -> tuple[Launch, int]:
    lanes = max(next_power_of_2(given_count), 32)
    entries = max(_TABLE_ELEMENTS // lanes, 2)
    return Launch(group_tables_kernel, (lanes, entries), 4), entries


def write_tables(counts: Tensor, rows: int, tables: Groups, valid: Tensor) -> None:
    launch, entries = _tables_launch(int(counts.shape[0]))
    groups, slab_room, tile_room = tables.bounds.shape[0], tables.slabs.shape[0], tables.bands.shape[0]
    sizes = counts.shape[0], groups, rows, slab_room, tile_room
    # There is room for at least as many slabs as rows of tiles, but for the closing entry.
    launch(ceil_div(slab_room + 1, entries), counts.device, (packed(counts), tables[:4], valid, sizes))


def count_choices(index: Tensor, experts: int) -> Tensor:
    counts = empty((experts + 1,), torch.int32, index.device)
    _COUNT(experts + 1, index.device, (packed(index), index.numel(), counts))
    return counts


def place_choices(index: Tensor, groups: Groups) -> None:
    arguments = packed(index), index.numel(), groups.bounds, groups.slots, groups.places
    _PLACE(groups.bounds.shape[0] + 1, index.device, arguments)
