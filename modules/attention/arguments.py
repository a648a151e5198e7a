"""Checks the tensors of a call of attention, and reads Transformer Engine's ways of giving masks and biases."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_norms.modules.attention.masks import Band
from te_norms.modules.attention.sequences import (
    Extent,
    Sequences,
    check_mask,
    packed,
    padded_by_lengths,
    padded_by_mask,
)
from te_norms.runtime.checks import check_choice, check_device, check_float_tensor, check_on_device, check_same_device
from te_norms.runtime.notices import warn_of_argument

BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")


class Call(NamedTuple):
    """The arguments of `DotProductAttention.forward` that follow its three tensors."""

    attention_mask: Any
    qkv_format: str | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_kv: Tensor | None
    cu_seqlens_q_padded: Tensor | None
    cu_seqlens_kv_padded: Tensor | None
    max_seqlen_q: int | None
    max_seqlen_kv: int | None
    attn_mask_type: str | None
    window_size: Sequence[int] | None
    bottom_right_diagonal: bool | None
    softcap: float | None
    checkpoint_core_attention: bool
    core_attention_bias_type: str
    core_attention_bias: Tensor | None
    alibi_slopes: Tensor | None
    pad_between_seqs: bool | None


class _Lengths(NamedTuple):
    """One side's `cu_seqlens`, `cu_seqlens_padded` and `max_seqlen`."""

    totals: Tensor | None
    starts: Tensor | None  # only if there are gaps
    longest: int | None

    @classmethod
    def given(cls, totals: Any, padded: Any, longest: Any, pad_between_seqs: bool | None) -> "_Lengths":
        if pad_between_seqs and padded is None:
            raise ValueError("pad_between_seqs=True needs cu_seqlens_q_padded and cu_seqlens_kv_padded")
        has_gaps = pad_between_seqs or (pad_between_seqs is None and padded is not totals)
        return cls(totals, padded if has_gaps else None, int(longest) if isinstance(longest, Tensor) else longest)


def unpacked(
    layers: tuple[Any, Any, Any], qkv_layer: Tensor | None, kv_layer: Tensor | None, dim: int
) -> tuple[Any, ...]:
    """The queries, the keys and the values, from whichever arguments hold them."""
    if qkv_layer is None and kv_layer is None:
        return layers
    name, joined, kept = ("qkv_layer", qkv_layer, 0) if kv_layer is None else ("kv_layer", kv_layer, 1)
    if any([layer is not None for layer in layers[kept:]]) or (qkv_layer is not None and kv_layer is not None):
        raise ValueError(f"{name} holds the keys and the values, which must not be given again")
    check_choice("qkv_interleave_dim", dim, (-3, -2))
    assert joined is not None
    check_float_tensor(name, joined)
    if joined.dim() < 4 or joined.shape[dim] != 3 - kept:
        raise ValueError(f"{name} needs a size of {3 - kept} in dimension {dim}, got shape {tuple(joined.shape)}")
    return *layers[:kept], *joined.unbind(dim)


def batch_first(name: str, x: Tensor, qkv_format: str, head_shape: tuple[int, int]) -> Tensor:
    """`x` as (batch, length, heads, width)."""
    check_float_tensor(name, x)
    if x.dim() != len(qkv_format) or x.shape[-2:] != head_shape:
        raise ValueError(f"{name} must be {qkv_format!r}, ending in {head_shape}, got shape {tuple(x.shape)}")
    return x.unsqueeze(0) if qkv_format == "thd" else x.transpose(0, 1) if qkv_format == "sbhd" else x


def check_together(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, other in (("key_layer", key), ("value_layer", value)):
        check_same_device(name, other, query)
        if other.dtype != query.dtype:
            raise TypeError(f"{name} is {other.dtype}, but query_layer is {query.dtype}")
    if key.shape[:2] != value.shape[:2] or key.shape[0] != query.shape[0]:
        found = ", ".join([str(tuple(each.shape[:2])) for each in (query, key, value)])
        raise ValueError(f"the queries, keys and values do not fit together: their batches and lengths are {found}")


def _from_lengths(name: str, lengths: _Lengths, is_packed: bool, tokens: Extent) -> Sequences:
    if lengths.totals is None:
        raise ValueError(f"a padding mask type needs {name}" + ("" if is_packed else ", or an attention_mask"))
    if is_packed:
        return packed(name, lengths.totals, lengths.starts, lengths.longest, tokens)
    if lengths.starts is not None:
        raise ValueError(f'{name}_padded goes with qkv_format="thd"')
    return padded_by_lengths(name, lengths.totals, tokens)


def _from_masks(mask: Any, query: Extent, key: Extent) -> tuple[Sequences, Sequences]:
    if isinstance(mask, Sequence) and len(mask) == 2:
        return padded_by_mask(mask[0], query), padded_by_mask(mask[1], key)
    if query.shape[1] != key.shape[1]:
        raise ValueError("with other lengths of queries and keys, a padding mask must be a pair: one for each")
    sequences = padded_by_mask(mask, query)
    return sequences, sequences


def _both_lengths(call: Call, is_self: bool) -> tuple[_Lengths, _Lengths]:
    """In self-attention, what is left out for the keys is as for the queries."""
    of_queries = call.cu_seqlens_q, call.cu_seqlens_q_padded, call.max_seqlen_q
    of_keys: Any = call.cu_seqlens_kv, call.cu_seqlens_kv_padded, call.max_seqlen_kv
    if call.cu_seqlens_q is None and (call.cu_seqlens_q_padded is not None or call.cu_seqlens_kv is not None):
        raise ValueError("cu_seqlens_q_padded and cu_seqlens_kv need cu_seqlens_q")
    if is_self:
        of_keys = [own if own is not None else other for own, other in zip(of_keys, of_queries, strict=True)]
        if call.cu_seqlens_kv is not None and call.cu_seqlens_kv is not call.cu_seqlens_q:
            of_keys[2] = call.max_seqlen_kv
    gaps = call.pad_between_seqs
    return _Lengths.given(*of_queries, gaps), _Lengths.given(of_keys[0], of_keys[1], of_keys[2], gaps)


def sequences_of(
    call: Call, mask_type: str, band: Band, is_packed: bool, is_self: bool, query: Extent, key: Extent
) -> tuple[Sequences | None, Sequences | None, bool]:
    """Those of the queries and of the keys, and whether they are known to be as long as each other."""
    mask, (of_queries, of_keys) = call.attention_mask, _both_lengths(call, is_self)
    as_long = True if query.shape[1] == key.shape[1] else False
    if "padding" not in mask_type:
        if is_packed:
            raise ValueError(f'qkv_format="thd" needs a mask type with padding, got {mask_type!r}')
        if mask is not None and mask_type != "arbitrary":
            warn_of_argument(f"attention_mask is not read under the mask type {mask_type!r}")
        if of_queries.totals is not None or of_keys.totals is not None:
            warn_of_argument(f"cu_seqlens are not read under the mask type {mask_type!r}")
        return None, None, as_long
    if mask is not None and not is_packed and of_queries.totals is None:
        queries, keys = _from_masks(mask, query, key)
        return queries, keys, keys is queries
    if mask is not None:
        warn_of_argument("attention_mask is not read where cu_seqlens give the lengths")

    queries = _from_lengths("cu_seqlens_q", of_queries, is_packed, query)
    if as_long and of_keys.totals is of_queries.totals and of_keys.starts is of_queries.starts:
        return queries, queries, True
    keys = _from_lengths("cu_seqlens_kv", of_keys, is_packed, key)
    if len(keys.totals) != len(queries.totals):
        raise ValueError(f"cu_seqlens_q has {len(queries.totals)} entries, and cu_seqlens_kv {len(keys.totals)}")
    takes_as_same = is_self and as_long and is_packed and band.needs_equal_lengths
    if takes_as_same:
        check_on_device((keys.totals == queries.totals).all(), 'cu_seqlens that differ need attention_type="cross"')
    return queries, keys, takes_as_same


def _broadcast_to_scores(name: str, tensor: Tensor, query: Extent, key: Extent) -> Tensor:
    scores = query.shape[0], query.shape[2], query.shape[1], key.shape[1]
    shape = (1,) * (4 - tensor.dim()) + tuple(tensor.shape)
    if len(shape) > 4 or any([size != 1 and size != full for size, full in zip(shape, scores, strict=True)]):
        raise ValueError(f"{name} of shape {tuple(tensor.shape)} does not broadcast to the scores' {scores}")
    return tensor.reshape(shape)


def arbitrary_mask(mask_type: str, mask: Any, query: Extent, key: Extent) -> Tensor | None:
    if mask_type != "arbitrary":
        return None
    check_mask('attention_mask, under the mask type "arbitrary",', mask, query.device)
    return _broadcast_to_scores("attention_mask", mask, query, key)


def checked_bias(call: Call, is_packed: bool, query: Extent, key: Extent) -> Tensor | None:
    bias_type, bias = call.core_attention_bias_type, call.core_attention_bias
    check_choice("core_attention_bias_type", bias_type, BIAS_TYPES)
    if call.alibi_slopes is not None and bias_type != "alibi":
        raise ValueError(f'alibi_slopes need core_attention_bias_type="alibi", got {bias_type!r}')
    if (bias is not None) != bias_type.endswith("scale_bias"):
        wanted = "needs a" if bias is None else "takes no"
        raise ValueError(f"core_attention_bias_type={bias_type!r} {wanted} core_attention_bias")
    if bias is None:
        return None
    if is_packed:
        raise NotImplementedError('core_attention_bias cannot be combined with qkv_format="thd"')
    check_float_tensor("core_attention_bias", bias)
    check_device("core_attention_bias", bias, query.device)
    return _broadcast_to_scores("core_attention_bias", bias, query, key)


def standard_slopes(heads: int, device: torch.device) -> Tensor:
    """Those of the ALiBi paper. Heads beyond a power of two take every other slope of the next power."""
    power = 1 << (heads.bit_length() - 1)
    head = torch.arange(heads, device=device)
    return torch.exp2(-8 / power * torch.where(head < power, head + 1, head - power + 0.5).float())


def checked_slopes(slopes: Tensor, is_packed: bool, query: Extent) -> Tensor:
    check_float_tensor("alibi_slopes", slopes)
    check_device("alibi_slopes", slopes, query.device)
    batch, heads = query.shape[0], query.shape[2]
    if slopes.shape != (heads,) and (is_packed or slopes.shape != (batch, heads)):
        allowed = f"({heads},)" + ("" if is_packed else f" or {(batch, heads)}")
        raise ValueError(f"alibi_slopes must have shape {allowed}, got {tuple(slopes.shape)}")
    return slopes.float().reshape(-1, heads)
