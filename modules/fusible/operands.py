"""What a norm or an activation needs in order to write a `Linear`'s operand."""

import functools
from typing import Any

import torch
from torch import Tensor

from te_norms.activations.functional import Activate, check_activation_arguments
from te_norms.activations.types import activation_named
from te_norms.modules.base import compute_dtype
from te_norms.modules.fusible.activations import ActivationOp
from te_norms.modules.plan import Layout
from te_norms.modules.producers import Demand, demand_of, request_and_order, wrap_for
from te_norms.norms.stage import norm_options
from te_norms.quantization.delayed import Slot
from te_norms.runtime.checks import check_input
from te_norms.runtime.ops import graph_entry
from te_norms.runtime.options import at_trace_time, encode


@functools.lru_cache(maxsize=1024)
def _layout_text(centered: bool, eps: float, zero_centered_gamma: bool, sm_margin: int) -> str:
    norm = norm_options(centered, float(eps), float(zero_centered_gamma), "fp32", torch.float32)
    return encode(Layout(norm, sm_margin=sm_margin))


@at_trace_time
def _constant_layout_text(*fields: Any) -> str:
    return _layout_text(*fields)


def layout_behind(norm: Any) -> str:
    """The layout of a block that starts with the module `norm`."""
    eps = norm.eps
    if torch.compiler.is_compiling():
        eps = torch.fx.experimental.symbolic_shapes.guard_scalar(eps)  # `dynamic=True` makes it symbolic
    return _constant_layout_text(norm._centered, eps, norm.zero_centered_gamma, norm._sm_margin)


@graph_entry
def _activate(
    demand: Demand,
    x: Tensor,
    bias: Tensor | None,
    name: str,
    parameters: tuple[tuple[str, float], ...],
    weight: Tensor,
    dtype: torch.dtype,
) -> tuple[Any, ...]:
    act = activation_named(name, {key: float(value) for key, value in parameters})
    check_activation_arguments(act, name, x, None, bias)
    if x.shape[-1] != weight.shape[1] * (1 + act.gated) or x.device != weight.device:
        raise ValueError(
            f"{name!r} of an input of shape {tuple(x.shape)} on {x.device} cannot feed "
            f"a weight of shape {tuple(weight.shape)} on {weight.device}"
        )
    fused_dtype = dtype if demand[2] is None else torch.float32  # delayed scaling casts straight from fp32
    request, order = request_and_order(demand, x, fused_dtype, False)
    return Activate.apply(x, None, bias, act, request, Slot(*order[3:]), dtype)


def activation_into(layer: Any, op: ActivationOp, x: Tensor, bias: Tensor | None) -> Any:
    """The result of `op`, scaled and padded as `layer` would cast its own input."""
    weight = layer.weight
    demand = demand_of(layer, weight.device, weight.requires_grad)
    if demand is None:
        return op.forward(x, bias=bias)
    check_input(x)
    act = (op._name, tuple(op._arguments().items()))
    return wrap_for(demand, _activate(demand, x, bias, *act, weight, compute_dtype(x)), False)
