"""The `te-norms` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from te_norms import __version__

COMMANDS = {
    "run": "run a program with te_norms in the place of Transformer Engine",
    "train": "train a small language model, to compare recipes",
    "export": "write a transformers checkpoint in FP8, for vLLM, SGLang or transformers",
    "bench": "time the kernels and modules beside the peers that are installed",
    "check": "run the core properties on this device",
    "doctor": "show versions, the device, and how kernels, GEMMs and each recipe run on it",
}


class UsageError(Exception):
    """A fault in what the user asked for; it is shown without a traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="te-norms", description="FP8 training for PyTorch.")
    parser.add_argument("--version", action="version", version=f"te-norms {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:  # only the chosen one is imported: each has its own optional dependencies
            module = importlib.import_module(f"te_norms.cli.{name}")
            module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        return int(module.run(arguments))
    except UsageError as error:
        print(f"te-norms {arguments.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
