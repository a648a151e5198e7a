"""Fills Triton's and Inductor's disk caches from several processes, before anything is timed."""

import contextlib
import dataclasses
import math
import multiprocessing
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from te_norms.cli.bench import timing
from te_norms.cli.bench.plan import OURS, Entrant, Row, Settings
from te_norms.cli.bench.tables import TABLES
from te_norms.runtime.internals import inductor_config

_SHARE_GIB = 5
Job = tuple[Settings, str, int, Entrant]


class _Memory:
    """The GPU's memory in shares, of which a worker takes as many as its row needs."""

    def __init__(self, context: Any, shares: int) -> None:
        self.shares, self.free, self.turn = shares, context.Semaphore(shares), context.Lock()

    @contextlib.contextmanager
    def reserved(self, gib: int) -> Iterator[None]:
        needed = range(min(math.ceil(gib / _SHARE_GIB), self.shares))
        with self.turn:  # two that each held a part would wait for ever
            for _ in needed:
                self.free.acquire()
        try:
            yield
        finally:
            for _ in needed:
                self.free.release()


_memory: _Memory


def _start_worker(memory: _Memory) -> None:
    global _memory
    _memory = memory
    torch.set_num_threads(1)


def jobs_for(settings: Settings, tables: Sequence[str]) -> list[Job]:
    """The contenders that compile anything, slowest first. One layer and one buffer set need the same kernels."""
    settings = dataclasses.replace(settings, layers=1, buffer_sets=1)
    jobs = [
        (settings, table, index, entrant)
        for table in tables
        for index, row in enumerate(TABLES[table].rows(settings))
        for entrant in row.entrants
        if entrant.compiled or entrant.library in (OURS, "liger")
        if not (row.graphed and table == "modules" and not settings.cases)  # its eager twin compiles the same
    ]
    return sorted(jobs, key=lambda job: (not job[3].compiled, -list(TABLES).index(job[1])))


def compile_in_process() -> contextlib.AbstractContextManager[None]:
    """Inductor would otherwise start a process for each core, in each of ours."""
    return inductor_config(compile_threads=1)


def run_job(job: Job) -> bool:
    """Whether it ran. A failure is left for the timed pass to meet again and report."""
    settings, table, index, entrant = job
    cell = timing.Cell(entrant)

    def row() -> Row:
        """Made anew, since a row that is kept would keep the model that its contenders share."""
        return list(TABLES[table].rows(settings))[index]

    with cell.catching(), warnings.catch_warnings(), compile_in_process(), timing.session(settings.device):
        warnings.simplefilter("ignore")
        with _memory.reserved(row().warming_gib):
            with cell.catching():  # a traceback would keep its tensors
                timing.prepare(row(), entrant, settings.device)
            timing.release(settings.device, [entrant])
    return cell.error is None


@contextlib.contextmanager
def warming(settings: Settings, tables: Sequence[str], workers: int, limit_seconds: float) -> Iterator[None]:
    """The workers run beside the body of the `with`, which ends when they have finished or at the limit."""
    jobs, start = jobs_for(settings, tables), time.monotonic()
    context, shares = multiprocessing.get_context("spawn"), workers
    if settings.device.type == "cuda":
        shares = max(torch.cuda.mem_get_info(settings.device)[0] // (_SHARE_GIB * 2**30), 1)
    workers = max(min(workers, shares, len(jobs)), 1)
    print(f"Compiling {len(jobs)} contenders in {workers} processes", flush=True)
    finished: list[bool] = []
    with context.Pool(workers, _start_worker, (_Memory(context, shares),)) as pool:
        results = pool.imap_unordered(run_job, jobs)
        yield
        with contextlib.suppress(multiprocessing.TimeoutError):
            for _ in jobs:
                finished.append(results.next(max(start + limit_seconds - time.monotonic(), 0)))
    counts = f"{sum(finished)} ready, {finished.count(False)} failed, {len(jobs) - len(finished)} unfinished"
    print(f"After {time.monotonic() - start:.0f} s: {counts}", flush=True)
