"""Saving and resuming. A checkpoint gets its name, `step-N`, by a rename once every rank has written its part."""

import contextlib
import json
import os
import re
import shutil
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
from te_norms.cli.train.ranks import Ranks

SETTINGS_FILE = "settings.json"
UNFINISHED = "unfinished"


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


class Checkpoints(NamedTuple):
    """Those of one run."""

    folder: Path
    settings: dict[str, Any]  # all that a resumed run must share with the saved one
    ranks: Ranks

    def _saved(self) -> dict[int, Path]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return {int(name[1]): self.folder / name[0] for name in names if name}

    def check(self, resume: bool) -> None:
        """Refuses to overwrite a checkpoint, or to go on from one of another run."""
        if not (saved := self._saved()):
            return
        path = saved[max(saved)]
        if not resume:
            raise UsageError(f"{path} exists: pass --resume to go on from it, or choose another --checkpoint")
        with _explained(f"cannot read the checkpoint {path}"):
            theirs = json.loads((path / SETTINGS_FILE).read_text())
        changes = [
            f"{key} was {theirs.get(key)} and is {value}"
            for key, value in self.settings.items()
            if theirs.get(key) != value
        ]
        if changes:
            raise UsageError(f"cannot resume from {path}: {'; '.join(changes)}")

    def save(self, step: int, model: nn.Module, optimizer: torch.optim.Optimizer, losses: Tensor) -> None:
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
                self._publish(unfinished, step)
            self.ranks.barrier()

    def _publish(self, unfinished: Path, step: int) -> None:
        with (unfinished / SETTINGS_FILE).open("w") as file:
            json.dump(self.settings, file)
            file.flush()
            os.fsync(file.fileno())
        older = self._saved()
        unfinished.rename(self.folder / f"step-{step}")
        for path in older.values():
            shutil.rmtree(path)

    def load(self, model: nn.Module, optimizer: torch.optim.Optimizer, losses: Tensor) -> int:
        """Restores the newest checkpoint, if there is one, and returns the number of steps already taken."""
        if not (saved := self._saved()):
            return 0
        step = max(saved)
        state = _state(model, optimizer, losses)
        with _explained(f"cannot read the checkpoint {saved[step]}"):
            dcp.load(state, checkpoint_id=saved[step])
            model.load_state_dict(state["model"])
            set_optimizer_state_dict(model, optimizer, state["optimizer"])
        return step


def _state(model: nn.Module, optimizer: torch.optim.Optimizer, losses: Tensor) -> dict[str, Any]:
    return {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(model, optimizer), "losses": losses}
