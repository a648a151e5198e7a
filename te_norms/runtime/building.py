"""The kernels that have been compiled. Those that a recording meets are compiled together, side by side."""

import os
import threading
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from te_norms.runtime.device import made_current
from te_norms.runtime.driver import Function
from te_norms.runtime.sizes import RECORDING
from te_norms.runtime.slow_paths import warn_once

_MAX_THREADS = 16
_functions: dict[Hashable, Function | None] = {}


class Job(NamedTuple):
    """`build` returns the loaded kernel, or the warning to give if it cannot be used."""

    device: torch.device
    build: Callable[..., Function | str]
    arguments: tuple[Any, ...]

    def run(self) -> Function | str:
        with made_current(self.device):
            return self.build(*self.arguments)


def _keep(key: Hashable, result: Function | str) -> None:
    if isinstance(result, str):
        warn_once(result)
    _functions[key] = None if isinstance(result, str) else result


def built(
    key: Hashable, device: torch.device, build: Callable[..., Function | str], *arguments: Any
) -> Function | None:
    """`build(*arguments)`, once for each key; `None` if that failed. A recording only notes what is yet to be built."""
    try:
        return _functions[key]
    except KeyError:
        job = Job(device, build, arguments)
    if RECORDING.recorder is not None:
        RECORDING.recorder.unbuilt[key] = job
        return None
    _keep(key, job.run())
    return _functions[key]


def build_all(jobs: dict[Hashable, Job]) -> None:
    """Threads help because most of a compilation happens outside Python."""
    if not threading.main_thread().is_alive():  # Python then starts no more pools
        results = list(map(Job.run, jobs.values()))
    else:
        # Triton 3.6 saves and restores the warning filters as it compiles, and threads may leave the wrong ones behind.
        with warnings.catch_warnings(), ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
            results = list(pool.map(Job.run, jobs.values()))
    for key, result in zip(jobs, results, strict=True):
        _keep(key, result)
