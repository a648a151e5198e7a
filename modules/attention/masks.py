"""Transformer Engine's mask types and windows, as a band around the diagonal."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

from te_norms.runtime.checks import check_choice
from te_norms.runtime.notices import warn_of_argument

MASK_TYPES = (
    "no_mask",
    "causal",
    "padding",
    "padding_causal",
    "causal_bottom_right",
    "padding_causal_bottom_right",
    "arbitrary",
)
UNLIMITED = -1


class Band(NamedTuple):
    """How far a query sees to either side of its place on the diagonal."""

    left: int
    right: int
    bottom_right: bool  # the diagonal ends at the last query and the last key, rather than begin at the first

    @property
    def is_whole(self) -> bool:
        return self.left == UNLIMITED and self.right == UNLIMITED

    @property
    def is_causal(self) -> bool:
        return self.left == UNLIMITED and self.right == 0

    @property
    def needs_equal_lengths(self) -> bool:
        """For FlashAttention, whose diagonal ends at the bottom right, and whose right side ends with the keys."""
        return not self.is_whole and not (self.bottom_right and self.right == 0)


def mask_type_named(name: str) -> str:
    if isinstance(name, str):
        name = name.replace(",", "_").replace("causal_padding", "padding_causal")
    check_choice("the mask type", name, MASK_TYPES)
    return name


def _window(mask_type: str, window_size: Sequence[Any] | None) -> tuple[int, int]:
    causal = "causal" in mask_type
    if window_size is None:
        return UNLIMITED, 0 if causal else UNLIMITED
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r}")
    left, right = window_size
    if not isinstance(left, Integral) or not isinstance(right, Integral) or min(left, right) < UNLIMITED:
        raise ValueError(f"each side of window_size must be an integer, 0 or more, or -1; got {window_size!r}")
    left, right = int(left), int(right)
    if causal and right != 0:
        warn_of_argument(f"the right side of window_size is taken to be 0, since the mask type is {mask_type!r}")
        return left, 0
    if not causal and left == UNLIMITED and right == 0:
        warn_of_argument(f"window_size=(-1, 0) is taken to be (-1, -1), since {mask_type!r} is not causal")
        return UNLIMITED, UNLIMITED
    return left, right


def band_of(mask_type: str, window_size: Sequence[int] | None, bottom_right_diagonal: bool | None) -> Band:
    bottom_right = bottom_right_diagonal is None or bool(bottom_right_diagonal)
    if "causal" in mask_type:
        bottom_right = mask_type.endswith("bottom_right")
        if bottom_right_diagonal is not None and bool(bottom_right_diagonal) != bottom_right:
            warn_of_argument(f"bottom_right_diagonal has no effect: the mask type {mask_type!r} places the diagonal")
    return Band(*_window(mask_type, window_size), bottom_right)


def check_softcap(softcap: float) -> None:
    if not 0 <= softcap < math.inf:
        raise ValueError(f"softcap must be finite and not negative, got {softcap}")


def check_probability(name: str, probability: float) -> None:
    if not 0 <= probability <= 1:
        raise ValueError(f"{name} must lie between 0 and 1, got {probability}")
