"""Pads attention to a few lengths where cuDNN runs it: on an H100 it plans each new length for about 145 ms.

The rule has no state, so a recompute and a resumed run take the kernels that the first run took.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from te_norms.runtime.internals import apply_without_transforms
from te_norms.runtime.options import at_trace_time

STEP = 128  # the kernels' own tiles are as long


@functools.cache
def _prefers_cudnn(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10)


@at_trace_time
def _plans_each_length(device: torch.device) -> bool:
    return _prefers_cudnn(device) and torch.backends.cuda.cudnn_sdp_enabled()


def extra_after(length: int, dtype: torch.dtype, device: torch.device, mask: Tensor | None, causal: bool) -> int:
    """For self-attention. Only causality or a mask can hide them."""
    can_hide = causal if mask is None else mask.dim() == 4 and mask.shape[2] == length == mask.shape[3]
    if not can_hide or length == 1 or dtype == torch.float32:
        return 0
    return -length % STEP if _plans_each_length(device) else 0


def extra_tokens(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool) -> int:
    """For (batch, heads, length, width)."""
    length = query.shape[2]
    return extra_after(length, query.dtype, query.device, mask, causal) if length == key.shape[2] else 0


def padded_mask(extra: int, mask: Tensor | None) -> Tensor | None:
    """No query sees the new keys. The new queries see the old ones, since a softmax over nothing is NaN."""
    if mask is None:
        return None
    visible, hidden = (True, False) if mask.dtype == torch.bool else (0.0, -torch.inf)
    return F.pad(F.pad(mask, (0, 0, 0, extra), value=visible), (0, extra), value=hidden)


def padded(extra: int, mask: Tensor | None, *tensors: Tensor) -> tuple[Tensor | None, list[Tensor]]:
    mask = padded_mask(extra, mask)
    zeros = [tensor.new_zeros(tensor.shape[0], extra, tensor.shape[1], tensor.shape[3]) for tensor in tensors]
    # Token by token in memory, as the projections on both sides have them.
    return mask, [torch.cat((t.transpose(1, 2), z), 1).transpose(1, 2) for t, z in zip(tensors, zeros, strict=True)]


class _WithOwnPadding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, extra: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.length, views = tensors[0].shape[1], []
        for tensor in tensors:
            (batch, length, heads, width), (by_batch, by_token, by_head, _) = tensor.shape, tensor.stride()
            views.append(tensor.as_strided((batch, heads, length + extra, width), (by_batch, by_head, by_token, 1)))
        return tuple(views)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[grad.transpose(1, 2).narrow(1, 0, ctx.length) for grad in grads]


_with_own_padding = apply_without_transforms(_WithOwnPadding)


def with_own_padding(extra: int, *tensors: Tensor) -> list[Tensor]:
    """`padded` with no copy, for results of the heads stage under `length_step=STEP`, whose memory has the zeros.

    They come as (batch, length, heads, width). A graph cannot hold this, as it reads past their shapes.
    """
    return list(_with_own_padding(extra, *tensors))
