"""The differentiable moves. Each row in expert order belongs to one slot, so the gradient of a gather is a gather."""

from typing import Any

import torch
from torch import Tensor

from te_norms.quantization.outputs import Request
from te_norms.routing import maps
from te_norms.routing.dispatch import gather_dot, gather_sum
from te_norms.runtime.ops import graph_entry
from te_norms.runtime.transforms import refuse_unusual_backward


def _gathered(x: Tensor, index: Tensor, weights: Tensor | None = None) -> Tensor:
    return gather_sum(Request(x.dtype, dense=True), x, index, weights).dense


def _tokens_of(slots: Tensor, places: Tensor) -> Tensor:
    return (slots // places.shape[1])[:, None]  # -1 stays -1


def _by_row(by_slot: Tensor, slots: Tensor) -> Tensor:
    """One value for each row, and 0 for a row of no slot."""
    if not by_slot.numel():
        return by_slot.sum().repeat(slots.shape[0])
    return torch.where(slots >= 0, by_slot.reshape(-1).gather(0, slots.clamp(min=0).long()), 0)


class _Spread(torch.autograd.Function):
    """From token order to expert order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor, slots: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return _gathered(x, _tokens_of(slots, places))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_unusual_backward(dy)
        return _gathered(dy, *ctx.saved_tensors), None, None


class _Merge(torch.autograd.Function):
    """From expert order to token order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
        needs_x, _, needs_weights = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weights else None, places, weights if needs_x else None)
        ctx.rows = x.shape[0]
        return _gathered(x, places, weights)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_unusual_backward(dy)
        (x, places, weights), dx = ctx.saved_tensors, None
        if ctx.needs_input_grad[0]:
            slots = maps.slots_of_rows(places, ctx.rows)
            dx = _gathered(dy, _tokens_of(slots, places), None if weights is None else _by_row(weights, slots)[:, None])
        return dx, None, None if x is None else gather_dot(x, places, dy)


def _places_and_experts(row_id_map: Tensor, pad_offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    count = row_id_map.shape[1] // 2
    places, experts = row_id_map[:, :count], row_id_map[:, count:-1]
    if pad_offsets is not None:
        offsets = pad_offsets.int().expand_as(experts).gather(1, experts.long())
        places = torch.where(places < 0, places, places + offsets)
    return places, experts


def sized(rows: int, like: Tensor) -> Tensor:
    """Carries a count into a `graph_entry`, which would compile anew for each value of an integer."""
    return like.new_empty((rows, 0))


@graph_entry
def permute_by_mask(
    x: Tensor, probs: Tensor | None, mask: Tensor, routed: Tensor, padded: Tensor, pad_offsets: Tensor | None
) -> tuple[Tensor, ...]:
    """The rows, their `probs` if there are any, and the map. `routed` and `padded` are `sized`."""
    row_id_map = maps.row_map_of_mask(mask, routed.shape[0])
    places, experts = _places_and_experts(row_id_map, pad_offsets)
    slots = maps.slots_of_rows(places, padded.shape[0])
    row_probs = () if probs is None else (_by_row(probs.gather(1, experts.long()), slots),)
    return _Spread.apply(x, places, slots), *row_probs, row_id_map


@graph_entry
def permute_by_indices(x: Tensor, indices: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    row_id_map = maps.row_map_of_indices(indices, kept.shape[0])
    places = row_id_map.view(indices.shape[::-1]).T.contiguous()
    return _Spread.apply(x, places, maps.slots_of_rows(places, kept.shape[0])), row_id_map


@graph_entry
def merge(x: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    return _Merge.apply(x, maps.checked_places(places, x.shape[0]), weights)


def merge_by_mask(x: Tensor, row_id_map: Tensor, probs: Tensor | None, pad_offsets: Tensor | None) -> Tensor:
    places, experts = _places_and_experts(row_id_map, pad_offsets)
    return merge(x, places, None if probs is None else probs.gather(1, experts.long()))


@graph_entry
def sort_chunks(x: Tensor, probs: Tensor | None, sizes: Tensor, order: Tensor) -> tuple[Tensor, ...]:
    sources = maps.rows_of_sorted_chunks(sizes, order, x.shape[0])
    row_probs = () if probs is None else (probs.gather(0, sources.long()),)
    return _Merge.apply(x, sources[:, None], None), *row_probs
