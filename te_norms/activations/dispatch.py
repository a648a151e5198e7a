"""The activation stage. A gated activation reads both halves from `x`, or the second from `up`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from te_norms.activations import torch_path
from te_norms.activations.types import Activation, ActivationGradients, GroupedGradients
from te_norms.quantization.groups import Groups, by_row, spans
from te_norms.quantization.outputs import Outputs, Request, allocate, write_outputs
from te_norms.quantization.stacks import allocate_slabs, write_slabs
from te_norms.runtime.device import holds_data, runs_kernels
from te_norms.runtime.ops import lazy_module, replayable_op

_kernels = lazy_module("te_norms.activations.kernels")
_group_kernels = lazy_module("te_norms.activations.group_kernels")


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


def allocate_gradients(
    act: Activation, request: Request, rebuild: Request, leading: Sequence[int], width: int, device: torch.device
) -> ActivationGradients:
    dx = allocate(request, (*leading, 2 * width if act.gated else width), device)
    return ActivationGradients(dx, allocate(rebuild, (*leading, width), device))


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
    grads = allocate_gradients(act, request, rebuild, x.shape[:-1], dy.shape[-1], x.device)
    if runs_kernels(x):
        _kernels().backward(act, request, rebuild, dy, x, up, bias, grads, rebuild_scale, scale, amax)
    elif holds_data(x):
        write_outputs(torch_path.backward(act, dy, x, up, bias), request, grads.input, scale, amax)
        if rebuild.dense or rebuild.rowwise or rebuild.columnwise:
            write_outputs(torch_path.forward(act, x, up, bias), rebuild, grads.rebuilt, rebuild_scale, None)
    return grads


def _row_factors(groups: Groups, factors: Tensor | None) -> Tensor | float:
    return 1.0 if factors is None else by_row(groups, factors.reshape(-1, 1), per_token=False).float()


@replayable_op
def grouped_activation_forward(
    act: Activation,
    request: Request,
    groups: Groups,
    x: Tensor,
    factors: Tensor | None,
    scale: Tensor | None,
    amax: Tensor | None,
) -> Outputs:
    """Of sorted rows. If they were gathered, each is multiplied by its entry of the (tokens, k) `factors`."""
    out = allocate_slabs(request, groups, x.shape[0], output_width(act, x, None))
    if runs_kernels(x):
        _group_kernels().forward(act, request, groups, x, factors, out, scale, amax)
    elif holds_data(x):
        write_slabs(
            torch_path.forward(act, x, None, None) * _row_factors(groups, factors), request, groups, out, scale, amax
        )
    return out


def _factor_gradient(groups: Groups, by_rows: Tensor, like: Tensor) -> Tensor:
    """A skipped choice gets zero."""
    gradient = by_rows.new_zeros(like.numel())
    for span in spans(groups) if len(by_rows) else ():
        gradient[groups.slots[span.rows]] = by_rows[span.rows]  # type: ignore[index]
    return gradient.to(like.dtype).view(like.shape).detach()


@replayable_op
def grouped_activation_backward(
    act: Activation,
    request: Request,
    rebuild: Request,
    for_factors: bool,
    groups: Groups,
    dy: Tensor,
    x: Tensor,
    factors: Tensor | None,
    rebuild_scale: Tensor | None,
    scale: Tensor | None,
    amax: Tensor | None,
) -> GroupedGradients:
    """`activation_backward` of sorted rows; `for_factors` asks for the gradient of those too."""
    dx, rebuilt = allocate_slabs(request, groups, *x.shape), allocate_slabs(rebuild, groups, *dy.shape)
    like = factors if for_factors else None
    if runs_kernels(x):
        grads, scales = ActivationGradients(dx, rebuilt), (rebuild_scale, scale, amax)
        dfactors = _group_kernels().backward(
            act, (request, rebuild), groups, dy, x, factors, for_factors, grads, *scales
        )
    elif holds_data(x):
        y, factor = torch_path.forward(act, x, None, None), _row_factors(groups, factors)
        write_slabs(torch_path.backward(act, dy.float() * factor, x, None, None), request, groups, dx, scale, amax)
        write_slabs(y * factor, rebuild, groups, rebuilt, rebuild_scale, None)
        dfactors = None if like is None else _factor_gradient(groups, (dy * y).sum(1), like)
    else:
        dfactors = None if like is None else torch.empty_like(like, memory_format=torch.contiguous_format)
    return GroupedGradients(dx, rebuilt, dfactors)
