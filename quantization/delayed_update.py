"""The only code that changes delayed scales: one all-reduce and one kernel for many modules, with no host sync."""

import contextlib
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_norms.quantization.delayed import LINEUPS, LIVE_STATES, ScalingState, unobserved
from te_norms.quantization.formats import ENCODINGS, FNUZ_TWIN
from te_norms.quantization.positions import SIGNATURES, end_of_built
from te_norms.quantization.reduction import Reduction, reduces
from te_norms.quantization.reference import FLOAT32_MAX, SMALLEST_AMAX
from te_norms.quantization.scheme import DelayedRule
from te_norms.quantization.slots import by_gemm, forward_slot_count, slot_count
from te_norms.runtime.device import capabilities, capturing
from te_norms.runtime.ops import lazy_module
from te_norms.runtime.shapes import round_up

_kernel = lazy_module("te_norms.quantization.delayed_kernel")

# Messages are multiples of these many rows, so that their sizes match even if the ranks' counts of modules do not.
_MODEL_ROWS, _PROCESS_ROWS = 1024, 8192
_captured: list["_Batch"] = []


def _fp8_max(dtype: torch.dtype, device: torch.device) -> float:
    return ENCODINGS[FNUZ_TWIN[dtype] if capabilities(device).fnuz else dtype].max


def _one_for_each(name: str, result: Any, scale: Tensor) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != scale.shape:
        found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"{name} must return a tensor of shape {tuple(scale.shape)}, one for each slot, got {found}")
    return result


def _next_scales(rule: DelayedRule, fp8_max: float, scale: Tensor, history: Tensor) -> Tensor:
    """From a history whose last column is this step's amax."""
    if callable(rule.pick_amax):
        amax = _one_for_each("amax_compute_algo", rule.pick_amax(history.roll(1, 1).T.contiguous()), scale)
    else:
        amax = history.amax(1) if rule.pick_amax == "max" else history[:, -1]
    if rule.compute_scale is not None:
        fresh = rule.compute_scale(amax, torch.where(scale > 0, scale, 1.0), fp8_max)
        fresh = _one_for_each("scaling_factor_compute_algo", fresh, scale)
    else:
        fresh = (torch.full_like(amax, fp8_max * 2.0**-rule.margin) / amax).clamp_max(FLOAT32_MAX)
    return torch.where((amax > 0) & (fresh > 0) & fresh.isfinite(), fresh, scale)


def update_in_torch(state: ScalingState, pending: Tensor, after_backward_only: bool) -> None:
    """The kernel's twin, for the CPU and for callables."""
    rule, split, device = state.rule, forward_slot_count(state.gemms), pending.device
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


class _Batch:
    """States with one rule, group and device, and all that their update can work out ahead of the step."""

    def __init__(self, rule: DelayedRule, group: Any, by_position: dict[int, ScalingState]) -> None:
        states = list(by_position.values())
        self.rule, self.group, self.device = rule, group, states[0].scale.device
        self._positions = list(by_position)
        self._states = [weakref.ref(state) for state in states]
        # Held, so that the addresses in the table stay valid: a captured update outlives its modules.
        self._tensors = [(s.row, s.scale, s.forward_amax, s.backward_amax, s.history) for s in states]
        self._table: Tensor | None = None
        self._built_in = isinstance(rule.pick_amax, str) and rule.compute_scale is None
        formats = rule.forward_format, rule.backward_format
        self._limits = [_fp8_max(dtype, self.device) * 2.0 ** -float(rule.margin) for dtype in formats]
        self._unsure, self._updates = True, 0
        self._scales_on_host: Tensor | None = None

    def by_position(self) -> dict[int, ScalingState]:
        pairs = zip(self._positions, self._states, strict=True)
        return {position: state for position, ref in pairs if (state := ref()) is not None}

    def update(self, reduced: Tensor | None, after_backward_only: bool, in_graph: bool) -> None:
        """`reduced` has a row of amaxes for each position."""
        states, captured = [state for ref in self._states if (state := ref()) is not None], capturing(self.device)
        if after_backward_only and reduced is None and not captured:
            if not any([state.may_be_due or state.graphed for state in states]):
                return
        for state in states:  # first, so that a callable that raises fails this update and not every later one
            state.may_be_due = state.restored = False
        if self._built_in and capabilities(self.device).kernels:
            with unobserved() if reduced is not None else contextlib.nullcontext():
                own = None if reduced is None else torch.stack([reduced[position] for position in self._positions])
            _kernel().update(self._rows(captured or in_graph), own, self.rule, self._limits, after_backward_only)
        else:
            with unobserved():
                for position, state in self.by_position().items():
                    pending = state.pending() if reduced is None else reduced[position, : slot_count(state.gemms)]
                    update_in_torch(state, pending, after_backward_only)
        if captured:
            _captured.append(self)
        elif self._unsure and len(states) == len(self._states):
            self._learn_which_are_set(states)

    def _rows(self, in_graph: bool) -> Tensor:
        if self._table is not None:
            return self._table
        with unobserved():
            table = torch.stack([tensors[0] for tensors in self._tensors])
        self._table = None if in_graph else table  # memory taken in a CUDA graph's pool must not be kept
        return table

    def _learn_which_are_set(self, states: Sequence[ScalingState]) -> None:
        """Copies the scales to the host without waiting. A scale never returns to 0, so a late copy does no harm."""
        self._updates += 1
        if self._updates > 16 and self._updates % 64:  # rarely from then on: an unused module's slots stay unset
            return
        with unobserved():
            scales = torch.cat([state.scale for state in states])
            if self._scales_on_host is None:
                self._scales_on_host = torch.zeros_like(scales, device="cpu", pin_memory=scales.is_cuda)
            self._scales_on_host.copy_(scales, non_blocking=True)
            unset = iter([scale == 0 for scale in self._scales_on_host.tolist()])
        for state in states:
            found = by_gemm([next(unset) for _ in range(slot_count(state.gemms))])
            if not state.graphed:  # a graph may outlive a reset of the scales, so it keeps the checks
                state.maybe_unset = found
        self._unsure = any(any(map(any, state.maybe_unset)) and not state.graphed for state in states)


class _Lineup:
    """The batches of a model's states, or of all in the process, and their message."""

    def __init__(self, states: Sequence[ScalingState] | None, rule: DelayedRule | None, group: Any) -> None:
        if states is None:
            by_position = dict(LIVE_STATES)
            # Copies that never ran do not count: one rank alone may make one in every epoch.
            end = max([end_of_built(), *[at for at, state in by_position.items() if state.last_cohort is not None]])
            signatures, rows = dict(SIGNATURES), round_up(end + 1, _PROCESS_ROWS)
        else:
            by_position = dict(enumerate(states))
            signatures = {position: state.signature for position, state in by_position.items()}
            rows = round_up(len(states) + 1, _MODEL_ROWS)
        self.reduction_over = functools.cache(lambda _group: Reduction(signatures, rows))

        grouped: dict[tuple[DelayedRule, Any, torch.device], dict[int, ScalingState]] = {}
        self.waiting = set()  # the history lengths of states without a rule
        for position, state in by_position.items():
            if not state.allocated:
                continue
            # Loaded before its module had a recipe: the saved amaxes are due now, as in the run that saved them.
            if state.rule is None and rule is not None and state.history.shape[1] == rule.history_len:
                state.follow(rule, group)
            if state.rule is None:
                self.waiting.add(state.history.shape[1])
            elif position < rows or not reduces(state.rule, state.group):
                grouped.setdefault((state.rule, state.group, state.scale.device), {})[position] = state
        self.batches = [_Batch(*kind[:2], members) for kind, members in grouped.items()]

    def update(self, groups: Sequence[Any], after_backward_only: bool, in_graph: bool) -> None:
        """Reduces over each of `groups` even if this rank has nothing to update; a batch of any other group waits."""
        reduced = {}
        for group in groups:
            batches = [batch for batch in self.batches if batch.group is group and batch.rule.reduce_amax]
            members = {position: state for batch in batches for position, state in batch.by_position().items()}
            with unobserved():
                reduced[group] = self.reduction_over(group)(members, group)
        for batch in self.batches:
            if not reduces(batch.rule, batch.group):
                batch.update(None, after_backward_only, in_graph)
            elif batch.group in reduced:
                batch.update(reduced[batch.group].to(batch.device), after_backward_only, in_graph)


def _lineup_of(states: Sequence[ScalingState] | None, rule: DelayedRule | None, group: Any) -> _Lineup:
    key = None if states is None else tuple(map(id, states))
    found = LINEUPS.get(key)
    if found is None or (rule is not None and rule.history_len in found.waiting):
        found = LINEUPS[key] = _Lineup(states, rule, group)
    return found


def update_all(states: Sequence[ScalingState], in_graph: bool = False) -> None:
    """Folds the pending amaxes into the histories and scales, skipping slots that saw nothing."""
    lineup = _lineup_of(states, None, None)
    groups = dict.fromkeys(batch.group for batch in lineup.batches if reduces(batch.rule, batch.group))
    lineup.update(list(groups), False, in_graph)
    for state in states:
        state.calibration_is_pending = False


def update_after_backward(states: Sequence[ScalingState] | None, rule: DelayedRule, group: Any, in_graph: bool) -> bool:
    """The automatic update of `states`, or of all, as a step under `rule` starts.

    A module waits until a gradient has passed through it, so that its recompute sees the scales of its forward.
    Returns whether a CUDA graph has captured the update.
    """
    captures = len(_captured)
    groups = [group] if reduces(rule, group) else ()
    _lineup_of(states, rule, group).update(groups, True, in_graph)
    return len(_captured) > captures
