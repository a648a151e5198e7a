"""Writes down what a function allocates, launches and asks of torch, as one line of Python for each step."""

import itertools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from te_norms.runtime.shapes import round_up

ZEROS = "zeros"  # the fp32 scratch that one fill at the start provides


class Step(NamedTuple):
    """In `call`, `t3` stands for a tensor and `at_t3` for its address."""

    call: str
    target: str
    results: list[str]
    objects: list[str]
    addresses: list[str]


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    size: int  # in bytes


class _Recording(threading.local):
    recorder: "Recorder | None" = None


RECORDING = _Recording()


def _holds_tensors(value: Any) -> bool:
    return any(map(_holds_tensors, value)) if isinstance(value, (tuple, list)) else isinstance(value, Tensor)


def _is_view(result: Any, args: tuple[Any, ...]) -> bool:
    if not (isinstance(result, Tensor) and args and isinstance(args[0], Tensor)) or _holds_tensors(args[1:]):
        return False
    return result.numel() > 0 and result.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()


class Recorder(TorchFunctionMode):
    def __init__(self, inputs: list[Tensor | None], fixed: list[Tensor], device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.scope: dict[str, Any] = {}
        self.steps: list[Step] = []
        self.allocations: dict[str, Allocation] = {}
        self.views: dict[str, tuple[str, int]] = {}  # the tensor that each lies in, and how many bytes into it
        self.zeros = 0
        self.complete = True  # false once a tensor has come from somewhere other than the inputs
        self._names = WeakIdKeyDictionary()  # weak, so that recording needs no more memory than running
        self._numbers = itertools.count(len(inputs))
        self._objects: list[str] = []
        self._addresses: list[str] = []
        self.parameters = [f"t{number}" for number in range(len(inputs))]
        self.misalignments = {}
        for name, tensor in zip(self.parameters, inputs, strict=True):
            if tensor is not None:
                self._names[tensor], self.misalignments[name] = name, tensor.data_ptr() & 15
        for tensor in fixed:
            name = self._names[tensor] = self.constant(tensor)
            self.scope[f"at_{name}"] = tensor.data_ptr()

    def constant(self, value: Any) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def name_of(self, tensor: Tensor) -> str:
        name = self._names.get(tensor, "")
        self.complete &= bool(name)
        return name

    def _source(self, value: Any, by_address: bool = False) -> str:
        if isinstance(value, Tensor):
            name = self.name_of(value)
            if not by_address:
                self._objects.append(name)
                return name
            base, offset = self.views.get(name, (name, 0))
            self._addresses.append(base)
            return f"at_{base} + {offset}" if offset else f"at_{base}"
        if value is None or type(value) in (int, bool):
            return repr(value)
        if not isinstance(value, (tuple, list)) or not _holds_tensors(value):
            return self.constant(value)
        items = "".join(self._source(item, by_address) + ", " for item in value)
        if hasattr(value, "_fields") and not by_address:
            return f"{self.constant(type(value))}({items})"
        return f"({items})" if isinstance(value, tuple) else f"[{items}]"

    def _target(self, result: Any, names: list[str]) -> str:
        if isinstance(result, (tuple, list)):
            return f"({''.join(self._target(item, names) + ', ' for item in result)})"
        if not isinstance(result, Tensor) or result in self._names:
            return "_"
        name = self._names[result] = f"t{next(self._numbers)}"
        names.append(name)
        return name

    def _add(self, call: str, result: Any = None) -> list[str]:
        """Ends a step whose arguments went through `_source`, and returns the names of its new tensors."""
        names: list[str] = []
        self.steps.append(Step(call, self._target(result, names), names, self._objects, self._addresses))
        self._objects, self._addresses = [], []
        return names

    def add_call(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any = None) -> list[str]:
        arguments = [*map(self._source, args), *(f"{key}={self._source(value)}" for key, value in kwargs.items())]
        return self._add(f"{self.constant(function)}({', '.join(arguments)})", result)

    def add_address_call(self, function: Any, before_stream: tuple[Any, ...], after_stream: tuple[Any, ...]) -> None:
        before, after = ([self._source(value, True) for value in values] for values in (before_stream, after_stream))
        self._add(f"{self.constant(function)}({', '.join([*before, 'stream', *after])})")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in (Tensor.contiguous, Tensor.to) and result is args[0]:
            return result
        if func in (torch.empty, torch.empty_strided) and result.device == self.device:
            (name,) = self._add("", result)
            size = result.untyped_storage().nbytes()
            self.allocations[name] = Allocation(tuple(result.shape), result.stride(), result.dtype, size)
        elif func is torch.zeros and (result.dim(), result.dtype, result.device) == (1, torch.float32, self.device):
            self._objects.append(ZEROS)
            (name,) = self._add(f"{ZEROS}[{self.zeros}:{self.zeros + len(result)}]", result)
            self.views[name] = ZEROS, self.zeros * 4
            self.zeros += round_up(len(result), 4)  # keeps the next one as aligned as it was
        elif _holds_tensors(result) or func is Tensor.__setitem__:
            names = self.add_call(func, args, kwargs, result)
            if names and _is_view(result, args):
                parent = self.name_of(args[0])
                base, offset = self.views.get(parent, (parent, 0))
                self.views[names[0]] = base, offset + result.data_ptr() - args[0].data_ptr()
        return result  # anything else was a question about shapes or strides, which a tape's key has settled


def call_with_addresses(function: Callable[..., None], device: torch.device, *tensors: Tensor | None) -> None:
    """`function(stream, *addresses)`. On a tape, a temporary that is only ever used this way needs no tensor."""
    addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    function(torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else None, *addresses)
    if RECORDING.recorder is not None:
        RECORDING.recorder.add_address_call(function, (), tensors)
