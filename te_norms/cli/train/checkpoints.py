"""Saving and resuming. A checkpoint gets its name, `step-N`, by a rename once every rank has written its part."""

import contextlib
import re
import shutil
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import te_norms as te
from te_norms.cli import UsageError
from te_norms.cli.train.checksums import has_checksums, verify_checksums, write_checksums
from te_norms.cli.train.json_files import read_object, write_object
from te_norms.cli.train.ranks import Ranks
from te_norms.cli.train.settings import Size

SETTINGS_FILE = "settings.json"
UNFINISHED = "unfinished"
# What the format calls the parts of a layer.
_SAVED_NAMES = {
    ".self_attention.layernorm_qkv.": ".qkv.",
    ".self_attention.proj.": ".projection.",
    ".layernorm_mlp.": ".mlp.",
}
_OWN_NAMES = {saved: own for own, saved in _SAVED_NAMES.items()}


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:  # not an Exception, and it wraps even Ctrl-C
        cause = next(iter(error.failures.values()))[0]
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise UsageError(f"{failure}: {cause!r}") from error
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"{failure}: {error}") from error


def _saved(folder: Path) -> dict[int, Path]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("step-*"))
    return {int(name[1]): folder / name[0] for name in names if name}


def saved_settings(folder: Path) -> dict[str, Any]:
    """Those of the newest checkpoint in a run's folder; empty if it has none."""
    if not (saved := _saved(folder)):
        return {}
    with _explained(f"cannot read the checkpoint {saved[max(saved)]}"):
        return read_object(saved[max(saved)] / SETTINGS_FILE)


def _faults(theirs: dict[str, Any], ours: dict[str, Any]) -> Iterator[str]:
    """What makes saved settings malformed, rather than those of another run."""
    for key in ours | theirs:
        if key not in theirs:
            yield f"{key} is missing"
        elif key not in ours:
            yield f"{key} is unknown"
        elif type(theirs[key]) is not type(ours[key]):
            yield f"{key} must be of type {type(ours[key]).__name__}, got {theirs[key]!r}"


class Checkpoints(NamedTuple):
    """Those of one run."""

    folder: Path
    settings: dict[str, Any]  # all that a resumed run must share with the saved one
    ranks: Ranks

    def check(self, resume: bool) -> None:
        """Refuses to overwrite a checkpoint, or to go on from one that is damaged or of another run."""
        if not (saved := _saved(self.folder)):
            return
        step, path = max(saved.items())
        if not resume:
            raise UsageError(f"{path} exists: pass --resume to go on from it, or choose another --checkpoint")
        self._check_settings(path)
        if not 0 < step <= self.settings["steps"]:
            raise UsageError(f"cannot resume from {path}: the run has steps 1 to {self.settings['steps']}")
        if self.ranks.rank > 0:  # one reading of every file is enough
            return
        with _explained(f"cannot read the checkpoint {path}"):
            if has_checksums(path):
                verify_checksums(path, step)
            else:
                print(f"te-norms train: {path} has no checksums, so damage to it may not show", file=sys.stderr)

    def _check_settings(self, path: Path) -> None:
        theirs, ours = Size._field_defaults | saved_settings(self.folder), Size._field_defaults | self.settings
        if faults := list(_faults(theirs, ours)):
            raise UsageError(f"cannot read the checkpoint {path}: in {SETTINGS_FILE}, {'; '.join(faults)}")
        changes = [f"{key} was {theirs[key]} and is {new}" for key, new in ours.items() if theirs[key] != new]
        if changes:
            raise UsageError(f"cannot resume from {path}: {'; '.join(changes)}")

    def save(self, model: nn.Module, optimizer: torch.optim.Optimizer, losses: Tensor) -> None:
        """`losses` has one for each step taken."""
        te.update_scales(model)  # pending amaxes differ from rank to rank, and only one rank's would be kept
        state = _state(model, optimizer, self.ranks.mean(losses))
        unfinished = self.folder / UNFINISHED
        with _explained(f"cannot save a checkpoint in {self.folder}"):
            if self.ranks.rank == 0:
                shutil.rmtree(unfinished, ignore_errors=True)
                unfinished.mkdir(parents=True)
            self.ranks.barrier()
            dcp.save(state, checkpoint_id=unfinished)
            if self.ranks.rank == 0:
                self._publish(unfinished, len(losses))
            self.ranks.barrier()

    def _publish(self, unfinished: Path, step: int) -> None:
        write_object(unfinished / SETTINGS_FILE, self.settings)
        write_checksums(unfinished, step)
        older = _saved(self.folder)
        unfinished.rename(self.folder / f"step-{step}")
        for path in older.values():
            shutil.rmtree(path)

    def load(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> Tensor:
        """Restores the newest checkpoint, if there is one, and returns the loss of each step already taken."""
        if not (saved := _saved(self.folder)):
            return torch.zeros(0, device=self.ranks.device)
        step, path = max(saved.items())
        length = step if has_checksums(path) else self.settings["steps"]  # 0.1.0 kept room for the whole run
        state = _state(model, optimizer, torch.zeros(length, device=self.ranks.device))
        with _explained(f"cannot read the checkpoint {path}"):
            dcp.load(state, checkpoint_id=path)
            state = _renamed(state, _OWN_NAMES)
            model.load_state_dict(state["model"])
            set_optimizer_state_dict(model, optimizer, state["optimizer"])
        return state["losses"][:step]


def _renamed(state: Any, names: dict[str, str]) -> Any:
    """Parameters are named in keys, and in the optimizer's lists."""
    if isinstance(state, dict):
        return {_renamed(key, names): _renamed(value, names) for key, value in state.items()}
    if isinstance(state, list):
        return [_renamed(item, names) for item in state]
    if isinstance(state, str):
        for old, new in names.items():
            state = state.replace(old, new)
    return state


def _state(model: nn.Module, optimizer: torch.optim.Optimizer, losses: Tensor) -> dict[str, Any]:
    state = {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(model, optimizer), "losses": losses}
    return _renamed(state, _SAVED_NAMES)
