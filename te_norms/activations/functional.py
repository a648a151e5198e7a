"""`activation`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from te_norms.activations.dispatch import activation_backward, activation_forward, output_width
from te_norms.activations.types import Activation, activation_named
from te_norms.quantization.delayed import Slot
from te_norms.quantization.outputs import Request
from te_norms.quantization.quantizers import Order, Quantizer, order_for, request_for, wrap_result
from te_norms.quantization.tensor import anchor_and_parts, mark_constant
from te_norms.runtime.checks import check_companion, check_dtype, check_input
from te_norms.runtime.ops import graph_entry, refuse_double_backward

_NO_REPLAY = Request(torch.float32)


class Activate(torch.autograd.Function):
    """Returns the five `anchor_and_parts`. The gradient arrives in `dtype`, whatever the request rounds to."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up: Tensor | None,
        bias: Tensor | None,
        act: Activation,
        request: Request,
        slot: Slot,
        dtype: torch.dtype,
    ) -> tuple[Any, ...]:
        out = activation_forward(act, request, x, up, bias, *slot)
        results = anchor_and_parts(out, (*x.shape[:-1], output_width(act, x, up)), dtype, x)
        mark_constant(ctx, *results[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, up, bias)
        ctx.act = act
        return results

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        if dy is None:
            return (None,) * 7
        x, up, bias = ctx.saved_tensors
        needs_x, needs_up, needs_bias = ctx.needs_input_grad[:3]
        request = Request(x.dtype, needs_x or needs_up, sum_dtype=bias.dtype if needs_bias else None)
        grads = activation_backward(ctx.act, request, _NO_REPLAY, dy, x, up, bias, None, None, None).input
        halves = (grads.dense, None) if up is None or grads.dense is None else grads.dense.chunk(2, -1)
        return *halves, grads.column_sums, None, None, None, None


def check_activation_arguments(act: Activation, name: str, x: Tensor, up: Tensor | None, bias: Tensor | None) -> None:
    width = x.shape[-1]
    if up is not None:
        if not act.gated:
            raise ValueError(f"`up` is the second half of a gated activation, and {name!r} is not one")
        check_companion("up", up, x.shape, x)
        if up.dtype != x.dtype:
            raise TypeError(f"up is {up.dtype}, but the input is {x.dtype}")
        width *= 2
    elif act.gated and width % 2:
        raise ValueError(f"{name!r} splits the last dimension in two, but the input has shape {tuple(x.shape)}")
    check_companion("bias", bias, (width,), x)


@graph_entry
def _apply(
    x: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    name: str,
    parameters: tuple[tuple[str, float], ...],
    order: Order,
    dtype: torch.dtype,
    keep_dense: bool,
) -> tuple[Any, ...]:
    act = activation_named(name, {key: float(value) for key, value in parameters})
    check_activation_arguments(act, name, x, up, bias)
    return Activate.apply(x, up, bias, act, request_for(*order[:3], dtype, keep_dense), Slot(*order[3:]), dtype)


def activation(
    x: Tensor,
    name: str,
    *,
    bias: Tensor | None = None,
    quantizer: Quantizer | None = None,
    up: Tensor | None = None,
    activation_params: Mapping[str, float] | None = None,
    out_dtype: torch.dtype | None = None,
    keep_high_precision: bool = False,
) -> Any:
    """The activation `name` of `x + bias`, computed in fp32; with a `quantizer`, as a `QuantizedTensor`.

    A gated activation gives `f(a) * b` for the halves `a` and `b` of the last dimension, or for `a = x` and `b = up`.
    `out_dtype` and `keep_high_precision` are as in `rms_norm`.
    """
    check_input(x)
    check_dtype("out_dtype", out_dtype or x.dtype)
    if keep_high_precision and quantizer is None:
        raise ValueError("keep_high_precision=True needs a quantizer")
    order, parameters = order_for(quantizer, x), tuple(activation_params.items()) if activation_params else ()
    results = _apply(x, up, bias, name, parameters, order, out_dtype or x.dtype, keep_high_precision)
    return wrap_result(order, results, keep_high_precision)
