"""Records the allocations, launches and torch calls of a function, and replays them as straight-line code.

A modest layer is bound by host time, and most of that goes on decisions that come out the same on every step.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from te_norms.runtime.shapes import round_up

Tensors = tuple[Tensor | None, ...]
Taped = Callable[..., Tensors]

_MAX_TAPES = 4096
_CALLS_BEFORE_RECORDING = 2  # shapes that never come back are not worth a tape
_EMPTY_ON_CURRENT_GPU = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]  # no dispatcher
_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))


class _Recording(threading.local):
    tape: "_Tape | None" = None


RECORDING = _Recording()


class _Tape(TorchFunctionMode):
    """Writes one line of Python for each step."""

    def __init__(self, inputs: list[Tensor | None], fixed: list[Tensor], device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.names = WeakIdKeyDictionary()  # weak, so that recording needs no more memory than running
        for number, tensor in enumerate(inputs):
            if tensor is not None:
                self.names[tensor] = f"t{number}"
        self.numbers = itertools.count(len(inputs))
        self.parameters = [f"t{i}" for i in range(len(inputs))]
        self.scope: dict[str, Any] = {}
        for tensor in fixed:
            self.names[tensor] = self._constant(tensor)
        self.lines: list[str] = []
        self.zeros = 0  # the fp32 scratch that one fill at the start provides
        self.last_use: dict[str, int] = {}
        self.complete = True  # false once a tensor has come from somewhere other than the inputs

    def _constant(self, value: Any) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def _source(self, value: Any, tensor_form: str = "{}") -> str:
        if isinstance(value, Tensor):
            name = self.names.get(value, "")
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
        if not isinstance(result, Tensor) or result in self.names:
            return "_"
        name = self.names[result] = f"t{next(self.numbers)}"
        self.last_use[name] = len(self.lines)
        return name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in (Tensor.contiguous, Tensor.to) and result is args[0]:
            return result
        if func is torch.empty and result.is_cuda and result.device == self.device:
            layout = ", ".join(map(self._constant, (tuple(result.shape), result.stride(), result.dtype)))
            call = f"{self._constant(_EMPTY_ON_CURRENT_GPU)}({layout})"
        elif func is torch.zeros and (result.dim(), result.dtype, result.device) == (1, torch.float32, self.device):
            call = f"zeros[{self.zeros}:{self.zeros + len(result)}]"
            self.zeros += round_up(len(result), 4)  # keeps the next one as aligned as it was
        elif _holds_tensors(result) or func is Tensor.__setitem__:
            arguments = [*map(self._source, args), *(f"{key}={self._source(value)}" for key, value in kwargs.items())]
            call = f"{self._constant(func)}({', '.join(arguments)})"
        else:
            return result  # a question about shapes or strides, which the key has settled
        target = self._target(result)
        self.lines.append(call if target == "_" else f"{target} = {call}")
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
        if self.zeros:
            fill = functools.partial(torch.zeros, self.zeros, dtype=torch.float32, device=self.device)
            body.append(f"zeros = {self._constant(fill)}()")
        lasting = {*self.parameters, *self.scope}
        for number, line in enumerate(self.lines):
            dead = [name for name, last in self.last_use.items() if last == number and name not in lasting]
            body += [line, f"del {', '.join(dead)}"] if dead else [line]
        lines = [f"def replay({', '.join(self.parameters)}):", *body, f"return {returned}"]
        exec("\n    ".join(lines), self.scope)
        return self.scope["replay"]


def _holds_tensors(value: Any) -> bool:
    return any(map(_holds_tensors, value)) if isinstance(value, (tuple, list)) else isinstance(value, Tensor)


def _leaves(value: Any) -> list[Tensor]:
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value] if isinstance(value, Tensor) else []


def _record(function: Taped, plan: Any, state: Any, tensors: Tensors, device: torch.device) -> tuple[Tensors, Any]:
    inputs = [None if tensor is None else tensor.detach() for tensor in tensors]  # one object for each position
    RECORDING.tape = tape = _Tape(inputs, _leaves(state), device)
    try:
        with tape:
            results = function(*inputs)
    finally:
        RECORDING.tape = None
    originals = {id(alias): tensor for alias, tensor in zip(inputs, tensors, strict=True)}
    # The entry holds `plan` and `state`, so that no other object can take their ids.
    return tuple(originals.get(id(result), result) for result in results), (tape.finish(results), plan, state)


_tapes: dict[Hashable, Any] = {}  # first a count of calls, then the tape; None if the function cannot be taped
_pauses: list[None] = []


def run_taped(function: Taped, plan: Any, state: Any, key: Hashable, tensors: Tensors, device: torch.device) -> Tensors:
    """`function(*tensors)`, from a tape once the same call has come up a few times.

    What `function` does may depend on `key`, on which objects `plan` and `state` are, and on the shapes, strides,
    dtypes and alignment of `tensors`; never on a tensor's values. It may also use the tensors in the nested tuple
    `state`. It must change nothing but tensors.
    """
    if (
        _pauses
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
        or (device.index is not None and device.index != torch._C._cuda_getDevice())
    ):
        return function(*tensors)
    layouts = [None if t is None else (t.shape, t.stride(), t.dtype, t.data_ptr() & 15) for t in tensors]
    key = (id(plan), id(state), key, device, *layouts)
    entry = _tapes.get(key, 0)
    if type(entry) is tuple:
        return (entry[0] or function)(*tensors)
    if entry >= _CALLS_BEFORE_RECORDING:
        results, _tapes[key] = _record(function, plan, state, tensors, device)
        return results
    if len(_tapes) >= _MAX_TAPES:
        _tapes.clear()
    _tapes[key] = entry + 1
    return function(*tensors)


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
