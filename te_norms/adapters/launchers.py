"""Chooses the tiles of the adapter kernels, and launches them."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from te_norms.adapters.kernels import adapter_inner_kernel, add_dropped_kernel, factor_gradients_kernel
from te_norms.adapters.types import LowRank, Pair, Placement, Wanted, slots
from te_norms.runtime.device import capabilities
from te_norms.runtime.launch import Launch
from te_norms.runtime.shapes import RANK_PADDING, ceil_div, next_power_of_2, packed, row_count, strided_rows
from te_norms.runtime.steps import submit

_MOST_RANKS = 64  # of one program
_JOBS_PER_LAUNCH = 8  # a launch has room for 128 parameters
_ROOMY = ("sm_90", "sm_100")  # their shared memory holds four stages of a full tile
_SHAPES = {adapter_inner_kernel: (32, 256), add_dropped_kernel: (32, 128), factor_gradients_kernel: (128, 64)}


class _Tile(NamedTuple):
    rows: int
    cols: int
    ranks: int
    chunks: int
    rank_step: int  # it divides every rank
    stages: int


class _Adapter(NamedTuple):
    down: Any
    up: Any
    inputs: int
    outputs: int
    first_row: int
    gain: float
    rank: int
    slot: int
    number: int  # of the adapter, which its mask depends on
    threshold: int


class _Gradient(NamedTuple):
    wide: Any
    stride: int
    first_col: int
    cols: int
    thin: Any
    width: int
    out: Any
    col_stride: int
    rank_stride: int
    seed: Any
    rank: int
    slot: int
    number: int  # of the adapter, which its mask depends on
    threshold: int


@functools.cache
def _launch(kernel: Any, ranks: tuple[int, ...], is_lean: bool, drops: bool, *options: bool) -> tuple[Launch, _Tile]:
    """Hashing takes more instructions than four warps can issue."""
    (rows, cols), step = _SHAPES[kernel], min(max(next_power_of_2(max(ranks)), 16), _MOST_RANKS)
    if is_lean:
        rows, cols = min(rows, 64), min(cols, 64)
    tile = _Tile(
        rows,
        min(cols, 4096 // step),
        step,
        ceil_div(max(ranks), step),
        math.gcd(*ranks, RANK_PADDING),
        2 if is_lean else 4,
    )
    return Launch(kernel, (*options, tile), 8 if drops else 4), tile


def _plan(kernel: Any, jobs: Sequence[Any], like: Tensor, drops: bool, *options: bool) -> tuple[Launch, _Tile]:
    is_lean = like.dtype.itemsize == 4 or capabilities(like.device).target not in _ROOMY
    return _launch(kernel, tuple([int(job.rank) for job in jobs]), is_lean, drops, *options)


def _jobs(places: Sequence[Placement], pairs: Sequence[Pair]) -> tuple[_Adapter, ...]:
    starts, jobs = slots([pair.down.shape[0] for pair in pairs]), []
    for index, (place, (down, up), slot) in enumerate(zip(places, pairs, starts, strict=False)):
        sizes = down.shape[1], up.shape[0], place.first_row
        jobs.append(_Adapter(packed(down), packed(up), *sizes, place.gain, down.shape[0], slot, index, place.threshold))
    return tuple(jobs)


def inner(
    places: Sequence[Placement], backward: bool, wide: Tensor, pairs: Sequence[Pair], seed: Tensor | None, out: LowRank
) -> None:
    jobs, (rows, width) = _jobs(places, pairs), out.left.shape
    launch, tile = _plan(adapter_inner_kernel, jobs, wide, seed is not None, backward)
    right_rows = 0 if out.right is None else out.right.shape[0]
    programs = (ceil_div(rows, tile.rows) + ceil_div(right_rows, tile.cols)) * tile.chunks * len(jobs)
    launch(programs, wide.device, (strided_rows(wide), seed, *out, rows, right_rows, width, jobs))


def add_dropped(
    places: Sequence[Placement], dx: Tensor, dinner: Tensor, downs: Sequence[Tensor], seed: Tensor, out: Tensor
) -> None:
    jobs, (rows, cols) = _jobs(places, [Pair(down, down) for down in downs]), dx.shape  # it reads no `up`
    launch, tile = _plan(add_dropped_kernel, jobs, dx, False)
    arguments = *strided_rows(dx), out, packed(dinner), packed(seed), rows, dinner.shape[1], jobs
    launch(ceil_div(rows, tile.rows) * ceil_div(cols, tile.cols), dx.device, arguments)


def _launch_gradients(submitted: list[tuple[_Gradient, int]]) -> None:
    for first in range(0, len(submitted), _JOBS_PER_LAUNCH):
        jobs, rows = zip(*submitted[first : first + _JOBS_PER_LAUNCH], strict=True)
        launch, tile = _plan(factor_gradients_kernel, jobs, jobs[0].wide, any([job.seed is not None for job in jobs]))
        programs = sum([ceil_div(job.cols, tile.cols) for job in jobs]) * tile.chunks
        launch(programs, jobs[0].wide.device, (jobs, rows))


def factor_gradients(wanted: Wanted, x: Any, dinner: Any, dy: Any, inner: Any, seed: Any, slot: int, out: Pair) -> None:
    """Inside `launched_together("adapters")`, all those of one layer share a launch."""

    def add(wide: Tensor, first_col: int, cols: int, thin: Tensor, *results: Any) -> None:
        sources = *strided_rows(wide), first_col, cols, packed(thin), thin.shape[1]
        job = _Gradient._make((*sources, *results, slot, wanted.number, wanted.place.threshold))
        submit("adapters", _launch_gradients, (job, row_count(dy)))

    if out.down is not None:
        rank, inputs = out.down.shape
        add(x, 0, inputs, dinner, out.down, 1, inputs, packed(seed), rank)
    if out.up is not None:
        outputs, rank = out.up.shape
        add(dy, wanted.place.first_row, outputs, inner, out.up, rank, 1, None, rank)
