"""The slots of delayed scaling, one for each tensor that a module casts, and their order.

Every tensor of scales or amaxes has each GEMM's input and weight, and then each GEMM's output gradient. So the slots
that forward fills come first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Slot(NamedTuple):
    """The scale that a cast reads, and the amax that it raises."""

    scale: Tensor | None = None
    amax: Tensor | None = None


class GemmSlots(NamedTuple):
    """A `Slot`, or any other fact about it, for each tensor of one GEMM."""

    input: Any = Slot()
    weight: Any = Slot()
    gradient: Any = Slot()


def slot_count(gemms: int) -> int:
    return 3 * gemms


def forward_slot_count(gemms: int) -> int:
    return 2 * gemms


def by_gemm(values: Sequence[Any]) -> tuple[GemmSlots, ...]:
    """Names `values`, which has one for each slot."""
    split = forward_slot_count(len(values) // slot_count(1))
    return tuple(map(GemmSlots, values[0:split:2], values[1:split:2], values[split:]))


def in_slot_order(gemms: Sequence[GemmSlots]) -> list[Any]:
    """The inverse of `by_gemm`."""
    return [value for gemm in gemms for value in (gemm.input, gemm.weight)] + [gemm.gradient for gemm in gemms]
