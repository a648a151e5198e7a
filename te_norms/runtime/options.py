"""How options cross into the compiler: as constants for Dynamo, and as text for the dispatcher."""

import functools
import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from te_norms.runtime.internals import mark_constant_result

_Class = TypeVar("_Class", bound=type)
_Function = TypeVar("_Function", bound=Callable[..., Any])
_CLASSES: dict[str, type] = {}


def at_trace_time(function: _Function) -> _Function:
    """Has Dynamo call `function` as it traces, and keep the result. Pass it plain constants, as `constants` gives."""
    mark_constant_result(function)
    return function


def constants(value: Any) -> Any:
    """`value` fit for `at_trace_time` code, where a symbolic number cannot go and a traced NamedTuple arrives empty."""
    if isinstance(value, tuple):
        return tuple([constants(item) for item in value])
    if torch.compiler.is_dynamo_compiling() and isinstance(value, (int, float)):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value


def specialized(value: Any) -> Any:
    """`value` with the symbolic numbers of `dynamic=True` turned back into constants."""
    if isinstance(value, (torch.SymInt, torch.SymFloat)):
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    if isinstance(value, tuple):
        items = [specialized(item) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    return value


def encodable(cls: _Class) -> _Class:
    """Marks a NamedTuple of numbers, strings, dtypes, tuples and other such NamedTuples.

    Its text then has the class's name alone, and so outlasts a move to another module, as an exported program needs.
    """
    _CLASSES[cls.__name__] = cls
    return cls


def _plain(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, tuple):
        cls = type(value)
        tag = cls.__name__ if cls in (tuple, _CLASSES.get(cls.__name__)) else f"{cls.__module__}:{cls.__name__}"
        return {tag: [_plain(item) for item in value]}
    return value


def _rich(tagged: dict[str, Any]) -> Any:
    ((tag, value),) = tagged.items()
    if tag == "dtype":
        return getattr(torch, value)
    if ":" in tag:
        module, name = tag.split(":")
        return tuple.__new__(getattr(sys.modules[module], name), value)
    return tuple(value) if tag == "tuple" else _CLASSES[tag](*value)


@functools.lru_cache(maxsize=4096)
def encode(options: Any) -> str:
    return json.dumps(_plain(options), separators=(",", ":"))


@functools.lru_cache(maxsize=4096)
def decode(text: str) -> Any:
    return json.loads(text, object_hook=_rich)
