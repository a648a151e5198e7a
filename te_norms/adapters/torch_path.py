"""The PyTorch twins of the adapter kernels. Factors are rounded to the input's dtype, and sums are in fp32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_norms.adapters.types import COLUMN_STEP, DRAW_BITS, MULTIPLIERS, LowRank, Pair, Placement, Wanted, slots
from te_norms.runtime.internals import autocast_disabled
from te_norms.runtime.shapes import as_matrix

_WORD = 2**32 - 1


def _mixed(bits: Tensor) -> Tensor:
    for multiplier in MULTIPLIERS:
        bits = (bits & _WORD) ^ ((bits & _WORD) >> 16)
        bits = bits * multiplier & _WORD
    return bits


def dropped(values: Tensor, seed: Tensor | None, index: int, place: Placement) -> Tensor:
    """Without the factor that makes up for the zeros, which is in the `gain`."""
    if seed is None:
        return values
    row, col = (torch.arange(size, device=values.device) for size in values.shape)
    keys = _mixed(_mixed(seed.long() + index) + row)
    draws = _mixed(keys[:, None] + col * COLUMN_STEP) >> (32 - DRAW_BITS)
    return torch.where(draws >= place.threshold, values, 0)


def _product(a: Tensor, b: Tensor) -> Tensor:
    with autocast_disabled():
        return a.float() @ b.to(a.dtype).float()


def inner(
    places: Sequence[Placement], backward: bool, wide: Tensor, pairs: Sequence[Pair], seed: Tensor | None, out: LowRank
) -> None:
    wide, starts = as_matrix(wide), slots([pair.down.shape[0] for pair in pairs])
    for tensor in out:
        if tensor is not None:
            tensor.zero_()
    for index, (place, (down, up), start) in enumerate(zip(places, pairs, starts, strict=False)):
        slot, own = slice(start, start + len(down)), slice(place.first_row, place.first_row + len(up))
        product = _product(wide[:, own], up) if backward else _product(dropped(wide, seed, index, place), down.T)
        out.left[:, slot] = product * place.gain
        if out.right is not None:
            out.right[slice(None) if backward else own, slot] = down.T if backward else up


def add_dropped(
    places: Sequence[Placement], dx: Tensor, dinner: Tensor, downs: Sequence[Tensor], seed: Tensor, out: Tensor
) -> None:
    total, starts = dx.float(), slots([len(down) for down in downs])
    for index, (place, down, start) in enumerate(zip(places, downs, starts, strict=False)):
        total = total + dropped(_product(dinner[:, start : start + len(down)], down), seed, index, place)
    out.copy_(total)


def factor_gradients(
    wanted: Wanted, x: Any, dinner: Any, dy: Any, inner: Any, seed: Any, start: int, out: Pair
) -> None:
    if out.down is not None:
        kept = dropped(as_matrix(x), seed, wanted.number, wanted.place)
        out.down.copy_(_product(dinner[:, start : start + len(out.down)].T, kept))
    if out.up is not None:
        own = as_matrix(dy)[:, wanted.place.first_row :][:, : len(out.up)]
        out.up.copy_(_product(own.T, inner[:, start : start + out.up.shape[1]]))
