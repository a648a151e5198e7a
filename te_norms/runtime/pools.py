"""Puts many of a recording's tensors in one allocation: an allocation takes as much host time as half a launch."""

import operator
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_norms.runtime.device import capturing
from te_norms.runtime.sizes import derived
from te_norms.runtime.stand_in import StandIn, Storage

_ALIGNMENT = 256  # what cuBLAS asks of its workspace
_ZEROS_ALIGNMENT = 16
_MAX_POOLED_BYTES = 32 * 2**20  # a larger tensor is freed early, and its kernels take longer than the host does
_SLAB_BYTES = 2**20  # per-row amaxes take 4 bytes for each token and feature


def offsets_in_pool(sizes: Sequence[int], lives: Sequence[range], alignment: int) -> tuple[int, ...]:
    """Where each member starts, and then the pool's size. Members whose lives do not overlap share bytes."""
    offsets, placed = [0] * len(sizes), list[tuple[int, int, range]]()
    for member in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        offset, size, life = 0, sizes[member], lives[member]
        for start, end, other in placed:
            if other.start < life.stop and life.start < other.stop and offset + size > start:
                offset = max(offset, end)
        offsets[member] = offset
        placed.append((offset, offset + size + -size % alignment, life))
        placed.sort(key=operator.itemgetter(0))
    end = max(map(operator.add, offsets, sizes))
    return *offsets, end + -end % 4  # so that it can be viewed as fp32


def can_be_pooled(storage: Storage) -> bool:
    if storage.origin != "empty" or storage.needs_tensor or storage.pool is not None:
        return False
    return bool(storage.tensor.nbytes <= _MAX_POOLED_BYTES)


def pool(recorder: Any, members: Sequence[Storage], lives: Sequence[range], origin: str = "empty") -> StandIn:
    """A tensor of bytes that holds `members`."""
    alignment = _ZEROS_ALIGNMENT if origin == "zeros" else _ALIGNMENT
    places = derived(offsets_in_pool, tuple(member.tensor.nbytes for member in members), tuple(lives), alignment)
    *offsets, size = (derived(operator.getitem, places, index) for index in range(len(members) + 1))
    whole = recorder.new_tensor(origin, (size,), None, torch.uint8)
    for member, offset in zip(members, offsets, strict=True):
        member.pool = whole.storage, offset
        whole.storage.steps += member.steps
        whole.storage.needs_tensor |= member.needs_tensor
    return whole


def pool_temporaries(recorder: Any) -> None:
    """One pool for those that are used only by address, and one for all that start as zeros."""
    used = [storage for storage in recorder.storages if storage.steps]
    if scratch := list(filter(can_be_pooled, used)):
        pool(recorder, scratch, [range(min(member.steps), max(member.steps) + 1) for member in scratch])
    if zeros := [storage for storage in used if storage.origin == "zeros"]:
        pool(recorder, zeros, [range(1)] * len(zeros), "zeros")


class _Slabs(threading.local):
    """For each stream, a tensor of zeros and how much of it has been handed out."""

    def __init__(self) -> None:
        self.by_stream: dict[tuple[torch.device, int], tuple[Tensor | None, int, int]] = {}


_SLABS = _Slabs()


def zeroed_bytes(size: int, device: torch.device, stream: int, as_tensor: bool) -> tuple[Tensor | None, int]:
    """Fresh zeros for one replay: the tensor that holds them, and their address.

    Most come out of a slab, so that one fill serves many replays. A CUDA graph must fill its own.
    """
    if size == 0:
        return None, 0
    if as_tensor or size > _SLAB_BYTES // 4 or capturing(device):
        zeros = torch.zeros(size, dtype=torch.uint8, device=device)
        return zeros, zeros.data_ptr()
    slabs = _SLABS.by_stream
    slab, address, end = slabs.get((device, stream), (None, 0, 0))
    if address + size > end:
        slab = torch.zeros(_SLAB_BYTES, dtype=torch.uint8, device=device)
        address, end = slab.data_ptr(), slab.data_ptr() + _SLAB_BYTES
    slabs[device, stream] = slab, address + size + -size % _ZEROS_ALIGNMENT, end
    return slab, address
