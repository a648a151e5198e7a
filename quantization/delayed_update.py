"""The only code that changes delayed scales: one all-reduce and one kernel for many modules, with no host sync."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from te_norms.quantization.delayed import ScalingState, capturing, position_count
from te_norms.quantization.formats import ENCODINGS, FNUZ_TWIN
from te_norms.quantization.reference import FLOAT32_MAX
from te_norms.quantization.scheme import DelayedRule
from te_norms.runtime.device import capabilities
from te_norms.runtime.ops import lazy_module
from te_norms.runtime.shapes import round_up

_kernel = lazy_module("te_norms.quantization.delayed_kernel")

# A smaller amax counts as nothing seen: its scale would saturate every ordinary step that follows.
SMALLEST_AMAX = 2.0**-100
MAX_SLOTS = 6  # of one module
_POSITIONS_PER_MESSAGE = 4096  # ranks send equal sizes even if one has built a few more modules
_captured: list[Tensor] = []  # a captured update goes on writing these, even after their modules are gone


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
    """The kernel's twin, for the CPU and for callables."""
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
        target.data.copy_(value)  # a compiled forward may have saved the target, so its version must not change


def _reduces(rule: DelayedRule, group: Any) -> bool:
    return rule.reduce_amax and dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


def _all_reduce_max(amax: Tensor, group: Any) -> Tensor:
    bits = amax.view(torch.int32)  # as integers a NaN wins from any rank; gloo's float maximum can lose it
    dist.all_reduce(bits, dist.ReduceOp.MAX, group)
    return bits.view(torch.float32)


class _HostScales:
    """A late copy of some states' scales, made without waiting. A scale never returns to 0, so late does no harm."""

    def __init__(self) -> None:
        self.updates = 0
        self.scales: Tensor | None = None

    def tell(self, states: Sequence[ScalingState]) -> None:
        self.updates += 1
        if self.updates & (self.updates - 1) == 0:  # ever more rarely: a frozen module's slots stay unset
            scales = torch.cat([state.scale for state in states])
            if self.scales is None:
                self.scales = torch.zeros(len(scales), dtype=scales.dtype, device="cpu", pin_memory=scales.is_cuda)
            self.scales.copy_(scales, non_blocking=True)
        assert self.scales is not None
        unset = iter([scale == 0 for scale in self.scales.tolist()])
        for state in states:
            state.maybe_unset = tuple(next(unset) for _ in state.maybe_unset)


@functools.lru_cache(maxsize=1024)
def _host_scales(_serials: tuple[int, ...]) -> _HostScales:
    return _HostScales()


def _learn_which_are_set(states: Sequence[ScalingState]) -> None:
    # A graph may outlive a reset of the scales, so it is captured with the checks left in.
    unsure = [state for state in states if any(state.maybe_unset) and not state.replayed]
    if unsure:
        _host_scales(tuple(state.serial for state in unsure)).tell(unsure)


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
    reduced = None if reduced is None else reduced.to(device)
    built_in = isinstance(rule.pick_amax, str) and rule.compute_scale is None
    if built_in and capabilities(device).kernels:
        limits = [_fp8_max(dtype, device) * 2.0**-rule.margin for dtype in (rule.forward_format, rule.backward_format)]
        _kernel().update(torch.stack([state.row for state in states]), reduced, rule, limits, after_backward_only)
    else:
        for state in states:
            pending = state.pending() if reduced is None else reduced[state.position, : 3 * state.gemms]
            update_in_torch(state, pending, after_backward_only)
    for state in states:
        state.backward_seen = False
    if capturing(states[0].scale):
        _captured.extend(t for s in states for t in (s.scale, s.forward_amax, s.backward_amax, s.history, s.row))
    else:
        _learn_which_are_set(states)


def _may_be_due(states: Sequence[ScalingState]) -> bool:
    return any(state.backward_seen or state.replayed for state in states) or capturing(states[0].scale)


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

    if not (batches or members):
        return
    # Outside any dispatch mode: selective checkpointing expects a recompute to repeat the ops of its forward.
    with torch.inference_mode(False), torch.no_grad(), _disable_current_modes():
        reduced = {group: _reduced_amaxes(batch, group) for group, batch in members.items()}
        for (rule, group, _), batch in batches.items():
            if _reduces(rule, group):
                if group in reduced:
                    _update_batch(batch, reduced[group], after_backward_only)
            elif not after_backward_only or _may_be_due(batch):
                _update_batch(batch, None, after_backward_only)


def update_after_backward(states: Sequence[ScalingState], rule: DelayedRule | None, group: Any) -> None:
    """The automatic update at the start of a step under `rule`. Only a delayed rule can make it communicate."""
    for state in states:
        # Loaded before its module had a recipe: the saved amaxes are due now, as they were in the run that saved them.
        if state.rule is None and rule is not None and state.allocated and state.history.shape[1] == rule.history_len:
            state.rule, state.group = rule, group
    update(states, True, [group] if rule is not None and _reduces(rule, group) else [])
