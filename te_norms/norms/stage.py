"""What every Function that starts with a norm does around the norm's ops."""

import functools
import math

import torch
from torch import Tensor

from te_norms.norms.dispatch import norm_backward
from te_norms.norms.types import GradientDtypes, NormOptions
from te_norms.runtime.checks import check_choice, check_companion, check_eps, check_saved

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]  # input, residual, weight, bias
CASTING_MODES = {"fp32": "fp32", "gemma": "fp32", "llama": "llama", "none": "none"}


@functools.lru_cache(maxsize=1024)
def norm_options(
    centered: bool, eps: float, weight_offset: float, casting_mode: str, dtype: torch.dtype
) -> NormOptions:
    """Checked options for an input of `dtype`."""
    check_eps(eps)
    check_choice("casting_mode", casting_mode, tuple(CASTING_MODES))
    if not math.isfinite(weight_offset):
        raise ValueError(f"weight_offset must be finite, got {weight_offset}")
    mode = CASTING_MODES[casting_mode]
    return NormOptions(centered, eps, weight_offset, mode, torch.float32 if mode == "fp32" else dtype)


def check_weight_offset(weight: Tensor | None, weight_offset: float) -> None:
    if weight is None and weight_offset != 0:
        raise ValueError(f"weight_offset={weight_offset} needs a weight")


def check_sm_margin(sm_margin: int) -> None:
    if sm_margin < 0:
        raise ValueError(f"sm_margin must not be negative, got {sm_margin}")


def check_norm_arguments(x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> None:
    shape = x.shape
    check_companion("the norm's weight", weight, shape[-1:], x)
    check_companion("the norm's bias", bias, shape[-1:], x)
    check_companion("residual", residual, shape, x)


def sum_dtype_of(x: Tensor, residual: Tensor | None) -> torch.dtype | None:
    """The dtype of `x + residual`."""
    if residual is None:
        return None
    return x.dtype if x.dtype == residual.dtype else torch.float32


def gradient_dtype(tensor: Tensor | None) -> torch.dtype | None:
    """The dtype of the gradient that `tensor` needs, if it needs one."""
    return tensor.dtype if tensor is not None and tensor.requires_grad else None


@functools.cache
def _computed(wanted: GradientDtypes) -> GradientDtypes:
    """The input and the residual share one gradient, unless their dtypes differ."""
    if wanted.input is None or wanted.input == wanted.residual:
        return wanted._replace(input=wanted.residual, residual=None)
    return wanted


def norm_gradients(
    options: NormOptions,
    wanted: GradientDtypes,
    dy: Tensor | None,
    dsummed: Tensor | None,
    normalised: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
) -> Gradients:
    """From the gradient of the output and that of the residual stream, either of which may be missing."""
    if dy is None:
        dx, dresidual = (None if dtype is None or dsummed is None else dsummed.to(dtype) for dtype in wanted[:2])
        return dx, dresidual, None, None
    check_saved("the norm's input", normalised, dy.shape, rstd.device)
    check_saved("the norm's weight", weight, dy.shape[-1:], rstd.device)
    computed = _computed(wanted)
    dsummed = None if computed.input is None else dsummed
    dx, dresidual, dweight, dbias = norm_backward(options, computed, dy, normalised, mean, rstd, weight, dsummed)
    if dresidual is None and wanted.residual is not None:
        dresidual = dx
    return None if wanted.input is None else dx, dresidual, dweight, dbias
