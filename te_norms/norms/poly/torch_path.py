"""PolyNorm in plain PyTorch, step for step as the kernels compute it."""

import torch
from torch import Tensor

from te_norms.runtime.shapes import as_matrix

_POWERS = (3, 2, 1)


def _rows(x: Tensor) -> Tensor:
    return as_matrix(x).float().contiguous()  # the order of a sum depends on the strides


def statistics(x: Tensor, eps: float) -> Tensor:
    values = _rows(x)
    shrink = values.abs().amax(1).clamp_min(1.0).reciprocal()
    squares = (values * shrink[:, None]).square()
    rstds = [torch.rsqrt((squares**power).mean(1) + eps * shrink ** (2 * power)) for power in _POWERS]
    return torch.stack((*rstds, shrink))


def polynomial(x: Tensor, stats: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    u = _rows(x) * stats[3, :, None]
    cubic, square, linear = (stats[:3] * weight.float()[:, None])[:, :, None]
    return ((cubic * u + square) * u + linear) * u + bias.float()


def backward(dy: Tensor, x: Tensor, stats: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, the weight and the bias."""
    dy, u = _rows(dy), _rows(x) * stats[3, :, None]
    du, dweight = torch.zeros_like(u), []
    for power, gain, rstd in zip(_POWERS, weight.float(), stats[:3, :, None], strict=True):
        unit = u**power * rstd
        projection = (dy * unit).sum(1, keepdim=True)
        du += power * gain * rstd * u ** (power - 1) * (dy - unit * projection / u.shape[1])
        dweight.append(projection.sum())
    return du * stats[3, :, None], torch.stack(dweight), dy.sum()
