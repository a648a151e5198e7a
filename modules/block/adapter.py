"""A layer's low-rank adapters, which run in high precision.

The layer's own GEMM adds their second products, so its result and its input's gradient are each written once. Only
dropout takes a pass over that gradient. A layer of experts has at most one adapter, and adds its products afterwards.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from te_norms.adapters.dispatch import adapter_backward, adapter_forward, add_dropped_gradient, factor_gradients
from te_norms.adapters.types import LowRank, Pair, Placement, Wanted, slots
from te_norms.gemm.grouped_plain import matmul_by_depth, matmul_by_rows
from te_norms.quantization.groups import Groups
from te_norms.quantization.peaks import WithPeaks
from te_norms.runtime.checks import check_companion
from te_norms.runtime.shapes import RANK_PADDING, row_count
from te_norms.runtime.steps import from_torch, launched_together


class Adapter(NamedTuple):
    """As the owner of an adapter gives it."""

    pair: Pair
    place: Placement


class AdapterPlan(NamedTuple):
    places: tuple[Placement, ...]
    gradients: tuple[Pair, ...]  # by their dtypes

    def needs(self) -> Pair:
        """For each factor, the dtype of some adapter's gradient, if any has one."""
        return Pair(*[next(filter(None, dtypes), None) for dtypes in zip(*self.gradients, strict=True)])


class SavedAdapters(NamedTuple):
    pairs: tuple[Pair, ...]
    seed: Tensor | None
    input: Any  # the layer's, if a gradient needs it and its producer does not rebuild it
    inner: Any  # the first products, if a gradient needs them


def dropout_seed(adapters: tuple[Adapter, ...]) -> Tensor | None:
    """From torch's generator, which checkpoints restore and CUDA graphs advance."""
    if not any([adapter.place.dropout for adapter in adapters]):
        return None
    return torch.randint(2**30, (1,), dtype=torch.int32, device=adapters[0].pair.down.device)


def one_for_experts(adapters: list[Adapter], dtype: torch.dtype) -> Adapter:
    """The one adapter that does the work of all, as torch's grouped GEMM takes it."""
    down = torch.cat([pair.down for pair, _ in adapters], 1)
    up = torch.cat([pair.up * place.scaling for pair, place in adapters], 2)
    padding = -down.shape[1] % RANK_PADDING
    return Adapter(Pair(F.pad(down, (0, 0, 0, padding)).to(dtype), F.pad(up, (0, padding)).to(dtype)), Placement(1.0))


def check_adapters(pairs: tuple[Pair, ...], stack: tuple[int, ...], outputs: int, inputs: int, x: Tensor) -> None:
    """A dense layer's adapter may serve only some of its outputs. `active_adapters` has checked which."""
    for down, up in pairs:
        rank, height = down.shape[-2], outputs if stack else min(up.shape[0], outputs)
        check_companion("an adapter's first factor", down, (*stack, rank, inputs), x)
        check_companion("an adapter's second factor", up, (*stack, height, rank), x)


def _by_group(groups: Groups, x: Tensor, factor: Tensor, transposes: bool) -> Tensor:
    return matmul_by_rows(transposes, groups, x, factor, None, row_count(x), factor.shape[1 if transposes else 2])


def forward_term(
    plan: AdapterPlan, groups: Groups | None, pairs: tuple[Pair, ...], seed: Tensor | None, x: Tensor, outputs: int
) -> LowRank:
    if groups is not None:
        return LowRank(_by_group(groups, x, pairs[0].down, True), pairs[0].up)
    downs, ups = zip(*pairs, strict=True)
    return adapter_forward(plan.places, x, downs, ups, seed, outputs)


def backward_term(
    plan: AdapterPlan, groups: Groups | None, saved: SavedAdapters, dy: Tensor, for_input: bool
) -> LowRank:
    """It has no `right` unless the GEMM of the input's gradient is to add it."""
    if groups is not None:
        return LowRank(_by_group(groups, dy, saved.pairs[0].up, False), saved.pairs[0].down.mT)
    return adapter_backward(plan.places, for_input and saved.seed is None, dy, *zip(*saved.pairs, strict=True))


def plus_by_group(product: WithPeaks, groups: Groups, term: tuple[Tensor, ...]) -> WithPeaks:
    if not term:
        return product
    values, added = product.values, _by_group(groups, term[0], term[1], True)
    return WithPeaks(from_torch(values.shape, values.dtype, Tensor.add_, values, added))


def plus_dropped(plan: AdapterPlan, saved: SavedAdapters, dx: Tensor, dinner: Tensor) -> Tensor:
    assert saved.seed is not None
    return add_dropped_gradient(plan.places, dx, dinner, tuple([pair.down for pair in saved.pairs]), saved.seed)


def gradients(
    plan: AdapterPlan, groups: Groups | None, saved: SavedAdapters, x: Any, dinner: Any, dy: Tensor
) -> tuple[Pair, ...]:
    if groups is not None:
        down, up = plan.gradients[0]
        return (
            Pair(
                down and matmul_by_depth(down, groups, dinner, x), up and matmul_by_depth(up, groups, dy, saved.inner)
            ),
        )
    results, starts = [], slots([pair.down.shape[0] for pair in saved.pairs])
    with launched_together("adapters"):
        for number, (place, dtypes, (_, up)) in enumerate(zip(*plan, saved.pairs, strict=True)):
            tensors, sizes = (x, dinner, dy, saved.inner, saved.seed), (starts[number], up.shape[1], up.shape[0])
            results.append(
                factor_gradients(Wanted(number, place, *dtypes), *tensors, *sizes) if any(dtypes) else Pair()
            )
    return tuple(results)
