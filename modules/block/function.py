"""The one autograd Function under every module with a GEMM."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_norms.modules.block.backward import backward_pass
from te_norms.modules.block.forward import forward_pass
from te_norms.modules.block.layer import Delivery
from te_norms.modules.block.partial import demanded
from te_norms.modules.block.plan import Plan, plan_block
from te_norms.modules.block.tensors import Inputs, Results, Saved
from te_norms.quantization.delayed import ScalingState, Slots
from te_norms.runtime.internals import apply_without_transforms, backward_keeps_graph, is_tracing, saved_tensor_hooks
from te_norms.runtime.layouts import Described
from te_norms.runtime.passes import one_op, traces_whole_passes
from te_norms.runtime.replay import called, is_rehearsal, replayed
from te_norms.runtime.stash import Stash, stash, unstash
from te_norms.runtime.transforms import refuse_unusual_backward

_TO_AUTOGRAD = (None, None)  # no layer's weight gradient has a `Delivery`


class Context(NamedTuple):
    """What both passes of one call share, besides tensors."""

    plan: Plan
    device: torch.device
    slots: Slots | Described
    states: list[ScalingState]
    deliveries: tuple[Delivery, ...] | None
    defers: bool  # the weights' gradients wait for `backward_dw`
    planned_from: tuple[Any, ...] | None = None  # the arguments of `plan_block`, if each pass is one op of a graph


def suits_whole_ops(context: Context) -> bool:
    """Whether a graph is being traced that can hold each pass as one op. Plain GEMMs stay in the compiler's sight."""
    call = context.plan.call
    is_pure = call.structure.sharding is None and context.deliveries is None and not context.states
    return call.scheme is not None and is_pure and traces_whole_passes()


def _rehearsed_forward(plan: Plan, inputs: Inputs, slots: Slots) -> tuple[Results, Saved]:
    results, saved = forward_pass(plan, inputs, slots)
    if is_rehearsal() and (any(plan.layers[-1].gemms.needs) or any(plan.head_gradients)):
        # So that backward's kernels compile beside these. Each result stands in for its own gradient.
        backward_pass(plan, saved, results, slots, _TO_AUTOGRAD)
    return results, saved


def _forward(plan: Plan, pooled: bool, inputs: Inputs, slots: Slots) -> tuple[Results, Stash]:
    results, saved = _rehearsed_forward(plan, inputs, slots)
    return results, stash(saved, results, pooled)


def _backward(plan: Plan, deliveries: Any, places: Any, tensors: Any, slots: Slots) -> tuple[Tensor | None, ...]:
    grads, saved = tensors
    return backward_pass(plan, unstash(places, saved), Results(*grads), slots, deliveries or _TO_AUTOGRAD).flat()


@one_op
def block_forward(planned_from: tuple[Any, ...], inputs: Inputs, slots: Slots) -> tuple[Results, Saved]:
    return _rehearsed_forward(plan_block(*planned_from), inputs, slots)


@one_op
def block_backward(planned_from: tuple[Any, ...], saved: Saved, grads: Results, slots: Slots) -> tuple[Any, ...]:
    return backward_pass(plan_block(*planned_from), saved, grads, slots, _TO_AUTOGRAD).flat()


def _with_deferred_weights(ctx: Any, wanted: Inputs) -> Inputs:
    """The first pass queues every weight's gradient for `backward_dw`. One that it did not need serves a later pass."""
    if ctx.has_run:
        pairs = list(zip(wanted.layers, ctx.queued_early, strict=True))
        weights = [None if early else layer.weight for layer, early in pairs]
        ctx.queued_early = [early and not layer.weight for layer, early in pairs]
    else:
        plan = ctx.context.plan
        weights = [layer.weight for layer in Inputs.from_flat(plan.gradient_dtypes, plan.call.kinds).layers]
        ctx.queued_early = [not layer.weight for layer in wanted.layers]
    return wanted._replace(
        layers=tuple(each._replace(weight=at) for each, at in zip(wanted.layers, weights, strict=True))
    )


def _plan_for_this_pass(ctx: Any) -> Plan:
    plan = ctx.context.plan
    wanted = demanded(ctx, plan.gradient_dtypes, plan.call.kinds)
    if ctx.context.defers:
        wanted = _with_deferred_weights(ctx, wanted)
    ctx.is_weight_pass, ctx.has_run = ctx.has_run and not ctx.had_weights, True
    ctx.had_weights = any(layer.weight for layer in wanted.layers)
    return plan.for_gradients(wanted.flat())


def _results(plan: Plan, inputs: Inputs, slots: Slots) -> Results:
    return forward_pass(plan, inputs, slots)[0]


def without_autograd(context: Context, inputs: Described) -> Results:
    """For a call that no gradient can reach, as in generation, which host time bounds."""
    return replayed(_results, (context.plan,), context.device, inputs, context.slots)


class Block(torch.autograd.Function):
    """Takes the inputs twice: by name, and then flat, for autograd to see."""

    @staticmethod
    def forward(ctx: Any, context: Context, inputs: Inputs | Described, *_flat: Tensor | None) -> tuple[Any, ...]:
        plan, device, slots, _, deliveries, _, planned_from = context
        if planned_from is None:
            run = replayed if plan.call.structure.sharding is None else called  # a replay has no collectives
            # Hooks, such as a checkpoint's, expect the same tensors from a forward and its recompute, replayed or not.
            pooled = deliveries is None and saved_tensor_hooks(True) is None
            results, (saved, places) = run(_forward, (plan, pooled), device, inputs, slots)
        else:
            results, named = called(block_forward, (planned_from,), device, inputs, slots)
            saved, places = stash(named, results, False)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.context, ctx.places, ctx.has_run = context, places, False
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        incoming = Results(*grads).of_last_stage() if grads[0] is None else grads[0]
        refuse_unusual_backward(incoming)
        plan, device, slots, states, deliveries, _, planned_from = ctx.context
        if planned_from is not None and is_tracing():
            saved = unstash(ctx.places, ctx.saved_tensors)
            return None, None, *called(block_backward, (planned_from,), device, saved, Results(*grads), slots)
        # Asking what this pass needs takes host time, so a lone pass that can only waste work does not.
        if (ctx.has_run or deliveries is not None or backward_keeps_graph()) and not is_tracing():
            plan = _plan_for_this_pass(ctx)
        for state in states if incoming is not None else ():
            state.note_gradient_amax()
        run = replayed if plan.call.structure.sharding is None and deliveries is None else called
        return None, None, *run(_backward, (plan, deliveries), device, ctx.places, (grads, ctx.saved_tensors), slots)


apply_to_plain_tensors = apply_without_transforms(Block)
