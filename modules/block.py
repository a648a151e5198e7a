"""The one autograd Function under Linear, LayerNormLinear and LayerNormMLP."""

import functools
from typing import Any

import torch
from torch import Tensor

from te_norms.modules.backward_pass import Forward, backward_pass
from te_norms.modules.forward_pass import Call, forward_pass
from te_norms.quantization.outputs import Outputs
from te_norms.runtime.ops import refuse_double_backward
from te_norms.runtime.tape import run_taped

_OWN_TENSORS, _OUTPUT_FIELDS = 8, len(Outputs._fields)


def _forward_from_flat(call: Call, *tensors: Any) -> tuple[Tensor | None, ...]:
    """A tape must be handed every tensor that changes between calls, so ready-made operands follow the block's own."""
    starts = range(_OWN_TENSORS, len(tensors), _OUTPUT_FIELDS)
    operands = [Outputs(*tensors[start : start + _OUTPUT_FIELDS]) for start in starts]
    given = call.quantized_input and operands.pop(0)
    return forward_pass(call._replace(quantized_input=given, cached_weights=tuple(operands)), *tensors[:_OWN_TENSORS])


class Block(torch.autograd.Function):
    """Takes a `Call` and the tensors of `forward_pass`. Returns the output, the norm's output and the residual."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Any) -> tuple[Tensor | None, ...]:
        x, weight1, weight2 = tensors[0], tensors[4], tensors[6]
        if call.repeats:
            flat = sum(call.cached_weights or (), tensors + (call.quantized_input or ()))
            run = functools.partial(_forward_from_flat, call)
            with torch._C._DisableAutocast():  # a tape would not repeat a guard inside the pass
                results = run_taped(run, call.plan, call.slots, call.return_input, flat, x.device)
        else:
            results = forward_pass(call, *tensors)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*results[3:])
        weight_shapes = (weight1.shape,) if weight2 is None else (weight1.shape, weight2.shape)
        ctx.record = Forward(call.plan, call.slots, call.delivery, x.shape, weight_shapes), call.state, call.repeats
        return results[:3]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        (forward, state, repeats), dy = ctx.record, grads[0]
        if state is not None and dy is not None:
            state.backward_seen = True
        with torch._C._DisableAutocast():
            if dy is None or not repeats or forward.delivery is not None:
                return None, *backward_pass(forward, *grads, *ctx.saved_tensors)
            run, shapes = functools.partial(backward_pass, forward), (forward.input_shape, forward.weight_shapes)
            return None, *run_taped(run, forward.plan, forward.slots, shapes, grads + ctx.saved_tensors, dy.device)
