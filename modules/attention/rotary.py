"""`RotaryPositionEmbedding`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from te_norms.modules.parameters import Device
from te_norms.runtime.checks import check_size
from te_norms.runtime.device import default_device


class RotaryPositionEmbedding(nn.Module):
    """Gives the angles that `apply_rotary_pos_emb` and `rotary_pos_emb=` take. The arguments are Transformer Engine's.

    Args:
        rotary_percent: the share of a head's `dim` lanes that turn.
        seq_len_interpolation_factor: divides the positions; by more, if they would still pass
            `pretrained_max_position_embeddings`. Give both or neither.
        interleaved: neighbouring lanes share an angle, rather than the two halves.
    """

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
        *,
        device: Device = None,
    ) -> None:
        super().__init__()
        check_size("dim", dim)
        if not 0 < rotary_percent <= 1 or int(dim * rotary_percent) == 0:
            raise ValueError(f"rotary_percent must be at most 1, and leave some of {dim} lanes; got {rotary_percent}")
        factor = seq_len_interpolation_factor
        for name, value in (("rotary_base", rotary_base), ("seq_len_interpolation_factor", factor)):
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite, got {value}")
        if factor is not None and pretrained_max_position_embeddings is None:
            raise ValueError("seq_len_interpolation_factor needs pretrained_max_position_embeddings")
        self.dim, self.rotary_base, self.interleaved = int(dim * rotary_percent), rotary_base, interleaved
        self.seq_len_interpolation_factor = factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.register_buffer("inv_freq", self._frequencies(default_device() if device is None else device))

    def _frequencies(self, device: Device) -> Tensor:
        return 1.0 / self.rotary_base ** (torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim)

    def reset_parameters(self) -> None:
        """For a module that was built on the meta device."""
        self.inv_freq = self._frequencies(default_device() if self.inv_freq.is_meta else self.inv_freq.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Frequencies in bf16 would put a late position many turns off, so a change of dtype leaves them alone."""

        def moved(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(moved, recurse)

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """The fp32 angles of the positions from `offset` on, as (max_seq_len, 1, 1, lanes)."""
        if max_seq_len < 0:
            raise ValueError(f"max_seq_len must not be negative, got {max_seq_len}")
        positions = torch.arange(max_seq_len, dtype=torch.float32, device=self.inv_freq.device) + offset
        factor, trained_on = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and trained_on is not None:
            positions = positions * (1 / max(factor, max_seq_len / trained_on))
        angles = positions[:, None] * self.inv_freq.float()
        return torch.stack((angles, angles), 2 if self.interleaved else 1).flatten(1)[:, None, None]

    def extra_repr(self) -> str:
        return f"{self.dim}, rotary_base={self.rotary_base}, interleaved={self.interleaved}"
