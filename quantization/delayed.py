"""The delayed-scaling state of one module. Forward and backward read `scale` and raise an amax, and nothing more."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from warnings import warn

import torch
from torch import Tensor

from te_norms.quantization.scheme import DelayedRule
from te_norms.quantization.slots import GemmSlots, Slot, by_gemm, forward_slot_count, slot_count
from te_norms.runtime.device import capturing
from te_norms.runtime.internals import dispatch_mode_count, dispatch_modes_disabled, mark_static_address
from te_norms.runtime.layouts import describe
from te_norms.runtime.ops import effect

LIVE_STATES: "weakref.WeakValueDictionary[int, ScalingState]" = weakref.WeakValueDictionary()  # allocated ones
_BY_ADDRESS: "weakref.WeakValueDictionary[int, ScalingState]" = weakref.WeakValueDictionary()
BATCHES: dict[Any, Any] = {}  # the updates' grouping of the states; emptied when one is added, moved or re-bound
Slots = tuple[GemmSlots, ...]
_last_position = -1
_TENSORS = ("scale", "forward_amax", "backward_amax", "history")


def _slots(scale: Tensor, amaxes: Sequence[Any]) -> Slots:
    return by_gemm([Slot(scale[i : i + 1], amax) for i, amax in enumerate(amaxes)])


@functools.cache
def _all_maybe_unset(slots: int) -> tuple[GemmSlots, ...]:
    return by_gemm((True,) * slots)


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
            state.graphed = True  # as under a CUDA graph, its backward will not set `backward_seen`
            return _slots(self.scale, state.slot_amaxes)
        amaxes: list[Any] = [self.scale.new_zeros(1) for _ in range(count)]
        for slot, amax in enumerate(amaxes):
            amax.raise_to = functools.partial(raise_amax, self.handle, slot)
        return _slots(self.scale, amaxes)


@effect("(Tensor scale, int slot, Tensor seen) -> ()")
def raise_amax(scale: Tensor, slot: int, seen: Tensor) -> None:
    state = state_with(scale)
    amax = state.slot_amaxes[slot]
    torch.maximum(amax, seen, out=amax)
    state.backward_seen |= slot >= forward_slot_count(state.gemms)


def state_with(scale: Tensor) -> "ScalingState":
    state = _BY_ADDRESS.get(scale.data_ptr())
    if state is None or state.scale.data_ptr() != scale.data_ptr():
        raise RuntimeError("this graph holds a copy of a module's delayed-scaling state: trace the module again")
    return state


def position_count() -> int:
    return _last_position + 1


@contextlib.contextmanager
def positions_given_back() -> Iterator[None]:
    """For throwaway modules that one rank alone may build, which would shift that rank's later positions."""
    global _last_position
    last = _last_position
    try:
        yield
    finally:
        for state in [state for state in LIVE_STATES.values() if state.position > last]:
            state.release()
        _last_position = last


class ScalingState:
    """Each tensor is in the order of `slots.py`. A scale of 0 has no history yet.

    These are not buffers, which `module.bfloat16()` would round, `to_empty` wipe and DDP overwrite.
    """

    scale: Tensor
    forward_amax: Tensor
    backward_amax: Tensor
    history: Tensor  # (slots, length), oldest first
    row: Tensor  # for the update kernel: the addresses of those four, the sizes of the two amaxes, the position

    def __init__(self, gemms: int) -> None:
        self.gemms = gemms
        self.rule: DelayedRule | None = None
        self.group: Any = None
        self.allocated = False
        self.in_use = False  # bound to the delayed recipe, run under it, or loaded
        self.backward_seen = False
        self.graphed = False  # runs in a CUDA graph, where backward sets no Python flag
        self._register()

    def _register(self) -> None:
        global _last_position
        # Ranks that build the same modules agree on positions, whichever of those modules they run.
        self.position = _last_position = _last_position + 1

    def __del__(self, forget: Any = BATCHES.clear) -> None:  # bound early, as globals may be gone at exit
        forget()

    def __getstate__(self) -> dict[str, Any]:
        values = (self.scale, self.pending(), self.history) if self.allocated else None
        return {"gemms": self.gemms, "rule": self.rule, "in_use": self.in_use, "values": values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        ScalingState.__init__(self, state["gemms"])
        self.rule, self.in_use = state["rule"], state["in_use"]
        if state["values"] is not None:
            scale, pending, history = state["values"]
            self.install(scale, pending, history, scale.device)

    def pending(self) -> Tensor:
        return torch.cat((self.forward_amax, self.backward_amax))

    def install(self, scale: Tensor, pending: Tensor, history: Tensor, device: torch.device) -> None:
        """Takes copies of these values; in place if it can, since a captured graph holds the addresses."""
        if capturing(device):
            raise RuntimeError("delayed scaling cannot set up its state in a CUDA graph: warm it up before the capture")
        kept = self.allocated and self.scale.device == device
        with torch.inference_mode(False), torch.no_grad(), dispatch_modes_disabled():
            for name, value in zip(
                _TENSORS, (scale, *pending.split(forward_slot_count(self.gemms)), history), strict=True
            ):
                if not kept or getattr(self, name).shape != value.shape:
                    setattr(self, name, torch.empty(value.shape, dtype=torch.float32, device=device))
                getattr(self, name).copy_(value)
            sizes = len(self.forward_amax), len(self.backward_amax)
            row = [*(getattr(self, name).data_ptr() for name in _TENSORS), *sizes, self.position]
            self.row = self.row if kept else torch.empty(len(row), dtype=torch.int64, device=device)
            self.row.copy_(torch.tensor(row, device="cpu", pin_memory=device.type == "cuda"), non_blocking=True)
            self.slot_amaxes = [*self.forward_amax.split(1), *self.backward_amax.split(1)]
            # Described once, since a replay would otherwise ask a dozen tensors for their layouts on every call.
            self.recording_slots = describe(_slots(self.scale, self.slot_amaxes))
            self.reading_slots = describe(_slots(self.scale, [None] * len(self.slot_amaxes)))
        mark_static_address(self.scale)  # "reduce-overhead" copies any other input
        LIVE_STATES[self.position] = _BY_ADDRESS[self.scale.data_ptr()] = self
        self.allocated = True
        # Makes the next update run, which loads its kernel before any capture. It skips slots that saw nothing.
        self.backward_seen = True
        BATCHES.clear()
        # The scales that may still be 0, as far as the host knows. Casts check those on the device.
        self.maybe_unset = _all_maybe_unset(slot_count(self.gemms))

    def slots(self, record: bool) -> Slots:
        """With `record`, each has its amax to raise."""
        return (self.recording_slots if record else self.reading_slots).nest

    def reset(self, history_len: int, device: torch.device) -> None:
        with dispatch_modes_disabled():
            zeros = torch.zeros(slot_count(self.gemms), history_len, dtype=torch.float32, device=device)
            self.install(zeros[:, 0], zeros[:, 0], zeros, device)

    def release(self) -> None:
        self.allocated = self.in_use = self.backward_seen = False
        self.rule = None
        LIVE_STATES.pop(self.position, None)
        BATCHES.clear()

    def move(self, device: torch.device) -> None:
        if self.allocated and device.type != "meta" and self.scale.device != device:
            self.install(self.scale, self.pending(), self.history, device)

    def follow(self, rule: DelayedRule, group: Any) -> None:
        self.rule, self.group = rule, group
        BATCHES.clear()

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
                self.install(self.scale * (not reformatted), self.pending(), history, self.scale.device)
        self.follow(rule, self.group)
        self.move(device)

    def use(self, rule: DelayedRule, group: Any, device: torch.device) -> None:
        """Called by each forward under `rule`."""
        if self.rule != rule or self.scale.device != device:
            self.adopt(rule, device)
        if self.group is not group:
            self.follow(rule, group)
        self.in_use = True
        if capturing(device):
            self.graphed = True


Scaling = ScalingState | TracedScaling
