"""Cases, profiles, and the one place where Hypothesis is driven."""

import functools
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import hypothesis
import torch
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st
from hypothesis.internal.conjecture import engine
from torch import Tensor

from te_norms.testing.memory import GuardedMemory, Layout
from te_norms.testing.strategies import samples, shapes

T = TypeVar("T")
MAX_SHRINKING_SECONDS = 15
_ALIGNED_LAYOUTS = st.sampled_from(
    (Layout(), Layout(gap=16), Layout(gap=48, offset=16), Layout(step=2), Layout(transposed=True))
)
_SHIFTED_LAYOUTS = st.sampled_from((Layout(gap=3, offset=1), Layout(gap=8, offset=3)))


class Profile(NamedTuple):
    examples: int  # of each case
    every_case: bool


PROFILES = {"ci": Profile(4, False), "thorough": Profile(50, True)}


def hypothesis_settings(**changes: Any) -> hypothesis.settings:
    """No deadline, since an example may compile a kernel, and no database, so that a seed decides a run."""
    base = hypothesis.settings.get_profile("default")
    return hypothesis.settings(base, deadline=None, database=None, suppress_health_check=list(HealthCheck), **changes)


class Geometry(NamedTuple):
    """The shapes and strides that one compiled kernel serves.

    Triton compiles anew when a size is or is not 1 or a multiple of 16, and when a pointer is or is not aligned.
    """

    rows: int | str  # a size, "aligned" or "ragged"
    width: int | str
    shifted: bool = False  # no pointer and no row stride is aligned
    most_rows: int = 160


@functools.cache
def _sizes(kind: int | str, most: int) -> st.SearchStrategy[int]:
    if isinstance(kind, int):
        return st.just(kind)
    if kind == "aligned":
        return st.sampled_from(range(16, max(most, 16) + 1, 16))
    return st.sampled_from([size for size in range(2, most + 1) if size % 16])


class Trial:
    """One example: its draws, which are printed if it fails, and its guarded inputs."""

    def __init__(self, data: st.DataObject, device: torch.device, memory: GuardedMemory) -> None:
        self._data, self.device, self.memory = data, device, memory
        self._layouts = _ALIGNED_LAYOUTS

    def draw(self, name: str, strategy: st.SearchStrategy[T]) -> T:
        return self._data.draw(strategy, label=name)

    def shape(self, geometry: Geometry) -> tuple[int, ...]:
        """Later tensors get layouts of the same `geometry`."""
        self._layouts = _SHIFTED_LAYOUTS if geometry.shifted else _ALIGNED_LAYOUTS
        return self.draw("shape", shapes(_sizes(geometry.rows, geometry.most_rows), _sizes(geometry.width, 288)))

    def tensor(
        self,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        limit: float | None = None,
        finite: bool = True,
        layouts: st.SearchStrategy[Layout] | None = None,
    ) -> Tensor:
        values = self.draw(name, samples(shape, dtype, limit=limit, finite=finite)).values()
        layout = self.draw(f"{name}'s layout", self._layouts if layouts is None else layouts)
        return self.memory.place(values, self.device, layout, name)


class Case(NamedTuple):
    """A property with its compile-time options fixed."""

    name: str
    search: Callable[[torch.device, int, int], int]
    quick: bool  # part of every profile

    def run(self, device: torch.device, examples: int, seed: int) -> int:
        """Returns how many examples ran. Each case draws other examples from the same `seed`."""
        return self.search(device, examples, zlib.crc32(f"{self.name} {seed}".encode()))


def search_settings(examples: int, **changes: Any) -> hypothesis.settings:
    phases = (Phase.generate, Phase.shrink)
    return hypothesis_settings(max_examples=examples, phases=phases, report_multiple_bugs=False, **changes)


def brief_shrinking() -> Any:
    return mock.patch.object(engine, "MAX_SHRINKING_SECONDS", MAX_SHRINKING_SECONDS)


def run_trials(check: Callable[[Trial], None], device: torch.device, examples: int, seed: int) -> int:
    """Runs `check` in guarded memory. A failure is raised with its shrunk example attached as notes."""
    if examples < 1:
        raise ValueError(f"examples must be at least 1, got {examples}")
    passed = 0

    @hypothesis.seed(seed)
    @search_settings(examples)
    @hypothesis.given(st.data())
    def trial(data: st.DataObject) -> None:
        nonlocal passed
        with GuardedMemory() as memory:
            check(Trial(data, device, memory))
        passed += 1

    with brief_shrinking():
        trial()
    return passed


def _shuffled_for_ever(values: Sequence[Any], dice: random.Random) -> Iterator[Any]:
    while True:
        yield from dice.sample(list(values), len(values))


def cases_of(
    check: Callable[..., None], quick: int, thorough: int, label: str = "", **options: Sequence[Any]
) -> list[Case]:
    """`thorough` mixes of `options`, of which the first `quick` are in every profile.

    Each option goes through all its values before it repeats one. The mixes never depend on the run's seed, so that
    a warm Triton cache serves every run.
    """
    streams = {key: _shuffled_for_ever(values, random.Random(check.__name__ + key)) for key, values in options.items()}
    mixes = [{key: next(stream) for key, stream in streams.items()} for _ in range(thorough)]
    return [
        Case(f"{check.__name__}-{label}{index}", functools.partial(_run_mix, check, mix), index < quick)
        for index, mix in enumerate(mixes)
    ]


def _run_mix(check: Callable[..., None], mix: dict[str, Any], device: torch.device, examples: int, seed: int) -> int:
    def with_options(trial: Trial) -> None:
        hypothesis.note(f"Options: {mix}")
        check(trial, **mix)

    return run_trials(with_options, device, examples, seed)
