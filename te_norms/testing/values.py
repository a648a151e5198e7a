"""Hostile tensors, each described by a few numbers, so that a failing one shrinks fast and prints in one line."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_BITS = {2: torch.int16, 4: torch.int32}


class _Dice:
    def __init__(self, rows: int, cols: int, dtype: torch.dtype, seed: int) -> None:
        self.rows, self.cols, self.dtype = rows, cols, dtype
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self) -> Tensor:
        return torch.randn(self.rows, self.cols, generator=self.generator, device="cpu", dtype=torch.float32)

    def integers(self, low: int, high: int, rows: int = 0, cols: int = 0) -> Tensor:
        return torch.randint(low, high, (rows or self.rows, cols or self.cols), generator=self.generator, device="cpu")

    def nudged(self, values: Tensor) -> Tensor:
        """Each of the positive `values`, or one of its two neighbours in the tensor's dtype."""
        bits = values.to(self.dtype).view(_BITS[self.dtype.itemsize])
        return (bits + self.integers(-1, 2, *values.shape).to(bits.dtype)).view(self.dtype).float()

    def diagonals(self) -> Tensor:
        """Marks one element in each run of 32, along the rows and along the columns."""
        return (torch.arange(self.rows, device="cpu")[:, None] + torch.arange(self.cols, device="cpu")) % 32 == 0


def _ties(dice: _Dice) -> Tensor:
    """Midpoints between FP8 values, under an amax that makes the scale a power of two."""
    midpoints = dice.nudged(dice.integers(1, 32) * 2.0 ** dice.integers(-13, 4))
    return torch.where(dice.diagonals(), 448.0, midpoints * dice.normal().sign())


def _boundaries(dice: _Dice) -> Tensor:
    """Block maxima at, just under and just over the points where a power-of-two scale steps."""
    steps = torch.tensor([448.0, 240.0, 256.0], device="cpu")[dice.integers(0, 3, cols=1)]
    peaks = dice.nudged(steps * 2.0 ** dice.integers(-8, 4, cols=1))
    return peaks * torch.where(dice.diagonals(), -1.0, dice.normal().tanh())


def _uneven_blocks(dice: _Dice) -> Tensor:
    exponents = dice.integers(-12, 6, cols=dice.cols // 32 + 1).repeat_interleave(32, 1)[:, : dice.cols]
    return dice.normal() * 2.0**exponents * (exponents > -11)


def _any_bits(dice: _Dice) -> Tensor:
    half = 2 ** (8 * dice.dtype.itemsize - 1)
    return dice.integers(-half, half).to(_BITS[dice.dtype.itemsize]).view(dice.dtype).float().nan_to_num(0, 0, 0)


KINDS: dict[str, Callable[[_Dice], Tensor]] = {
    "normal": _Dice.normal,
    "outliers": lambda dice: dice.normal() * torch.where(dice.integers(0, 100) == 0, 1000.0, 1.0),
    "uneven_blocks": _uneven_blocks,
    "ties": _ties,
    "boundaries": _boundaries,
    "large_mean": lambda dice: dice.normal() + 10.0 ** dice.integers(1, 4, cols=1),
    "constant_rows": lambda dice: dice.normal()[:, :1].expand(dice.rows, dice.cols),
    "zeros": lambda dice: dice.normal() * 0,
    "subnormal": lambda dice: dice.normal() * torch.finfo(dice.dtype).tiny,
    "any_bits": _any_bits,
}


class Sample(NamedTuple):
    """Values of one of the `KINDS`, times `2 ** exponent`, clamped to `limit`, with some elements then replaced."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    kind: str = "normal"
    seed: int = 0
    exponent: int = 0
    limit: float | None = None
    planted: tuple[tuple[int, float], ...] = ()  # (flat index, value)

    def values(self) -> Tensor:
        """The tensor, contiguous and on the CPU."""
        dice = _Dice(torch.Size(self.shape[:-1]).numel(), self.shape[-1], self.dtype, self.seed)
        limit = min(self.limit or torch.inf, torch.finfo(self.dtype).max)
        flat = (KINDS[self.kind](dice).double() * 2.0**self.exponent).clamp(-limit, limit).flatten()
        for index, value in self.planted:
            flat[index] = value
        return flat.to(self.dtype).view(self.shape)
