"""The forward pass of a block: the stages in order.

It keeps the norm's input and statistics, the first GEMM's output and the transposed FP8 weights. The other
transposed operands are made in backward, by kernels that read their sources anyway.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from te_norms.activations.dispatch import activation_forward
from te_norms.gemm import stage as linear
from te_norms.gemm.stage import LinearPlan, Saved
from te_norms.modules.parallel import column
from te_norms.modules.plan import Plan
from te_norms.norms.dispatch import norm_forward
from te_norms.norms.stage import sum_dtype_of
from te_norms.quantization.cast import cast
from te_norms.quantization.delayed import GemmSlots, ScalingState
from te_norms.quantization.formats import E4M3
from te_norms.quantization.outputs import Outputs, Request, Requested
from te_norms.quantization.spec import MX_BLOCK, Spec
from te_norms.runtime.shapes import row_count, with_leading_shape

_NOT_SAVED: Saved = (None, None)
HIDDEN_SPEC = Spec(E4M3, MX_BLOCK, "ceil")

# Takes a layer's index and the GEMM of its weight gradient, and returns what autograd should get.
Delivery = Callable[[int, Callable[[], Tensor]], Tensor | None]


class Call(NamedTuple):
    """What a call brings besides its differentiable tensors."""

    plan: Plan
    slots: tuple[GemmSlots, ...]
    state: ScalingState | None
    repeats: bool  # the same work will come up again, and all of it can go on a tape
    return_input: bool
    quantized_input: Outputs | None
    cached_weights: tuple[Outputs, ...] | None
    delivery: Delivery | None
    weight_parts: tuple[Tensor, ...] = ()  # the parameters that the first weight is a copy of, to be saved in its place


class Kept(NamedTuple):
    """The tensors saved for backward, `None` where no gradient needs one."""

    normalised: Requested
    mean: Requested
    rstd: Requested
    norm_weight: Requested
    norm_bias: Requested
    input: Requested
    input_scale: Requested
    weight1: Requested
    weight1_scale: Requested
    hidden: Requested  # the first GEMM's output; or, to recompute it, that layer's weight
    hidden_scale: Requested
    bias1: Requested
    activation_scale: Requested
    weight2: Requested
    weight2_scale: Requested


def _layer(
    call: Call, index: int, plan: LinearPlan, x: Outputs, weight: Tensor, bias: Tensor | None, rows: int
) -> tuple[Tensor, Outputs, Saved]:
    cached = call.cached_weights
    operand = cached[index] if cached else linear.prepare(plan.weight, weight, call.slots[index].weight)
    saved = linear.to_save(operand, weight, plan.weight_replay) if plan.needs.input else _NOT_SAVED
    return linear.forward_product(plan, x, operand, bias, rows, weight.shape[0]), operand, saved


def _keep_hidden(
    plan: Plan, hidden: Tensor, weight: Tensor | None, operand: Outputs, bias: Tensor | None
) -> tuple[Tensor | None, ...]:
    if plan.layout.recompute_hidden:
        return weight, operand.scale, bias
    if plan.layout.save_hidden_in_fp8 and plan.first.fprop is not None:
        out = cast(Request(hidden.dtype, spec=HIDDEN_SPEC, rowwise=True), hidden, None, None)
        return out.data, out.scale_inv, None
    return hidden, None, None


def _first_input(
    call: Call, x: Tensor, residual: Tensor | None, norm_weight: Tensor | None, norm_bias: Tensor | None
) -> tuple[Outputs, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """The first GEMM's operand; then the norm's output, `x + residual`, and the norm's mean and rstd."""
    plan, slot = call.plan, call.slots[0].input
    norm, request, gathers = plan.layout.norm, plan.first.input, plan.gathers
    if norm is None:
        if gathers is not None:
            return column.gather_operand(gathers, request, x, slot), None, None, None, None
        return call.quantized_input or linear.prepare(request, x, slot), None, None, None, None

    inputs = sum_dtype_of(x, residual), x, residual, norm_weight, norm_bias
    if gathers is None:
        operand, summed, mean, rstd = norm_forward(norm, request, *inputs, *slot)
        dense = operand.dense
    else:
        local, summed, mean, rstd = norm_forward(norm, Request(request.dtype, True), *inputs, None, None)
        operand, dense = column.gather_operand(gathers, request, local.dense, slot), local.dense
    return operand, dense if plan.layout.return_norm_output else None, summed, mean, rstd


def forward_pass(
    call: Call,
    x: Tensor,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    weight1: Tensor,
    bias1: Tensor | None,
    weight2: Tensor | None,
    bias2: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """The output, the norm's output and the residual stream; then the fields of `Kept`, and any weight parts."""
    plan, slots = call.plan, call.slots
    layout, first, second, gathers = plan.layout, plan.first, plan.second, plan.gathers
    rows = row_count(x) if gathers is None else row_count(x) * gathers.size
    keeps_hidden = second is not None and (second.needs.input or second.needs.weight is not None)
    recomputes = keeps_hidden and layout.recompute_hidden

    operand, norm_output, summed, mean, rstd = _first_input(call, x, residual, norm_weight, norm_bias)
    input_kept: tuple[Tensor | None, ...] = (None,) * 7
    if layout.norm is not None and (first.needs.input or first.input_replay or recomputes):
        input_kept = (x if summed is None else summed, mean, rstd, norm_weight, norm_bias, None, operand.scale)
    elif first.needs.weight is not None:
        input_kept = (None, None, None, None, None, *linear.to_save(operand, x, first.input_replay))
    out, weight_operand, weight1_kept = _layer(call, 0, first, operand, weight1, bias1, rows)
    parts = call.weight_parts if first.weight_replay is not None or (recomputes and not first.needs.input) else ()
    if parts:
        weight1_kept = None, weight1_kept[1]

    second_kept: tuple[Tensor | None, ...] = (None,) * 6
    if second is not None and weight2 is not None and layout.activation is not None:
        source = None if parts else weight1
        hidden_kept = _keep_hidden(plan, out, source, weight_operand, bias1) if keeps_hidden else (None,) * 3
        del weight_operand
        operand = activation_forward(layout.activation, second.input, out, None, None, *slots[1].input)
        out, _, weight2_kept = _layer(call, 1, second, operand, weight2, bias2, rows)
        second_kept = (*hidden_kept, operand.scale, *weight2_kept)

    out = with_leading_shape(out, x) if gathers is None else column.with_gathered_shape(gathers, out, x)
    stream = x if call.return_input and summed is None else summed
    return out, norm_output, stream, *input_kept, *weight1_kept, *second_kept, *parts
