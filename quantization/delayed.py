"""The delayed-scaling state of one module. Forward and backward read `scale` and raise an amax, and nothing more."""

import itertools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_norms.quantization.scheme import DelayedRule

_serials = itertools.count()
_positions = itertools.count()
LIVE_STATES: "weakref.WeakValueDictionary[int, ScalingState]" = weakref.WeakValueDictionary()
_last_position = -1


class Slot(NamedTuple):
    """What the cast of one tensor reads and raises."""

    scale: Tensor | None = None
    amax: Tensor | None = None


class GemmSlots(NamedTuple):
    input: Slot = Slot()
    weight: Slot = Slot()
    gradient: Slot = Slot()


def slots_of(scale: Tensor, forward_amax: Tensor, backward_amax: Tensor, record: bool) -> tuple[GemmSlots, ...]:
    gemms = backward_amax.shape[0]

    def slot(index: int) -> Slot:
        source, at = (forward_amax, index) if index < 2 * gemms else (backward_amax, index - 2 * gemms)
        return Slot(scale[index : index + 1], source[at : at + 1] if record else None)

    return tuple(GemmSlots(slot(2 * i), slot(2 * i + 1), slot(2 * gemms + i)) for i in range(gemms))


def position_count() -> int:
    return _last_position + 1


class ScalingState:
    """Slots run: each GEMM's input and weight, then each GEMM's output gradient. A scale of 0 has no history yet.

    These are not buffers, which `module.bfloat16()` would round, `to_empty` wipe and DDP overwrite. The two directions
    have separate amax tensors because a compiled forward and its backward each write one.
    """

    scale: Tensor
    forward_amax: Tensor
    backward_amax: Tensor
    history: Tensor  # (slots, length), oldest first

    def __init__(self, gemms: int) -> None:
        self.gemms = gemms
        self.rule: DelayedRule | None = None
        self.group: Any = None
        self.allocated = False
        self.in_use = False  # bound to the delayed recipe, run under it, or loaded
        self.backward_seen = False
        self.replayed = False  # runs in a graph, where backward sets no Python flag
        self._register()

    def _register(self) -> None:
        global _last_position
        # Ranks that build the same modules agree on positions, whichever of those modules they run.
        self.position = _last_position = next(_positions)
        LIVE_STATES[self.position] = self

    def __getstate__(self) -> dict[str, Any]:
        derived = ("recording_slots", "reading_slots", "position", "group")
        return {name: value for name, value in self.__dict__.items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, group=None, replayed=False)
        self._register()
        if self.allocated:
            self.install(self.scale, self.pending(), self.history, self.scale.device)

    def pending(self) -> Tensor:
        return torch.cat((self.forward_amax, self.backward_amax))

    def install(self, scale: Tensor, pending: Tensor, history: Tensor, device: torch.device) -> None:
        """Takes copies of these values; in place if it can, since a captured graph holds the addresses."""
        values = (scale, pending[: 2 * self.gemms], pending[2 * self.gemms :], history)
        names = ("scale", "forward_amax", "backward_amax", "history")
        in_place = self.allocated and self.scale.device == device and self.history.shape == history.shape
        with torch.inference_mode(False), torch.no_grad(), torch.utils._python_dispatch._disable_current_modes():
            for name, value in zip(names, values, strict=True):
                if not in_place:
                    setattr(self, name, torch.empty(value.shape, dtype=torch.float32, device=device))
                getattr(self, name).copy_(value)
            self.recording_slots = slots_of(self.scale, self.forward_amax, self.backward_amax, True)
            self.reading_slots = slots_of(self.scale, self.forward_amax, self.backward_amax, False)
        self.allocated = True
        self.serial = next(_serials)
        # What the host knows. A slot that may be unset is checked on the device, so results never depend on this.
        self.maybe_unset = (True,) * (3 * self.gemms)

    def reset(self, history_len: int, device: torch.device) -> None:
        with torch.utils._python_dispatch._disable_current_modes():
            zeros = torch.zeros(3 * self.gemms, history_len, dtype=torch.float32, device=device)
            self.install(zeros[:, 0], zeros[:, 0], zeros, device)

    def release(self) -> None:
        self.allocated = self.in_use = self.backward_seen = False
        self.rule = None

    def move(self, device: torch.device) -> None:
        if self.allocated and device.type != "meta" and self.scale.device != device:
            self.install(self.scale, self.pending(), self.history, device)

    def adopt(self, rule: DelayedRule, device: torch.device) -> None:
        """Readies the state for `rule`, keeping the newest history."""
        if not self.allocated:
            self.reset(rule.history_len, torch.device("cpu") if device.type == "meta" else device)
        elif self.rule != rule:
            surplus = self.history.shape[1] - rule.history_len
            reformatted = self.rule is not None and self.rule.backward_format != rule.backward_format
            if surplus or reformatted:
                history = torch.nn.functional.pad(self.history, (-surplus, 0))
                self.install(self.scale * (not reformatted), self.pending(), history, self.scale.device)
        self.rule = rule
        self.move(device)
