"""Finds each token's position, and so its rotary angles."""

from collections.abc import Sequence

import torch
from torch import Tensor

from te_norms.runtime.checks import check_device, check_on_device

FORMATS = ("sbhd", "bshd", "thd")


def check_indices(name: str, indices: Tensor | None, device: torch.device, length: int | None = None) -> None:
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
        found = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
        raise TypeError(f"{name} must be an int32 or int64 tensor, got {found}")
    if indices.dim() != 1 or (len(indices) < 2 if length is None else len(indices) != length):
        wanted = "a vector of 2 or more" if length is None else f"of shape ({length},)"
        raise ValueError(f"{name} must be {wanted}, got shape {tuple(indices.shape)}")
    check_device(name, indices, device)


def packed_positions(starts: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each packed token's sequence, and its position in that. Tokens after the last sequence have position 0."""
    # Not `searchsorted`: torch 2.11's Inductor loses the offset of a slice that it searches.
    ends, token = starts[1:].clamp(0, tokens), torch.arange(tokens, device=starts.device)
    sequence = ends.new_zeros(tokens + 1).index_add(0, ends, torch.ones_like(ends))[:tokens].cumsum(0)
    last = len(starts) - 2
    return sequence.clamp_max(last), torch.where(sequence > last, 0, token - starts[sequence])


def _as_table(freqs: Tensor, device: torch.device) -> Tensor:
    if not isinstance(freqs, Tensor) or not freqs.is_floating_point():
        found = freqs.dtype if isinstance(freqs, Tensor) else type(freqs).__name__
        raise TypeError(f"the rotary angles must be a floating-point tensor, got {found}")
    if freqs.dim() != 4 or freqs.shape[1] != 1 or freqs.shape[2] != 1 or freqs.shape[3] == 0:
        raise ValueError(f"the rotary angles must have shape (positions, 1, 1, lanes), got {tuple(freqs.shape)}")
    check_device("the tensor of rotary angles", freqs, device)
    return freqs.flatten(1)


def token_angles(
    freqs: Tensor,
    token_format: str,
    tokens: Sequence[int],
    device: torch.device,
    starts: Tensor | None = None,
    start_positions: Tensor | None = None,
    lengths: Tensor | None = None,
) -> Tensor:
    """The fp32 angles of `tokens`: a row for each position, or for each token if the sequences' positions differ.

    Packed sequences begin at `starts`. If they have `lengths`, the gaps after them need no angles.
    """
    table = _as_table(freqs, device)
    if starts is not None:
        sequence, positions = packed_positions(starts, tokens[0])
        if lengths is not None:
            positions = torch.where(positions < lengths[sequence], positions, 0)
        if start_positions is not None:
            check_indices("start_positions", start_positions, device, len(starts) - 1)
            positions = positions + start_positions[sequence]
    else:
        length, batch = tokens[token_format.index("s")], tokens[token_format.index("b")]
        if length > len(table):
            raise ValueError(f"the rotary angles have {len(table)} positions, and the sequences have {length}")
        if start_positions is None:
            return table[:length].float()
        check_indices("start_positions", start_positions, device, batch)
        positions = torch.arange(length, device=device)[:, None] + start_positions
        positions = (positions if token_format == "sbhd" else positions.T).flatten()
    inside = (positions >= 0) & (positions < len(table))
    check_on_device(inside.all(), "a token's position lies outside the rotary angles")
    return table[positions].float()
