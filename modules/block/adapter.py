"""A low-rank adapter in a layer, which adds `x @ down.T @ up.T` to its result, in high precision.

The layer's own GEMM adds the second product, so its result and its input's gradient are each written once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from te_norms.gemm.grouped_plain import matmul_by_depth, matmul_by_rows
from te_norms.gemm.matmul import RANK_PADDING
from te_norms.quantization.groups import Groups
from te_norms.runtime.internals import autocast_disabled
from te_norms.runtime.ops import graph_entry
from te_norms.runtime.shapes import as_matrix, row_count
from te_norms.runtime.steps import from_torch


class Adapter(NamedTuple):
    """One of a layer's adapters, as its owner holds it. For experts, both tensors are stacks."""

    down: Tensor  # (rank, inputs)
    up: Tensor  # (outputs, rank), for the rows of the layer's weight from `first_row` on
    scaling: float
    first_row: int = 0


class _Join(torch.autograd.Function):
    """Each adapter gets ranks of its own, in which `up` is zero outside its rows."""

    @staticmethod
    def forward(ctx: Any, outputs: int, dtype: torch.dtype, places: Any, *factors: Tensor) -> tuple[Tensor, Tensor]:
        downs, ups = factors[: len(places)], factors[len(places) :]
        ctx.set_materialize_grads(False)
        ctx.places, ctx.ranks = places, [each.shape[-2] for each in downs]
        ctx.heights, padding = [each.shape[-2] for each in ups], -sum(ctx.ranks) % RANK_PADDING
        down = torch.cat(downs, -2).to(dtype)
        down = F.pad(down, (0, 0, 0, padding)) if padding else down
        if len(ups) == 1 and not padding and ctx.heights[0] == outputs:
            up = (ups[0] * places[0][0]).to(dtype).contiguous()
        else:
            up = down.new_zeros((*down.shape[:-2], outputs, down.shape[-2]))
            for part, target, (scaling, _) in zip(ups, _Join.parts_of(ctx, up), places, strict=True):
                target.copy_(part * scaling)
        trains = ctx.needs_input_grad[3:]
        frozen = [t for t, own in ((down, trains[: len(places)]), (up, trains[len(places) :])) if not any(own)]
        ctx.mark_non_differentiable(*frozen)
        return down, up

    @staticmethod
    def parts_of(ctx: Any, up: Tensor) -> list[Tensor]:
        columns = up.split_with_sizes([*ctx.ranks, up.shape[-1] - sum(ctx.ranks)], -1)
        return [each.narrow(-2, at[1], rows) for each, at, rows in zip(columns, ctx.places, ctx.heights, strict=False)]

    @staticmethod
    def backward(ctx: Any, down: Tensor | None, up: Tensor | None) -> tuple[Tensor | None, ...]:
        downs: Sequence[Any] = [None] * len(ctx.ranks)
        ups = downs
        if down is not None:
            downs = down.split_with_sizes([*ctx.ranks, down.shape[-2] - sum(ctx.ranks)], -2)[:-1]
        if up is not None:
            ups = [part * scaling for part, (scaling, _) in zip(_Join.parts_of(ctx, up), ctx.places, strict=True)]
        return None, None, None, *downs, *ups


@graph_entry
def joined_adapters(adapters: tuple[Adapter, ...], outputs: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`down` and `up` of the one adapter that does the work of all, in `dtype`, with their scalings in `up`."""
    downs, ups, *places = zip(*adapters, strict=True)
    return _Join.apply(outputs, dtype, tuple(zip(*places, strict=True)), *downs, *ups)


def _product(x: Tensor, factor: Tensor, transposes: bool) -> Tensor:
    with autocast_disabled():
        return torch.mm(as_matrix(x), factor.T if transposes else factor)


def _product_over_rows(a: Tensor, b: Tensor) -> Tensor:
    with autocast_disabled():
        return torch.mm(as_matrix(a).T, as_matrix(b))


def times(groups: Groups | None, x: Tensor, factor: Tensor, transposes: bool) -> Tensor:
    """`x @ factor`, or `x @ factor.T`; with `groups`, by each row's own matrix of a stack."""
    shape = row_count(x), factor.shape[-2 if transposes else -1]
    if groups is None:
        return from_torch(shape, x.dtype, _product, x, factor, transposes)
    return matmul_by_rows(transposes, groups, x, factor, None, *shape)


def summed_over_rows(groups: Groups | None, a: Tensor, b: Tensor) -> Tensor:
    """`a.T @ b`, or that for each group."""
    if groups is None:
        return from_torch((a.shape[-1], b.shape[-1]), a.dtype, _product_over_rows, a, b)
    return matmul_by_depth(a.dtype, groups, a, b)
