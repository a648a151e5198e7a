"""`rms_norm` and `layer_norm`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_norms.norms.dispatch import norm_forward
from te_norms.norms.stage import (
    Gradients,
    check_norm_arguments,
    check_sm_margin,
    check_weight_offset,
    gradient_dtype,
    norm_gradients,
    norm_options,
    sum_dtype_of,
)
from te_norms.norms.types import GradientDtypes, NormOptions, NormResult
from te_norms.quantization.order import Order
from te_norms.quantization.outputs import Request
from te_norms.quantization.quantizers import Quantizer, order_for
from te_norms.quantization.tensor import anchor_and_parts, mark_constant
from te_norms.runtime.checks import check_companion, check_dtype, check_float_tensor, check_input
from te_norms.runtime.dtensor import TokenShards, is_dtensor
from te_norms.runtime.ops import graph_entry
from te_norms.runtime.replay import is_rehearsal, replayed
from te_norms.runtime.steps import empty
from te_norms.runtime.transforms import refuse_unusual_backward


class NormCall(NamedTuple):
    """The arguments of a norm, besides its tensors and its order."""

    centered: bool
    eps: float
    weight_offset: float
    casting_mode: str
    casting_dtype: torch.dtype
    out_dtype: torch.dtype
    sum_dtype: torch.dtype | None
    keep_dense: bool
    return_residual: bool
    return_stats: bool = False
    sm_margin: int = 0


@functools.lru_cache(maxsize=1024)
def _checked_options(call: NormCall, casts: bool) -> NormOptions:
    check_dtype("out_dtype", call.out_dtype)
    check_dtype("residual_dtype", call.sum_dtype or call.out_dtype)
    check_sm_margin(call.sm_margin)
    if call.keep_dense and not casts:
        raise ValueError("keep_high_precision=True needs a quantizer")
    return norm_options(*call[:5])


def _norm_gradients(options: NormOptions, wanted: GradientDtypes, tensors: tuple[Any, ...]) -> Gradients:
    return norm_gradients(options, wanted, *tensors)


def _norm_forward(
    options: NormOptions, request: Request, sum_dtype: Any, wanted: GradientDtypes | None, tensors: tuple[Any, ...]
) -> NormResult:
    result = norm_forward(options, request, sum_dtype, *tensors)
    if wanted is not None and is_rehearsal():
        h = tensors[0] if result.summed is None else result.summed
        dy = empty(h.shape, request.dtype, h.device)
        norm_gradients(options, wanted, dy, result.summed, h, result.mean, result.rstd, tensors[2])
    return result


def _forward(
    tensors: tuple[Any, ...], call: NormCall, order: Order, wanted: GradientDtypes | None
) -> tuple[tuple[Any, ...], NormOptions, NormResult]:
    """First what the Function returns: what `anchor_and_parts` gives, mean, rstd and the residual stream."""
    x, options = tensors[0], _checked_options(call, order.spec is not None)
    request, slot = order.resolve(call.out_dtype, call.keep_dense)
    result = replayed(_norm_forward, (options, request, call.sum_dtype, wanted), x.device, tensors + slot)
    stats = (result.mean, result.rstd) if call.return_stats else (None, None)
    stream = x if call.return_residual and result.summed is None else result.summed
    return (*anchor_and_parts(result.out, x.shape, call.out_dtype, x), *stats, stream), options, result


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: NormCall, order: Order, *tensors: Any) -> tuple[Any, ...]:
        """`tensors` are the input, the residual, the weight and the bias."""
        ctx.wanted = GradientDtypes._make((*map(gradient_dtype, tensors), call.sm_margin))
        results, ctx.options, (_, summed, mean, rstd) = _forward(tensors, call, order, ctx.wanted)
        if call.return_stats or order.spec is not None:
            mark_constant(ctx, *results[1:7])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(tensors[0] if summed is None else summed, mean, rstd, tensors[2])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_unusual_backward(grads[0])
        tensors: tuple[Any, ...] = (grads[0], grads[-1], *ctx.saved_tensors)
        return None, None, *replayed(_norm_gradients, (ctx.options, ctx.wanted), tensors[2].device, tensors)


@graph_entry
def normalize(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, call: NormCall, order: Order
) -> tuple[Any, ...]:
    """The output's anchor and parts, then mean, rstd and the residual stream, from tensors that have been checked."""
    if torch.is_grad_enabled():
        return _Normalize.apply(call, order, x, residual, weight, bias)
    return _forward((x, residual, weight, bias), call, order, None)[0]


def _normalized_dims(
    x: Tensor, normalized_shape: int | Sequence[int] | None, weight: Tensor | None, bias: Tensor | None
) -> int:
    if normalized_shape is None:
        parameter = bias if weight is None else weight
        if not isinstance(parameter, Tensor) or parameter.dim() <= 1:
            return 1
        normalized_shape = parameter.shape
    shape = tuple(normalized_shape) if isinstance(normalized_shape, (tuple, list)) else (normalized_shape,)
    if not shape or tuple(x.shape[-len(shape) :]) != shape:
        raise ValueError(f"the input's shape {tuple(x.shape)} does not end with the normalized shape {shape}")
    return len(shape)


def _norm(
    centered: bool,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    normalized_shape: int | Sequence[int] | None,
    residual: Tensor | None,
    return_residual: bool,
    weight_offset: float,
    casting_mode: str,
    quantizer: Quantizer | None,
    out_dtype: torch.dtype | None,
    residual_dtype: torch.dtype | None,
    keep_high_precision: bool,
    return_stats: bool,
    sm_margin: int,
) -> Any:
    if is_dtensor(x):
        shards = TokenShards(x, _normalized_dims(x, normalized_shape, weight, bias), quantizer)
        local = _norm(
            centered, shards.local(x), shards.parameter(weight), shards.parameter(bias, "the bias"), eps,
            normalized_shape, shards.local(residual, "residual"), return_residual, weight_offset, casting_mode, None,
            out_dtype, residual_dtype, keep_high_precision, return_stats, sm_margin,
        )  # fmt: skip
        return shards.wrap(local)
    check_float_tensor("input", x)
    shape, dims = x.shape, _normalized_dims(x, normalized_shape, weight, bias)
    if dims > 1:
        if quantizer is not None:
            raise ValueError(f"a quantizer needs one normalized dimension, got {tuple(shape[-dims:])}: flatten them")
        for name, tensor, needed in (
            ("weight", weight, shape[-dims:]),
            ("bias", bias, shape[-dims:]),
            ("residual", residual, shape),
        ):
            check_companion(name, tensor, needed, x)
        x = x.flatten(-dims)
        residual, weight, bias = (
            None if tensor is None else tensor.flatten(-dims) for tensor in (residual, weight, bias)
        )
    check_input(x)
    check_norm_arguments(x, residual, weight, bias)
    check_weight_offset(weight, weight_offset)
    has_stream = return_residual or residual is not None
    if residual_dtype is not None and not has_stream:
        raise ValueError("residual_dtype needs a residual or return_residual=True")
    sum_dtype = sum_dtype_of(x, residual)
    if residual_dtype is not None and (residual is not None or residual_dtype != x.dtype):
        sum_dtype = residual_dtype

    order = order_for(quantizer, x)
    call = NormCall(
        centered, float(eps), float(weight_offset), casting_mode, x.dtype, out_dtype or x.dtype, sum_dtype,
        keep_high_precision, return_residual, return_stats, int(sm_margin),
    )  # fmt: skip
    results = normalize(x, residual, weight, bias, call, order)
    y = order.deliver(results, keep_high_precision) if dims == 1 else results[0].view(shape)
    if not (has_stream or return_stats):
        return y
    stats = [stat.view(shape[:-dims]) for stat in results[5:7] if stat is not None]
    stream = [results[7] if dims == 1 else results[7].view(shape)] if has_stream else []
    return (y, *stats, *stream)


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    normalized_shape: int | Sequence[int] | None = None,
    residual: Tensor | None = None,
    return_residual: bool = False,
    weight_offset: float = 0.0,
    casting_mode: str = "fp32",
    quantizer: Quantizer | None = None,
    out_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    keep_high_precision: bool = False,
    return_stats: bool = False,
    sm_margin: int = 0,
) -> Any:
    """`y = h * rsqrt(mean(h²) + eps) * (weight + weight_offset)`, where `h = x + residual`.

    Returns `y`, then `rstd` if `return_stats`, then `h` if there is a `residual` or `return_residual` is set.

    Args:
        normalized_shape: the trailing dimensions to normalise; by default the weight's, or else the last.
        return_residual: returns `h` without a `residual`, so that its gradient is added inside the backward kernel.
        casting_mode: `"fp32"` (or `"gemma"`) rounds once, at the end. `"llama"` also rounds to the dtype of `x` before
            the weight is applied. `"none"` rounds to it after every elementwise step.
        quantizer: makes `y` a `QuantizedTensor`, with the bytes that `quantizer(y)` would give. It needs a
            `normalized_shape` of one dimension.
        weight_offset: 1.0 for Gemma, and for Transformer Engine's `zero_centered_gamma`.
        return_stats: the statistics are fp32, one for each row, and have no gradient.
        out_dtype: of `y`, or what it is rounded to before the cast; by default that of `x`.
        residual_dtype: `h` is rounded to this before it is normalised; by default the dtype of `x + residual`.
        keep_high_precision: with a quantizer, also writes `y.high_precision`, in the same pass.
        sm_margin: multiprocessors that the backward kernel leaves free. The forward kernel holds none for long.
    """
    return _norm(
        False, x, weight, None, eps, normalized_shape, residual, return_residual, weight_offset, casting_mode,
        quantizer, out_dtype, residual_dtype, keep_high_precision, return_stats, sm_margin,
    )  # fmt: skip


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    normalized_shape: int | Sequence[int] | None = None,
    residual: Tensor | None = None,
    return_residual: bool = False,
    weight_offset: float = 0.0,
    casting_mode: str = "fp32",
    quantizer: Quantizer | None = None,
    out_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    keep_high_precision: bool = False,
    return_stats: bool = False,
    sm_margin: int = 0,
) -> Any:
    """`y = (h - mean(h)) * rsqrt(var(h) + eps) * (weight + weight_offset) + bias`, where `h = x + residual`.

    The keywords are those of `rms_norm`; `return_stats` gives `mean` and `rstd`.
    """
    return _norm(
        True, x, weight, bias, eps, normalized_shape, residual, return_residual, weight_offset, casting_mode,
        quantizer, out_dtype, residual_dtype, keep_high_precision, return_stats, sm_margin,
    )  # fmt: skip
