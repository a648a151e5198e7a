"""How a layer's adapters lie side by side.

Adapter `i` adds `gain * dropout(x) @ down.T @ up.T` to some columns of the layer's result. Its first product takes its
own *slot* of columns in one thin matrix, so that the layer's GEMM can add all the second products at once.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from te_norms.runtime.options import encodable
from te_norms.runtime.shapes import RANK_PADDING, round_up

# Dropout hashes each element's position, so backward finds the forward's mask again without saving it.
MULTIPLIERS, COLUMN_STEP, DRAW_BITS = (0x21F0AAAD, 0x735A2D97), 0x61C88647, 24


@encodable
class Placement(NamedTuple):
    scaling: float
    first_row: int = 0  # of the layer's weight, from which `up` applies
    dropout: float = 0.0

    @property
    def gain(self) -> float:
        return self.scaling / (1 - self.dropout) if self.dropout < 1 else 0.0

    @property
    def threshold(self) -> int:
        """A draw below it drops its element."""
        return round(self.dropout * 2**DRAW_BITS)


@encodable
class Wanted(NamedTuple):
    """The gradients of one adapter, by their dtypes."""

    number: int
    place: Placement
    down: torch.dtype | None
    up: torch.dtype | None


class Pair(NamedTuple):
    """An adapter's factors, or their gradients, or the dtypes of those. For experts, both are stacks."""

    down: Any = None  # (rank, inputs)
    up: Any = None  # (outputs, rank)


class LowRank(NamedTuple):
    """`left @ right.T`, for a GEMM to add."""

    left: Any
    right: Any


def slots(ranks: Sequence[int]) -> list[int]:
    """The first column of each slot, and then the width of all."""
    return [0, *itertools.accumulate([round_up(rank, RANK_PADDING) for rank in ranks])]
