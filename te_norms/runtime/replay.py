"""Runs a function from a recording of its allocations and launches, as straight-line code.

A modest layer is bound by host time, and most of that goes on decisions that come out the same on every step. A
recording is made from layouts alone, with symbolic sizes, so it serves every layer of a kind at any token count.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from te_norms.runtime.building import build_all
from te_norms.runtime.device import Capabilities, capabilities
from te_norms.runtime.internals import dispatch_mode_count, function_mode_count, function_modes_disabled
from te_norms.runtime.layouts import Described, Layouts, describe, filled
from te_norms.runtime.recorder import Recorder
from te_norms.runtime.sizes import RECORDING, Unrecordable
from te_norms.runtime.slow_paths import warn_once

Options = tuple[Hashable, ...]
_pauses: list[None] = []


def _record(function: Any, options: Options, device: torch.device, layouts: tuple[Layouts, ...]) -> Any:
    while True:
        try:
            RECORDING.recorder = recorder = Recorder(device)
            arguments = [filled(each.outline, recorder.size_parameter, recorder.tensor_parameter) for each in layouts]
            with recorder:
                results = function(*options, *arguments)
            if not recorder.unbuilt:
                return recorder.finish(results)
        finally:
            RECORDING.recorder = None
        build_all(recorder.unbuilt)


@functools.lru_cache(maxsize=1024)
def _recordings(*_kind_of_call: Hashable) -> collections.deque[Any]:
    """One for each way through the function's branches on sizes."""
    return collections.deque(maxlen=64)


@functools.lru_cache(maxsize=4096)
def _replay_for(function: Any, options: Options, device: torch.device, able: Capabilities, *layouts: Any) -> Any:
    """`None` if the call must run as it is."""
    if not able.kernels or None in layouts or any(each.has_empty_tensor for each in layouts):
        return None
    sizes = [size for each in layouts for size in each.sizes]
    recordings = _recordings(function, options, able, *[each.kind for each in layouts])
    for bind in tuple(recordings):
        if replay := bind(*sizes):
            return replay
    try:
        bind = _record(function, options, device, layouts)
    except Unrecordable as cause:
        warn_once(f"{function.__name__} takes more host time, as it cannot be replayed: {cause}")
        return None
    recordings.appendleft(bind)
    return bind(*sizes)


def called(function: Callable[..., Any], options: Options, _device: torch.device, *nests: tuple[Any, ...]) -> Any:
    """`replayed` without a recording."""
    return function(*options, *[nest.nest if type(nest) is Described else nest for nest in nests])


def replayed(function: Callable[..., Any], options: Options, device: torch.device, *nests: tuple[Any, ...]) -> Any:
    """`function(*options, *nests)`, where each nest is what `describe` takes, or what it returned.

    What `function` does may depend on the options and on the tensors' layouts. It must act through `steps` alone.
    """
    if _pauses or dispatch_mode_count():
        return called(function, options, device, *nests)
    layouts, tensors = [], []
    for nest in nests:
        described = nest if type(nest) is Described else describe(nest)
        layouts.append(described.layouts)
        tensors += described.tensors
    replay = _replay_for(function, options, device, capabilities(device), *layouts)
    if replay is None:
        return called(function, options, device, *nests)
    if not function_mode_count():
        return replay(*tensors)
    with function_modes_disabled():  # a mode, such as a default device, would be called for every address
        return replay(*tensors)


def is_rehearsal() -> bool:
    """Whether this recording has met a kernel that is not compiled. It will be thrown away once all such are."""
    return RECORDING.recorder is not None and bool(RECORDING.recorder.unbuilt)


@contextlib.contextmanager
def without_replays() -> Iterator[None]:
    """For tools that patch torch's factories or `Launch`, which a replay goes around. It holds for all threads."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


def forget_recordings() -> None:
    _replay_for.cache_clear()
    _recordings.cache_clear()
