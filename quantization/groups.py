"""Rows that are sorted into groups, one for each expert, with counts that stay on the device.

In high precision the rows are packed, group after group. In FP8 each group starts a new *slab* of 128 rows, padded with
zeros, and each slab is laid out as a matrix of its own. So no tile, scale block or GEMM step spans two groups.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from te_norms.runtime.shapes import ceil_div
from te_norms.runtime.sizes import derived

SLAB = 128  # FP8 data is padded to multiples of this in both directions
TILE_ROWS = 256  # of the GEMM
BAND = 8  # the GEMM takes this many rows of tiles together, so that the operands in use fit L2
LAG = 8  # slabs that are measured between a group's last and its first cast: enough to end first, and few for L2
BOUND_FIELDS, SLAB_FIELDS, BAND_FIELDS, PHASE_FIELDS = 3, 3, 5, 5


class Groups(NamedTuple):
    """Tables of int32. They have room for any counts, and an entry past the last in use has no rows."""

    bounds: Tensor  # for each group: its first row, its rows, its first slab
    slabs: Tensor  # for each slab: its first row, its rows, its group
    bands: Tensor  # for each row of GEMM tiles, its band's first row, rows, group, first slab, and first entry here
    phases: Tensor  # a slab's entry, its number, and 0 where it is measured or its group's slab count where it is cast
    slots: Tensor | None = None  # if the rows are gathered from tokens, each one's `token * k + choice`
    places: Tensor | None = None  # and the row of each (token, choice); -1 if it is skipped


def most_units(rows: int, groups: int, unit: int) -> int:
    """How many pieces of `unit` rows the groups can need."""
    return (rows + min(groups, rows) * (unit - 1)) // unit


def table_shapes(rows: int, groups: int) -> tuple[tuple[int, int], ...]:
    """`bands` always ends with an entry that has no rows."""
    slabs, tiles = (derived(most_units, rows, groups, unit) for unit in (SLAB, TILE_ROWS))
    return (groups, BOUND_FIELDS), (slabs, SLAB_FIELDS), (tiles + 1, BAND_FIELDS), (2 * slabs, PHASE_FIELDS)


def _starts(sizes: Tensor) -> Tensor:
    return sizes.cumsum(0) - sizes


def _units(counts: Tensor, unit: int, room: int) -> tuple[Tensor, Tensor]:
    """For each piece of `unit` rows: its group, and its number within that."""
    sizes, number = (counts + unit - 1) // unit, torch.arange(room, device=counts.device)
    group = torch.searchsorted(sizes.cumsum(0), number, right=True).clamp_max(len(counts) - 1)
    return group, number - _starts(sizes)[group]


def _phases(slabs: Tensor, sizes: Tensor) -> Tensor:
    """Slab `i` is measured at time `i`. Its cast is later by its group's slabs and `LAG`. Unused slabs go last."""
    number, size = torch.arange(len(slabs), device=slabs.device), sizes[slabs[:, 2]]
    measuring, casting = (torch.column_stack((slabs, number, awaited)) for awaited in (size * 0, size))
    unused = (slabs[:, 1] == 0) * (2 * len(slabs) + LAG)
    times = torch.cat((number + unused, number + unused + (unused == 0) * (size + LAG - 1)))
    return torch.cat((measuring, casting))[times.argsort(stable=True)]


def tables_for(counts: Tensor, rows: int) -> Groups:
    """The PyTorch twin of the kernel that makes the tables."""
    _, (slab_room, _), (tile_room, _), _ = table_shapes(rows, len(counts))
    counts = counts.long()
    sizes = (counts + SLAB - 1) // SLAB
    first_row, first_slab = _starts(counts), _starts(sizes)

    def table(*fields: Tensor) -> Tensor:
        return torch.stack(fields, 1).int()

    group, within = _units(counts, SLAB, slab_room)
    slabs = table(first_row[group] + within * SLAB, (counts[group] - within * SLAB).clamp(0, SLAB), group)

    group, within = _units(counts, TILE_ROWS, tile_room)
    before = within // BAND * BAND * TILE_ROWS
    height = (counts[group] - before).clamp_max(BAND * TILE_ROWS) * (within * TILE_ROWS < counts[group])
    first_tile = torch.arange(tile_room, device=counts.device) - within % BAND
    bands = table(first_row[group] + before, height, group, first_slab[group] + before // SLAB, first_tile)
    return Groups(table(first_row, counts, first_slab), slabs, bands, _phases(slabs, sizes).int())


class Span(NamedTuple):
    """Where one group lies."""

    group: int
    rows: slice
    slabs: slice


def spans(groups: Groups) -> list[Span]:
    """Of the groups that have rows. On a GPU this waits for the device."""
    return [
        Span(group, slice(row, row + count), slice(slab, slab + ceil_div(count, SLAB)))
        for group, (row, count, slab) in enumerate(groups.bounds.tolist())
        if count
    ]


def sorted_row_count(groups: Groups, x: Tensor) -> int:
    """`x` holds the tokens if the rows are gathered, and else the rows themselves."""
    return x.numel() // x.shape[-1] if groups.slots is None else groups.slots.shape[0]


def by_row(groups: Groups, values: Tensor, per_token: bool) -> Tensor:
    """Gathers the rows of a matrix that has one for each token, or else one for each choice."""
    if groups.slots is None or groups.places is None:
        return values
    return values[groups.slots // groups.places.shape[1] if per_token else groups.slots]
