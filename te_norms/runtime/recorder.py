"""Writes down what a function allocates and calls when it is given stand-ins, and turns that into Python."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from te_norms.runtime import internals, pools
from te_norms.runtime.layouts import leaves
from te_norms.runtime.sizes import Size, Unrecordable
from te_norms.runtime.stand_in import Address, StandIn, Storage, packed_strides, view_of

STREAM = Size("stream", None)


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    result: Storage | None


def _on_gpu(index: int, replay: Callable[..., Any], *tensors: Tensor) -> Any:
    with torch.cuda.device(index):
        return replay(*tensors)


class Recorder(TorchFunctionMode):
    """Its product is `bind(*sizes)`, which returns `replay(*tensors)`, or `None` for sizes that branch otherwise."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.unbuilt: dict[Hashable, Any] = {}  # kernels to compile, after which the function is recorded again
        self.leaves_no_memory = False  # a slab of zeros would outlive the replay
        self.storages: list[Storage] = []
        self._steps: list[_Step] = []
        self._constants: dict[str, Any] = {}
        self._values: dict[str, Any] = {}  # of the sizes, in this call
        self._size_parameters: list[str] = []
        self._size_lines: dict[str, Size | None] = {}  # by expression, each size or condition that `bind` computes

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Refuses any call that takes or makes a real tensor, whose address or value would be frozen in."""
        result = None if any(isinstance(arg, Tensor) for arg in args) else function(*args, **(kwargs or {}))
        if any(isinstance(value, Tensor) for value in (*args, result)):
            raise Unrecordable(f"it calls {function.__name__} outside the recording")
        return result

    # Sizes.

    def _new_size(self, value: Any) -> Size:
        size = Size(f"n{len(self._values)}", value)
        self._values[size.name] = value
        return size

    def size_parameter(self, value: int) -> Size:
        size = self._new_size(value)
        self._size_parameters.append(size.name)
        return size

    def evaluate(self, expression: str) -> Any:
        if expression not in self._size_lines:
            with internals.function_modes_disabled():
                self._size_lines[expression] = self._new_size(eval(expression, self._constants, self._values))
        return self._size_lines[expression]

    def require(self, condition: str) -> None:
        self._size_lines[f"if not ({condition}): return None"] = None

    # Tensors and calls.

    def new_tensor(self, origin: str, shape: Sequence[Any], strides: Any, dtype: torch.dtype) -> StandIn:
        storage = Storage(f"t{len(self.storages)}", origin)
        self.storages.append(storage)
        storage.tensor = StandIn(storage, tuple(shape), strides or packed_strides(shape), dtype, self.device)
        return storage.tensor

    def tensor_parameter(self, shape: Any, strides: Any, dtype: torch.dtype, device: Any, misalignment: int) -> StandIn:
        tensor = self.new_tensor("input", shape, strides, dtype)
        tensor.device, tensor.storage.misalignment = device, misalignment
        return tensor

    def note_use(self, arguments: Any) -> None:
        for value in leaves(arguments):
            if isinstance(value, (StandIn, Address)):
                value.storage.steps.append(len(self._steps))
                value.storage.needs_tensor |= isinstance(value, StandIn)

    def add_call(self, function: Any, arguments: tuple[Any, ...], result: StandIn | None = None) -> None:
        self.note_use((arguments, result))
        self._steps.append(_Step(function, arguments, None if result is None else result.storage))

    def add_torch_call(self, function: Any, arguments: Any, shape: Any, dtype: Any, strides: Any = None) -> StandIn:
        result = self.new_tensor("torch", shape, strides, dtype)
        self.add_call(function, arguments, result)
        return result

    # Source code.

    def _source(self, value: Any) -> str:
        if value is None or type(value) in (int, bool, Size):
            return repr(value)
        if isinstance(value, Address):
            root, start = value.storage.root()
            return " + ".join([f"at_{root.name}", *[repr(at) for at in (start, value.offset) if repr(at) != "0"]])
        if isinstance(value, StandIn):
            root, start = value.storage.root()
            if value is root.tensor:
                return root.name
            return self.call_source(
                view_of, (root.tensor, value.dtype, start + value.offset, value.shape, value.strides)
            )
        if isinstance(value, tuple) and any(isinstance(leaf, (Size, Address, StandIn)) for leaf in leaves(value)):
            items = f"({''.join(self._source(item) + ', ' for item in value)})"
            return items if type(value) is tuple else f"tuple.__new__({self._source(type(value))}, {items})"
        name = f"c{id(value)}"
        self._constants[name] = value
        return name

    def call_source(self, function: Any, arguments: Sequence[Any]) -> str:
        return f"{self._source(function)}({', '.join(map(self._source, arguments))})"

    def _allocation(self, storage: Storage) -> str:
        tensor = storage.tensor
        if storage.origin == "zeros":
            own = storage.needs_tensor or self.leaves_no_memory
            return self.call_source(pools.zeroed_bytes, (tensor.nbytes, self.device, STREAM, own))
        empty = internals.empty_on_current_gpu if self.device.type == "cuda" else internals.empty_on_cpu
        return self.call_source(empty, (tensor.shape, tensor.strides, tensor.dtype))

    def _body(self, results: Any) -> Iterator[str]:
        """Each tensor is allocated just before its first use, and freed just after its last."""
        roots = [storage for storage in self.storages if storage.pool is None and storage.steps]
        calls = [self.call_source(*step[:2]) for step in self._steps] + [f"return {self._source(results)}"]
        addressed = set(re.findall(r"at_\w+", " ".join(calls)))

        def address(storage: Storage) -> list[str]:
            return [f"at_{storage.name} = {storage.name}.data_ptr()"] if f"at_{storage.name}" in addressed else []

        for index, call in enumerate(calls):
            result = self._steps[index].result if index < len(self._steps) else None
            for storage in [storage for storage in roots if min(storage.steps) == index and storage is not result]:
                if storage.origin == "zeros":
                    yield f"{storage.name}, at_{storage.name} = {self._allocation(storage)}"
                    continue
                if storage.origin == "empty":
                    yield f"{storage.name} = {self._allocation(storage)}"
                yield from address(storage)
            yield from [call] if result is None else [f"{result.name} = {call}", *address(result)]
            yield from [f"del {storage.name}" for storage in roots if max(storage.steps) == index]

    def finish(self, results: Any) -> Callable[..., Any]:
        self.note_use(results)
        pools.pool_temporaries(self)
        tensors = ", ".join(storage.name for storage in self.storages if storage.origin == "input")
        replay = ["stream = 0", *self._body(results)]
        if self.device.type == "cuda":
            index = self.device.index
            moved = f"{self._source(_on_gpu)}({index}, replay, {tensors})"
            replay[:1] = [
                f"if {self.call_source(internals.current_gpu, ())} != {index}: return {moved}",
                f"stream = {self.call_source(internals.stream_of_gpu, (index,))}",
            ]
        bind = [line if size is None else f"{size.name} = {line}" for line, size in self._size_lines.items()]
        bind += ["\n        ".join([f"def replay({tensors}):", *replay]), "return replay"]
        exec("\n    ".join([f"def bind({', '.join(self._size_parameters)}):", *bind]), self._constants)
        return self._constants["bind"]
