"""The delayed-scaling state of one module. Forward and backward read `scale` and raise an amax, and nothing more."""

import contextlib
import functools
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from warnings import warn

import torch
from torch import Tensor

from te_norms.quantization.positions import SIGNATURES, positions_restored, take_position
from te_norms.quantization.recall import checkpoint_hook, in_backward
from te_norms.quantization.reference import STEP_WITHOUT_GRADIENT
from te_norms.quantization.scheme import DelayedRule
from te_norms.quantization.slots import GemmSlots, Slot, by_gemm, forward_slot_count, slot_count
from te_norms.runtime.device import capturing
from te_norms.runtime.internals import dispatch_mode_count, dispatch_modes_disabled, mark_static_address
from te_norms.runtime.layouts import Described, describe
from te_norms.runtime.ops import effect

LIVE_STATES: "weakref.WeakValueDictionary[int, ScalingState]" = weakref.WeakValueDictionary()  # allocated ones
_BY_ADDRESS: "weakref.WeakValueDictionary[int, ScalingState]" = weakref.WeakValueDictionary()
LINEUPS: dict[Any, Any] = {}  # the updates' grouping of the states; emptied when one is added, moved or re-bound
Slots = tuple[GemmSlots, ...]
_TENSORS = ("scale", "forward_amax", "backward_amax", "history")


def _slots(scale: Tensor, amaxes: Sequence[Any]) -> Slots:
    return by_gemm([Slot(scale[i : i + 1], amax) for i, amax in enumerate(amaxes)])


@functools.cache
def _all_maybe_unset(slots: int) -> tuple[GemmSlots, ...]:
    return by_gemm((True,) * slots)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Outside any dispatch mode: selective checkpointing expects a recompute to repeat the ops of its forward."""
    with torch.inference_mode(False), torch.no_grad(), dispatch_modes_disabled():
        yield


class EagerScaling(NamedTuple):
    """What one call reads of a `ScalingState`."""

    state: "ScalingState | None"
    maybe_unset: tuple[GemmSlots, ...]  # the slots whose casts must be ready to measure their tensors
    # Described once, since a replay would otherwise ask a dozen tensors for their layouts on every call.
    reading: Described
    recording: Described

    def slots(self, record: bool) -> Slots:
        """With `record`, each has its amax to raise."""
        return (self.recording if record else self.reading).nest


@functools.cache
def without_history(gemms: int, device: torch.device) -> EagerScaling:
    """Scales each tensor from its own amax, and records nothing."""
    count = slot_count(gemms)
    with unobserved():
        slots = describe(_slots(torch.zeros(count, dtype=torch.float32, device=device), [None] * count))
    return EagerScaling(None, _all_maybe_unset(count), slots, slots)


class TracedScaling(NamedTuple):
    """What stands for a `ScalingState` in a compiled graph."""

    scale: Tensor  # a copy of its scales
    handle: Tensor  # its own tensor of scales, whose address identifies it

    @property
    def maybe_unset(self) -> tuple[GemmSlots, ...]:
        return _all_maybe_unset(int(self.scale.shape[0]))

    def slots(self, record: bool) -> Slots:
        count = self.scale.shape[0]
        if not record:
            return _slots(self.scale, [None] * count)
        if not dispatch_mode_count():  # a backend that runs the graph as Python
            state = state_with(self.handle)
            state.graphed = True  # as under a CUDA graph, its backward will not call `note_gradient_amax`
            return _slots(self.scale, state.slot_amaxes)
        amaxes: list[Any] = [self.scale.new_zeros(1) for _ in range(count)]
        for slot, amax in enumerate(amaxes):
            amax.raise_to = functools.partial(raise_amax, self.handle, slot)
        return _slots(self.scale, amaxes)


Scaling = EagerScaling | TracedScaling


@effect("(Tensor scale, int slot, Tensor seen) -> ()")
def raise_amax(scale: Tensor, slot: int, seen: Tensor) -> None:
    state = state_with(scale)
    amax = state.slot_amaxes[slot]
    torch.maximum(amax, seen.detach(), out=amax)
    if slot >= forward_slot_count(state.gemms):
        state.note_gradient_amax()


def state_with(scale: Tensor) -> "ScalingState":
    state = _BY_ADDRESS.get(scale.data_ptr())
    if state is None or state.scale.data_ptr() != scale.data_ptr():
        raise RuntimeError("this graph holds a copy of a module's delayed-scaling state: trace the module again")
    return state


@contextlib.contextmanager
def positions_given_back() -> Iterator[None]:
    """For throwaway modules that one rank alone may make, which would shift that rank's later positions."""
    freed: set[int] = set()
    try:
        with positions_restored() as freed:
            yield
    finally:
        for state in [state for state in LIVE_STATES.values() if state.position in freed]:
            state.release()


class ScalingState:
    """Each tensor is in the order of `slots.py`. A scale of 0 has no history yet.

    These are not buffers, which `module.bfloat16()` would round, `to_empty` wipe and DDP overwrite.
    """

    scale: Tensor
    forward_amax: Tensor
    backward_amax: Tensor
    history: Tensor  # (slots, length), oldest first
    row: Tensor  # for the update kernel: the addresses of those four, and the sizes of the two amaxes
    slot_amaxes: list[Tensor]
    maybe_unset: tuple[GemmSlots, ...]  # the scales that may still be 0, as far as the host knows
    _negated: Tensor  # a cast checks that a negated scale still fits its tensor
    _plain_slots: tuple[Described, Described]
    _negated_slots: tuple[Described, Described]

    def __init__(self, gemms: int, is_copy: bool = False) -> None:
        self.gemms = gemms
        self.rule: DelayedRule | None = None
        self.group: Any = None
        self.allocated = False
        self.in_use = False  # bound to the delayed recipe, run under it, or loaded
        self.position, self.signature = take_position(is_copy), 1
        self.is_calibrated: Callable[[], bool] | None = None  # whether a calibration still holds
        self.calibration_is_pending = False  # its amaxes are not yet scales
        self.is_untrained_copy = is_copy

        # What the host knows of the steps, by which `cohort.py` times the updates.
        self.bound_cohort: Any = None  # that of the model whose recipe is bound
        self.last_cohort: Any = None  # the one that its last training forward ran in
        self.last_start = -1  # that cohort's count of updates then
        self.awaiting_since: object = None  # the optimizer step before that forward, until a backward follows
        self.has_trained = False
        self.may_be_due = False  # an update may find something to do
        self.restored = False  # loaded or copied since its last update
        self.graphed = False  # runs in a CUDA graph, where backward sets no Python flag

    def sign(self, shapes: Any) -> None:
        """Lets ranks check that a position holds the same kind of module on each."""
        self.signature = SIGNATURES[self.position] = zlib.crc32(repr(shapes).encode()) >> 3 | 1
        LINEUPS.clear()

    def __del__(self, forget: Any = LINEUPS.clear) -> None:  # bound early, as globals may be gone at exit
        forget()

    def __getstate__(self) -> dict[str, Any]:
        values = (self.scale, self.pending(), self.history) if self.allocated else None
        return {"gemms": self.gemms, "rule": self.rule, "in_use": self.in_use, "values": values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ScalingState.__init__(self, state["gemms"], is_copy=True)
        self.rule, self.in_use = state["rule"], state["in_use"]
        if state["values"] is not None:
            scale, pending, history = state["values"]
            self.install(scale, pending, history, scale.device)

    def pending(self) -> Tensor:
        return torch.cat((self.forward_amax, self.backward_amax))

    def install(self, scale: Tensor, pending: Tensor, history: Tensor, device: torch.device) -> None:
        """Takes copies of saved values."""
        self._place(scale, pending, history, device)
        self.restored, self.is_calibrated = True, None

    def _place(self, scale: Tensor, pending: Tensor, history: Tensor, device: torch.device, **new: Any) -> None:
        """Writes in place if it can, since a captured graph holds the addresses. `new` has other attributes to set."""
        if capturing(device):
            raise RuntimeError("delayed scaling cannot set up its state in a CUDA graph: warm it up before the capture")
        kept = vars(self) if self.allocated and self.scale.device == device else {}
        values = (scale, *pending.split(forward_slot_count(self.gemms)), history, scale)
        with unobserved():
            for name, value in zip((*_TENSORS, "_negated"), values, strict=True):
                fits = name in kept and kept[name].shape == value.shape
                new[name] = kept[name] if fits else torch.empty(value.shape, dtype=torch.float32, device=device)
            row = [*(new[name].data_ptr() for name in _TENSORS), len(new["forward_amax"]), len(new["backward_amax"])]
            on_host = torch.tensor(row, device="cpu", pin_memory=device.type == "cuda")
            same_row = kept and new["history"] is self.history
            new["row"] = self.row if same_row else on_host.to(device, non_blocking=True)
            amaxes = new["slot_amaxes"] = [*new["forward_amax"].split(1), *new["backward_amax"].split(1)]
            for name, scales in (("_plain_slots", new["scale"]), ("_negated_slots", new["_negated"])):
                new[name] = describe(_slots(scales, [None] * len(amaxes))), describe(_slots(scales, amaxes))
            self.maybe_unset = _all_maybe_unset(len(amaxes))
            for name, value in zip(_TENSORS, values, strict=False):
                new[name].copy_(value)
        mark_static_address(new["scale"])  # "reduce-overhead" copies any other input
        LIVE_STATES[self.position] = _BY_ADDRESS[new["scale"].data_ptr()] = self
        LINEUPS.clear()
        # All at once, so that an interrupt or a failed allocation leaves no half of a state. Being due makes the next
        # update run, which loads its kernel before any capture. It skips slots that saw nothing.
        vars(self).update(new, allocated=True, may_be_due=True)

    def for_call(self, checked: bool) -> EagerScaling:
        """With `checked`, each cast measures its tensor, and replaces a scale that no longer fits it."""
        if not checked:
            return EagerScaling(self, self.maybe_unset, *self._plain_slots)
        with unobserved() if dispatch_mode_count() else contextlib.nullcontext():
            torch.neg(self.scale, out=self._negated)
        return EagerScaling(self, _all_maybe_unset(slot_count(self.gemms)), *self._negated_slots)

    def note_gradient_amax(self) -> None:
        """Called by a backward, and by the forward of a frozen module, which no backward will reach."""
        self.may_be_due, self.awaiting_since = True, None
        if self.last_cohort is None:
            return
        if in_backward():
            self.has_trained = self.last_cohort.saw_backward = True
            if self.bound_cohort is not None:  # the next forward may lack this one's `autocast`
                self.bound_cohort.saw_backward = True
        elif checkpoint_hook() and not self.graphed:
            self.last_cohort.awaiting_recompute.add(self)

    def end_step_without_gradient(self) -> None:
        with unobserved():
            self.backward_amax.clamp_(min=STEP_WITHOUT_GRADIENT)
        self.may_be_due = True

    def reopen_step(self) -> None:
        with unobserved():
            self.backward_amax.masked_fill_(self.backward_amax == STEP_WITHOUT_GRADIENT, 0)

    def reset(self, history_len: int, device: torch.device) -> None:
        with dispatch_modes_disabled():
            zeros = torch.zeros(slot_count(self.gemms), history_len, dtype=torch.float32, device=device)
            self._place(zeros[:, 0], zeros[:, 0], zeros, device)

    def release(self) -> None:
        self.allocated = self.in_use = self.may_be_due = self.has_trained = False
        self.rule = self.is_calibrated = self.awaiting_since = None
        LIVE_STATES.pop(self.position, None)
        LINEUPS.clear()

    def move(self, device: torch.device) -> None:
        if self.allocated and device.type != "meta" and self.scale.device != device:
            self._place(self.scale, self.pending(), self.history, device)

    def follow(self, rule: DelayedRule, group: Any) -> None:
        LINEUPS.clear()
        self.rule, self.group = rule, group

    def adopt(self, rule: DelayedRule, device: torch.device) -> None:
        """Readies the state for `rule`, keeping the newest history."""
        if not self.allocated:
            self.reset(rule.history_len, torch.device("cpu") if device.type == "meta" else device)
        elif self.rule != rule:
            surplus = self.history.shape[1] - rule.history_len
            reformatted = self.rule is not None and self.rule.backward_format != rule.backward_format
            if surplus > 0 and self.rule is None:
                length = rule.history_len
                warn(f"a loaded history of {length + surplus} steps is cut to amax_history_len={length}", stacklevel=2)
            if surplus or reformatted:
                history = torch.nn.functional.pad(self.history, (-surplus, 0))
                self._place(self.scale * (not reformatted), self.pending(), history, self.scale.device, rule=rule)
        self.follow(rule, self.group)
        self.move(device)

    def use(self, rule: DelayedRule, group: Any, device: torch.device) -> None:
        """Called by each forward under `rule`."""
        if not self.allocated or self.rule != rule or self.scale.device != device:
            self.adopt(rule, device)
        if self.group is not group:
            self.follow(rule, group)
        self.in_use = True
        if capturing(device):
            self.graphed = True
