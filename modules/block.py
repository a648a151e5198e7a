"""The one autograd Function under Linear, LayerNormLinear and LayerNormMLP."""

import functools
from typing import Any

import torch
from torch import Tensor

from te_norms.modules.backward_pass import Forward, backward_pass
from te_norms.modules.forward_pass import Call, forward_pass
from te_norms.quantization.outputs import Outputs
from te_norms.runtime.ops import refuse_double_backward
from te_norms.runtime.replay import Bundle
from te_norms.runtime.tape import Tensors, run_taped

_OWN_TENSORS, _OUTPUT_FIELDS, _RESULTS = 8, len(Outputs._fields), 3
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def _forward_from_flat(call: Call, *tensors: Any) -> Tensors:
    """A tape must be handed every tensor that changes between calls, so ready-made operands follow the block's own."""
    starts = range(_OWN_TENSORS, len(tensors), _OUTPUT_FIELDS)
    operands = [Outputs(*tensors[start : start + _OUTPUT_FIELDS]) for start in starts]
    given = call.quantized_input and operands.pop(0)
    return forward_pass(call._replace(quantized_input=given, cached_weights=tuple(operands)), *tensors[:_OWN_TENSORS])


def _backward_from_flat(call: tuple[Any, ...], bundle: Bundle | None, *tensors: Any) -> Tensors:
    saved = tensors[_RESULTS:]
    return backward_pass(Forward(*call), *tensors[:_RESULTS], *(saved if bundle is None else bundle.unpack(saved)))


class Block(torch.autograd.Function):
    """Takes a `Call` and the tensors of `forward_pass`. Returns the output, the norm's output and the residual."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Any) -> Tensors:
        x, weight1, weight2 = tensors[0], tensors[4], tensors[6]
        shapes = x.shape, (weight1.shape,) if weight2 is None else (weight1.shape, weight2.shape)
        results: Tensors
        saved: Tensors = ()
        bundle = None
        if call.repeats:
            flat = sum(call.cached_weights or (), tensors + (call.quantized_input or ()))
            run, key = functools.partial(_forward_from_flat, call), (call.return_input, shapes)
            # A checkpoint's hooks expect a recompute to save what its forward did, though only one may have had a tape.
            shown = _RESULTS if call.delivery is None and _saved_tensor_hooks(True) is None else None
            with torch._C._DisableAutocast():  # a tape would not repeat a guard inside the pass
                results, saved, bundle = run_taped(run, call.plan, call.slots, key, flat, x.device, shown)
        else:
            results = forward_pass(call, *tensors)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*results[_RESULTS:], *saved)
        ctx.record = call.plan, call.slots, call.delivery, shapes, bundle, call.state, call.repeats
        return results[:_RESULTS]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
        refuse_double_backward()
        (plan, slots, delivery, shapes, bundle, state, repeats), dy = ctx.record, grads[0]
        if state is not None and dy is not None:
            state.backward_seen = True
        run = functools.partial(_backward_from_flat, (plan, slots, delivery, *shapes), bundle)
        with torch._C._DisableAutocast():
            if dy is None or not repeats or delivery is not None:
                return None, *run(*grads, *ctx.saved_tensors)
            return None, *run_taped(run, plan, slots, (shapes, bundle), grads + ctx.saved_tensors, dy.device)[0]
