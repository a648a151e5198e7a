"""Plans one call of a block, and runs it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from te_norms.modules.block.function import Block, Context, apply_to_plain_tensors, suits_whole_ops, without_autograd
from te_norms.modules.block.layer import weight_operand
from te_norms.modules.block.plan import Call, Plan, plan_block
from te_norms.modules.block.tensors import Inputs
from te_norms.modules.block.weight_cache import Operands
from te_norms.modules.block.weight_gradients import Accumulation, deliveries_for, with_main_grad_dtypes
from te_norms.quantization.cast import cast
from te_norms.quantization.delayed import EagerScaling, Scaling, Slots
from te_norms.quantization.outputs import Request
from te_norms.quantization.recall import may_see_backward
from te_norms.quantization.reference import STEP_WITHOUT_GRADIENT
from te_norms.quantization.slots import GemmSlots, Slot
from te_norms.quantization.spec import TENSOR
from te_norms.runtime.device import capabilities
from te_norms.runtime.layouts import Described, describe
from te_norms.runtime.ops import graph_entry
from te_norms.runtime.steps import launched_together

_NO_SLOTS = describe((GemmSlots(), GemmSlots()))
Scalings = tuple[Scaling, ...]  # that of each module whose layers are in the block; none without delayed scaling


def _slots(scalings: Scalings, records: bool) -> Slots:
    return tuple([gemm for scaling in scalings for gemm in scaling.slots(records)])


def _slots_for(scalings: Scalings, records: bool, casts: bool) -> Any:
    if not scalings:
        return _NO_SLOTS
    if not casts:  # calibration
        return tuple(GemmSlots(*(Slot(None, slot.amax) for slot in gemm)) for gemm in _slots(scalings, records))
    if len(scalings) == 1 and isinstance(scalings[0], EagerScaling):
        return scalings[0].recording if records else scalings[0].reading
    return _slots(scalings, records)


def _with_both_directions(plan: Plan, inputs: Inputs) -> Inputs:
    """Checks that an input in FP8 has what the GEMMs read. One scale for the whole tensor serves a transpose too."""
    operand, spec = inputs.operand, plan.call.input_spec
    assert operand is not None and spec is not None
    if operand.data is None:
        raise ValueError("a quantized input needs rowwise data: use a quantizer with rowwise=True")
    if plan.layers[0].gemms.needs.weight is None or operand.data_t is not None:
        return inputs
    if spec.block != TENSOR:
        raise ValueError(
            "the weight's gradient needs the input's columnwise data: use a quantizer with columnwise=True"
        )
    data_t = operand.data.view(torch.uint8).T.contiguous().view(operand.data.dtype)
    return inputs._replace(operand=operand._replace(data_t=data_t))


def _with_cached_weights(plan: Plan, inputs: Inputs, cache: Operands, slots: tuple[GemmSlots, ...]) -> Inputs:
    """A weight that is stored in FP8 needs no second copy."""
    if not cache:
        changes: Any = {"columnwise": may_see_backward(), "keep_scale": True}
        requests = [layer.gemms.weight._replace(**changes) for layer in plan.layers]
        with torch.inference_mode(False), torch.no_grad(), launched_together("casts"):
            casts = zip(plan.layers, requests, inputs.layers, [gemm.weight for gemm in slots], strict=False)
            operands = [None if each[0].stored else weight_operand(*each) for each in casts]
        cache += operands
    return inputs._replace(
        layers=tuple(each._replace(operand=at) for each, at in zip(inputs.layers, cache, strict=True))
    )


def _end_step_without_gradient(x: Tensor, scaling: Scaling) -> None:
    """For a frozen module, which no backward reaches: an update skips a module whose gradient amaxes are all 0."""
    if (amax := scaling.slots(True)[0].gradient.amax) is not None:
        cast(Request(torch.float32), x.new_full((1,), STEP_WITHOUT_GRADIENT, dtype=torch.float32), None, amax)
    if isinstance(scaling, EagerScaling) and scaling.state is not None:
        scaling.state.note_gradient_amax()


@graph_entry
def run_block(
    call: Call,
    inputs: Inputs,
    described: Described | None,
    scalings: Scalings,
    calibrating: bool,
    weight_cache: Operands | None,
    accumulations: tuple[Accumulation, ...] | None,
    deferred: list[Callable[[], None]] | None,
) -> tuple[Any, ...]:
    """Returns the fields of `Results`. A `weight_cache` is filled if it is empty.

    `described` has the layouts that the checks read. They are used again unless `inputs` has been replaced since.
    """
    training, flat, device = torch.is_grad_enabled(), inputs.flat(), inputs.x.device
    gradient_dtypes: tuple[torch.dtype | None, ...] = (None,) * len(flat)
    if training:
        gradient_dtypes = tuple([t.dtype if t is not None and t.requires_grad else None for t in flat])
    deliveries = None
    if accumulations is not None or deferred is not None:
        gradient_dtypes = with_main_grad_dtypes(gradient_dtypes, call.kinds, accumulations)
        deliveries = deliveries_for(inputs.layers, accumulations, deferred)
    casts = call.scheme is not None
    maybe_unset = sum([scaling.maybe_unset for scaling in scalings], ()) if scalings and casts else None
    plan = plan_block(call, capabilities(device), gradient_dtypes, maybe_unset, weight_cache is not None)

    if inputs.operand is not None:
        inputs = _with_both_directions(plan, inputs)
    if weight_cache is not None:
        # A reentrant checkpoint's recompute will find the cache filled, so its first forward records the amax.
        slots = _slots(scalings, may_see_backward() or calibrating) or _NO_SLOTS.nest
        inputs = _with_cached_weights(plan, inputs, weight_cache, slots)
        described = described and describe(inputs)
    if training and not any(gradient_dtypes):
        for scaling in scalings:
            _end_step_without_gradient(inputs.x, scaling)
    slots = _slots_for(scalings, training or calibrating, casts)
    states = [each.state for each in scalings if isinstance(each, EagerScaling) and each.state is not None]
    context = Context(plan, device, slots, states, deliveries, deferred is not None)
    if described is not None and described.nest is inputs and described.layouts is not None:
        if not (training or inputs.x.requires_grad or call.structure.sharding):  # `x` may be among the results
            return without_autograd(context, described)
        return apply_to_plain_tensors(context, described, *flat)
    if suits_whole_ops(context):
        planned_from = call, capabilities(device), gradient_dtypes, maybe_unset, weight_cache is not None
        context = context._replace(planned_from=planned_from)
    return Block.apply(context, inputs, *flat)
