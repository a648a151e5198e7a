"""Times a row: wall time, as the median of rounds that take the contenders in turn."""

import contextlib
import gc
import math
import random
import statistics
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from te_norms.cli.bench.plan import Call, Entrant, Row, Settings, Work
from te_norms.runtime.internals import dynamo_config
from te_norms.runtime.slow_paths import summary

WARM_UP_CALLS = 6  # delayed scaling reaches its steady kernels on the third step
MIB = 2**20


@dataclass
class Cell:
    """One contender's result."""

    entrant: Entrant
    rounds: list[float] = field(default_factory=list)  # microseconds for one call
    held_mib: float | None = None
    peak_mib: float | None = None
    error: str | None = None
    traceback: str | None = None

    @property
    def microseconds(self) -> float | None:
        return statistics.median(self.rounds) if self.rounds and self.error is None else None

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error, self.traceback = summary(error), traceback.format_exc()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextlib.contextmanager
def session(device: torch.device) -> Iterator[None]:
    """Everything runs on one side stream: the default one cannot be captured, and backward follows its forward's."""
    stream = torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else contextlib.nullcontext()
    with stream, dynamo_config(recompile_limit=64):
        yield


def release(device: torch.device, entrants: Sequence[Entrant]) -> None:
    """Frees what the contenders of a row held."""
    if any(entrant.compiled for entrant in entrants):
        torch.compiler.reset()
    if device.type == "cuda":
        if torch.cuda.memory_allocated(device) > 1024 * MIB:  # a collection takes longer than a row of kernels
            gc.collect()
        torch.cuda.empty_cache()


def prepare(row: Row, entrant: Entrant, device: torch.device) -> Work:
    """Builds a contender, and runs it until it has compiled all that it needs."""
    torch.manual_seed(0)
    work = row.build(entrant)
    for index in range(WARM_UP_CALLS):
        work.calls[index % len(work.calls)]()
        synchronize(device)
    return work


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Older garbage that is freed midway would break a capture, or be counted against a forward pass's memory."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _seconds(call: Call, repeats: int, device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / repeats


class _Timer:
    """Runs a contender over its buffer sets, directly or as a CUDA graph, often enough to fill a round."""

    def __init__(self, work: Work, row: Row, device: torch.device) -> None:
        self.work, self.device = work, device
        self.run: Call = work.calls[0] if len(work.calls) == 1 else self._each
        self.calls_per_run = len(work.calls)
        if row.graphed and device.type == "cuda":
            self._capture()
            self.run()  # the first replay uploads the graph
        self.repeats = max(2, math.ceil(row.round_seconds / _seconds(self.run, 1, device)))

    def _each(self) -> list[Any]:
        return [call() for call in self.work.calls]  # held together, so that each set has its own outputs too

    @_without_collection()
    def _capture(self) -> None:
        passes = 4  # spreads the gap between two replays over more calls
        # A host sync inside a capture spoils the stream and the generator for every later row, so catch it first.
        torch.cuda.set_sync_debug_mode("error")
        try:
            self.run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            for _ in range(passes):
                self.run()
        finally:
            graph.capture_end()
        self.run, self.calls_per_run = graph.replay, self.calls_per_run * passes

    def microseconds(self) -> float:
        _seconds(self.run, max(1, self.repeats // 2), self.device)  # lets the power limiter settle on this contender
        return _seconds(self.run, self.repeats, self.device) / self.calls_per_run * 1e6


@_without_collection()
def _held_mib(work: Work, device: torch.device) -> float | None:
    """What a forward pass keeps for backward, beyond its inputs and outputs."""
    if work.forward is None or device.type != "cuda":
        return None
    gc.collect()  # or a collection during the forward would subtract the garbage of an earlier row
    before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    outputs = work.forward()
    after = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    return (after - before - sum(output.nbytes for output in outputs)) / MIB


def _peak_mib(work: Work, device: torch.device) -> float | None:
    if not work.reports_peak or device.type != "cuda":
        return None
    gc.collect()  # the model that an earlier row shared
    torch.cuda.reset_peak_memory_stats(device)
    of_others = 0 if work.own_bytes is None else torch.cuda.memory_allocated(device) - work.own_bytes
    work.calls[0]()
    return (torch.cuda.max_memory_allocated(device) - of_others) / MIB


def measure(row: Row, settings: Settings) -> list[Cell]:
    cells, device = [Cell(entrant) for entrant in row.entrants], settings.device
    timers = {}
    for cell in cells:
        with cell.catching():
            timers[cell.entrant] = _Timer(prepare(row, cell.entrant, device), row, device)
    shuffle = random.Random(0)  # a contender inherits the clocks that the one before it left
    for _ in range(settings.rounds):
        for cell in shuffle.sample(cells, len(cells)):
            if cell.error is None:
                with cell.catching():
                    cell.rounds.append(timers[cell.entrant].microseconds())
    for cell in cells:
        if cell.error is None:
            with cell.catching():
                cell.held_mib = _held_mib(timers[cell.entrant].work, device)
                cell.peak_mib = _peak_mib(timers[cell.entrant].work, device)
    return cells


def copy_bandwidth(settings: Settings) -> float:
    """Bytes a second, read plus written, of the faster of a memcpy and a kernel that copies."""
    source = settings.random(settings.size(16384), settings.size(16384))
    target = torch.empty_like(source)
    calls = {"memcpy": lambda: target.copy_(source), "kernel": lambda: torch.neg(source, out=target)}
    entrants = [Entrant("ceiling", variant=name) for name in calls]
    row = Row("copy", source.shape, entrants, lambda entrant: Work([calls[entrant.variant]]), round_seconds=0.01)
    cells = measure(row, settings)
    times = [cell.microseconds for cell in cells if cell.microseconds]
    if not times:
        raise RuntimeError(f"a plain copy failed on {settings.device}: {cells[0].error}")
    return 2 * source.nbytes / min(times) * 1e6


def profile(row: Row, entrant: Entrant, device: torch.device, steps: int = 3) -> list[dict[str, Any]]:
    """Each kernel of one call, in the order of launch, with its mean time. On the CPU, each operator."""
    calls = prepare(row, entrant, device).calls
    kind = "CUDA" if device.type == "cuda" else "CPU"
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profiler:
        for step in range(steps):
            calls[step % len(calls)]()
        synchronize(device)
    events = [event for event in profiler.events() if event.device_type.name == kind and not event.is_user_annotation]
    events.sort(key=lambda event: event.time_range.start)
    names = [event.name for event in events]
    period = len(events) // steps
    repeating = names == names[:period] * steps  # otherwise launches can only be told apart by name
    times: dict[tuple[int, str], list[float]] = defaultdict(list)
    for index, event in enumerate(events):
        times[index % period if repeating else 0, event.name].append(event.time_range.elapsed_us())
    return [
        {"kernel": name, "launches": len(each) / steps, "microseconds": sum(each) / steps}
        for (_, name), each in times.items()
    ]
