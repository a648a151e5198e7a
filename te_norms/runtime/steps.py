"""All that a stage may do besides reading layouts. Each acts at once, or adds a step to the recording under way."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from te_norms.runtime.device import current_stream
from te_norms.runtime.internals import current_gpu, dispatch_mode_count
from te_norms.runtime.recorder import STREAM
from te_norms.runtime.sizes import RECORDING


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device, strides: Any = None) -> Tensor:
    """`strides` may only reorder the dimensions of a packed tensor."""
    if RECORDING.recorder is not None:
        return RECORDING.recorder.new_tensor("empty", shape, strides, dtype)
    if strides is None:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def zeros(count: int, device: torch.device) -> Tensor:
    """A vector of fp32 zeros, for kernels to accumulate in."""
    if RECORDING.recorder is not None:
        return RECORDING.recorder.new_tensor("zeros", (count,), None, torch.float32)
    return torch.zeros(count, dtype=torch.float32, device=device)


def scratch(size: int, device: torch.device, zeroed: bool = False) -> Tensor | None:
    """Bytes for a kernel that needs them at some sizes only. A recording does not branch on whether there are any."""
    if RECORDING.recorder is not None:
        return RECORDING.recorder.new_tensor("zeros" if zeroed else "empty", (size,), None, torch.uint8)
    return (torch.zeros if zeroed else torch.empty)(size, dtype=torch.uint8, device=device) if size else None


def from_torch(shape: Sequence[int], dtype: torch.dtype, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """`function(*arguments)`, which may use all of torch.

    Its result must have this shape and dtype, be packed and aligned, and be no view: a replay takes that on trust.
    """
    if RECORDING.recorder is not None:
        return RECORDING.recorder.add_torch_call(function, arguments, shape, dtype)
    return function(*arguments)


def run_in_torch(function: Callable[..., Any], *arguments: Any) -> None:
    """`from_torch` for a function that only writes to its arguments."""
    if RECORDING.recorder is not None:
        RECORDING.recorder.add_call(function, arguments)
    else:
        function(*arguments)


def keep_until_here(tensors: Sequence[Tensor]) -> None:
    """For tensors that a kernel finds through a table: a replay frees each one after the last call that names it."""
    if RECORDING.recorder is not None:
        RECORDING.recorder.note_use(tuple(tensors))


def call_on_stream(function: Callable[..., None], device: torch.device, *values: Any) -> None:
    """`function(stream, *values)`, for numbers and addresses. A tensor used only in this way need never be built."""
    if RECORDING.recorder is not None:
        RECORDING.recorder.add_call(function, (STREAM, *values))
    elif device.type == "cuda" and device.index != current_gpu():
        with torch.cuda.device(device):
            function(current_stream(device), *values)
    else:
        function(current_stream(device), *values)


class _Gathered(threading.local):
    def __init__(self) -> None:
        self.jobs: dict[str, dict[Callable[..., None], list[Any]] | None] = {}


_GATHERED = _Gathered()


@contextlib.contextmanager
def launched_together(kind: str) -> Iterator[None]:
    """Holds back the jobs of one kind until the end, to share a launch. Nothing inside may read their results."""
    outer = _GATHERED.jobs.get(kind)
    # A traced op must be complete when it returns.
    gathered = _GATHERED.jobs[kind] = None if dispatch_mode_count() else {}
    try:
        yield
    finally:
        _GATHERED.jobs[kind] = outer
    for launch, jobs in (gathered or {}).items():
        launch(jobs)


def submit(kind: str, launch: Callable[[list[Any]], None], job: Any) -> None:
    """`launch([job])`; inside `launched_together`, with all the jobs that have the same `launch`."""
    gathered = _GATHERED.jobs.get(kind)
    if gathered is None:
        launch([job])
    else:
        gathered.setdefault(launch, []).append(job)
