"""The command line, and the checks that can be made before any training."""

import argparse
import importlib.util
import math
import os
import sys
from pathlib import Path

from te_norms.cli import UsageError
from te_norms.cli.train.ranks import Ranks
from te_norms.cli.train.settings import BASELINE, PRESETS, Run, Size
from te_norms.quantization.recipes import RECIPES

RECIPE_NAMES = (BASELINE, *RECIPES)
OVERRIDES = {
    "steps": "optimizer steps",
    "batch": "sequences a step, over all ranks",
    "context": "bytes a sequence",
    "layers": "transformer blocks",
    "lr": "peak learning rate",
    "experts": "make each MLP a mixture of this many",
    "top_k": "experts for each token (default: 2)",
}
DEFAULT_TOP_K = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=Path, metavar="PATH", help="a text file or folder (default: Python's standard library)")
    add("--recipe", nargs="+", action="extend", choices=(*RECIPE_NAMES, "all"), help="default: bf16 current")
    add("--seeds", nargs="+", type=int, default=[0], metavar="N", help="each recipe runs with each (default: 0)")
    add("--bf16-seeds", nargs="+", type=int, default=[], metavar="N", help="more for bf16 alone, to show its spread")

    add = parser.add_argument_group("size", "The options after --preset replace its values.").add_argument
    add("--preset", choices=PRESETS, help="default: medium on a GPU, tiny on the CPU")
    for name, meaning in OVERRIDES.items():
        add(_flag(name), type=Size.__annotations__[name], help=meaning)

    add = parser.add_argument_group("execution", "Under torchrun, the model is sharded with FSDP2.").add_argument
    add("--device", choices=("cuda", "cpu"), help="default: cuda if there is one")
    add("--compile", action="store_true", help="compile the blocks with torch.compile")
    add("--jobs", type=int, default=1, metavar="N", help="runs at a time, in processes that share the device")

    add = parser.add_argument_group("checkpoints").add_argument
    add("--checkpoint", type=Path, metavar="FOLDER", help="save each run here when it ends")
    add("--save-every", type=int, metavar="STEPS", help="also save on the way")
    add("--stop-at", type=int, metavar="STEP", help="end early, on the schedule of the whole run")
    add("--resume", action="store_true", help="go on from the checkpoint of each run that has one")

    add = parser.add_argument_group("output").add_argument
    add("--json", type=Path, metavar="FILE", help="save the settings, the table and every step's loss")
    add("--plot", type=Path, metavar="FILE", help="save the loss curves (needs matplotlib)")
    add("--quiet", action="store_true", help="no progress bar")


def chosen_size(arguments: argparse.Namespace, ranks: Ranks) -> Size:
    preset = PRESETS[arguments.preset or ("medium" if ranks.device.type == "cuda" else "tiny")]
    size = preset._replace(**{name: value for name in OVERRIDES if (value := getattr(arguments, name)) is not None})
    return size._replace(top_k=arguments.top_k or min(size.top_k or DEFAULT_TOP_K, size.experts))


def chosen_runs(arguments: argparse.Namespace) -> list[Run]:
    recipes = arguments.recipe or (BASELINE, "current")
    runs = [Run(recipe, seed) for recipe in (RECIPE_NAMES if "all" in recipes else recipes) for seed in arguments.seeds]
    return list(dict.fromkeys(runs + [Run(BASELINE, seed) for seed in arguments.bf16_seeds]))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check_plot(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs matplotlib: pip install matplotlib")
    from matplotlib.backend_bases import FigureCanvasBase

    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise UsageError(f"the --plot file {path} must end in one of: {', '.join(formats)}")


def check_arguments(arguments: argparse.Namespace, size: Size, ranks: Ranks) -> None:
    for name in (*OVERRIDES, "jobs", "save_every", "stop_at"):
        if (value := getattr(arguments, name)) is not None and not 0 < value < math.inf:
            raise UsageError(f"{_flag(name)} must be positive, got {value}")
    if size.top_k and not size.experts:
        raise UsageError("--top-k needs --experts")
    if size.top_k > size.experts:
        raise UsageError(f"--top-k {size.top_k} is more than the number of experts, {size.experts}")
    if size.steps > sys.maxsize:
        raise UsageError(f"--steps must be at most {sys.maxsize}, got {size.steps}")
    if not all(0 <= seed < 2**32 for seed in arguments.seeds + arguments.bf16_seeds):
        raise UsageError(f"a seed must be from 0 to {2**32 - 1}")
    for name in ("save_every", "resume"):
        if getattr(arguments, name) and arguments.checkpoint is None:
            raise UsageError(f"{_flag(name)} needs --checkpoint")
    if arguments.stop_at and arguments.stop_at > size.steps:
        raise UsageError(f"--stop-at {arguments.stop_at} is after the last step, {size.steps}")
    if size.batch % ranks.world_size:
        raise UsageError(f"a batch of {size.batch} does not divide among {ranks.world_size} ranks: change --batch")
    if ranks.distributed and arguments.jobs > 1:
        raise UsageError("--jobs cannot be used under torchrun, where the processes share one run")
    if ranks.rank > 0:  # it writes no report
        return
    for name in ("json", "plot"):
        path = getattr(arguments, name)
        if path and (path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK)):
            raise UsageError(f"{_flag(name)} needs a file in a folder that exists and can be written, got {path}")
    if arguments.plot:
        _check_plot(arguments.plot)
