"""Pads attention to a few lengths where cuDNN runs it: on an H100 it plans each new length for about 145 ms.

The rule has no state, so a recompute and a resumed run take the kernels that the first run took.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from te_norms.runtime.options import at_trace_time

STEP = 128  # the kernels' own tiles are as long


@at_trace_time
def _plans_each_length(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip or not torch.backends.cuda.cudnn_sdp_enabled():
        return False
    return torch.cuda.get_device_capability(device)[0] in (9, 10)  # elsewhere torch prefers other kernels


def extra_tokens(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool) -> int:
    """For (batch, heads, length, width). Only causality or a mask can hide them."""
    length = query.shape[2]
    can_hide = causal if mask is None else mask.dim() == 4 and mask.shape[2] == length == mask.shape[3]
    if not can_hide or length != key.shape[2] or length == 1 or query.dtype == torch.float32:
        return 0
    return -length % STEP if _plans_each_length(query.device) else 0


def padded(extra: int, mask: Tensor | None, *tensors: Tensor) -> tuple[Tensor | None, list[Tensor]]:
    """No query sees the new keys. The new queries see the old ones, since a softmax over nothing is NaN."""
    if mask is not None:
        visible, hidden = (True, False) if mask.dtype == torch.bool else (0.0, -torch.inf)
        mask = F.pad(F.pad(mask, (0, 0, 0, extra), value=visible), (0, extra), value=hidden)
    zeros = [tensor.new_zeros(tensor.shape[0], extra, tensor.shape[1], tensor.shape[3]) for tensor in tensors]
    # Token by token in memory, as the projections on both sides have them.
    return mask, [torch.cat((t.transpose(1, 2), z), 1).transpose(1, 2) for t, z in zip(tensors, zeros, strict=True)]
