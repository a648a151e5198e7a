"""One all-reduce of the pending amaxes of many modules, which also checks that the ranks mean the same modules."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from te_norms.quantization.delayed import ScalingState
from te_norms.quantization.scheme import DelayedRule
from te_norms.quantization.slots import slot_count
from te_norms.runtime.device import capturing

MAX_SLOTS = slot_count(2)  # of one module
_ABOVE_SIGNATURES = 2**30


def reduces(rule: DelayedRule, group: Any) -> bool:
    return rule.reduce_amax and dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


class Reduction:
    """A message with `size` rows, one for each position. Its size does not depend on which modules a rank has run."""

    def __init__(self, signatures: Mapping[int, int], size: int) -> None:
        self._signatures, self._size = signatures, size
        self._checked: list[int] | None = None  # the trained positions that all ranks were found to agree on
        self._roll: Tensor | None = None

    def _roll_call(self, trained: list[int], device: torch.device) -> Tensor:
        """For each position: its signature, what that lacks of a bound, and whether the module has trained.

        The maxima of the first two add up to the bound only if every rank has the same signature there.
        """
        if self._roll is None or trained != self._checked:
            signatures = torch.tensor([self._signatures.get(at, 0) for at in range(self._size)], device="cpu")
            flags = torch.zeros_like(signatures)
            flags[trained] = 1
            roll = torch.cat((signatures, _ABOVE_SIGNATURES - signatures, flags)).int()
            self._roll = roll.pin_memory() if device.type == "cuda" else roll
        return self._roll.to(device, non_blocking=True)

    def _check(self, roll: Tensor) -> None:
        highest, lack_of_lowest, trained = roll.cpu().view(3, -1)
        if strangers := int(((highest + lack_of_lowest != _ABOVE_SIGNATURES) & (trained > 0)).sum()):
            raise RuntimeError(
                f"delayed scaling cannot match {strangers} te_norms modules across ranks, which have not all built or "
                "copied the same modules in the same order. Under `autocast` every module of the process counts; with "
                "`set_recipe` only those of the model do. Give pipeline stages their own amax_reduction_group"
            )

    def __call__(self, states: Mapping[int, ScalingState], group: Any) -> Tensor:
        """The (size, MAX_SLOTS) maximum over ranks, from this rank's `states` by their positions."""
        default = torch.device("cuda" if "nccl" in dist.get_backend(group) else "cpu")
        device = next((state.scale.device for state in states.values()), default)
        zeros = torch.zeros(self._size * MAX_SLOTS, dtype=torch.float32, device=device)
        pieces, filled = [], 0
        for position, state in sorted(states.items()):
            start = position * MAX_SLOTS
            pieces += [zeros[filled:start], state.forward_amax.to(device), state.backward_amax.to(device)]
            filled = start + slot_count(state.gemms)
        trained, captured = [position for position, state in states.items() if state.has_trained], capturing(device)
        roll = zeros[: 3 * self._size] if captured else self._roll_call(trained, device).view(torch.float32)

        # As integers a NaN wins from any rank; gloo's float maximum can lose it.
        message = torch.cat([*pieces, zeros[filled:], roll]).view(torch.int32)
        dist.all_reduce(message, dist.ReduceOp.MAX, group)
        if not captured and trained != self._checked:  # the host waits only when other modules have begun to train
            if trained:
                self._check(message[len(zeros) :])
            self._checked = trained
        return message[: len(zeros)].view(torch.float32).view(self._size, MAX_SLOTS)
