"""`alias_transformer_engine`: te_norms under Transformer Engine's import paths, in this process and its children."""

import importlib.metadata
import os
import sys
from pathlib import Path

from torch import nn

from te_norms.alias.imports import ROOT, AliasModule, ExplainsMissing
from te_norms.alias.paths import served_names

# Holds the package metadata that frameworks look for, and a module that starts the alias in a child process.
SEARCH_PATH = str(Path(__file__).resolve().with_name("search_path"))


def is_aliased() -> bool:
    """Whether the imported `transformer_engine` is te_norms."""
    return isinstance(sys.modules.get(ROOT), AliasModule)


def alias_transformer_engine() -> None:
    """From now on `import transformer_engine` gives te_norms, even where Transformer Engine is installed.

    Child processes inherit that through `PYTHONPATH`. Call it before importing a framework, since some look only once.
    """
    if is_aliased():
        return
    if (imported := sys.modules.get(ROOT)) is not None:
        raise RuntimeError(
            f"Transformer Engine is already imported ({imported!r}). Call alias_transformer_engine() before "
            "whatever imports it, as peft does, or start the program with `te-norms run`"
        )
    modules = {name: AliasModule(name, names) for name, names in served_names().items()}
    for name, module in modules.items():
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, module)
    (metadata,) = importlib.metadata.distributions(path=[SEARCH_PATH])
    vars(modules[ROOT])["__version__"] = metadata.version

    for name in [name for name in sys.modules if name.startswith(f"{ROOT}.")]:  # left by an import that failed
        del sys.modules[name]
    sys.modules.update(modules)
    sys.meta_path.insert(0, ExplainsMissing())
    sys.path[:] = _with_search_path(sys.path)
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(_with_search_path(inherited.split(os.pathsep) if inherited else []))
    nn.modules.module.register_module_parameter_registration_hook(_mark_as_theirs)


def _with_search_path(folders: list[str]) -> list[str]:
    return folders if SEARCH_PATH in folders else [SEARCH_PATH, *folders]


def _mark_as_theirs(module: nn.Module, _name: str, _parameter: nn.Parameter | None) -> None:
    """Lightning casts every `nn.Linear`, even a head that was left out on purpose, unless some layer's `__module__` is
    Transformer Engine's. The class keeps its own, so that pickles load without the alias."""
    if type(module).__module__.startswith("te_norms."):
        vars(module)["__module__"] = f"{ROOT}.pytorch"
