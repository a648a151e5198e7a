"""The backward pass of a block: the stages in reverse."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_norms.activations.dispatch import activation_backward, activation_forward
from te_norms.gemm import stage as linear
from te_norms.gemm.stage import LinearPlan, Saved
from te_norms.modules.forward_pass import HIDDEN_SPEC, Delivery, Kept
from te_norms.modules.parallel import column
from te_norms.modules.parallel.collectives import pair_halves
from te_norms.modules.plan import Plan
from te_norms.norms.dispatch import norm_replay
from te_norms.norms.stage import norm_gradients
from te_norms.quantization.cast import recast
from te_norms.quantization.delayed import GemmSlots, Slot
from te_norms.quantization.outputs import Outputs, Request
from te_norms.runtime.shapes import row_count

_NO_REPLAY = Request(torch.float32)
_KEPT_COUNT = len(Kept._fields)


class Forward(NamedTuple):
    """What backward knows of its forward, besides the saved tensors."""

    plan: Plan
    slots: tuple[GemmSlots, ...]
    delivery: Delivery | None
    input_shape: torch.Size
    weight_shapes: tuple[torch.Size, ...]


def _unpack(plan: Plan, saved: tuple[Any, ...]) -> Kept:
    if len(saved) == _KEPT_COUNT:
        return Kept(*saved)
    kept, weight = Kept(*saved[:_KEPT_COUNT]), torch.cat(saved[_KEPT_COUNT:])
    if plan.layout.sharding is not None and plan.layout.sharding.pairs_halves:
        weight = pair_halves(weight, plan.layout.sharding)
    return kept._replace(weight1=weight, hidden=weight if plan.layout.recompute_hidden else kept.hidden)


def _restore_hidden(plan: Plan, kept: Kept, rows: int) -> Tensor:
    first = plan.first
    if plan.layout.recompute_hidden:
        x = _replay_input(plan, first.input._replace(scale_may_be_unset=False), kept)
        request = first.weight._replace(columnwise=False, scale_may_be_unset=False)
        weight = linear.prepare(request, kept.hidden, Slot(kept.hidden_scale))
        return linear.forward_product(first, x, weight, kept.bias1, rows, kept.hidden.shape[0])
    if kept.hidden_scale is None:
        return kept.hidden
    return recast(HIDDEN_SPEC, Request(first.dtype, dense=True), kept.hidden, kept.hidden_scale).dense


def _replay_input(plan: Plan, request: Request, kept: Kept) -> Outputs:
    """The first GEMM's input again, from its saved source."""
    norm, slot = plan.layout.norm, Slot(kept.input_scale)
    if plan.gathers is not None:
        x = kept.input if norm is None else norm_replay(norm, Request(request.dtype, True), *kept[:5], None).dense
        return column.regather_operand(plan.gathers, request, x, slot)
    if norm is None:
        return linear.prepare(request, kept.input, slot)
    return norm_replay(norm, request, *kept[:5], slot.scale)


def _weight_gradient(forward: Forward, index: int, plan: LinearPlan, gradient: Outputs, x: Saved) -> Tensor | None:
    compute = functools.partial(linear.weight_gradient, plan, gradient.for_backward(), x, *forward.weight_shapes[index])
    if forward.delivery is None:
        return compute()
    operands = gradient.for_backward()[0], x[0]
    versions = [operand._version for operand in operands]

    def compute_if_unchanged() -> Tensor:
        if versions != [operand._version for operand in operands]:
            raise RuntimeError("the layer's input or output gradient was modified in place before backward_dw()")
        return compute()

    return forward.delivery(index, compute_if_unchanged)


def _second_backward(
    forward: Forward, kept: Kept, dy: Tensor, rows: int
) -> tuple[Outputs | None, Tensor | None, Tensor | None]:
    """The gradient of the first GEMM's output, as that layer wants it, and those of the second layer's parameters."""
    plan, act = forward.plan, forward.plan.layout.activation
    second = plan.second
    assert second is not None and act is not None
    gradient = linear.prepare(second.gradient, dy, forward.slots[1].gradient)
    dhidden = replayed = dweight = None
    if second.needs.input:
        dy = linear.input_gradient(
            second, gradient, (kept.weight2, kept.weight2_scale), rows, forward.weight_shapes[1][1]
        )
        requests = plan.first.gradient, second.input_replay or _NO_REPLAY
        hidden = _restore_hidden(plan, kept, rows)
        dhidden, replayed = activation_backward(
            act, *requests, dy, hidden, None, None, kept.activation_scale, *forward.slots[0].gradient
        )
        del dy, hidden
    elif second.input_replay is not None:
        hidden = _restore_hidden(plan, kept, rows)
        replayed = activation_forward(act, second.input_replay, hidden, None, None, kept.activation_scale, None)
    if replayed is not None and second.input_replay is not None:
        dweight = _weight_gradient(forward, 1, second, gradient, replayed.for_backward())
    return dhidden, dweight, gradient.column_sums


def _first_backward(forward: Forward, kept: Kept, gradient: Outputs, rows: int) -> tuple[Tensor | None, Tensor | None]:
    plan, first = forward.plan, forward.plan.first
    dx = dweight = None
    if first.needs.weight is not None:
        replay = first.input_replay
        x = (kept.input, kept.input_scale) if replay is None else _replay_input(plan, replay, kept).for_backward()
        dweight = _weight_gradient(forward, 0, first, gradient, x)
    if first.needs.input:
        dx = linear.input_gradient(
            first, gradient, (kept.weight1, kept.weight1_scale), rows, forward.weight_shapes[0][1]
        )
        if plan.layout.sharding is not None:
            dx = column.reduce_input_gradient(plan.layout.sharding, dx, forward.input_shape)
        if plan.input_gradient_spec is not None:
            dx = linear.rounded_through(plan.input_gradient_spec, dx)
    return dx, dweight


def backward_pass(
    forward: Forward, dy: Tensor | None, dnorm_output: Tensor | None, dsummed: Tensor | None, *saved: Tensor | None
) -> tuple[Tensor | None, ...]:
    """The gradients of the tensors that `forward_pass` takes."""
    plan, kept = forward.plan, _unpack(forward.plan, saved)
    gradient = dx = dweight1 = dbias1 = dweight2 = dbias2 = None
    if dy is not None and plan.second is not None:
        gradient, dweight2, dbias2 = _second_backward(forward, kept, dy, row_count(dy))
    elif dy is not None and plan.first_has_gradients:
        gradient = linear.prepare(plan.first.gradient, dy, forward.slots[0].gradient)
    if dy is not None and gradient is not None:
        dx, dweight1 = _first_backward(forward, kept, gradient, row_count(dy))
        dbias1, gradient = gradient.column_sums, None

    layer_grads = dweight1, dbias1, dweight2, dbias2
    if plan.layout.norm is None:
        return None if dx is None else dx.view(forward.input_shape), None, None, None, *layer_grads
    if dnorm_output is not None and plan.first.needs.input:
        dx = dnorm_output if dx is None else dx.view(forward.input_shape).add_(dnorm_output)
    return *norm_gradients(plan.layout.norm, plan.norm_gradients, dx, dsummed, *kept[:4]), *layer_grads
