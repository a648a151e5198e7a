"""Carries a named nest of tensors from a forward to its backward, through autograd's flat list of saved tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from te_norms.runtime import pools
from te_norms.runtime.layouts import describe, leaves, mapped
from te_norms.runtime.sizes import RECORDING, derived
from te_norms.runtime.stand_in import StandIn, view_of


class _Place(NamedTuple):
    tensor: int  # its index in the list
    view: tuple[Any, ...] | None = None  # if it is a part of that tensor, the other arguments of `view_of`


class Stash(NamedTuple):
    tensors: tuple[Tensor, ...]
    places: Any  # the nest, with a `_Place` for each tensor; from a replay, already `Described`


def stash(nest: tuple[Any, ...], results: Any, pooled: bool) -> Stash:
    """With `pooled`, a recording puts the small tensors that are not among `results` in one allocation."""
    recorder, tensors = RECORDING.recorder, list[Any]()
    if recorder is not None and pooled:
        recorder.note_use(results)
        storages = dict.fromkeys(leaf.storage for leaf in leaves(nest) if isinstance(leaf, StandIn))
        if members := list(filter(pools.can_be_pooled, storages)):
            tensors.append(pools.pool(recorder, members, [range(1)] * len(members)))

    def place(leaf: Any) -> Any:
        if isinstance(leaf, StandIn) and leaf.storage.pool is not None:
            return _Place(0, (leaf.dtype, leaf.storage.pool[1] + leaf.offset, leaf.shape, leaf.strides))
        if not isinstance(leaf, (Tensor, StandIn)):
            return leaf
        tensors.append(leaf)
        return _Place(len(tensors) - 1)

    places = mapped(place, nest)
    return Stash(tuple(tensors), places if recorder is None else derived(describe, places))


def unstash(places: tuple[Any, ...], tensors: Sequence[Tensor]) -> Any:
    def fetch(leaf: Any) -> Any:
        if not isinstance(leaf, _Place):
            return leaf
        return tensors[leaf.tensor] if leaf.view is None else view_of(tensors[leaf.tensor], *leaf.view)

    return mapped(fetch, places, _Place)
