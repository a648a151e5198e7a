"""The tensor through which a quantized tensor's gradient flows.

Autograd would cast the gradient of an FP8 tensor to FP8, so a zero-stride one in high precision stands in.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_norms.quantization.cast import recast
from te_norms.quantization.outputs import Request
from te_norms.quantization.parts import Parts, cropped, directions, matrix_shape
from te_norms.quantization.spec import Spec
from te_norms.runtime.ops import graph_entry
from te_norms.runtime.shapes import reshaped


def new_anchor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty((), dtype=dtype, device=device).expand(shape)


class _Follow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        ctx.device = source.device
        return new_anchor(source.shape, dtype, device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.to(ctx.device), None, None


@graph_entry
def anchor_for(source: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An anchor that hands its gradient to `source`, without keeping that tensor's memory."""
    return _Follow.apply(source, dtype, device)


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, spec: Spec, parts: Parts, dtype: torch.dtype) -> Tensor:
        (rowwise, columnwise), request = directions(parts), Request(dtype, dense=True)
        values = recast(spec, request, *(rowwise or columnwise)).dense  # type: ignore[misc]
        values = cropped(values if rowwise else values.T, *matrix_shape(anchor.shape))
        return reshaped(values.contiguous(), anchor.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None


@graph_entry
def dequantized(anchor: Tensor, spec: Spec, parts: Parts, dtype: torch.dtype) -> Tensor:
    return _Dequantize.apply(anchor, spec, parts, dtype)
