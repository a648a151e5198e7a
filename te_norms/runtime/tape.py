"""Records the allocations, launches and torch calls of a function, and replays them as straight-line code.

A modest layer is bound by host time, and most of that goes on decisions that come out the same on every step.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Tensors = Sequence[Tensor | None]
Taped = Callable[..., Tensors]

_MAX_TAPES = 4096
_CALLS_BEFORE_RECORDING = 2  # shapes that never come back are not worth a tape
_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))


class _Recording(threading.local):
    tape: "_Tape | None" = None


RECORDING = _Recording()


class _Tape(TorchFunctionMode):
    """Writes one line of Python for each step. It holds every tensor that it sees, so that their ids stay unique."""

    def __init__(self, inputs: Tensors, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.names = {id(tensor): f"t{i}" for i, tensor in enumerate(inputs) if tensor is not None}
        self.held: list[Any] = list(inputs)
        self.parameters = [f"t{i}" for i in range(len(inputs))]
        self.scope: dict[str, Any] = {}
        self.lines: list[str] = []
        self.last_use: dict[str, int] = {}
        self.complete = True  # false once a tensor has come from somewhere other than the inputs

    def _constant(self, value: Any) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def _source(self, value: Any, tensor_form: str = "{}") -> str:
        if isinstance(value, Tensor):
            name = self.names.get(id(value), "")
            self.complete &= bool(name)
            self.last_use[name] = len(self.lines)
            return tensor_form.format(name)
        if not isinstance(value, (tuple, list)) or not _holds_tensors(value):
            return self._constant(value)
        items = "".join(self._source(item, tensor_form) + ", " for item in value)
        if hasattr(value, "_fields") and tensor_form == "{}":
            return f"{self._constant(type(value))}({items})"
        return f"({items})" if isinstance(value, tuple) else f"[{items}]"

    def _target(self, result: Any) -> str:
        if isinstance(result, (tuple, list)):
            return f"({''.join(self._target(item) + ', ' for item in result)})"
        if not isinstance(result, Tensor) or id(result) in self.names:
            return "_"
        name = self.names[id(result)] = f"t{len(self.held)}"
        self.held.append(result)
        self.last_use[name] = len(self.lines)
        return name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in (Tensor.contiguous, Tensor.to) and result is args[0]:
            return result
        if func is torch.empty and result.is_cuda and result.device == self.device:
            layout = ", ".join(map(self._constant, (tuple(result.shape), result.stride(), result.dtype)))
            call = f"{self._constant(torch._C._dynamo.guards._empty_strided_cuda)}({layout})"  # skips the dispatcher
        elif _holds_tensors(result) or func is Tensor.__setitem__:
            arguments = [*map(self._source, args), *(f"{key}={self._source(value)}" for key, value in kwargs.items())]
            call = f"{self._constant(func)}({', '.join(arguments)})"
        else:
            return result  # a question about shapes or strides, which the key has settled
        self.lines.append(f"{self._target(result)} = {call}")
        return result

    def add_launch(self, launch: Any, programs: int, device: torch.device, arguments: tuple[Any, ...]) -> None:
        with torch._C.DisableTorchFunction():
            compiled = launch.run(programs, device, arguments)
        if compiled is None:
            self.lines.append(
                f"{self._constant(launch)}({programs}, {self._constant(device)}, {self._source(arguments)})"
            )
            return
        launcher = compiled.run
        self.complete &= not (launcher.global_scratch_size or launcher.profile_scratch_size)
        # No scratch memory, launch metadata or hooks.
        settings = compiled.function, launcher.launch_cooperative_grid, launcher.launch_pdl, None, None
        fixed = map(self._constant, (*settings, compiled.packed_metadata, None, None, None))
        values = [self._source(value, "{}.data_ptr()") for value in (*arguments, *launch.constants)]
        self.lines.append(
            f"{self._constant(launcher.launch)}({programs}, 1, 1, stream, {', '.join([*fixed, *values])})"
        )

    def finish(self, results: Tensors) -> Taped | None:
        returned = self._source(tuple(results))
        if not self.complete:
            return None
        body = []
        if self.device.type == "cuda":
            body.append(f"stream = {self._constant(torch._C._cuda_getCurrentRawStream)}({self.device.index})")
        for number, line in enumerate(self.lines):
            dead = [name for name, last in self.last_use.items() if last == number and name not in self.parameters]
            body += [line, f"del {', '.join(dead)}"] if dead else [line]
        lines = [f"def replay({', '.join(self.parameters)}):", *body, f"return {returned}"]
        exec("\n    ".join(lines), self.scope)
        return self.scope["replay"]


def _holds_tensors(value: Any) -> bool:
    return any(map(_holds_tensors, value)) if isinstance(value, (tuple, list)) else isinstance(value, Tensor)


def _record(function: Taped, tensors: Tensors, device: torch.device) -> tuple[Tensors, Taped | None]:
    inputs = [None if tensor is None else tensor.detach() for tensor in tensors]  # one object for each position
    RECORDING.tape = tape = _Tape(inputs, device)
    try:
        with tape:
            results = function(*inputs)
    finally:
        RECORDING.tape = None
    originals = {id(alias): tensor for alias, tensor in zip(inputs, tensors, strict=True)}
    return [originals.get(id(result), result) for result in results], tape.finish(results)


# A count of calls, then the tape; or None for a function that cannot be taped.
_tapes: dict[Hashable, Any] = {}


def run_taped(function: Taped, key: Hashable, tensors: Tensors, device: torch.device) -> Tensors:
    """`function(*tensors)`, from a tape once the same call has come up a few times.

    What `function` does must depend only on `key` and on the shapes, strides, dtypes and alignment of `tensors`, never
    on their values; and it must change no Python state.
    """
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
        or (device.type == "cuda" and device.index != torch._C._cuda_getDevice())
    ):
        return function(*tensors)
    layouts = [None if t is None else (t.shape, t.stride(), t.dtype, t.data_ptr() & 15) for t in tensors]
    key = (key, device, *layouts)
    entry = _tapes.get(key, 0)
    if callable(entry):
        return entry(*tensors)
    if entry is None:
        return function(*tensors)
    if entry >= _CALLS_BEFORE_RECORDING:
        results, _tapes[key] = _record(function, tensors, device)
        return results
    if len(_tapes) >= _MAX_TAPES:
        _tapes.clear()
    _tapes[key] = entry + 1
    return function(*tensors)


def forget_tapes() -> None:
    _tapes.clear()
