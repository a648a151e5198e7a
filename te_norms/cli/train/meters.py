"""Speed and memory."""

import contextlib
import sys
import time
from collections.abc import Iterator

import torch

UNTIMED_STEPS = 10  # kernels and graphs compile in the first few


class StepTimer:
    """Times the steps after the warm-up. It waits for the device only when it starts, pauses or is read."""

    def __init__(self, steps: range, device: torch.device) -> None:
        self.timed, self.device = steps[UNTIMED_STEPS:], device
        self.start = 0.0

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def begin(self, step: int) -> None:
        if step == self.timed.start:
            self.start = self._now()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before = self._now()
        yield
        self.start += self._now() - before

    def rate(self, per_step: int) -> float | None:
        return per_step * len(self.timed) / (self._now() - self.start) if self.timed else None


def peak_memory(device: torch.device) -> int | None:
    """In bytes: a GPU's tensors since the last reset, or on the CPU the whole process since it started."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
