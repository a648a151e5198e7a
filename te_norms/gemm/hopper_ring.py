"""The ring in shared memory through which the Hopper GEMM's operands pass, and the warp that fills it."""

from typing import NamedTuple

from te_norms.gemm import hopper
from te_norms.gemm.hopper_schedule import (
    COLS,
    ROWS,
    STEP,
    TILE_FIELDS,
    Schedule,
    Tile,
    data_corners,
    fields_of,
    first_tile,
    has_tile,
    steps_of,
    strip_starts,
    tile_after,
    tile_at,
    tile_from,
)
from te_norms.runtime.gluon import gl, jit, mbarrier, tma_load

STAGES, WIDE_STEP = gl.constexpr(4), gl.constexpr(hopper.WIDE_STEP)
ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # an element for each thread of a warpgroup


class Operands(NamedTuple):
    """Their descriptors, or their buffers in the ring. The data stands in for scales and factors that are absent."""

    a: gl.tensor
    b: gl.tensor
    a_strips: gl.tensor
    b_strips: gl.tensor
    left: gl.tensor  # or an activation's input
    right: gl.tensor


class Ring(NamedTuple):
    """Each field has an entry for each stage."""

    buffers: Operands
    tiles: gl.tensor  # the fields of the tile that starts at this stage
    full: gl.tensor  # the barrier on which the copies arrive
    empty: gl.tensor  # and the one on which both warpgroups give the stage back


class Cursor(NamedTuple):
    """A warp's place in the ring."""

    stage: gl.tensor
    phase: gl.tensor  # flips on each lap


@jit
def advance(at: Cursor) -> Cursor:
    wraps = at.stage == STAGES - 1
    return Cursor(gl.where(wraps, 0, at.stage + 1), gl.where(wraps, at.phase ^ 1, at.phase))


@jit
def _announce(ring: Ring, at: Cursor, fields: gl.tuple) -> None:
    """The copying warp has time to work out where a tile lies. The tensor cores would stand idle for that."""
    mbarrier.wait(ring.empty.index(at.stage), at.phase)
    for i in gl.static_range(len(fields)):
        field = gl.full((1,), fields[i], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        ring.tiles.index(at.stage * TILE_FIELDS + i).store(field)


@jit
def announced(ring: Ring, at: Cursor, schedule: Schedule, MODE: gl.constexpr) -> Tile:
    mbarrier.wait(ring.full.index(at.stage), at.phase)
    fields = ()
    for i in gl.static_range(TILE_FIELDS):
        field = ring.tiles.index(at.stage * TILE_FIELDS + i).load(ONE_EACH)
        fields += (gl.max(field, 0),)
    return tile_from(schedule, fields, MODE)


@jit
def _copy_factors_in(sources: Operands, ring: Ring, at: Cursor, tile: Tile) -> Cursor:
    for start in range(0, sources.left.shape[1], WIDE_STEP):
        full = ring.full.index(at.stage)
        mbarrier.wait(ring.empty.index(at.stage), at.phase)
        mbarrier.expect(full, (ROWS + COLS) * STEP)
        tma_load(sources.left, (tile.row, start), full, ring.buffers.left.index(at.stage))
        tma_load(sources.right, (tile.col, start), full, ring.buffers.right.index(at.stage))
        at = advance(at)
    return at


@jit
def _copy_hidden_in(
    sources: Operands, ring: Ring, at: Cursor, tile: Tile, width: gl.tensor, GATED: gl.constexpr
) -> Cursor:
    """The tile's part of an activation's input, as `hopper_activation` expects it."""
    for start in range(tile.col, tile.col + COLS, WIDE_STEP):
        for half in gl.static_range(2):
            full = ring.full.index(at.stage)
            mbarrier.wait(ring.empty.index(at.stage), at.phase)
            if GATED or half == 0:
                mbarrier.expect(full, ROWS * STEP)
                tma_load(sources.left, (tile.row, start + half * width), full, ring.buffers.left.index(at.stage))
            else:
                mbarrier.arrive(full)
            at = advance(at)
    return at


@jit
def copy_in(sources: Operands, ring: Ring, schedule: Schedule, MODE: gl.constexpr) -> None:
    """Ends by announcing a tile at row -1, which tells the warpgroups to stop."""
    A_STRIPS: gl.constexpr = MODE.scaling == "squares" or MODE.scaling == "strips"
    B_STRIPS: gl.constexpr = MODE.scaling == "strips"
    STAGE_BYTES: gl.constexpr = ROWS * (STEP + 4 * A_STRIPS) + COLS * (STEP + 4 * B_STRIPS)
    PIECES: gl.constexpr = ring.buffers.a_strips.shape[0] // STAGES  # by rows, each slab has scales of its own
    number, at = first_tile(), Cursor(gl.to_tensor(0), gl.to_tensor(1))
    while has_tile(schedule, number, MODE):
        tile = tile_at(schedule, number, MODE)
        _announce(ring, at, fields_of(tile, MODE))
        for step in range(steps_of(tile, MODE)):
            full = ring.full.index(at.stage)
            mbarrier.wait(ring.empty.index(at.stage), at.phase)
            mbarrier.expect(full, STAGE_BYTES)
            a_corner, b_corner = data_corners(schedule, tile, step, MODE)
            tma_load(sources.a, a_corner, full, ring.buffers.a.index(at.stage))
            tma_load(sources.b, b_corner, full, ring.buffers.b.index(at.stage))
            a_start, b_start = strip_starts(schedule, tile, step, MODE)
            for piece in gl.static_range(PIECES if A_STRIPS else 0):
                buffer = ring.buffers.a_strips.index(at.stage * PIECES + piece)
                tma_load(sources.a_strips, (a_start + piece * schedule.depth,), full, buffer)
            if B_STRIPS:
                tma_load(sources.b_strips, (b_start,), full, ring.buffers.b_strips.index(at.stage))
            at = advance(at)
        if MODE.low_rank:
            at = _copy_factors_in(sources, ring, at, tile)
        if MODE.ending is not None:
            at = _copy_hidden_in(sources, ring, at, tile, schedule.cols, MODE.ending.activation.gated)
        number = tile_after(schedule, number)
    _announce(ring, at, (-1,))
    mbarrier.arrive(ring.full.index(at.stage))
