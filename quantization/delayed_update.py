"""The only code that changes delayed scales: one all-reduce and one kernel for many modules, with no host sync."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from te_norms.quantization.delayed import ScalingState, position_count
from te_norms.quantization.formats import ENCODINGS, FNUZ_TWIN
from te_norms.quantization.reference import FLOAT32_MAX
from te_norms.quantization.scheme import DelayedRule
from te_norms.runtime.device import capabilities
from te_norms.runtime.ops import dispatch_modes, lazy_module
from te_norms.runtime.options import at_trace_time
from te_norms.runtime.shapes import round_up

_kernel = lazy_module("te_norms.quantization.delayed_kernel")

# A smaller amax counts as nothing seen: its scale would saturate every ordinary step that follows.
SMALLEST_AMAX = 2.0**-100
MAX_SLOTS = 6  # of one module
_POSITIONS_PER_MESSAGE = 4096  # ranks send equal sizes even if one has built a few more modules
_KEPT_BATCHES = 16


@at_trace_time
def _fp8_max(dtype: torch.dtype, device: torch.device) -> float:
    return ENCODINGS[FNUZ_TWIN[dtype] if capabilities(device).fnuz else dtype].max


def _next_scales(rule: DelayedRule, fp8_max: float, scale: Tensor, history: Tensor) -> Tensor:
    """From a history whose last column is this step's amax."""
    if callable(rule.pick_amax):
        amax = rule.pick_amax(history.roll(1, 1).T.contiguous())
    else:
        amax = history.amax(1) if rule.pick_amax == "max" else history[:, -1]
    if rule.compute_scale is not None:
        fresh = rule.compute_scale(amax, torch.where(scale > 0, scale, 1.0), fp8_max)
    else:
        fresh = (torch.full_like(amax, fp8_max * 2.0**-rule.margin) / amax).clamp_max(FLOAT32_MAX)
    return torch.where((amax > 0) & (fresh > 0) & fresh.isfinite(), fresh, scale)


def update_in_torch(state: ScalingState, pending: Tensor, after_backward_only: bool) -> None:
    """The kernel's twin, for the CPU, for callables and for traced graphs."""
    rule, split, device = state.rule, 2 * state.gemms, pending.device
    assert rule is not None
    due = (pending[split:] != 0).any() | (not after_backward_only)
    seen = due & (pending >= SMALLEST_AMAX) & pending.isfinite()
    history = torch.where(seen[:, None], torch.cat((state.history[:, 1:], pending[:, None]), 1), state.history)
    forward = _next_scales(rule, _fp8_max(rule.forward_format, device), state.scale[:split], history[:split])
    backward = _next_scales(rule, _fp8_max(rule.backward_format, device), state.scale[split:], history[split:])
    values = (
        torch.where(seen, torch.cat((forward, backward)), state.scale),
        history,
        torch.where(due, 0.0, state.forward_amax),
        torch.where(due, 0.0, state.backward_amax),
    )
    for target, value in zip(
        (state.scale, state.history, state.forward_amax, state.backward_amax), values, strict=True
    ):
        # A compiled forward may have saved the target; like the kernel, leave its version alone.
        (target if torch.compiler.is_compiling() else target.data).copy_(value)


def _reduces(rule: DelayedRule, group: Any) -> bool:
    return rule.reduce_amax and dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


def _all_reduce_max(amax: Tensor, group: Any) -> Tensor:
    bits = amax.view(torch.int32)  # as integers a NaN wins from any rank; gloo's float maximum can lose it
    dist.all_reduce(bits, dist.ReduceOp.MAX, group)
    return bits.view(torch.float32)


def update_traced(states: Sequence[ScalingState], after_backward_only: bool) -> None:
    """The update as part of a graph."""
    first = states[0]
    assert first.rule is not None
    pending = [state.pending() for state in states]
    if _reduces(first.rule, first.group):
        pending = list(_all_reduce_max(torch.cat(pending), first.group).split([3 * state.gemms for state in states]))
    for state, amax in zip(states, pending, strict=True):
        update_in_torch(state, amax, after_backward_only)


def _upload(values: list[Any], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda").to(
        device, non_blocking=True
    )


class _Batch:
    """States on one device with one rule. It holds their tensors, so that the kernel's addresses stay valid."""

    def __init__(self, states: Sequence[ScalingState], capturing: bool) -> None:
        self.device = states[0].scale.device
        self.tensors = [(s.scale, s.forward_amax, s.backward_amax, s.history) for s in states]
        self.table: Tensor | None = None
        if not capturing:  # a capture would not keep the host's copy
            rows = [
                [*(t.data_ptr() for t in tensors), s.gemms, s.position]
                for s, tensors in zip(states, self.tensors, strict=True)
            ]
            self.table = _upload(rows, self.device)
        self.updates = 0
        self.scales_on_host: Tensor | None = None

    def learn_which_are_set(self, states: Sequence[ScalingState]) -> None:
        """Copies the scales to the host without waiting. A scale never returns to 0, so a late copy does no harm."""
        if not any(any(state.maybe_unset) for state in states):
            return
        self.updates += 1
        if self.updates & (self.updates - 1) == 0:  # ever more rarely: a frozen module's slots stay unset
            scales = torch.cat([state.scale for state in states])
            if self.scales_on_host is None:
                self.scales_on_host = torch.zeros_like(scales, device="cpu", pin_memory=scales.is_cuda)
            self.scales_on_host.copy_(scales, non_blocking=True)
        assert self.scales_on_host is not None
        unset = iter([scale == 0 for scale in self.scales_on_host.tolist()])
        for state in states:
            state.maybe_unset = tuple(next(unset) for _ in state.maybe_unset)


_batches: OrderedDict[tuple[int, ...], _Batch] = OrderedDict()
_captured: list[_Batch] = []


def _batch_of(states: Sequence[ScalingState], capturing: bool) -> _Batch:
    key = tuple(state.serial for state in states)
    batch = _batches.pop(key, None) or _Batch(states, capturing)
    if capturing:
        _captured.append(batch)
    if batch.table is not None:
        _batches[key] = batch
        if len(_batches) > _KEPT_BATCHES:
            _batches.popitem(last=False)
    return batch


def _reduced_amaxes(states: Sequence[ScalingState], group: Any) -> Tensor:
    """A (positions, MAX_SLOTS) maximum over ranks. Its size does not depend on which modules this rank has run."""
    device = states[0].scale.device if states else torch.device("cuda" if "nccl" in dist.get_backend(group) else "cpu")
    positions = round_up(position_count() + 1, _POSITIONS_PER_MESSAGE)
    zeros = torch.zeros(positions * MAX_SLOTS, dtype=torch.float32, device=device)
    pieces, filled = [], 0
    for state in sorted(states, key=lambda state: state.position):
        start = state.position * MAX_SLOTS
        pieces += [zeros[filled:start], state.forward_amax.to(device), state.backward_amax.to(device)]
        filled = start + 3 * state.gemms
    return _all_reduce_max(torch.cat([*pieces, zeros[filled:]]), group).view(positions, MAX_SLOTS)


def _update_batch(states: Sequence[ScalingState], reduced: Tensor | None, after_backward_only: bool) -> None:
    rule, device = states[0].rule, states[0].scale.device
    assert rule is not None
    capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    batch = _batch_of(states, capturing)
    reduced = None if reduced is None else reduced.to(device)
    built_in = isinstance(rule.pick_amax, str) and rule.compute_scale is None
    if built_in and batch.table is not None and capabilities(device).kernels and not dispatch_modes():
        limits = [_fp8_max(dtype, device) * 2.0**-rule.margin for dtype in (rule.forward_format, rule.backward_format)]
        _kernel().update(batch.table, reduced, rule, limits, after_backward_only)
    else:
        for state in states:
            pending = state.pending() if reduced is None else reduced[state.position, : 3 * state.gemms]
            update_in_torch(state, pending, after_backward_only)
    for state in states:
        state.backward_seen = False
    if not capturing:
        batch.learn_which_are_set(states)


def update(states: Iterable[ScalingState], after_backward_only: bool, groups: Sequence[Any] = ()) -> None:
    """Folds the pending amaxes into the histories and scales, skipping slots that saw nothing.

    With `after_backward_only`, a module waits until a gradient has passed through it, so that its recompute sees the
    scales of its forward. The amaxes are reduced over each of `groups` even if this rank has nothing to update.
    """
    batches: dict[Any, list[ScalingState]] = {}
    members: dict[Any, list[ScalingState]] = {group: [] for group in groups}
    for state in states:
        if state.allocated and state.rule is not None:
            batches.setdefault((state.rule, state.group, state.scale.device), []).append(state)
    for (rule, group, _), batch in batches.items():
        if _reduces(rule, group) and (group in members or not after_backward_only):
            members.setdefault(group, []).extend(batch)

    with torch.no_grad():
        reduced = {group: _reduced_amaxes(batch, group) for group, batch in members.items()}
        for (rule, group, _), batch in batches.items():
            if _reduces(rule, group):
                if group in reduced:
                    _update_batch(batch, reduced[group], after_backward_only)
            elif not after_backward_only or any(state.backward_seen or state.replayed for state in batch):
                _update_batch(batch, None, after_backward_only)


def update_after_backward(states: Iterable[ScalingState], rule: DelayedRule | None, group: Any) -> None:
    """The automatic update at the start of a step under `rule`. Only a delayed rule can make it communicate."""
    update(states, True, [group] if rule is not None and _reduces(rule, group) else [])
