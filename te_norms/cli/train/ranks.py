"""This process's place in a run: alone, or one rank under `torchrun`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from te_norms.cli import UsageError


class Ranks(NamedTuple):
    device: torch.device
    rank: int = 0
    world_size: int = 1
    distributed: bool = False

    def share(self, batches: Tensor) -> Tensor:
        """This rank's part of each batch, on its device."""
        return batches.chunk(self.world_size, 1)[self.rank].to(self.device)

    def mean(self, values: Tensor) -> Tensor:
        values = values.clone()
        if self.distributed:
            dist.all_reduce(values)
        return values / self.world_size

    def barrier(self) -> None:
        if self.distributed:
            dist.barrier()


def find_ranks(device_type: str | None) -> Ranks:
    device = torch.device(device_type or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        index, present = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if index >= present:
            raise UsageError(f"each process needs a GPU, and PyTorch finds {present}; --device cpu needs none")
        device = torch.device("cuda", index)
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return Ranks(device)
    return Ranks(device, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), distributed=True)


@contextlib.contextmanager
def joined(ranks: Ranks) -> Iterator[None]:
    """A context in which the ranks can communicate."""
    if not ranks.distributed:
        yield
        return
    if ranks.device.type == "cuda":
        torch.cuda.set_device(ranks.device)
        dist.init_process_group("nccl", device_id=ranks.device)
    else:
        dist.init_process_group("gloo")
    yield
    # Not after an error: shutting down could wait for ranks that are still in a collective.
    dist.barrier()
    dist.destroy_process_group()


def exit_if_on_gloo(ranks: Ranks, status: int) -> None:
    """Skips Python's shutdown, which aborts if one of gloo's threads is still freeing a tensor.

    DTensor's caches keep the group, and so its threads, alive after `destroy_process_group`.
    """
    if ranks.distributed and ranks.device.type == "cpu":
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
