"""`poly_norm`."""

from typing import Any

import torch
from torch import Tensor

from te_norms.norms.poly.dispatch import poly_norm_backward, poly_norm_forward
from te_norms.quantization.order import Order
from te_norms.quantization.outputs import Request
from te_norms.quantization.quantizers import Quantizer, order_for
from te_norms.quantization.slots import Slot
from te_norms.quantization.tensor import anchor_and_parts, mark_constant
from te_norms.runtime.checks import (
    check_companion,
    check_dtype,
    check_eps,
    check_float_tensor,
    check_input,
    check_saved,
)
from te_norms.runtime.dtensor import TokenShards, is_dtensor
from te_norms.runtime.ops import graph_entry
from te_norms.runtime.transforms import refuse_unusual_backward


class _PolyNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, request: Request, slot: Slot
    ) -> tuple[Any, ...]:
        out, stats = poly_norm_forward(eps, request, x, weight, bias, *slot)
        results = anchor_and_parts(out, x.shape, request.dtype, x)
        mark_constant(ctx, *results[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, stats, weight, bias)
        return results

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        refuse_unusual_backward(dy)
        if dy is None:
            return (None,) * 6
        x, stats, weight, bias = ctx.saved_tensors
        check_saved("the weight", weight, (3,), dy.device)
        return *poly_norm_backward(ctx.needs_input_grad[:3], dy, x, stats, weight, bias), None, None, None


@graph_entry
def _apply(
    x: Tensor, weight: Tensor, bias: Tensor, order: Order, eps: float, dtype: torch.dtype, keep_dense: bool
) -> tuple[Any, ...]:
    check_eps(float(eps))
    return _PolyNorm.apply(x, weight, bias, float(eps), *order.resolve(dtype, keep_dense))


def poly_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float = 1e-6,
    *,
    quantizer: Quantizer | None = None,
    out_dtype: torch.dtype | None = None,
    keep_high_precision: bool = False,
) -> Any:
    """`weight[0] * n(x³) + weight[1] * n(x²) + weight[2] * n(x) + bias`, where `n(u) = u * rsqrt(mean(u²) + eps)`.

    `weight` has shape (3,), and `bias` shape () or (1,). The keywords are those of `rms_norm`.
    Rows are rescaled first, so large inputs do not overflow in `mean(x⁶)`.
    """
    if is_dtensor(x):
        shards = TokenShards(x, 1, quantizer)
        local = shards.local(x), shards.parameter(weight), shards.parameter(bias, "the bias")
        return shards.wrap(poly_norm(*local, eps, out_dtype=out_dtype, keep_high_precision=keep_high_precision))
    check_input(x)
    check_float_tensor("weight", weight)
    check_float_tensor("bias", bias)
    check_companion("weight", weight, (3,), x)
    check_companion("bias", bias, (1,) if bias.dim() else (), x)
    check_dtype("out_dtype", out_dtype or x.dtype)
    if keep_high_precision and quantizer is None:
        raise ValueError("keep_high_precision=True needs a quantizer")
    order = order_for(quantizer, x)
    results = _apply(x, weight, bias, order, eps, out_dtype or x.dtype, keep_high_precision)
    return order.deliver(results, keep_high_precision)
