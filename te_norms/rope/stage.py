"""What every Function that ends with the heads stage does around its ops."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_norms.quantization.outputs import Request
from te_norms.quantization.slots import Slot
from te_norms.rope.dispatch import heads_backward
from te_norms.rope.types import MAX_HEAD_WIDTH, HeadGradients, Heads, HeadTensors
from te_norms.runtime.checks import check_companion, check_saved
from te_norms.runtime.steps import from_torch


def check_heads(heads: Heads, tensors: HeadTensors, features: int, x: Tensor) -> None:
    """For a projection of `features` columns, made from `x`. Whoever makes the tables gives them their rows."""
    if heads.total * heads.width != features:
        raise ValueError(f"{heads.total} heads of width {heads.width} cannot be made from {features} features")
    if heads.width > MAX_HEAD_WIDTH:
        raise ValueError(f"a head can be {MAX_HEAD_WIDTH} wide at most, got {heads.width}")
    if heads.rotary % 2 or heads.rotary > heads.width:
        raise ValueError(f"the rotary angles need an even width of {heads.width} at most, got {heads.rotary}")
    for name, parameter in zip(HeadTensors._fields, tensors.parameters(), strict=False):
        check_companion(f"the QK-norm's {name}", parameter, (heads.width,), x)
    if heads.rotary:
        check_companion("the rotary table", tensors.cos, (len(tensors.cos), heads.rotary), x)
        check_companion("the rotary table", tensors.sin, tensors.cos.shape, x)


def _zeros_if_unused(heads: Heads, grads: Sequence[Any]) -> list[Tensor | None]:
    some = next(grad for grad in grads if grad is not None)
    zeros = functools.partial(torch.zeros, dtype=some.dtype, device=some.device)
    shapes = [(*some.shape[:-2], count, heads.width) for count in heads[:3]]
    return [
        from_torch(shape, some.dtype, zeros, shape) if grad is None and count else grad
        for grad, count, shape in zip(grads, heads[:3], shapes, strict=True)
    ]


def head_gradients(
    heads: Heads,
    request: Request,
    dtypes: tuple[torch.dtype | None, ...],
    grads: Sequence[Tensor | None],
    x: Tensor | None,
    tensors: HeadTensors,
    slot: Slot,
) -> HeadGradients:
    """From the gradients of the queries, the keys and the values, of which one is enough."""
    device = next(grad for grad in grads if grad is not None).device
    weights = tensors.query_weight, tensors.key_weight
    for weight in weights:
        check_saved("a QK-norm's weight", weight, (heads.width,), device)
    grads = _zeros_if_unused(heads, grads)
    return heads_backward(heads, request, dtypes, *grads, x, *weights, tensors.cos, tensors.sin, *slot)
