"""The options of a cross-entropy, and what its two passes hand each other."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from te_norms.quantization.outputs import Outputs, Request
from te_norms.runtime.options import encodable

IGNORED = -1  # the label of a row that has no loss
CHUNK_ALIGNMENT = 128  # no tile and no scale block is taller


@encodable
class Loss(NamedTuple):
    label_smoothing: float = 0.0
    softcap: float | None = None
    z_loss: float = 0.0


class RowStatistics(NamedTuple):
    """fp32 vectors. A row's logsumexp is kept in two parts, since their sum would round away a small one."""

    loss: Tensor
    peak: Tensor
    log_sum: Tensor  # of exp(logit - peak)
    target_slope: Tensor  # the loss's derivative by the target's logit


class Group(NamedTuple):
    """The transposed gradient of `rows` rows, which several chunks of logits fill in turn."""

    request: Request
    out: Outputs
    rows: int
    first_row: int = 0  # of the chunk in hand: a multiple of `CHUNK_ALIGNMENT`


NO_GROUP = Group(Request(torch.float32), Outputs(), 0)


def checked_loss(label_smoothing: float, softcap: float | None, z_loss: float) -> Loss:
    for name, value in (("label_smoothing", label_smoothing), ("softcap", softcap), ("z_loss", z_loss)):
        if isinstance(value, bool) or not (isinstance(value, (int, float)) or (value is None and name == "softcap")):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {label_smoothing}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None, got {softcap}")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, got {z_loss}")
    return Loss(float(label_smoothing), None if softcap is None else float(softcap), float(z_loss))
