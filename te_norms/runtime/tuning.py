"""Launch shapes, looked up in tuned tables. Tuning at run time would synchronise and break graph capture."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from te_norms.runtime.replay import forget_recordings
from te_norms.runtime.shapes import next_power_of_2
from te_norms.runtime.tuned import ROW_TILES, TILES

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ELEMENTS_PER_WARP = 1024
MAX_RESIDENT_WIDTH = 16384  # wider rows do not fit a program's registers
MAX_HELD_WIDTHS = {"norm_backward": 12288, "layer_norm_backward": 8192}  # nor do these, beside the parameter gradients


class Tile(NamedTuple):
    rows: int
    cols: int
    warps: int
    strip: int = 0  # where a tile would spill, it is taken in strips this thick: see `TileGrid`
    registers: int | None = None  # a cap for each thread; the compiler does not aim at any occupancy

    def with_width(self, cols: int) -> "Tile":
        """As many elements, in rows of `cols`; or one row, with warps enough to hold it."""
        rows = min(max(self.rows * self.cols // cols, 1), 256)
        return self._replace(rows=rows, cols=cols, warps=max(self.warps, cols // _ELEMENTS_PER_WARP))


class RowTile(NamedTuple):
    """A program holds `rows` whole rows as chunks of `chunk` columns, so that a width pays for little padding."""

    rows: int
    chunk: int
    warps: int
    stages: int = 1  # for kernels that loop over rows, as is the next
    programs_per_sm: int = 1


_forced: dict[tuple[str, str], Any] = {}
_plan_caches: list[Any] = []


def plan_cache(build: _Function) -> _Function:
    """Caches plans that depend on the tables."""
    _plan_caches.append(functools.lru_cache(maxsize=4096)(build))
    return cast(_Function, _plan_caches[-1])


def tile_for(family: str, kind: str) -> Tile:
    """An untuned pass takes the shape of its family without a prefix; or else the cast's, without the register cap
    that suited that lighter kernel."""
    unphased = family.removeprefix("phased_")
    found = (TILES.get(name, {}).get(kind) for name in (family, unphased, unphased.removeprefix("grouped_")))
    return _forced.get((family, kind)) or Tile(*next(filter(None, found), TILES["cast"][kind][:4]))


def row_tile_for(family: str, kind: str, width: int) -> RowTile:
    """The entry of the narrowest tuned width that is at least `width`, fitted to it."""
    if forced := _forced.get((family, kind)):
        return cast(RowTile, forced)
    kinds = ROW_TILES.get(family) or ROW_TILES["norm_" + family.rpartition("_")[2]]
    table = kinds.get(kind) or kinds.get("rows") or kinds["plain"]
    tuned_width = min(tuned for tuned in table if tuned >= width)
    tile = RowTile(*table[tuned_width])
    # More rows keep every thread busy. In-place ops rely on that: idle warps would load copies of other warps' rows.
    repeat = next_power_of_2(tuned_width // next_power_of_2(width) + 1) // 2 or 1
    return tile._replace(rows=min(tile.rows * repeat, 256), chunk=min(tile.chunk, next_power_of_2(width)))


@contextlib.contextmanager
def forcing(tiles: dict[tuple[str, str], Any]) -> Iterator[None]:
    """Overrides table entries by (family, kind), for the tuner and for tests."""

    def install(entries: dict[tuple[str, str], Any]) -> None:
        _forced.clear()
        _forced.update(entries)
        forget_recordings()
        for cache in _plan_caches:
            cache.cache_clear()

    previous = dict(_forced)
    install(tiles)
    try:
        yield
    finally:
        install(previous)
