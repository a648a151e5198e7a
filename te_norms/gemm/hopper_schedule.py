"""The order in which the Hopper GEMM takes its tiles."""

from typing import NamedTuple

from te_norms.gemm import hopper
from te_norms.runtime.gluon import gl, jit

ROWS, COLS = gl.constexpr(hopper.ROWS), gl.constexpr(hopper.COLS)
BAND = gl.constexpr(8)  # rows of tiles that are taken together, so that the operands in use fit L2


class Schedule(NamedTuple):
    rows: gl.tensor
    cols: gl.tensor
    depth: gl.tensor
    counter: gl.tensor  # a zeroed integer that deals out the tiles; or null, and programs take them in turn


@jit
def has_tile(schedule: Schedule, tile: gl.tensor) -> gl.tensor:
    return tile < gl.cdiv(schedule.rows, ROWS) * gl.cdiv(schedule.cols, COLS)


@jit
def first_tile() -> gl.tensor:
    return gl.program_id(0)


@jit
def tile_after(schedule: Schedule, tile: gl.tensor) -> gl.tensor:
    if schedule.counter.to(gl.int64, bitcast=True) != 0:
        tile = gl.atomic_add(schedule.counter, 1, sem="relaxed")
    return gl.num_programs(0) + tile


@jit
def corner_of(schedule: Schedule, tile: gl.tensor) -> gl.tuple:
    """The tile's first row and first column."""
    per_band = BAND * gl.cdiv(schedule.cols, COLS)
    first, inside = tile // per_band * BAND, tile % per_band
    height = gl.minimum(gl.cdiv(schedule.rows, ROWS) - first, BAND)
    return (first + inside % height) * ROWS, inside // height * COLS
