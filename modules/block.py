"""The one autograd Function under Linear, LayerNormLinear and LayerNormMLP: the stages, in order and back again.

It saves the norm's input and statistics, the first GEMM's output and the transposed FP8 weights. The other
transposed operands are made in backward, by kernels that read their sources anyway.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_norms.activations.dispatch import activation_backward, activation_forward
from te_norms.gemm import stage as linear
from te_norms.gemm.stage import LinearPlan, Saved
from te_norms.modules.parallel import column
from te_norms.modules.parallel.collectives import pair_halves
from te_norms.modules.plan import Plan
from te_norms.norms.dispatch import norm_forward, norm_replay
from te_norms.norms.stage import norm_gradients, sum_dtype_of
from te_norms.quantization.cast import cast, recast
from te_norms.quantization.delayed import GemmSlots, ScalingState, Slot
from te_norms.quantization.formats import E4M3
from te_norms.quantization.outputs import Outputs, Request, Requested
from te_norms.quantization.spec import MX_BLOCK, Spec
from te_norms.runtime.ops import refuse_double_backward
from te_norms.runtime.shapes import row_count, with_leading_shape

_NOT_SAVED: Saved = (None, None)
_NO_REPLAY = Request(torch.float32)
_HIDDEN_SPEC = Spec(E4M3, MX_BLOCK, "ceil")

# Takes a layer's index and the GEMM of its weight gradient, and returns what autograd should get.
Delivery = Callable[[int, Callable[[], Tensor]], Tensor | None]


class Call(NamedTuple):
    """What a call brings besides its differentiable tensors."""

    plan: Plan
    slots: tuple[GemmSlots, ...]
    state: ScalingState | None
    return_input: bool
    quantized_input: Outputs | None
    cached_weights: tuple[Outputs, ...] | None
    delivery: Delivery | None
    weight_parts: tuple[Tensor, ...] = ()  # the parameters that the first weight is a copy of, to be saved in its place


class _Kept(NamedTuple):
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


_KEPT_COUNT = len(_Kept._fields)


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
        out = cast(Request(hidden.dtype, spec=_HIDDEN_SPEC, rowwise=True), hidden, None, None)
        return out.data, out.scale_inv, None
    return hidden, None, None


def _unpack(plan: Plan, saved: tuple[Any, ...]) -> _Kept:
    if len(saved) == _KEPT_COUNT:
        return _Kept(*saved)
    kept, weight = _Kept(*saved[:_KEPT_COUNT]), torch.cat(saved[_KEPT_COUNT:])
    if plan.layout.sharding is not None and plan.layout.sharding.pairs_halves:
        weight = pair_halves(weight, plan.layout.sharding)
    return kept._replace(weight1=weight, hidden=weight if plan.layout.recompute_hidden else kept.hidden)


def _restore_hidden(plan: Plan, kept: _Kept, rows: int) -> Tensor:
    first = plan.first
    if plan.layout.recompute_hidden:
        x = _replay_input(plan, first.input._replace(scale_may_be_unset=False), kept)
        request = first.weight._replace(columnwise=False, scale_may_be_unset=False)
        weight = linear.prepare(request, kept.hidden, Slot(kept.hidden_scale))
        return linear.forward_product(first, x, weight, kept.bias1, rows, kept.hidden.shape[0])
    if kept.hidden_scale is None:
        return kept.hidden
    return recast(_HIDDEN_SPEC, Request(first.dtype, dense=True), kept.hidden, kept.hidden_scale).dense


def _replay_input(plan: Plan, request: Request, kept: _Kept) -> Outputs:
    """The first GEMM's input again, from its saved source."""
    norm, slot = plan.layout.norm, Slot(kept.input_scale)
    if plan.gathers is not None:
        x = kept.input if norm is None else norm_replay(norm, Request(request.dtype, True), *kept[:5], None).dense
        return column.regather_operand(plan.gathers, request, x, slot)
    if norm is None:
        return linear.prepare(request, kept.input, slot)
    return norm_replay(norm, request, *kept[:5], slot.scale)


def _weight_gradient(ctx: Any, index: int, plan: LinearPlan, gradient: Outputs, x: Saved) -> Tensor | None:
    compute = functools.partial(linear.weight_gradient, plan, gradient.for_backward(), x, *ctx.weight_shapes[index])
    return compute() if ctx.delivery is None else ctx.delivery(index, compute)


def _second_backward(
    ctx: Any, kept: _Kept, dy: Tensor, rows: int
) -> tuple[Outputs | None, Tensor | None, Tensor | None]:
    """The gradient of the first GEMM's output, as that layer wants it, and those of the second layer's parameters."""
    plan, act = ctx.plan, ctx.plan.layout.activation
    second = plan.second
    gradient = linear.prepare(second.gradient, dy, ctx.slots[1].gradient)
    dhidden = replayed = dweight = None
    if second.needs.input:
        dy = linear.input_gradient(second, gradient, (kept.weight2, kept.weight2_scale), rows, ctx.weight_shapes[1][1])
        requests = plan.first.gradient, second.input_replay or _NO_REPLAY
        hidden = _restore_hidden(plan, kept, rows)
        dhidden, replayed = activation_backward(
            act, *requests, dy, hidden, None, None, kept.activation_scale, *ctx.slots[0].gradient
        )
        del dy, hidden
    elif second.input_replay is not None:
        hidden = _restore_hidden(plan, kept, rows)
        replayed = activation_forward(act, second.input_replay, hidden, None, None, kept.activation_scale, None)
    if replayed is not None and second.input_replay is not None:
        dweight = _weight_gradient(ctx, 1, second, gradient, replayed.for_backward())
    return dhidden, dweight, gradient.column_sums


def _first_backward(ctx: Any, kept: _Kept, gradient: Outputs, rows: int) -> tuple[Tensor | None, Tensor | None]:
    plan, first = ctx.plan, ctx.plan.first
    dx = dweight = None
    if first.needs.weight is not None:
        replay = first.input_replay
        x = (kept.input, kept.input_scale) if replay is None else _replay_input(plan, replay, kept).for_backward()
        dweight = _weight_gradient(ctx, 0, first, gradient, x)
    if first.needs.input:
        dx = linear.input_gradient(first, gradient, (kept.weight1, kept.weight1_scale), rows, ctx.weight_shapes[0][1])
        if plan.layout.sharding is not None:
            dx = column.reduce_input_gradient(plan.layout.sharding, dx, ctx.input_shape)
        if plan.input_gradient_spec is not None:
            dx = linear.rounded_through(plan.input_gradient_spec, dx)
    return dx, dweight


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


class Block(torch.autograd.Function):
    """Returns the output, the norm's output and the residual stream."""

    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        x: Tensor,
        residual: Tensor | None,
        norm_weight: Tensor | None,
        norm_bias: Tensor | None,
        weight1: Tensor,
        bias1: Tensor | None,
        weight2: Tensor | None,
        bias2: Tensor | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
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

        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*input_kept, *weight1_kept, *second_kept, *parts)
        ctx.plan, ctx.slots, ctx.state, ctx.delivery, ctx.input_shape = plan, slots, call.state, call.delivery, x.shape
        ctx.weight_shapes = weight1.shape, None if weight2 is None else weight2.shape
        out = with_leading_shape(out, x) if gathers is None else column.with_gathered_shape(gathers, out, x)
        return out, norm_output, x if call.return_input and summed is None else summed

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        dy, dnorm_output, dsummed = grads
        plan, kept = ctx.plan, _unpack(ctx.plan, ctx.saved_tensors)
        dx = dweight1 = dbias1 = dweight2 = dbias2 = None
        if dy is not None:
            rows = row_count(dy)
            if ctx.state is not None:
                ctx.state.backward_seen = True
            with torch._C._DisableAutocast():
                if plan.second is None:
                    gradient = (
                        linear.prepare(plan.first.gradient, dy, ctx.slots[0].gradient)
                        if plan.first_has_gradients
                        else None
                    )
                else:
                    gradient, dweight2, dbias2 = _second_backward(ctx, kept, dy, rows)
                if gradient is not None:
                    dx, dweight1 = _first_backward(ctx, kept, gradient, rows)
                    dbias1 = gradient.column_sums
                del gradient

        layer_grads = dweight1, dbias1, dweight2, dbias2
        if plan.layout.norm is None:
            return None, None if dx is None else dx.view(ctx.input_shape), None, None, None, *layer_grads
        if dnorm_output is not None and plan.first.needs.input:
            dx = dnorm_output if dx is None else dx.view(ctx.input_shape).add_(dnorm_output)
        return None, *norm_gradients(plan.layout.norm, plan.norm_gradients, dx, dsummed, *kept[:4]), *layer_grads
