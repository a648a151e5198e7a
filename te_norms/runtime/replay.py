"""Turns a recording into a function, with as few tensors as it can: each costs as much host time as half a launch.

A view whose address alone is used becomes a sum. Such temporaries share one allocation, and so may the results that
are only saved for backward.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from te_norms.runtime.recorder import ZEROS, Allocation, Recorder, Step
from te_norms.runtime.shapes import round_up

_ALIGNMENT = 256  # what cuBLAS asks of its workspace
_MAX_POOLED_BYTES = 32 * 2**20  # a larger temporary is freed as soon as it can be, and its kernels hide the host
# These two go around the dispatcher.
_EMPTY_ON_CURRENT_GPU = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_EMPTY_ON_CPU = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


class _Pool:
    """One allocation for many tensors. Those whose lives do not overlap share bytes."""

    def __init__(self, name: str, sizes: dict[str, int], lives: dict[str, range]) -> None:
        self.name, self.size = name, 0
        self.offsets: dict[str, int] = {}
        for member in sorted(sizes, key=lambda member: -sizes[member]):
            offset, life = 0, lives[member]
            for other in sorted(self.offsets, key=self.offsets.__getitem__):
                coexists = lives[other].start < life.stop and life.start < lives[other].stop
                if coexists and offset + sizes[member] > self.offsets[other]:
                    offset = max(offset, round_up(self.offsets[other] + sizes[other], _ALIGNMENT))
            self.offsets[member], self.size = offset, max(self.size, offset + sizes[member])
        spans = [lives[member] for member in sizes] or [range(0)]
        self.life = range(min(span.start for span in spans), max(span.stop for span in spans))


class Bundle:
    """Where some results lie in one byte tensor, which stands last among the others."""

    def __init__(self, places: Sequence[int | tuple[Allocation, int] | None]) -> None:
        self._places = places  # of each result: its index among the tensors, or its layout and offset

    def unpack(self, tensors: Sequence[Any]) -> list[Tensor | None]:
        results = []
        for place in self._places:
            if isinstance(place, tuple):
                (shape, strides, dtype, size), offset = place
                results.append(tensors[-1][offset : offset + size].view(dtype).as_strided(shape, strides))
            else:
                results.append(None if place is None else tensors[place])
        return results


def _live_steps(recorder: Recorder, returned: set[str]) -> tuple[list[Step], set[str]]:
    """The steps without the views that nothing needs, and the names that must be tensors."""
    steps, objects = [], set(returned)
    for step in reversed(recorder.steps):
        if not (step.results and step.results[0] in recorder.views and step.results[0] not in objects):
            steps.append(step)
            objects.update(step.objects)
    return steps[::-1], objects


def _allocate(recorder: Recorder, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> str:
    empty = _EMPTY_ON_CURRENT_GPU if recorder.device.type == "cuda" else _EMPTY_ON_CPU
    return f"{recorder.constant(empty)}({shape}, {strides}, {recorder.constant(dtype)})"


def _opening(recorder: Recorder) -> list[str]:
    lines = [f"at_{name} = {name}.data_ptr()" for name in recorder.misalignments]
    if lines:  # kernels are compiled for their arguments' alignment
        changes = " | ".join(f"at_{name} ^ {bits}" for name, bits in recorder.misalignments.items())
        lines.append(f"if ({changes}) & 15: return None")
    stream = "None"
    if recorder.device.type == "cuda":
        stream = f"{recorder.constant(torch._C._cuda_getCurrentRawStream)}({recorder.device.index})"
    lines.append(f"stream = {stream}")
    if recorder.zeros:
        lines.append(f"{ZEROS} = {_allocate(recorder, (recorder.zeros,), (1,), torch.float32)}.zero_()")
        lines.append(f"at_{ZEROS} = {ZEROS}.data_ptr()")
    return lines


def _lives(steps: list[Step], returned: set[str]) -> dict[str, range]:
    """The steps through which each tensor that they make must last."""
    last = {name: i for i, step in enumerate(steps) for name in (*step.results, *step.objects, *step.addresses)}
    last |= dict.fromkeys(returned, len(steps))
    return {name: range(i, last[name] + 1) for i, step in enumerate(steps) for name in step.results}


def _body(recorder: Recorder, steps: list[Step], pools: Sequence[_Pool], lives: dict[str, range]) -> list[str]:
    addressed = {name for step in steps for name in step.addresses}
    pool_of = {member: pool for pool in pools for member in pool.offsets}
    owned = {name: life for name, life in lives.items() if name not in pool_of} | {p.name: p.life for p in pools}
    lines = []
    for number, step in enumerate(steps):
        if pool := pool_of.get(step.target):
            if number == pool.life.start:
                lines.append(f"{pool.name} = {_allocate(recorder, (pool.size,), (1,), torch.uint8)}")
                lines.append(f"at_{pool.name} = {pool.name}.data_ptr()")
            lines.append(f"at_{step.target} = at_{pool.name} + {pool.offsets[step.target]}")
        else:
            call = step.call or _allocate(recorder, *recorder.allocations[step.target][:3])
            lines.append(call if step.target == "_" else f"{step.target} = {call}")
            lines += [f"at_{name} = {name}.data_ptr()" for name in step.results if name in addressed]
        lines += [f"del {name}" for name, life in owned.items() if life.stop == number + 1]
    return lines


def compile_replay(recorder: Recorder, results: Sequence[Tensor | None], shown: int) -> Callable[..., Any] | None:
    """The replay returns the first `shown` results, the others, and the `Bundle` of those or None.

    It returns None, having done nothing, if an input is aligned otherwise than it was.
    """
    names = [None if result is None else recorder.name_of(result) for result in results]
    if not recorder.complete:
        return None
    saved = set(filter(None, names[shown:]))
    steps, objects = _live_steps(recorder, set(filter(None, names[:shown])) | (saved - set(recorder.allocations)))
    poolable = {
        name: allocation
        for name, allocation in recorder.allocations.items()
        if name not in objects and 0 < allocation.size <= _MAX_POOLED_BYTES
    }
    lives = _lives(steps, set(filter(None, names)))
    scratch = _Pool("scratch", {name: poolable[name].size for name in poolable if name not in saved}, lives)
    bundled = _Pool("bundled", {name: poolable[name].size for name in poolable if name in saved}, lives)

    others, bundle = names[shown:], None
    if bundled.offsets:
        others = [name for name in names[shown:] if name is not None and name not in poolable]
        places: dict[Any, Any] = {name: index for index, name in enumerate(others)}
        places |= {name: (poolable[name], offset) for name, offset in bundled.offsets.items()}
        others, bundle = [*others, bundled.name], Bundle([places.get(name) for name in names[shown:]])
    returned = "".join(f"({''.join(f'{name}, ' for name in part)}), " for part in (names[:shown], others))
    lines = [
        f"def replay({', '.join(recorder.parameters)}):",
        *_opening(recorder),
        *_body(recorder, steps, (scratch, bundled), lives),
        f"return {returned}{recorder.constant(bundle)}",
    ]
    exec("\n    ".join(lines), recorder.scope)
    return recorder.scope["replay"]
