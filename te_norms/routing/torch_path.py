"""The routing stage in plain PyTorch, step for step as the kernels compute it."""

from collections.abc import Iterator

import torch
from torch import Tensor


def _slots(x: Tensor, index: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each column of `index`: its number, its rows of `x` in fp32, and which of those it really names."""
    for slot in range(index.shape[1] if len(x) else 0):
        source = index[:, slot].clamp(0, len(x) - 1)
        yield slot, x.index_select(0, source).float(), source == index[:, slot]


def gather_sum(x: Tensor, index: Tensor, weights: Tensor | None) -> Tensor:
    total = x.new_zeros((len(index), x.shape[1]), dtype=torch.float32)
    for slot, rows, named in _slots(x, index):
        terms = rows if weights is None else rows * weights[:, slot, None].float()
        total += torch.where(named[:, None], terms, 0)
    return total


def gather_dot(x: Tensor, index: Tensor, other: Tensor, out: Tensor) -> None:
    out.zero_()
    for slot, rows, named in _slots(x, index):
        out[:, slot] = torch.where(named, (rows * other).sum(1), 0)
