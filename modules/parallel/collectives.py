"""Collectives over a `Sharding`'s group: functional ops in a traced graph, and plain calls in eager mode.

The plain calls cost less host time, and gloo's functional all-gather cannot take CUDA tensors.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from te_norms.modules.parallel.sharding import Sharding
from te_norms.runtime.internals import dispatch_mode_count, process_group_named, traced_collective


def group_of(sharding: Sharding) -> Any:
    return process_group_named(sharding.group)


def all_reduce(x: Tensor, sharding: Sharding, reduction: str = "sum") -> Tensor:
    """May overwrite `x`."""
    x = x.contiguous()
    if dispatch_mode_count():
        return traced_collective("all_reduce", x, reduction, sharding.group)
    dist.all_reduce(x, getattr(dist.ReduceOp, reduction.upper()), group_of(sharding))
    return x


def all_gather(x: Tensor, dim: int, sharding: Sharding) -> Tensor:
    if x.element_size() == 1 and x.dtype != torch.uint8:  # gloo knows no FP8
        return all_gather(x.view(torch.uint8), dim, sharding).view(x.dtype)
    x = x.contiguous()
    if dispatch_mode_count():
        out = traced_collective("all_gather_into_tensor", x, sharding.size, sharding.group)
    else:
        out = x.new_empty((x.shape[0] * sharding.size, *x.shape[1:]))
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # its name since torch 2.13
        gather(out, x, group_of(sharding))
    return out if dim == 0 else torch.cat(out.view(sharding.size, *x.shape).unbind(), dim)


def reduce_scatter(x: Tensor, dim: int, sharding: Sharding) -> Tensor:
    if dim != 0:
        x = x.unflatten(dim, (sharding.size, x.shape[dim] // sharding.size)).movedim(dim, 0).flatten(0, 1)
    x = x.contiguous()
    if dispatch_mode_count():
        return traced_collective("reduce_scatter_tensor", x, "sum", sharding.size, sharding.group)
    out = x.new_empty((x.shape[0] // sharding.size, *x.shape[1:]))
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    scatter(out, x, group=group_of(sharding))
    return out


def trade_halves(x: Tensor, destinations: tuple[int, int], sources: tuple[int, int], sharding: Sharding) -> Tensor:
    """Sends each half of the rows of `x` to its destination; the result's halves come from `sources`."""
    half = x.shape[0] // 2
    sent, received = ([half * ends.count(rank) for rank in range(sharding.size)] for ends in (destinations, sources))
    x = x.roll(half, 0) if destinations[0] > destinations[1] else x.contiguous()  # all-to-all goes in rank order
    if dispatch_mode_count():
        out = traced_collective("all_to_all_single", x, received, sent, sharding.group)
    else:
        out = torch.empty_like(x)
        dist.all_to_all_single(out, x, received, sent, group_of(sharding))
    return out.roll(half, 0) if sources[0] > sources[1] else out


def _gate_routes(sharding: Sharding) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of 2n runs of rows, rank r stores runs 2r and 2r + 1, and computes with runs r and n + r."""
    rank, size = sharding.rank, sharding.size
    return (2 * rank % size, (2 * rank + 1) % size), (rank // 2, (size + rank) // 2)


def pair_halves(shard: Tensor, sharding: Sharding) -> Tensor:
    """From this rank's slice of a gated fc1's rows to its slice of each half."""
    users, keepers = _gate_routes(sharding)
    return trade_halves(shard, users, keepers, sharding)


def unpair_halves(paired: Tensor, sharding: Sharding) -> Tensor:
    users, keepers = _gate_routes(sharding)
    return trade_halves(paired, keepers, users, sharding)
