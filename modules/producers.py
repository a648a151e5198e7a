"""A norm or an activation that casts for a separate module, as that module would have cast its own input."""

import functools
from typing import Any

import torch
from torch import Tensor

from te_norms.activations.functional import Activate, check_activation_arguments
from te_norms.activations.types import ACTIVATIONS
from te_norms.gemm.stage import Needs, operand_specs, plan_linear
from te_norms.modules.base import FP8Module
from te_norms.modules.run import Scaling, slots_for
from te_norms.norms.functional import Normalize, NormPlan
from te_norms.norms.stage import check_norm_arguments, sum_dtype_of
from te_norms.quantization.delayed import Slot
from te_norms.quantization.outputs import Request
from te_norms.quantization.quantizers import NO_QUANTIZER, Order
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import check_input
from te_norms.runtime.device import Capabilities, capabilities
from te_norms.runtime.ops import graph_entry
from te_norms.runtime.options import at_trace_time, decode, encode

# What a consumer wants: its scheme as text, whether it needs the transposed copy, its delayed-scaling state, and
# whether that records an amax.
Demand = tuple[str, bool, Scaling, bool]


def scheme_in_force(module: FP8Module) -> str | None:
    """The scheme that `module` would run under now, as text; `None` in high precision."""
    settings = module._settings()
    return settings.recipe._text if settings.recipe is not None and settings.enabled else None


def demand_of(consumer: FP8Module, device: torch.device, columnwise: bool) -> Demand | None:
    """`columnwise` says whether a weight's gradient will read the input."""
    settings = consumer._settings()
    recipe = settings.recipe
    if recipe is None or not settings.enabled:
        return None
    scaling = None if recipe._rule is None else consumer._scaling_for(settings, recipe._rule, device)
    training = torch.is_grad_enabled()
    return recipe._text, columnwise and training, scaling, training or settings.calibrating


@functools.lru_cache(maxsize=1024)
def _request(
    scheme_text: str, device: Capabilities, dtype: torch.dtype, columnwise: bool, unset: bool, dense: bool
) -> Request:
    needs = Needs(False, dtype if columnwise else None, None)
    plan = plan_linear(decode(scheme_text), device, dtype, needs, (unset, False, False), dtype, dtype, False, False)
    return plan.input._replace(dense=dense)


def request_and_order(demand: Demand | None, x: Tensor, dtype: torch.dtype, dense: bool) -> tuple[Request, Order]:
    if demand is None:
        return Request(dtype, True), NO_QUANTIZER
    scheme_text, columnwise, scaling, records = demand
    slots, unset = slots_for(scaling, records, True)
    request = _request(scheme_text, capabilities(x.device), dtype, columnwise, any(unset[:1]), dense)
    return request, (encode(request.spec), True, columnwise, *slots[0].input)


@functools.lru_cache(maxsize=1024)
def _spec_text(scheme_text: str, device: Capabilities) -> str:
    return encode(operand_specs(decode(scheme_text), device)[0])


@at_trace_time
def _input_spec(scheme_text: str, device: torch.device) -> str:
    return _spec_text(scheme_text, capabilities(device))


def wrap_for(demand: Demand | None, results: tuple[Any, ...], dense: bool) -> Any:
    """The FP8 data is padded for the GEMM, so the result is for `FP8Module._run` alone."""
    if demand is None:
        return results[0]
    return QuantizedTensor(_input_spec(demand[0], results[0].device), results[0], results[1:5], dense)


@graph_entry
def _norm(
    demand: Demand | None,
    options_text: str,
    tensors: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None],
    dtype: torch.dtype,
    dense: bool,
) -> tuple[Any, ...]:
    x, residual = tensors[:2]
    options, sum_dtype = decode(options_text), sum_dtype_of(x, residual)
    if options.casting_mode != "fp32":
        options = options._replace(casting_dtype=sum_dtype or x.dtype)
    request, order = request_and_order(demand, x, dtype, dense)
    return Normalize.apply(*tensors, NormPlan(options, request, sum_dtype, residual is None, False, 0), order)


def norm_for(
    demand: Demand | None,
    options_text: str,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    dense: bool,
) -> tuple[Any, Tensor]:
    """The norm of `h = x + residual`, rounded to `dtype`, and `h`. `dense` keeps high precision beside the FP8."""
    check_input(x)
    check_norm_arguments(x, residual, weight, bias)
    results = _norm(demand, options_text, (x, residual, weight, bias), dtype, dense)
    return wrap_for(demand, results, dense), results[-1]


@graph_entry
def _activation(demand: Demand | None, name: str, x: Tensor, up: Tensor | None, dense: bool) -> tuple[Any, ...]:
    check_activation_arguments(ACTIVATIONS[name], name, x, up, None)
    request, order = request_and_order(demand, x, x.dtype, dense)
    return Activate.apply(x, up, None, ACTIVATIONS[name], request, Slot(*order[3:]), x.dtype)


def activation_for(demand: Demand | None, name: str, x: Tensor, up: Tensor | None, dense: bool) -> Any:
    """The activation `name` of `x`, times `up` if it is gated."""
    check_input(x)
    return wrap_for(demand, _activation(demand, name, x, up, dense), dense)
