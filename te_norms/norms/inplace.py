"""`fused_add_rms_norm_`: the residual add and RMSNorm, written over their inputs."""

from typing import Any

import torch
from torch import Tensor

from te_norms.norms.dispatch import write_norm
from te_norms.norms.overlap import overlap, overlaps_itself
from te_norms.norms.stage import check_norm_arguments, check_weight_offset, norm_options
from te_norms.norms.types import NormOptions, NormResult
from te_norms.quantization.order import Order
from te_norms.quantization.outputs import Outputs, Request, allocate
from te_norms.quantization.parts import Parts
from te_norms.quantization.quantizers import Quantizer, order_for
from te_norms.runtime.checks import check_float_tensor, check_input
from te_norms.runtime.internals import dispatch_mode_count
from te_norms.runtime.ops import graph_entry
from te_norms.runtime.options import decode, encode
from te_norms.runtime.shapes import as_matrix, has_even_rows, row_count, with_own_memory

# A tile of narrower rows can have fewer elements than threads, and one warp could then read what another has written.
_MIN_DIRECT_WIDTH = 32


def _refuse_overlap(x: Tensor, residual: Tensor, weight: Tensor | None) -> None:
    for name, target in (("the input", x), ("residual", residual)):
        if overlaps_itself(target):
            raise ValueError(f"{name} has elements that share memory (strides {target.stride()}): clone it first")
        if weight is not None and overlap(target, weight):
            raise ValueError(f"{name} shares memory with the weight, and is about to be overwritten")
    if overlap(x, residual):
        raise ValueError("the input and residual share memory, and each is about to be overwritten")


def _writable_rows(x: Tensor) -> Tensor | None:
    """`x` as a kernel can write it, if it can."""
    if x.shape[-1] < _MIN_DIRECT_WIDTH or with_own_memory(x) is not x:
        return None
    if x.is_contiguous():
        return x
    return as_matrix(x) if has_even_rows(x) else None


def _overwrite(
    options: NormOptions,
    request: Request,
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    scale: Tensor | None,
    amax: Tensor | None,
    data: Tensor | None,
    scale_inv: Tensor | None,
    data_t: Tensor | None,
    scale_inv_t: Tensor | None,
) -> None:
    if x.is_meta:
        return
    if x.numel():
        _refuse_overlap(x, residual, weight)
    x_rows, residual_rows = _writable_rows(x), _writable_rows(residual)
    dense = x.new_empty(x.shape) if x_rows is None else x_rows
    summed = residual.new_empty(x.shape) if residual_rows is None else residual_rows
    rstd = torch.empty(row_count(x), dtype=torch.float32, device=x.device)
    result = NormResult(Outputs(dense, data, scale_inv, data_t, scale_inv_t), summed, None, rstd)
    write_norm(options, request, x, residual, weight, None, result, scale, amax)
    if x_rows is None:
        x.copy_(dense)
    if residual_rows is None:
        residual.copy_(summed)


# The FP8 buffers are arguments, because a traced op that mutates cannot return optional tensors.
@torch.library.custom_op(
    "te_norms::fused_add_rms_norm_",
    mutates_args=("x", "residual", "amax", "data", "scale_inv", "data_t", "scale_inv_t"),
    schema="(str options, str request, Tensor(a!) x, Tensor(b!) residual, Tensor? weight, Tensor? scale, "
    "Tensor(c!)? amax, Tensor(d!)? data, Tensor(e!)? scale_inv, Tensor(f!)? data_t, Tensor(g!)? scale_inv_t) -> ()",
)
def _registered(options: str, request: str, *tensors: Any) -> None:
    _overwrite(decode(options), decode(request), *tensors)


@graph_entry
def _apply(
    x: Tensor, residual: Tensor, weight: Tensor | None, order: Order, eps: float, offset: float, casting_mode: str
) -> Parts:
    options = norm_options(False, float(eps), float(offset), casting_mode, x.dtype)
    request, slot = order.resolve(x.dtype, True)
    parts: Any = (None,) * 4 if order.spec is None else allocate(request._replace(dense=False), x.shape, x.device)[1:5]
    tensors: Any = (x, residual, weight, *slot, *parts)
    if dispatch_mode_count():
        _registered(encode(options), encode(request), *tensors)
    else:
        _overwrite(options, request, *tensors)
        torch.autograd.graph.increment_version((x, residual))  # so that a backward that saved either one fails
    return parts


def fused_add_rms_norm_(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    casting_mode: str = "fp32",
    quantizer: Quantizer | None = None,
) -> tuple[Any, Tensor]:
    """Adds `x` to `residual`, then overwrites `x` with the RMSNorm of that sum. For inference: it has no gradient.

    Returns `(x, residual)`; with a `quantizer`, the first is a `QuantizedTensor` whose `high_precision` is `x`.
    The two may be any views that share no memory, and may differ in dtype. The keywords are those of `rms_norm`.
    One kernel writes evenly spaced rows of 32 or more adjacent elements directly; any other view costs a copy.

    It raises if `x`, `residual` and `weight` share memory, or if gradients are on and one of them requires one. A later
    backward that had saved `x` or `residual` raises, as after any in-place op.
    """
    check_input(x)
    check_float_tensor("residual", residual)
    check_norm_arguments(x, residual, weight, None)
    check_weight_offset(weight, weight_offset)
    if torch.is_grad_enabled():
        for name, tensor in (("input", x), ("residual", residual), ("weight", weight)):
            if tensor is not None and tensor.requires_grad:
                raise RuntimeError(
                    f"fused_add_rms_norm_ has no gradient, but its {name} requires one: "
                    "call it under torch.no_grad(), or train with rms_norm(x, weight, residual=residual)"
                )
    order = order_for(quantizer, x)
    parts = _apply(x, residual, weight, order, eps, weight_offset, casting_mode)
    return order.deliver((x, *parts), True), residual
