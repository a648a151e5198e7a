"""The activation stage under current scaling, for inputs that have peaks: a search takes the measuring pass's place.

The results are those of `dispatch.py`, bit for bit. These are no ops, since a traced GEMM gives no peaks.
"""

from torch import Tensor

from te_norms.activations.dispatch import allocate_gradients, output_width
from te_norms.activations.types import Activation, ActivationGradients, GroupedGradients
from te_norms.quantization.groups import Groups
from te_norms.quantization.outputs import Outputs, Request, allocate
from te_norms.quantization.peaks import WithPeaks
from te_norms.quantization.stacks import allocate_slabs
from te_norms.runtime.ops import lazy_module
from te_norms.runtime.steps import zeros

_kernels = lazy_module("te_norms.activations.kernels")
_group_kernels = lazy_module("te_norms.activations.group_kernels")
_search_kernel = lazy_module("te_norms.activations.search_kernel")


def can_be_searched(act: Activation) -> bool:
    """A clamp flattens the result, so that peaks would rule out little of it."""
    return act.limit is None and not act.interleaved and act.alpha > 0


def _amax(
    act: Activation, request: Request, x: WithPeaks, dy: WithPeaks | None, groups: Groups | None, factors: Tensor | None
) -> Tensor:
    measured = zeros(1 if groups is None else groups.bounds.shape[0], x.values.device)
    _search_kernel().search(act, request.dtype, x, dy, measured, groups, factors)
    return measured


def searched_forward(
    act: Activation, request: Request, x: WithPeaks, groups: Groups | None = None, factors: Tensor | None = None
) -> Outputs:
    rows, width = x.values.shape[0], output_width(act, x.values, None)
    measured = _amax(act, request, x, None, groups, factors)
    if groups is None:
        out = allocate(request, (rows, width), x.values.device)
        _kernels().forward(act, request, x.values, None, None, width, out, None, None, measured)
    else:
        out = allocate_slabs(request, groups, rows, width)
        _group_kernels().forward(act, request, groups, x.values, factors, out, None, None, measured)
    return out


def searched_backward(
    act: Activation, request: Request, rebuild: Request, dy: WithPeaks, x: WithPeaks, rebuild_scale: Tensor | None
) -> ActivationGradients:
    device, measured = x.values.device, _amax(act, request, x, dy, None, None)
    grads = allocate_gradients(act, request, rebuild, dy.values.shape[:1], dy.values.shape[1], device)
    tensors = dy.values, x.values, None, None
    _kernels().backward(act, request, rebuild, *tensors, grads, rebuild_scale, None, None, measured)
    return grads


def searched_grouped_backward(
    act: Activation,
    request: Request,
    rebuild: Request,
    for_factors: bool,
    groups: Groups,
    dy: WithPeaks,
    x: WithPeaks,
    factors: Tensor | None,
    rebuild_scale: Tensor | None,
) -> GroupedGradients:
    dx, rebuilt = allocate_slabs(request, groups, *x.values.shape), allocate_slabs(rebuild, groups, *dy.values.shape)
    inputs = groups, dy.values, x.values, factors, for_factors
    scales = rebuild_scale, None, None, _amax(act, request, x, dy, groups, factors)
    dfactors = _group_kernels().backward(act, (request, rebuild), *inputs, ActivationGradients(dx, rebuilt), *scales)
    return GroupedGradients(dx, rebuilt, dfactors)
