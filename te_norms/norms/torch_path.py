"""The norms in plain PyTorch, step for step as the kernels compute them."""

import torch
from torch import Tensor

from te_norms.norms.types import NormGradients, NormOptions, NormResult
from te_norms.runtime.shapes import as_matrix


def statistics(options: NormOptions, x: Tensor, residual: Tensor | None, result: NormResult) -> Tensor:
    """Fills in the sum and the statistics, and returns the tensor to normalise."""
    if result.summed is not None:
        total = x if residual is None else x.float() + residual.float()
        x = result.summed.copy_(total.reshape(result.summed.shape))
    values = as_matrix(x).float().contiguous()  # the order of a sum depends on the strides
    if result.mean is not None:
        values = values - result.mean.copy_(values.mean(1))[:, None]
    result.rstd.copy_(torch.rsqrt(values.square().mean(1) + options.eps))
    return x


def _centered(x: Tensor, mean: Tensor | None) -> Tensor:
    values = as_matrix(x).float().contiguous()
    return values if mean is None else values - mean[:, None]


def normalized(
    options: NormOptions, x: Tensor, mean: Tensor | None, rstd: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    def rounded(values: Tensor, *modes: str) -> Tensor:
        return values.to(options.casting_dtype).float() if options.casting_mode in modes else values

    y = rounded(rounded(_centered(x, mean), "none") * rounded(rstd, "none")[:, None], "llama", "none")
    if weight is not None:
        gain = weight.float() + options.weight_offset if options.weight_offset else weight.float()
        y = rounded(y * rounded(gain, "none"), "none")
    return y if bias is None else y + bias.float()


def backward(
    options: NormOptions,
    dy: Tensor,
    x: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
    dsummed: Tensor | None,
    grads: NormGradients,
) -> None:
    dy = as_matrix(dy).float().contiguous()
    unit = _centered(x, mean) * rstd[:, None]
    if grads.weight is not None:
        grads.weight.copy_((dy * unit).sum(0))
    if grads.bias is not None:
        grads.bias.copy_(dy.sum(0))
    if grads.input is None:
        return
    dunit = dy if weight is None else dy * (weight.float() + options.weight_offset)
    dx = dunit - unit * (dunit * unit).mean(1, keepdim=True)
    if mean is not None:
        dx -= dunit.mean(1, keepdim=True)
    dx *= rstd[:, None]
    if dsummed is not None:
        dx += as_matrix(dsummed)
    for target in (grads.input, grads.residual):
        if target is not None:
            target.copy_(dx.reshape(target.shape))
