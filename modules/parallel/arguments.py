"""Transformer Engine's tensor-parallel arguments. Each parameter is a plain tensor that holds this rank's shard."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from te_norms.modules import parameters
from te_norms.modules.parallel.boundary import Boundary
from te_norms.modules.parallel.collectives import group_of
from te_norms.modules.parallel.sharding import Sharding
from te_norms.modules.parameters import InitMethod
from te_norms.runtime.checks import check_size


def _with_group(sharding: Sharding, group: Any) -> Sharding:
    return sharding._replace(group=group.group_name, rank=dist.get_rank(group))


def _size_of(group: Any) -> int:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"tp_group must be a process group that this rank is in, got {type(group).__name__}")
    return dist.get_world_size(group)


class Shardable(nn.Module):
    """The tensor-parallel state of a module. On one device `_parallel` stays `None`."""

    tp_size = 1
    sequence_parallel = False
    _parallel: Boundary | None = None
    _stores_shards = False  # its parameters are plain tensors with a shard's shape
    get_rng_state_tracker: Callable[[], Any] | None

    def _configure_parallelism(
        self, column: bool, row: bool, tp_group: Any, tp_size: int, sequence_parallel: bool
    ) -> None:
        check_size("tp_size", tp_size)
        self.tp_size = tp_size if tp_group is None else _size_of(tp_group)
        self.sequence_parallel = bool(sequence_parallel) and self.tp_size > 1
        if self.sequence_parallel and not (column or row):
            raise ValueError("sequence_parallel=True needs a parallel_mode, or set_parallel_mode=True")
        if self.tp_size > 1 and (column or row):
            sharding = Sharding(None, self.tp_size, 0, column, row, 0 if self.sequence_parallel else None)
            self._parallel = Boundary(sharding if tp_group is None else _with_group(sharding, tp_group))
            self._stores_shards = True

    @property
    def tp_group(self) -> Any:
        """The group that the module communicates in, if it does."""
        parallel = self._parallel
        return group_of(parallel.sharding) if parallel is not None and parallel.has_group else None

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Gives the group to a module that was built with `tp_size` alone."""
        if self._parallel is not None and not self._stores_shards:
            raise RuntimeError("this module's group is that of the mesh given to parallelize_module")
        size = 1 if tp_group is None else _size_of(tp_group)
        if size != self.tp_size and (self._parallel is not None or self.tp_size == 1):
            raise ValueError(f"tp_group has {size} ranks, but the module was built with tp_size={self.tp_size}")
        if self._parallel is not None:
            self._parallel = Boundary(_with_group(self._parallel.sharding, tp_group))

    def _reset_layer(
        self,
        weight: Tensor,
        bias: Tensor,
        init_method: InitMethod | None,
        dim: int,
        halves: int = 1,
        rng_tracker_name: str | None = None,
    ) -> None:
        """Initialises a layer whose weight, if it is sharded, is sharded along `dim` within each of its `halves`."""
        parallel = self._parallel
        if parallel is not None and self._stores_shards:
            for shard in (weight, bias) if dim == 0 else (weight,):  # what Megatron's optimizer and checkpoints read
                vars(shard).update(tensor_model_parallel=True, partition_dim=dim, partition_stride=halves)
            if parallel.has_group and self.get_rng_state_tracker is None:
                init_method = _slice_of_whole(init_method or parameters.default_init, parallel.sharding, dim, halves)
        parameters.reset_layer(weight, bias, init_method, self.get_rng_state_tracker, rng_tracker_name)


def _slice_of_whole(init_method: InitMethod, sharding: Sharding, dim: int, halves: int) -> InitMethod:
    """Ranks with one seed would otherwise draw equal shards, and those would stay equal through training."""

    def fill(shard: Tensor) -> None:
        whole = shard.new_empty([size * sharding.size if at == dim else size for at, size in enumerate(shard.shape)])
        init_method(whole)
        own = whole.unflatten(dim, (halves, sharding.size, -1)).select(dim + 1, sharding.rank)
        shard.copy_(own.flatten(dim, dim + 1))

    return fill
