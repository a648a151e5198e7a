"""Records the allocations, launches and torch calls of a function, and replays them as straight-line code.

A modest layer is bound by host time, and most of that goes on decisions that come out the same on every step.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_norms.runtime.layouts import Matcher, are_plain, matcher_for
from te_norms.runtime.recorder import RECORDING, Recorder
from te_norms.runtime.replay import Bundle, compile_replay

Tensors = tuple[Tensor | None, ...]
Taped = Callable[..., Tensors]
Results = tuple[Tensors, Tensors, Bundle | None]

_MAX_TAPES = 4096
_CALLS_BEFORE_RECORDING = 2  # shapes that never come back are not worth a tape


class _Tape(NamedTuple):
    replay: Callable[..., Results | None] | None  # None if the function cannot be taped
    held: tuple[Any, Any]  # the plan and the state, so that no other object can take their ids


_tapes: dict[Hashable, int | _Tape] = {}  # first a count of calls
_latest: dict[Hashable, tuple[Matcher, Callable[..., Results | None], _Tape]] = {}  # found without reading layouts
_pauses: list[None] = []


def _leaves(value: Any) -> list[Tensor]:
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value] if isinstance(value, Tensor) else []


def _record(
    function: Taped, state: Any, tensors: Tensors, device: torch.device, shown: int | None
) -> tuple[Tensors, Any]:
    inputs = [None if tensor is None else tensor.detach() for tensor in tensors]  # one object for each position
    RECORDING.recorder = recorder = Recorder(inputs, _leaves(state), device)
    try:
        with recorder:
            results = function(*inputs)
    finally:
        RECORDING.recorder = None
    originals = {id(alias): tensor for alias, tensor in zip(inputs, tensors, strict=True)}
    replay = compile_replay(recorder, results, len(results) if shown is None else shown)
    return tuple(originals.get(id(result), result) for result in results), replay


def _split(results: Tensors, shown: int | None) -> Results:
    return (results, (), None) if shown is None else (results[:shown], results[shown:], None)


def run_taped(
    function: Taped,
    plan: Any,
    state: Any,
    key: Hashable,
    tensors: Tensors,
    device: torch.device,
    shown: int | None = None,
) -> Results:
    """`function(*tensors)`, from a tape once the same call has come up a few times.

    What `function` does may depend on `key`, on which objects `plan` and `state` are, and on the shapes, strides,
    dtypes and alignment of `tensors`; never on a tensor's values. It may also use the tensors in the nested tuple
    `state`. It must change nothing but tensors.

    Returns its first `shown` results (all by default), then the others, then the `Bundle` that unpacks those, if any.
    """
    if (
        _pauses
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or (device.index is not None and device.index != torch._C._cuda_getDevice())
    ):
        return _split(function(*tensors), shown)
    call = id(plan), id(state), key, shown
    latest = _latest.get(call)
    if latest is not None and latest[0](tensors) and (replayed := latest[1](*tensors)):
        return replayed
    if not are_plain(tensors):
        return _split(function(*tensors), shown)

    layouts = [None if t is None else (t.shape, t.stride(), t.dtype, t.data_ptr() & 15) for t in tensors]
    key = (call, device, *layouts)
    tape = _tapes.get(key, 0)
    if isinstance(tape, _Tape):
        if tape.replay is not None and (replayed := tape.replay(*tensors)):
            _latest[call] = matcher_for(tensors), tape.replay, tape
            return replayed
    elif tape >= _CALLS_BEFORE_RECORDING:
        results, replay = _record(function, state, tensors, device, shown)
        _tapes[key] = _Tape(replay, (plan, state))
        return _split(results, shown)
    else:
        if len(_tapes) >= _MAX_TAPES:
            forget_tapes()
        _tapes[key] = tape + 1
    return _split(function(*tensors), shown)


@contextlib.contextmanager
def without_tapes() -> Iterator[None]:
    """For tools that patch torch's factories or `Launch`, which a replay goes around. It holds for all threads."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


def forget_tapes() -> None:
    _tapes.clear()
    _latest.clear()
