"""The activation stage. A gated activation reads both halves from `x`, or the second from `up`."""

from torch import Tensor

from te_norms.activations import torch_path
from te_norms.activations.types import Activation, ActivationGradients
from te_norms.quantization.outputs import Outputs, Request, allocate, write_outputs
from te_norms.runtime.device import holds_data, runs_kernels
from te_norms.runtime.ops import lazy_module, replayable_op

_kernels = lazy_module("te_norms.activations.kernels")


def output_width(act: Activation, x: Tensor, up: Tensor | None) -> int:
    return x.shape[-1] // 2 if act.gated and up is None else x.shape[-1]


@replayable_op
def activation_forward(
    act: Activation,
    request: Request,
    x: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    amax: Tensor | None,
) -> Outputs:
    width = output_width(act, x, up)
    out = allocate(request, (*x.shape[:-1], width), x.device)
    if runs_kernels(x):
        _kernels().forward(act, request, x, up, bias, width, out, scale, amax)
    elif holds_data(x):
        write_outputs(torch_path.forward(act, x, up, bias), request, out, scale, amax)
    return out


@replayable_op
def activation_backward(
    act: Activation,
    request: Request,
    rebuild: Request,
    dy: Tensor,
    x: Tensor,
    up: Tensor | None,
    bias: Tensor | None,
    rebuild_scale: Tensor | None,
    scale: Tensor | None,
    amax: Tensor | None,
) -> ActivationGradients:
    """The input's gradient, both halves side by side, and the forward's result as `rebuild` asks for it.

    The weight gradient of the next layer needs that result transposed, and this kernel reads `x` anyway.
    """
    leading, width = x.shape[:-1], dy.shape[-1]
    grads = ActivationGradients(
        allocate(request, (*leading, 2 * width if act.gated else width), x.device),
        allocate(rebuild, (*leading, width), x.device),
    )
    if runs_kernels(x):
        _kernels().backward(act, request, rebuild, dy, x, up, bias, grads, rebuild_scale, scale, amax)
    elif holds_data(x):
        write_outputs(torch_path.backward(act, dy, x, up, bias), request, grads.input, scale, amax)
        if rebuild.dense or rebuild.rowwise or rebuild.columnwise:
            write_outputs(torch_path.forward(act, x, up, bias), rebuild, grads.rebuilt, rebuild_scale, None)
    return grads
