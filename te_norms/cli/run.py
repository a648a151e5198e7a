"""`te-norms run`: runs a program as `python` would, with te_norms in the place of Transformer Engine."""

import argparse
import importlib.util
import runpy
import sys
from pathlib import Path

from te_norms.alias import alias_transformer_engine
from te_norms.cli import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as in `python -m`")
    parser.add_argument("program", nargs=argparse.PARSER, help="a script, and then its own arguments")


def _is_module(name: str) -> bool:
    try:
        return bool(name) and not name.startswith(".") and importlib.util.find_spec(name) is not None
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return False
        raise  # the package is there, and lacks something that it imports


def run(arguments: argparse.Namespace) -> int:
    name = arguments.program[0]
    script = Path(name).absolute()
    if not arguments.is_module and not script.exists():
        raise UsageError(f"there is no script {name}; a module needs -m")
    # Python puts the program's folder first, where it has now put this command's.
    adds_folder = not (sys.flags.isolated or getattr(sys.flags, "safe_path", False))
    if adds_folder:
        del sys.path[0]
    alias_transformer_engine()
    if adds_folder:
        sys.path.insert(0, str(Path.cwd() if arguments.is_module else script.resolve().parent))
    sys.argv[:] = arguments.program
    if not arguments.is_module:
        runpy.run_path(str(script), run_name="__main__")
    elif _is_module(name):
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    else:
        raise UsageError(f"there is no module {name}")
    return 0
