"""`moe_permute`, `moe_unpermute` and their kin."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from te_norms.routing import moves
from te_norms.routing.arguments import check_restore_shape, check_routing, check_rows, check_table, output_rows
from te_norms.runtime.checks import check_choice, check_size

_MAP_TYPES = ("mask", "index")


def moe_permute(
    inp: Tensor, routing_map: Tensor, num_out_tokens: int, max_token_num: int = -1, map_type: str = "mask"
) -> tuple[Tensor, Tensor]:
    """A copy of each token's row for each of its experts, by expert and then by token, and the map that undoes it.

    A "mask" is `(tokens, experts)`, and `num_out_tokens` is its number of ones; -1 waits for the device to count them.
    An "index" map is `(tokens, k)`, and rows after `num_out_tokens` are dropped; 0 and -1 keep them all.
    `max_token_num` sizes a workspace in Transformer Engine. There is none here, so any value will do.
    """
    check_choice("map_type", map_type, _MAP_TYPES)
    check_routing(inp, routing_map, map_type)
    rows = moves.sized(output_rows(num_out_tokens, routing_map, map_type), routing_map)
    if map_type == "index":
        return moves.permute_by_indices(inp, routing_map, rows)
    permuted, row_id_map = moves.permute_by_mask(inp, None, routing_map, rows, rows, None)
    return permuted, row_id_map


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`moe_permute` by a mask, with each row's element of the `(tokens, experts)` `probs` between its two results."""
    check_routing(inp, routing_map, "mask")
    check_table("probs", probs, "floats", routing_map.shape, inp)
    rows = moves.sized(output_rows(num_out_tokens, routing_map, "mask"), routing_map)
    permuted, row_probs, row_id_map = moves.permute_by_mask(inp, probs, routing_map, rows, rows, None)
    return permuted, row_probs, row_id_map


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """`moe_permute_with_probs`, with zeros that bring each expert's rows to a multiple of `align_size`.

    It also returns `moe_unpermute`'s `pad_offsets`, or None if nothing is padded, and the padded counts. It waits for
    the device.
    """
    check_routing(inp, routing_map, "mask")
    check_table("probs", probs, "floats", routing_map.shape, inp)
    check_table("tokens_per_expert", tokens_per_expert, "integers", routing_map.shape[1:], tokens_per_expert)
    check_size("align_size", align_size)
    counts = routing_map.count_nonzero(0)
    if (found := counts.tolist()) != tokens_per_expert.tolist():
        raise ValueError(f"tokens_per_expert is {tokens_per_expert.tolist()}, but routing_map has {found}")
    padding, added = -counts % align_size, sum(-count % align_size for count in found)
    pad_offsets = padding.cumsum(0) - padding if added else None
    routed, padded = moves.sized(sum(found), counts), moves.sized(sum(found) + added, counts)
    permuted, row_probs, row_id_map = moves.permute_by_mask(inp, probs, routing_map, routed, padded, pad_offsets)
    return permuted, row_probs, row_id_map, pad_offsets, counts + padding


def _unpermute_by_mask(
    inp: Tensor, row_id_map: Tensor, probs: Tensor | None, shape: Sequence[int] | None, pad_offsets: Tensor | None
) -> Tensor:
    check_table("the row_id_map of a mask", row_id_map, "int32", ("tokens", "2 * experts + 1"), inp)
    tokens, experts = row_id_map.shape[0], row_id_map.shape[1] // 2
    if not experts or row_id_map.shape[1] % 2 == 0:
        raise ValueError(f"row_id_map of shape {tuple(row_id_map.shape)} does not come from moe_permute")
    check_restore_shape(shape, tokens, inp)
    if probs is not None:
        check_table("merging_probs", probs, "floats", (tokens, experts), inp)
    if pad_offsets is not None:
        check_table("pad_offsets", pad_offsets, "integers", (experts,), inp)
    return moves.merge_by_mask(inp, row_id_map, probs, pad_offsets)


def _unpermute_by_indices(inp: Tensor, row_id_map: Tensor, probs: Tensor | None, shape: Sequence[int] | None) -> Tensor:
    check_table("the row_id_map of an index map", row_id_map, "int32", ("tokens * k",), inp)
    slots = row_id_map.shape[0]
    if probs is not None:
        check_table("merging_probs", probs, "floats", ("tokens", "k"), inp)
        tokens, k = probs.shape
    else:
        tokens = shape[0] if shape else slots
        k = slots // tokens if tokens > 0 else 1
    if tokens * k != slots or k < 1:
        raise ValueError(f"row_id_map has {slots} slots, which are not {k} for each of {tokens} tokens")
    check_restore_shape(shape, tokens, inp)
    return moves.merge(inp, row_id_map.reshape(k, tokens).T, probs)


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """For each token, the sum in fp32 of its rows times `merging_probs`, which has the shape of the routing map.

    An "index" map does not hold its `k`. With neither `merging_probs` nor `restore_shape`, it is taken to be 1.
    """
    check_choice("map_type", map_type, _MAP_TYPES)
    check_rows(inp)
    if probs is not None:
        if merging_probs is not None:
            raise ValueError("probs is the deprecated name of merging_probs: pass only one of them")
        if not torch.compiler.is_compiling():  # a warning would break the graph
            warnings.warn("probs is deprecated: use merging_probs", stacklevel=2)
        merging_probs = probs
    if map_type == "mask":
        return _unpermute_by_mask(inp, row_id_map, merging_probs, restore_shape, pad_offsets)
    if pad_offsets is not None:
        raise ValueError("pad_offsets needs map_type='mask'")
    return _unpermute_by_indices(inp, row_id_map, merging_probs, restore_shape)


def _check_chunks(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> None:
    check_rows(inp)
    check_table("split_sizes", split_sizes, "integers", ("chunks",), inp)
    check_table("sorted_index", sorted_index, "integers", split_sizes.shape, inp)
    if split_sizes.shape[0] == 0 and inp.shape[0]:
        raise ValueError(f"split_sizes is empty, but inp has {inp.shape[0]} rows")


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """`inp` split into chunks of `split_sizes` rows, and joined again with chunk `sorted_index[i]` as the i-th."""
    _check_chunks(inp, split_sizes, sorted_index)
    return moves.sort_chunks(inp, None, split_sizes, sorted_index)[0]


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """`moe_sort_chunks_by_index` of `inp`, and of `probs`, which has one element for each row."""
    _check_chunks(inp, split_sizes, sorted_index)
    check_table("probs", probs, "floats", inp.shape[:1], inp)
    rows, row_probs = moves.sort_chunks(inp, probs, split_sizes, sorted_index)
    return rows, row_probs
