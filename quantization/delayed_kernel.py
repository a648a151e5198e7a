"""The delayed-scaling update of many modules in one launch."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from te_norms.quantization import reduction, reference
from te_norms.quantization.codec import FLOAT32_MAX
from te_norms.quantization.scheme import DelayedRule
from te_norms.runtime.launch import Launch

SMALLEST_AMAX = tl.constexpr(reference.SMALLEST_AMAX)
MAX_SLOTS = tl.constexpr(reduction.MAX_SLOTS)
SLOT_LANES = tl.constexpr(8)
CHUNK = tl.constexpr(1024)


@triton.jit
def _tensor_at(entry: tl.tensor) -> tl.tensor:
    return tl.load(entry).to(tl.pointer_type(tl.float32))


@triton.jit
def update_scales_kernel(
    table: tl.tensor,
    reduced: tl.tensor,
    length: tl.tensor,
    forward_limit: tl.tensor,
    backward_limit: tl.tensor,
    MOST_RECENT: tl.constexpr,
    AFTER_BACKWARD_ONLY: tl.constexpr,
) -> None:
    """One program for each row of `table`, which is a module's `ScalingState.row`, and of `reduced`."""
    entry = table + tl.program_id(0) * 6
    scale, history = _tensor_at(entry), _tensor_at(entry + 3)
    split = tl.load(entry + 4)
    slot = tl.arange(0, SLOT_LANES)
    forward, backward = slot < split, (slot >= split) & (slot < split + tl.load(entry + 5))
    forward_amax, backward_amax = _tensor_at(entry + 1) + slot, _tensor_at(entry + 2) + (slot - split)
    if reduced is None:
        pending = tl.load(forward_amax, forward, other=0.0) + tl.load(backward_amax, backward, other=0.0)
    else:
        pending = tl.load(reduced + tl.program_id(0) * MAX_SLOTS + slot, forward | backward, other=0.0)
    if AFTER_BACKWARD_ONLY:
        if tl.max(tl.where(backward, pending.to(tl.int32, bitcast=True), 0)) == 0:
            return

    seen = (pending >= SMALLEST_AMAX) & (pending <= FLOAT32_MAX)
    amax = pending
    for first in range(0, length, CHUNK):
        age = first + tl.arange(0, CHUNK)[None, :]
        place = history + slot[:, None] * length + age
        rolled = tl.load(place + 1, seen[:, None] & (age + 1 < length), other=0.0)
        tl.debug_barrier()  # every thread has read its neighbour's entry before any is overwritten
        tl.store(place, tl.where(age + 1 == length, pending[:, None], rolled), seen[:, None] & (age < length))
        if not MOST_RECENT:
            amax = tl.maximum(amax, tl.max(rolled, 1))
    limit = tl.where(forward, forward_limit, backward_limit)
    tl.store(scale + slot, tl.minimum(tl.div_rn(limit, amax), FLOAT32_MAX), seen)
    tl.debug_barrier()
    tl.store(forward_amax, 0.0, forward)
    tl.store(backward_amax, 0.0, backward)


@functools.cache
def _launch(most_recent: bool, after_backward_only: bool) -> Launch:
    return Launch(update_scales_kernel, (most_recent, after_backward_only), 8)


def update(
    table: Tensor, reduced: Tensor | None, rule: DelayedRule, limits: list[float], after_backward_only: bool
) -> None:
    launch = _launch(rule.pick_amax == "most_recent", after_backward_only)
    launch(table.shape[0], table.device, (table, reduced, rule.history_len, *limits))
