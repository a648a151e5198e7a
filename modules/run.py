"""Checks and plans one call of a block, then runs it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from te_norms.gemm.stage import prepare
from te_norms.modules.block import Block
from te_norms.modules.forward_pass import Call
from te_norms.modules.plan import Plan, plan_block
from te_norms.modules.weight_gradients import Accumulation, delivery_for
from te_norms.norms.stage import check_norm_arguments
from te_norms.quantization.cast import cast
from te_norms.quantization.delayed import GemmSlots, ScalingState, Slot, slots_of
from te_norms.quantization.delayed_update import SMALLEST_AMAX
from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.recall import may_see_backward
from te_norms.quantization.spec import TENSOR
from te_norms.quantization.tensor import Parts
from te_norms.runtime.checks import check_companion, check_float_tensor, check_input, check_same_device
from te_norms.runtime.device import capabilities
from te_norms.runtime.layouts import Matcher, are_plain, matcher_for
from te_norms.runtime.ops import graph_entry
from te_norms.runtime.options import decode

# The input, the residual, then the weight and bias of the norm and of each linear layer.
Tensors = tuple[
    Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor, Tensor | None, Tensor | None, Tensor | None
]
# In a graph: a copy of the state's scales, and the tensor that identifies the state.
Scaling = ScalingState | tuple[Tensor, Tensor] | None

_NO_SLOTS = (GemmSlots(), GemmSlots())
_NO_GRADIENTS = (None,) * 8
_MAX_REMEMBERED = 4096
_passed: dict[tuple[int, bool], Matcher] = {}


def _check_layer(name: str, weight: Tensor, bias: Tensor | None, width: int, x: Tensor) -> None:
    check_float_tensor(name, weight)
    if weight.dim() != 2 or weight.shape[1] != width:
        raise ValueError(
            f"{name} of shape {tuple(weight.shape)} cannot take {width} features (the input has shape {tuple(x.shape)})"
        )
    check_same_device(name, weight, x)
    check_companion("the bias", bias, weight.shape[:1], x)


def check_tensors(tensors: Tensors, gated: bool) -> None:
    x, residual, norm_weight, norm_bias, weight1, bias1, weight2, bias2 = tensors
    check_input(x)
    _check_layer("the weight", weight1, bias1, x.shape[-1], x)
    check_norm_arguments(x, residual, norm_weight, norm_bias)
    if weight2 is not None:
        _check_layer("fc2_weight", weight2, bias2, weight1.shape[0] // 2 if gated else weight1.shape[0], x)


def check_unless_as_before(module: object, tensors: Tensors, gated: bool) -> None:
    """Saves the host time of `check_tensors` if the last tensors that passed for this module were laid out alike."""
    key = id(module), gated
    if (passed := _passed.get(key)) is not None and passed(tensors):
        return
    check_tensors(tensors, gated)
    if len(_passed) >= _MAX_REMEMBERED:
        _passed.clear()
    if are_plain(tensors):
        _passed[key] = matcher_for(tensors)


def slots_for(scaling: Scaling, record: bool, enabled: bool) -> tuple[tuple[GemmSlots, ...], tuple[bool, ...]]:
    """Each cast's scale and amax, and which scales may be unset."""
    if scaling is None:
        return _NO_SLOTS, ()
    if isinstance(scaling, ScalingState):
        slots, unset = scaling.recording_slots if record else scaling.reading_slots, scaling.maybe_unset
    else:
        slots = slots_of(*scaling, record)
        unset = (True,) * (3 * len(slots))
    if enabled:
        return slots, unset
    return tuple(GemmSlots(*(Slot(None, slot.amax) for slot in gemm)) for gemm in slots), ()


def _quantized_operand(spec_text: str, parts: Parts, plan: Plan) -> Outputs:
    data, scale_inv, data_t, scale_inv_t = parts
    if data is None:
        raise ValueError("a quantized input needs rowwise data: use a quantizer with rowwise=True")
    if plan.first.needs.weight is not None and data_t is None:
        if decode(spec_text).block != TENSOR:
            raise ValueError(
                "the weight's gradient needs the input's columnwise data: use a quantizer with columnwise=True"
            )
        data_t = data.view(torch.uint8).T.contiguous().view(data.dtype)
    return Outputs(None, data, scale_inv, data_t, scale_inv_t)


def _cached_weights(
    cache: list[Outputs], plan: Plan, tensors: Tensors, slots: tuple[GemmSlots, ...]
) -> tuple[Outputs, ...]:
    if not cache:
        for layer, weight, slot in zip((plan.first, plan.second), tensors[4::2], slots, strict=False):
            if layer is not None and weight is not None:
                request = layer.weight._replace(columnwise=True, keep_scale=True)
                with torch.inference_mode(False), torch.no_grad():
                    cache.append(prepare(request, weight, slot.weight))
    return tuple(cache)


def _stand_in_for_backward(x: Tensor, gradient: Slot, state: ScalingState | None) -> None:
    """Scales move only after a backward, and none will come here. An amax too small for the history counts as one."""
    cast(Request(torch.float32), x.new_full((1,), SMALLEST_AMAX / 2, dtype=torch.float32), None, gradient.amax)
    if state is not None:
        state.backward_seen = True


@graph_entry
def run_block(
    layout_text: str,
    scheme_text: str | None,
    calibrating: bool,
    dtype: torch.dtype,
    tensors: Tensors,
    scaling: Scaling,
    return_input: bool,
    quantized_input: tuple[str, Parts] | None,
    fp8_grad: bool,
    weight_cache: list[Outputs] | None,
    accumulation: Accumulation | None,
    deferred: list[Callable[[], None]] | None,
    weight_parts: tuple[Tensor, ...] = (),
) -> tuple[Any, ...]:
    """The output, the norm's output and the residual stream. A `weight_cache` is filled if it is empty."""
    training = torch.is_grad_enabled()
    gradients: tuple[torch.dtype | None, ...] = _NO_GRADIENTS
    if training:
        gradients = tuple([t.dtype if t is not None and t.requires_grad else None for t in tensors])
    delivery = None
    if accumulation is not None or deferred is not None:
        gradients, delivery = delivery_for(tensors[4::2], gradients, accumulation, deferred)
    slots, unset = slots_for(scaling, training or calibrating, scheme_text is not None)
    device = capabilities(tensors[0].device)
    input_spec = quantized_input and quantized_input[0]
    plan = plan_block(
        layout_text, scheme_text, input_spec, dtype, device, gradients, unset, fp8_grad, weight_cache is not None
    )

    operand = None if quantized_input is None else _quantized_operand(*quantized_input, plan)
    cached = None
    if weight_cache is not None:
        # A reentrant checkpoint's recompute will find the cache filled, so its first forward records the amax.
        weight_slots, _ = slots_for(scaling, may_see_backward() or calibrating, True)
        cached = _cached_weights(weight_cache, plan, tensors, weight_slots)
    state = scaling if isinstance(scaling, ScalingState) else None
    if scaling is not None and training and not any(gradients):
        _stand_in_for_backward(tensors[0], slots[0].gradient, state)
    repeats = device.kernels and not (calibrating or weight_parts or plan.layout.sharding or type(scaling) is tuple)
    return Block.apply(
        Call(plan, slots, state, repeats, return_input, operand, cached, delivery, weight_parts), *tensors
    )
