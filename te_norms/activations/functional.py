"""`activation`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from te_norms.activations.dispatch import activation_backward, activation_forward, output_width
from te_norms.activations.types import NO_REBUILD, Activation, activation_named
from te_norms.quantization.order import Order
from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.quantizers import Quantizer, order_for
from te_norms.quantization.slots import Slot
from te_norms.quantization.tensor import anchor_and_parts, mark_constant
from te_norms.runtime.checks import check_companion, check_dtype, check_input, check_saved
from te_norms.runtime.ops import graph_entry
from te_norms.runtime.replay import is_rehearsal, replayed
from te_norms.runtime.steps import empty
from te_norms.runtime.transforms import refuse_unusual_backward


def _activation_backward(act: Activation, request: Request, tensors: tuple[Any, ...]) -> Outputs:
    dy, x, up, bias = tensors
    check_saved("the bias", bias, (x.shape[-1] * (1 if up is None else 2),), dy.device)
    return activation_backward(act, request, NO_REBUILD, dy, x, up, bias, None, None, None).input


def _activation_forward(
    act: Activation, request: Request, dtype: torch.dtype, gradient: Request, tensors: tuple[Any, ...]
) -> Outputs:
    out, (x, up, bias) = activation_forward(act, request, *tensors), tensors[:3]
    if is_rehearsal() and (gradient.dense or gradient.sum_dtype):
        dy = empty((*x.shape[:-1], output_width(act, x, up)), dtype, x.device)
        _activation_backward(act, gradient, (dy, x, up, bias))
    return out


class _Activate(torch.autograd.Function):
    """Returns what `anchor_and_parts` gives. The gradient arrives in `dtype`, whatever the request rounds to."""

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
        needs_x, needs_up, needs_bias = ctx.needs_input_grad[:3]
        gradient = Request(
            x.dtype, needs_x or needs_up, sum_dtype=bias.dtype if bias is not None and needs_bias else None
        )
        out = replayed(_activation_forward, (act, request, dtype, gradient), x.device, (x, up, bias, *slot))
        results = anchor_and_parts(out, (*x.shape[:-1], output_width(act, x, up)), dtype, x)
        mark_constant(ctx, *results[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, up, bias)
        ctx.options = act, gradient
        return results

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        refuse_unusual_backward(dy)
        if dy is None:
            return (None,) * 7
        x, up, bias = ctx.saved_tensors
        grads = replayed(_activation_backward, ctx.options, x.device, (dy, x, up, bias))
        halves = (grads.dense, None) if up is None or grads.dense is None else grads.dense.chunk(2, -1)
        return *halves, grads.column_sums, None, None, None, None


def check_activation_arguments(gated: bool, name: str, x: Tensor, up: Tensor | None, bias: Tensor | None) -> None:
    width = x.shape[-1]
    if up is not None:
        if not gated:
            raise ValueError(f"`up` is the second half of a gated activation, and {name!r} is not one")
        check_companion("up", up, x.shape, x)
        if up.dtype != x.dtype:
            raise TypeError(f"up is {up.dtype}, but the input is {x.dtype}")
        width *= 2
    elif gated and width % 2:
        raise ValueError(f"{name!r} splits the last dimension in two, but the input has shape {tuple(x.shape)}")
    check_companion("bias", bias, (width,), x)


@graph_entry
def activate(
    x: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    name: str,
    parameters: tuple[tuple[str, float], ...],
    order: Order,
    dtype: torch.dtype,
    rounding: torch.dtype,
    keep_dense: bool,
) -> tuple[Any, ...]:
    """The anchor and parts of a result that stands for `dtype`, and is rounded to `rounding` before its cast."""
    act = activation_named(name, {key: float(value) for key, value in parameters})
    check_activation_arguments(act.gated, name, x, up, bias)
    return _Activate.apply(x, up, bias, act, *order.resolve(rounding, keep_dense), dtype)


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
    `bias` covers both halves. `out_dtype` and `keep_high_precision` are as in `rms_norm`.

    The plain and the gated names of each `f`:
        gelu, geglu: GELU in its tanh form.
        gelu_exact, geglu_exact: GELU in its erf form.
        qgelu, qgeglu: `x * sigmoid(1.702 * x)`.
        relu, reglu: `max(x, 0)`.
        srelu, sreglu: `max(x, 0)²`.
        silu, swiglu: `x * sigmoid(x)`.
        glu (gated only): `sigmoid(x)`.
        clamped_swiglu (gated only): `a * sigmoid(alpha * a) * (b + glu_linear_offset)`, with `a` at most `limit` and
            `b` within `±limit`. `activation_params` overrides `limit=7`, `alpha=1.702` and `glu_linear_offset=1`.
    """
    check_input(x)
    check_dtype("out_dtype", out_dtype or x.dtype)
    if keep_high_precision and quantizer is None:
        raise ValueError("keep_high_precision=True needs a quantizer")
    order, parameters = order_for(quantizer, x), tuple(activation_params.items()) if activation_params else ()
    dtype = out_dtype or x.dtype
    results = activate(x, up, bias, name, parameters, order, dtype, dtype, keep_high_precision)
    return order.deliver(results, keep_high_precision)
