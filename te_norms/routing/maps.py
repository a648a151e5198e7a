"""Who goes where. A token has slots, and the *place* of a slot is its row in expert order, or -1 if it has none.

A `row_id_map` is int32 and laid out as Transformer Engine's. From indices, it is the places, slot by slot. From a mask,
each token has its places in falling order, then the experts of those, then how many are not -1.
"""

import torch
from torch import Tensor

from te_norms.runtime.checks import check_on_device
from te_norms.runtime.device import holds_data
from te_norms.runtime.ops import op


def _require(condition: Tensor, message: str) -> None:
    """A GPU raises the error later, so what follows must stay in bounds whatever the values."""
    if condition.is_cuda:
        check_on_device(condition, f"te_norms: {message}")
    elif not condition:
        raise ValueError(message)


def _count_to(end: int, like: Tensor) -> Tensor:
    return torch.arange(end, dtype=torch.int32, device=like.device)


@op
def row_map_of_mask(mask: Tensor, rows: int) -> Tensor:
    tokens, experts = mask.shape
    if not holds_data(mask):
        return mask.new_empty((tokens, 2 * experts + 1), dtype=torch.int32)
    routed = mask.bool()
    if mask.dtype != torch.bool:
        _require((mask == routed).all(), "routing_map holds more than 0 and 1, but map_type is 'mask'")
    counts = routed.sum(1, keepdim=True, dtype=torch.int32)
    _require(counts.sum() == rows, f"num_out_tokens is {rows}, which is not the number of ones in routing_map")
    ranks = routed.T.reshape(-1).cumsum(0, dtype=torch.int32).view(experts, tokens).T
    places, their_experts = (routed * ranks).sub_(1).contiguous().sort(dim=1, descending=True, stable=True)
    return torch.cat((places, their_experts.int(), counts), 1)


@op
def row_map_of_indices(indices: Tensor, rows: int) -> Tensor:
    """Slots that would come after `rows` are dropped."""
    if not holds_data(indices):
        return indices.new_empty(indices.numel(), dtype=torch.int32)
    _require((indices >= 0).all(), "routing_map holds a negative expert index")
    kept = indices.reshape(-1).argsort(stable=True)[:rows]
    places = indices.new_full((indices.numel(),), -1, dtype=torch.int32).scatter_(0, kept, _count_to(rows, kept))
    return places.view(indices.shape).T.contiguous().view(-1)


@op
def checked_places(places: Tensor, rows: int) -> Tensor:
    """A packed copy: a compiled graph would drop a check that has no result."""
    if holds_data(places) and places.numel():
        least, most = places.aminmax()
        _require((least >= -1) & (most < rows), f"row_id_map names a row outside the input's {rows}")
    return places.clone(memory_format=torch.contiguous_format)


@op
def slots_of_rows(places: Tensor, rows: int) -> Tensor:
    """For each row, where in the flattened `places` it is named, or -1."""
    if not holds_data(places):
        return places.new_empty(rows)
    flat, slots = places.reshape(-1), _count_to(places.numel(), places)
    # Each slot without a row writes to a spare element of its own, so that no writes collide.
    targets = torch.where((flat >= 0) & (flat < rows), flat, slots + rows)
    return places.new_full((rows + len(flat),), -1).scatter_(0, targets.long(), slots)[:rows].clone()


@op
def rows_of_sorted_chunks(sizes: Tensor, order: Tensor, rows: int) -> Tensor:
    """The row that each row comes from, once chunks of these `sizes` are put in `order`."""
    if not holds_data(sizes):
        return sizes.new_empty(rows, dtype=torch.int32)
    chunks = len(sizes)
    _require((sizes >= 0).all() & (sizes.sum() == rows), f"split_sizes must sum to {rows} rows, with none negative")
    _require((order.sort().values == _count_to(chunks, order)).all(), "sorted_index must name each chunk once")
    order, row = order.long().clamp(0, chunks - 1), _count_to(rows, order)
    ends = sizes[order].cumsum(0)
    chunk = torch.searchsorted(ends, row.long(), right=True).clamp_(max=chunks - 1)
    return (row + (sizes.cumsum(0)[order] - ends)[chunk]).int()
