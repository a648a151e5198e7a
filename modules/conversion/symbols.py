"""Follows a forward with symbols for its tensors. They allow only what a fused forward does, and raise at the rest."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from te_norms.modules.conversion.families import GELUS, Path
from te_norms.modules.conversion.stand_ins import Reads, Unrecognised, Watcher

_FUNCTIONS = {F.silu: "silu", F.relu: "relu", torch.relu: "relu"}


class Opaque:
    """A value that may be passed on, and not looked at."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *args: Any) -> NoReturn:
        raise Unrecognised(f"it looks at {self._name}")

    __bool__ = __eq__ = __ne__ = __getattr__ = __iadd__ = __imul__ = _refuse
    __hash__ = object.__hash__
    __class__: Any = property(_refuse)  # `isinstance` asks for it


class Symbol(Opaque):
    """The result of `op` on the symbols `inputs`."""

    def __init__(self, trace: "Trace", op: str, inputs: tuple["Symbol", ...] = (), detail: Any = None) -> None:
        if not torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            raise Unrecognised("it changes the gradient mode or the precision")
        if not all(isinstance(x, Symbol) for x in inputs):
            raise Unrecognised(f"it applies {op} to a constant")
        self._name, self._trace, self.op, self.inputs, self.detail = op, trace, op, inputs, detail
        if op != "item":
            trace.symbols.append(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return tuple if self.op == "call" and self._trace.calls_give_tuples else Tensor

    def __add__(self, other: Any) -> "Symbol":
        return Symbol(self._trace, "add", (self, other))

    def __mul__(self, other: Any) -> "Symbol":
        if type(other) in (int, float):
            return Symbol(self._trace, "scale", (self,), other)
        return Symbol(self._trace, "mul", (self, other))

    __rmul__ = __mul__

    def __getitem__(self, index: Any) -> "Symbol":
        if self.op != "call" or type(index) is not int:
            self._refuse()
        return Symbol(self._trace, "item", (self,), index)

    def __iter__(self) -> Iterator["Symbol"]:
        return iter((self[0], self[1]))

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Symbol", ...]:
        if (chunks, dim) != (2, -1):
            self._refuse()
        return tuple(Symbol(self._trace, "half", (self,), index) for index in range(2))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Symbol":
        (x, *others), kwargs = args, dict(kwargs or {})
        if others or kwargs.pop("inplace", False):
            raise Unrecognised(f"it calls {func}")
        if func is F.dropout and kwargs["training"] == x._trace.training:
            return Symbol(x._trace, "dropout", (x,), kwargs["p"])
        name = GELUS[kwargs.get("approximate", "none")] if func is F.gelu else _FUNCTIONS[func]
        return Symbol(x._trace, "function", (x,), name)


class Trace:
    """One run of a module's forward. The forwards of the `inlined` children are followed too."""

    def __init__(self, module: nn.Module, reads: Reads, training: bool, inlined: tuple[Path, ...] = ()) -> None:
        self.module, self.training, self.inlined = module, training, inlined
        self.calls_give_tuples = False  # as far as `isinstance` can tell
        self.symbols: list[Symbol] = []
        self.arguments: dict[Symbol, tuple[tuple[Any, ...], dict[str, Any]]] = {}  # of calls with more than a tensor
        self.input = Symbol(self, "input")
        self._watcher = Watcher(module, reads, self._call)

    def read(self, path: Path) -> Any:
        return self._watcher.get(path)

    def run(self, path: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = {"training": self.training}
        if is_checkpointing_layer(type(self.module)):
            given["gradient_checkpointing"] = False  # the fused forward sees to that itself
        return self._watcher.run(path, given, *args, **kwargs)

    def _call(self, path: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if path in self.inlined:
            return self.run(path, args, kwargs)
        (x,) = [value for value in (*args, *kwargs.values()) if type(value) is Symbol]
        result = Symbol(self, "call", (x,), path)
        if kwargs or args[1:]:
            self.arguments[result] = args, kwargs
        return result


def is_checkpointing_layer(cls: type) -> bool:
    return any(base.__name__ == "GradientCheckpointingLayer" for base in cls.__mro__)
