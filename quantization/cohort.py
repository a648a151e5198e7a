"""When delayed scales move: as the first training forward after a backward starts, however its modules are reached.

`autocast`, or the call of a model with a bound recipe, starts the step on every rank, even one that then skips all the
modules. Where neither has, the first module to run does.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from te_norms.quantization.delayed import LINEUPS, ScalingState
from te_norms.quantization.delayed_update import update_after_backward
from te_norms.quantization.positions import end_of_built
from te_norms.quantization.recall import in_backward
from te_norms.quantization.reduction import reduces
from te_norms.quantization.scheme import DelayedRule
from te_norms.runtime.changes import last_optimizer_step
from te_norms.runtime.device import capturing


class Purpose(NamedTuple):
    """What a module's call is for."""

    bound: bool  # no `autocast` gave its recipe
    trains: bool  # a backward may follow, and scales may move
    evaluates: bool  # its module is not learning, so its history may be of other weights and other inputs
    eval_mode: bool
    runs: bool  # the module itself; otherwise another op is casting its input for it
    traced: bool


class Cohort:
    """The states that one update serves: those of a bound model, or with `None` all in the process."""

    def __init__(self, states: Sequence[ScalingState] | None) -> None:
        self.states = None if states is None else list(states)
        self.saw_backward = states is not None  # a new model may hold the pending amaxes of a loaded one
        self.starts = 0
        self.optimizer_step = last_optimizer_step()
        self.start_was_captured = False
        self.awaiting_recompute: weakref.WeakSet[ScalingState] = weakref.WeakSet()  # frozen ones, inside a checkpoint
        for state in states or ():
            leave_cohort(state)
            state.bound_cohort = self

    def start_step(self, rule: DelayedRule, group: Any, in_graph: bool = False) -> None:
        if self.awaiting_recompute:
            if self.saw_backward or self.optimizer_step is not last_optimizer_step():
                self.awaiting_recompute.clear()
            for state in self.awaiting_recompute:  # a second forward of the same step
                state.reopen_step()
        self.start_was_captured = update_after_backward(self.states, rule, group, in_graph)
        self.saw_backward, self.optimizer_step, self.starts = False, last_optimizer_step(), self.starts + 1


def leave_cohort(state: ScalingState) -> None:
    cohort, state.bound_cohort, state.last_cohort = state.bound_cohort, None, None
    if cohort is not None:
        cohort.states.remove(state)


@functools.lru_cache(maxsize=64)
def whole_process(_group: Any, _reduce_amax: bool) -> Cohort:
    """A start reduces over one group, and the states of any other wait for their own."""
    return Cohort(None)


def _is_overdue(state: ScalingState, cohort: Cohort, rule: DelayedRule, group: Any, purpose: Purpose) -> bool:
    bound, traced = purpose.bound, purpose.traced
    # A CUDA graph's backward tells the host nothing, so there any second forward since the start counts.
    saw_backward = cohort.saw_backward or (state.graphed and state.last_start == cohort.starts)
    stepped = cohort.optimizer_step is not last_optimizer_step()
    # A graph must hold an update of its own, unless an `autocast` is entered around each of its runs.
    lacks_update = state.graphed and not cohort.start_was_captured and (bound or not traced)
    lacks_update = lacks_update and capturing(state.scale.device)
    if not (saw_backward or stepped or lacks_update or state.restored):
        return False
    if not reduces(rule, group):
        return True
    # Only what all ranks share may start an all-reduce. Inside one `autocast` they may run different numbers of
    # microbatches, and the compiler may capture at different steps on each.
    return (saw_backward and (bound or stepped)) or (lacks_update and not traced)


def _join_step(state: ScalingState, rule: DelayedRule, group: Any, purpose: Purpose) -> None:
    cohort = (purpose.bound and state.bound_cohort) or whole_process(group, rule.reduce_amax)
    if cohort is not state.last_cohort:
        if state.position > end_of_built():
            LINEUPS.clear()  # a copy that begins to train may lengthen the message
        state.last_cohort, state.last_start = cohort, -1
    optimizer_step, awaited = last_optimizer_step(), state.awaiting_since
    if awaited is not None and awaited is not optimizer_step and not state.graphed:
        state.end_step_without_gradient()  # such as a teacher's, whose output is detached
    if _is_overdue(state, cohort, rule, group, purpose):
        cohort.start_step(rule, group, purpose.traced)
    if purpose.runs:
        state.last_start, state.awaiting_since = cohort.starts, optimizer_step
    state.restored, state.is_calibrated = False, None
    state.is_untrained_copy &= not (state.has_trained or state.graphed)


def begin_call(state: ScalingState, rule: DelayedRule, group: Any, device: torch.device, purpose: Purpose) -> bool:
    """Readies `state` for a forward under `rule`. Returns whether its casts must check that their scales still fit."""
    state.use(rule, group, device)
    if purpose.trains and not in_backward():  # a recompute must see the scales of its forward
        _join_step(state, rule, group, purpose)
    if state.is_calibrated is not None and not state.calibration_is_pending and state.is_calibrated():
        return False
    return purpose.evaluates or (purpose.eval_mode and state.is_untrained_copy)
