"""The activation stage under current scaling, for inputs that have peaks: a search takes the measuring pass's place.

The results are those of `dispatch.py`, bit for bit. These are no ops, since a traced GEMM gives no peaks.
"""

from torch import Tensor

from te_norms.activations.dispatch import output_width
from te_norms.activations.types import Activation, ActivationGradients
from te_norms.quantization.outputs import Outputs, Request, allocate
from te_norms.quantization.peaks import WithPeaks
from te_norms.runtime.ops import lazy_module
from te_norms.runtime.steps import zeros

_kernels = lazy_module("te_norms.activations.kernels")
_search_kernel = lazy_module("te_norms.activations.search_kernel")


def can_be_searched(act: Activation) -> bool:
    """A clamp flattens the result, so that peaks would rule out little of it."""
    return act.limit is None and not act.interleaved and act.alpha > 0


def _amax(act: Activation, request: Request, x: WithPeaks, dy: WithPeaks | None) -> Tensor:
    measured = zeros(1, x.values.device)
    _search_kernel().search(act, request.dtype, x, dy, measured)
    return measured


def searched_forward(act: Activation, request: Request, x: WithPeaks) -> Outputs:
    width = output_width(act, x.values, None)
    out = allocate(request, (x.values.shape[0], width), x.values.device)
    _kernels().forward(act, request, x.values, None, None, width, out, None, None, _amax(act, request, x, None))
    return out


def searched_backward(
    act: Activation, request: Request, rebuild: Request, dy: WithPeaks, x: WithPeaks, rebuild_scale: Tensor | None
) -> ActivationGradients:
    device, measured = x.values.device, _amax(act, request, x, dy)
    grads = ActivationGradients(allocate(request, x.values.shape, device), allocate(rebuild, dy.values.shape, device))
    tensors = dy.values, x.values, None, None
    _kernels().backward(act, request, rebuild, *tensors, grads, rebuild_scale, None, None, measured)
    return grads
