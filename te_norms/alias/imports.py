"""The alias's modules, and the errors for what they lack."""

import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

ROOT = "transformer_engine"
_EXTENSION = "transformer_engine_torch"


def _lacks(name: str) -> str:
    return f"te_norms stands in for Transformer Engine in this process, and has no {name}"


class AliasModule(ModuleType):
    """Each is a package, so that `from module import missing` goes on to ask `ExplainsMissing`: Python would drop the
    message of the `AttributeError`."""

    def __init__(self, name: str, names: Mapping[str, Any]) -> None:
        super().__init__(name, f"te_norms, standing in for {name}.")
        self.__spec__ = ModuleSpec(name, None, origin="alias of te_norms", is_package=True)
        vars(self).update(names, __all__=sorted(names), __package__=name, __path__=[])

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_lacks(f"{self.__name__}.{name}"))


class ExplainsMissing:
    """A finder that finds nothing: all that is served is in `sys.modules` already."""

    def find_spec(self, name: str, _path: object = None, _target: object = None) -> None:
        if not name.startswith(f"{ROOT}.") and name != _EXTENSION:
            return
        # An import gets the error, and a probe by `importlib.util.find_spec` gets None. Only the caller tells which.
        caller = sys._getframe(1).f_back
        if caller is not None and caller.f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(_lacks(name))  # with `name=`, a `from` import would swallow it
