"""The activations in plain PyTorch, step for step as the kernels compute them."""

import math

import torch
from torch import Tensor

from te_norms.activations.types import Activation
from te_norms.runtime.shapes import as_matrix

# GELU's tanh form is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x^3).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def _value(act: Activation, a: Tensor) -> Tensor:
    """Adding `a * 0` keeps an infinity visible where the function would flatten it."""
    if act.function == "swish":
        return a * torch.sigmoid(act.alpha * a)
    if act.function == "gelu_tanh":
        return a * torch.sigmoid(a * (GELU_LINEAR + GELU_CUBIC * a * a))
    if act.function == "gelu_erf":
        return a * (0.5 + 0.5 * torch.erf(a * math.sqrt(0.5)))
    if act.function == "sigmoid":
        return torch.sigmoid(a) + a * 0
    positive = torch.where(a > 0, a, 0.0) + a * 0
    return positive if act.function == "relu" else positive * positive


def _slope(act: Activation, a: Tensor) -> Tensor:
    if act.function == "swish":
        gate = torch.sigmoid(act.alpha * a)
        return gate + gate * (1 - gate) * a * act.alpha
    if act.function == "gelu_tanh":
        gate = torch.sigmoid(a * (GELU_LINEAR + GELU_CUBIC * a * a))
        return gate + gate * (1 - gate) * a * (GELU_LINEAR + 3 * GELU_CUBIC * a * a)
    if act.function == "gelu_erf":
        return 0.5 + 0.5 * torch.erf(a * math.sqrt(0.5)) + a * torch.exp(-0.5 * a * a) / math.sqrt(2 * math.pi)
    if act.function == "sigmoid":
        gate = torch.sigmoid(a)
        return gate * (1 - gate) + a * 0
    return torch.where(a > 0, 1.0 if act.function == "relu" else 2 * a, 0.0) + a * 0


def _joined(x: Tensor, up: Tensor | None, bias: Tensor | None) -> Tensor:
    values = as_matrix(x if up is None else torch.cat((x, up), -1)).float().contiguous()
    return values if bias is None else values + bias.float()


def _halves(act: Activation, values: Tensor) -> tuple[Tensor, ...]:
    return (values[:, ::2], values[:, 1::2]) if act.interleaved else values.chunk(2, 1)


def _clamped_halves(act: Activation, values: Tensor) -> tuple[Tensor, Tensor]:
    a, b = _halves(act, values)
    if act.limit is None:
        return a, b
    return a.clamp_max(act.limit) + a * 0, b.clamp(-act.limit, act.limit) + b * 0 + act.linear_offset


def forward(act: Activation, x: Tensor, up: Tensor | None, bias: Tensor | None) -> Tensor:
    values = _joined(x, up, bias)
    if not act.gated:
        return _value(act, values)
    a, b = _clamped_halves(act, values)
    return _value(act, a) * b


def backward(act: Activation, dy: Tensor, x: Tensor, up: Tensor | None, bias: Tensor | None) -> Tensor:
    values, dy = _joined(x, up, bias), as_matrix(dy).float()
    if not act.gated:
        return dy * _slope(act, values)
    a, b = _clamped_halves(act, values)
    da, db = dy * b * _slope(act, a), dy * _value(act, a)
    if act.limit is not None:
        raw_a, raw_b = _halves(act, values)
        da, db = da * (raw_a <= act.limit), db * (raw_b.abs() <= act.limit)
    return torch.stack((da, db), 2 if act.interleaved else 1).flatten(1)
