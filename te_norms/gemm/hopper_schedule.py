"""The order in which the Hopper GEMM takes its tiles, and where each one's operands lie.

`MODE.grouping` is "none" for one product. With "rows", `a` holds the slabs of grouped rows and `b` a matrix for each
group. With "depth", both hold transposed slabs, and each group's are summed into a matrix of its own.
"""

from typing import NamedTuple

from te_norms.gemm import hopper
from te_norms.quantization import groups
from te_norms.runtime.gluon import gl, jit

ROWS, COLS, STEP = gl.constexpr(hopper.ROWS), gl.constexpr(hopper.COLS), gl.constexpr(hopper.STEP)
BAND, SLAB = gl.constexpr(groups.BAND), gl.constexpr(groups.SLAB)
BOUND_FIELDS, BAND_FIELDS = gl.constexpr(groups.BOUND_FIELDS), gl.constexpr(groups.BAND_FIELDS)


class Schedule(NamedTuple):
    rows: gl.tensor  # by rows, the last entry of `table` instead
    cols: gl.tensor
    depth: gl.tensor  # by depth, the number of groups instead
    counter: gl.tensor  # a zeroed integer that deals out the tiles; or null, and programs take them in turn
    table: gl.tensor  # the groups' bands, or by depth their bounds


class Tile(NamedTuple):
    row: gl.tensor  # its corner in the result
    col: gl.tensor
    height: gl.tensor  # the rows from there to the end of its matrix or its band
    group: gl.tensor
    steps: gl.tensor  # 0 for a group without rows
    a_row: gl.tensor  # where the operands of its first step start
    b_row: gl.tensor


TILE_FIELDS = gl.constexpr(len(Tile._fields))


@jit
def padded(size: gl.tensor) -> gl.tensor:
    return gl.cdiv(size, SLAB) * SLAB


@jit
def _band(schedule: Schedule, number: gl.tensor) -> gl.tensor:
    return schedule.table + gl.minimum(number // gl.cdiv(schedule.cols, COLS), schedule.rows) * BAND_FIELDS


@jit
def _tiles_of_matrix(schedule: Schedule) -> gl.tensor:
    return gl.cdiv(schedule.rows, ROWS) * gl.cdiv(schedule.cols, COLS)


@jit
def has_tile(schedule: Schedule, number: gl.tensor, MODE: gl.constexpr) -> gl.tensor:
    if MODE.grouping == "rows":
        return gl.load(_band(schedule, number) + 1) > 0
    else:
        return number < _tiles_of_matrix(schedule) * (schedule.depth if MODE.grouping == "depth" else 1)


@jit
def first_tile() -> gl.tensor:
    return gl.program_id(0)


@jit
def tile_after(schedule: Schedule, number: gl.tensor) -> gl.tensor:
    if schedule.counter.to(gl.int64, bitcast=True) != 0:
        number = gl.atomic_add(schedule.counter, 1, sem="relaxed")
    return gl.num_programs(0) + number


@jit
def _corner_in_band(inside: gl.tensor, rows: gl.tensor) -> gl.tuple:
    """A band's tiles go column by column."""
    down = gl.minimum(gl.cdiv(rows, ROWS), BAND)
    return inside % down * ROWS, inside // down * COLS


@jit
def _corner_in_matrix(schedule: Schedule, number: gl.tensor) -> gl.tuple:
    per_band = BAND * gl.cdiv(schedule.cols, COLS)
    first = number // per_band * (BAND * ROWS)
    row, col = _corner_in_band(number % per_band, schedule.rows - first)
    return first + row, col


@jit
def tile_at(schedule: Schedule, number: gl.tensor, MODE: gl.constexpr) -> Tile:
    if MODE.grouping == "rows":
        band = _band(schedule, number)
        rows, group = gl.load(band + 1), gl.load(band + 2)
        row, col = _corner_in_band(number - gl.load(band + 4) * gl.cdiv(schedule.cols, COLS), rows)
        a_row, b_row = gl.load(band + 3) * SLAB + row, group * padded(schedule.cols) + col
        return Tile(gl.load(band) + row, col, rows - row, group, schedule.depth // STEP, a_row, b_row)
    elif MODE.grouping == "depth":
        group = number // _tiles_of_matrix(schedule)
        bounds = schedule.table + group * BOUND_FIELDS
        steps, slab = gl.cdiv(gl.load(bounds + 1), SLAB), gl.load(bounds + 2)
        row, col = _corner_in_matrix(schedule, number % _tiles_of_matrix(schedule))
        # A group without rows takes one step outside the operands, where copies give zeros.
        a_row = gl.where(steps > 0, slab * padded(schedule.rows) + row, -ROWS)
        b_row = gl.where(steps > 0, slab * padded(schedule.cols) + col, -COLS)
        return Tile(group * schedule.rows + row, col, schedule.rows - row, group, steps, a_row, b_row)
    else:
        row, col = _corner_in_matrix(schedule, number)
        return tile_from(schedule, (row, col), MODE)


@jit
def fields_of(tile: Tile, MODE: gl.constexpr) -> gl.tuple:
    """Those that `tile_from` needs."""
    if MODE.grouping == "none":
        return tile.row, tile.col
    else:
        return tile


@jit
def tile_from(schedule: Schedule, fields: gl.tuple, MODE: gl.constexpr) -> Tile:
    row, col = fields[0], fields[1]
    if MODE.grouping == "none":
        return Tile(row, col, schedule.rows - row, gl.to_tensor(0), gl.cdiv(schedule.depth, STEP), row, col)
    else:
        return Tile(row, col, fields[2], fields[3], fields[4], fields[5], fields[6])


@jit
def steps_of(tile: Tile, MODE: gl.constexpr) -> gl.tensor:
    return gl.maximum(tile.steps, 1) if MODE.grouping == "depth" else tile.steps


@jit
def data_corners(schedule: Schedule, tile: Tile, step: gl.tensor, MODE: gl.constexpr) -> gl.tuple:
    """Of one step's boxes in `a` and in `b`."""
    if MODE.grouping == "depth":
        return (tile.a_row + step * padded(schedule.rows), 0), (tile.b_row + step * padded(schedule.cols), 0)
    else:
        return (tile.a_row, step * STEP), (tile.b_row, step * STEP)


@jit
def strip_starts(schedule: Schedule, tile: Tile, step: gl.tensor, MODE: gl.constexpr) -> gl.tuple:
    """Of one step's 1x128 scales of `a` and of `b`. By rows, those of the next slab lie `depth` further on."""
    if MODE.grouping == "rows":
        b_start = (tile.group * tile.steps + step) * padded(schedule.cols) + tile.col
        return tile.a_row * tile.steps + step * SLAB, b_start
    elif MODE.grouping == "depth":
        return tile.a_row + step * padded(schedule.rows), tile.b_row + step * padded(schedule.cols)
    else:
        return step * schedule.rows + tile.row, step * schedule.cols + tile.col


@jit
def line_starts(schedule: Schedule, tile: Tile, MODE: gl.constexpr) -> gl.tuple:
    """Of the tile's per-row scales of `a` and of `b`."""
    if MODE.grouping == "depth":
        a_start = tile.group * padded(schedule.rows) + schedule.rows - tile.height
        return a_start, tile.group * padded(schedule.cols) + tile.col
    else:
        return tile.a_row, tile.b_row
