"""Runs a module's forward on a stand-in for the module, so that a probe changes nothing and sees what is read."""

import argparse
import contextlib
import copy
import dataclasses
import enum
import random
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from te_norms.modules.conversion.fallback import value_at
from te_norms.modules.conversion.families import Path
from te_norms.modules.conversion.swap import described_class

Reads = dict[Path, Any]
CallChild = Callable[[Path, tuple[Any, ...], dict[str, Any]], Any]
T = TypeVar("T")

_PLAIN = (type(None), bool, int, float, str, enum.Enum, torch.dtype)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)
_ABSENT = object()


class Unrecognised(Exception):
    """A forward did something that its fused form would not."""


def _is_plain(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(_is_plain, value))
    return isinstance(value, _PLAIN) or (isinstance(value, _FUNCTIONS) and str(value.__module__).startswith("torch"))


def _holds_settings(value: Any) -> bool:
    namespaces = (argparse.Namespace, types.SimpleNamespace)
    return isinstance(value, namespaces) or dataclasses.is_dataclass(value) or "Config" in type(value).__name__


@dataclasses.dataclass
class Watcher:
    """Serves the attributes below `root`: plain values, which it notes in `reads`, and stand-ins for children."""

    root: nn.Module
    reads: Reads
    call_child: CallChild | None = None

    def get(self, path: Path) -> Any:
        value = getattr(value_at(self.root, path[:-1]), path[-1], _ABSENT)
        if value is _ABSENT or _is_plain(value):
            self.reads[path] = None if value is _ABSENT else copy.copy(value)
            return value if value is _ABSENT else copy.copy(value)
        if isinstance(value, nn.Module) or _holds_settings(value):
            return _Watched(self, path)
        raise Unrecognised(f"it reads {'.'.join(path)}")

    def run(self, path: Path, given: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """The forward of the module at `path`, with the attributes `given` in place of its own."""
        module = value_at(self.root, path)
        cls = described_class(module)
        shell = object.__new__(cls)
        # A class's own attribute is found before `nn.Module.__getattr__` is asked.
        shadowed = [name for name, value in vars(module).items() if hasattr(cls, name) and not callable(value)]
        state = {name: self.get((*path, name)) for name in shadowed if name not in given and name[0] != "_"}
        state |= {**given, "_parameters": _Attributes(self, path), "_buffers": {}, "_modules": {}}
        vars(shell).update(state)
        result = cls.forward(shell, *args, **kwargs)
        if vars(shell).keys() != state.keys() or any(vars(shell)[name] is not state[name] for name in state):
            raise Unrecognised("it keeps state")
        return result


@dataclasses.dataclass
class _Attributes:
    """Takes the place of a module's table of parameters, which is asked for every attribute that it lacks."""

    watcher: Watcher
    path: Path

    def __contains__(self, name: str) -> bool:
        return self[name] is not _ABSENT

    def __getitem__(self, name: str) -> Any:
        return self.watcher.get((*self.path, name))


class _Watched:
    """A child, or a configuration object."""

    def __init__(self, watcher: Watcher, path: Path) -> None:
        vars(self).update(_watcher=watcher, _path=path)

    def __getattribute__(self, name: str) -> Any:
        if name in ("__dict__", "_watcher", "_path"):
            return object.__getattribute__(self, name)
        if name == "__class__":  # for `isinstance`
            return type(value_at(self._watcher.root, self._path))
        if (value := self._watcher.get((*self._path, name))) is _ABSENT:
            raise AttributeError(name)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        raise Unrecognised("it keeps state")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._watcher.call_child(self._path, args, kwargs)


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """The same conditions whatever the caller's are. A forward that draws a random number is refused."""
    ours, torchs = random.getstate(), torch.get_rng_state()
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
            if random.getstate() != ours or not torch.equal(torch.get_rng_state(), torchs):
                raise Unrecognised("it draws random numbers")
        finally:
            random.setstate(ours)
            torch.set_rng_state(torchs)


def _build_of(module: nn.Module) -> tuple[Any, ...]:
    shapes = tuple((name, tuple(parameter.shape)) for name, parameter in module.named_parameters())
    classes = tuple((name, described_class(child)) for name, child in module.named_modules())
    return shapes, classes, tuple(name for name, value in vars(module).items() if value is None)


class Probes:
    """Runs each probe once for all the modules that are built alike, and agree on whatever it read."""

    def __init__(self) -> None:
        self._known: dict[Any, list[tuple[Reads, Any]]] = {}

    def ask(self, probe: Callable[[nn.Module, Reads], T], module: nn.Module) -> T | None:
        """`None` if the probe refuses the module."""
        known = self._known.setdefault((probe, _build_of(module)), [])
        for reads, result in known:
            if all(_is_plain(now := value_at(module, path)) and now == value for path, value in reads.items()):
                return result
        reads = {}
        try:
            with _isolated():
                result = probe(module, reads)
        except Exception:  # a forward may raise anything when it needs more than a stand-in has
            result = None
        known.append((reads, result))
        return result
