"""`te-norms export`: turns a transformers checkpoint into an FP8 one, a tensor at a time."""

import argparse
import importlib.util
import sys
import warnings
from pathlib import Path

from te_norms.cli import UsageError
from te_norms.modules.conversion.selection import SKIPPED, exclusions
from te_norms.modules.tools.checkpoints.exporting import SHARD_SIZE, shard_bytes, write_checkpoint
from te_norms.modules.tools.checkpoints.folders import check_vacant, local_folder
from te_norms.modules.tools.checkpoints.formats import FORMATS, format_named
from te_norms.modules.tools.checkpoints.from_folder import folder_source
from te_norms.modules.tools.checkpoints.plan import plan_export
from te_norms.modules.tools.checkpoints.source import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a checkpoint's folder, or its name on the hub")
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="a new or empty folder for the result")
    parser.add_argument("--format", choices=FORMATS, help="by default, one that the model's sizes allow")
    parser.add_argument(
        "--skip", action="append", metavar="PATTERN", help="modules to keep in high precision, as for te.convert"
    )
    parser.add_argument("--max-shard-size", default=SHARD_SIZE, metavar="SIZE", help="default: %(default)s")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the checkpoint's own model code")


def _without(source: Source, skip: list[str]) -> Source:
    model = source.skeleton.model
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # a pattern that matches nothing
        reasons = exclusions(model, skip, include_head=False)
    chosen = [name for name in source.chosen if reasons.get(model.get_submodule(name.rpartition(".")[0])) != SKIPPED]
    return source._replace(chosen=chosen)


def _export(arguments: argparse.Namespace) -> str:
    size = arguments.max_shard_size
    limit = shard_bytes(int(size) if size.isdecimal() else size)
    check_vacant(arguments.folder)
    source = folder_source(local_folder(arguments.source, revision=arguments.revision), arguments.trust_remote_code)
    plan = plan_export(_without(source, arguments.skip or []), format_named(arguments.format))
    write_checkpoint(plan, plan.entries(), arguments.folder, limit)
    count = sum(len(step.outlines) for step in plan.steps if step.in_fp8)
    size = sum(path.stat().st_size for path in arguments.folder.glob("*.safetensors"))
    return f"wrote {arguments.folder}: format {plan.format.name}, {count} weights in FP8, {size / 1e6:.1f} MB"


def _one_line(message: object) -> str:
    return " ".join(str(message).split())


def run(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("it needs transformers: pip install 'te-norms[checkpoints]'")
    with warnings.catch_warnings():
        warnings.showwarning = lambda text, *_: print(f"te-norms export: warning: {_one_line(text)}", file=sys.stderr)
        try:
            print(_export(arguments))
        except (OSError, ValueError, UserWarning) as error:
            raise UsageError(_one_line(error)) from error
    return 0
