"""The options and results that the norm's ops, kernels and PyTorch path share."""

from typing import NamedTuple

import torch
from torch import Tensor

from te_norms.quantization.outputs import Outputs
from te_norms.runtime.options import encodable


@encodable
class NormOptions(NamedTuple):
    """`y = (h - mean) * rstd * (weight + weight_offset) + bias`, where `h = x + residual`."""

    centered: bool  # LayerNorm; RMSNorm has no mean
    eps: float
    weight_offset: float = 0.0
    casting_mode: str = "fp32"  # "llama" rounds the normalised value to `casting_dtype`; "none" rounds every step
    casting_dtype: torch.dtype = torch.float32


class NormResult(NamedTuple):
    out: Outputs
    summed: Tensor | None
    mean: Tensor | None
    rstd: Tensor


@encodable
class GradientDtypes(NamedTuple):
    """The gradients to compute, each by its dtype. The residual's equals the input's, so ask only if they differ."""

    input: torch.dtype | None
    residual: torch.dtype | None
    weight: torch.dtype | None
    bias: torch.dtype | None
    sm_margin: int = 0  # multiprocessors to leave free


class NormGradients(NamedTuple):
    input: Tensor | None
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
