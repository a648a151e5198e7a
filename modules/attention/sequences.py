"""Where the sequences lie among a batch's tokens, if those are padded or packed. Nothing here waits for the device."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from te_norms.modules.attention.masks import UNLIMITED, Band
from te_norms.rope.angles import check_indices, packed_positions
from te_norms.runtime.checks import check_device, check_on_device


class Extent(NamedTuple):
    """Of the queries or of the keys: all that the checks read, so that they can run before those exist."""

    shape: tuple[int, ...]  # (batch, length, heads)
    device: torch.device


class Sequences(NamedTuple):
    """Of the queries or of the keys, which are (batch, length) tokens. Packed ones are a batch of one."""

    totals: Tensor  # running sums of the sequences' lengths, from 0
    longest: int | None  # a bound, if one is known
    valid: Tensor | None  # which tokens belong to a sequence; `None` if they are packed with no gaps
    starts: Tensor | None = None  # of packed sequences, and then their end


class Bounds(NamedTuple):
    """A query sees the keys whose `key` coordinate lies from its `first` to its `last`. Each is (batch, length)."""

    key: Tensor  # -1 for padding
    first: Tensor
    last: Tensor
    diagonal: Tensor  # the query's own place among the keys


def check_mask(name: str, mask: Any, device: torch.device) -> None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"{name} must be a boolean tensor, with True for what is hidden, got {found}")
    check_device(name, mask, device)


def padded_by_mask(mask: Tensor, tokens: Extent) -> Sequences:
    batch, length = tokens.shape[:2]
    check_mask("a padding mask", mask, tokens.device)
    if mask.shape != (batch, *[1] * (mask.dim() - 2), length):
        raise ValueError(f"a padding mask must have shape {(batch, 1, 1, length)}, got {tuple(mask.shape)}")
    valid = ~mask.reshape(batch, length)
    return Sequences(F.pad(valid.sum(1).cumsum(0), (1, 0)), length, valid)


def padded_by_lengths(name: str, totals: Tensor, tokens: Extent) -> Sequences:
    batch, length = tokens.shape[:2]
    check_indices(name, totals, tokens.device, batch + 1)
    lengths = totals.diff()
    fits = ((lengths >= 0) & (lengths <= length)).all() & (totals[0] == 0)
    check_on_device(fits, f"{name} must rise from 0, by no more than the padded length at a time")
    return Sequences(totals, length, torch.arange(length, device=tokens.device) < lengths[:, None])


def packed(name: str, totals: Tensor, starts: Tensor | None, longest: int | None, tokens: Extent) -> Sequences:
    """`starts` is given if there are gaps between the sequences."""
    count = tokens.shape[1]
    check_indices(name, totals, tokens.device)
    lengths = totals.diff()
    fits = (lengths >= 0) & (lengths <= (count if longest is None else longest))
    if starts is None:
        fits = fits.all() & (totals[0] == 0) & (totals[-1] <= count)
    else:
        check_indices(f"{name}_padded", starts, tokens.device, len(totals))
        fits = (fits & (lengths <= starts.diff())).all() & (totals[0] == 0) & (starts[0] == 0) & (starts[-1] <= count)
    check_on_device(fits, f"{name} must rise from 0, within the tokens, max_seqlen and any padded lengths")
    if starts is None:
        return Sequences(totals, longest, None, totals)
    sequence, position = packed_positions(starts, count)
    valid = (position < lengths[sequence]) & (torch.arange(count, device=tokens.device) < starts[-1])
    return Sequences(totals, longest, valid[None], starts)


def real_tokens(sequences: Sequences, tokens: Tensor) -> Tensor:
    """Which of the (batch, length) tokens are in a sequence."""
    if sequences.valid is not None:
        return sequences.valid
    return torch.arange(tokens.shape[1], device=tokens.device)[None] < sequences.totals[-1]


def _places(sequences: Sequences | None, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's sequence, its position among that one's tokens, and whether it is in one at all."""
    batch, length = tokens.shape[:2]
    index = torch.arange(length, device=tokens.device)[None]
    if sequences is None:
        return torch.zeros_like(index[:, :1]), index, index >= 0
    if sequences.starts is None and sequences.valid is not None:
        return torch.arange(batch, device=tokens.device)[:, None], sequences.valid.cumsum(1) - 1, sequences.valid
    assert sequences.starts is not None
    sequence, position = packed_positions(sequences.starts, length)
    return sequence[None], position[None], real_tokens(sequences, tokens)


def bounds_of(band: Band, queries: Sequences | None, keys: Sequences | None, query: Tensor, key: Tensor) -> Bounds:
    """Both sides have sequences, or neither. Then each result is a batch of one."""
    sequence, position, is_query = _places(queries, query)
    key_sequence, coordinate, is_key = _places(keys, key)
    start = torch.zeros_like(position)
    query_count: Any = query.shape[1] if queries is None else queries.totals.diff()[sequence]
    key_count: Any = key.shape[1] if keys is None else keys.totals.diff()[sequence]
    if keys is not None and keys.starts is not None:
        start, coordinate = keys.starts[sequence], coordinate + keys.starts[key_sequence]
    diagonal = start + position + (key_count - query_count if band.bottom_right else 0)
    first, last = start, start + key_count - 1
    if band.left != UNLIMITED:
        first = torch.maximum(first, diagonal - band.left)
    if band.right != UNLIMITED:
        last = torch.minimum(last, diagonal + band.right)
    return Bounds(torch.where(is_key, coordinate, -1), first, torch.where(is_query, last, -1), diagonal)
