"""The norm stage: the one dispatch under every LayerNorm and RMSNorm. Inputs have any rank and any strides."""

import torch
from torch import Tensor

from te_norms.norms import torch_path
from te_norms.norms.types import GradientDtypes, NormGradients, NormOptions, NormResult
from te_norms.quantization.outputs import Outputs, Request, allocate, write_outputs
from te_norms.runtime.device import holds_data, runs_kernels
from te_norms.runtime.ops import lazy_module, replayable_op
from te_norms.runtime.shapes import row_count
from te_norms.runtime.steps import empty

_kernels = lazy_module("te_norms.norms.launchers")


def write_norm(
    options: NormOptions,
    request: Request,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    result: NormResult,
    scale: Tensor | None,
    amax: Tensor | None,
) -> None:
    """Fills `result`. Its dense output and sum are contiguous, or 2-D with packed rows, and may be the inputs."""
    if runs_kernels(x):
        _kernels().forward(options, request, x, residual, weight, bias, result, scale, amax)
    elif holds_data(x):
        summed = torch_path.statistics(options, x, residual, result)
        y = torch_path.normalized(options, summed, result.mean, result.rstd, weight, bias)
        write_outputs(y, request, result.out, scale, amax)


@replayable_op
def norm_forward(
    options: NormOptions,
    request: Request,
    sum_dtype: torch.dtype | None,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
    amax: Tensor | None,
) -> NormResult:
    """Normalises `x`; or, given a `sum_dtype`, `x + residual` rounded to it."""
    shape, device, rows = x.shape, x.device, row_count(x)
    result = NormResult(
        allocate(request, shape, device),
        None if sum_dtype is None else empty(shape, sum_dtype, device),
        empty((rows,), torch.float32, device) if options.centered else None,
        empty((rows,), torch.float32, device),
    )
    write_norm(options, request, x, residual, weight, bias, result, scale, amax)
    return result


@replayable_op
def norm_rebuild(
    options: NormOptions,
    request: Request,
    x: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scale: Tensor | None,
) -> Outputs:
    """The forward's output again, from its statistics: backward builds the transposed copy this way."""
    out = allocate(request, x.shape, x.device)
    if runs_kernels(x):
        _kernels().rebuild(options, request, x, mean, rstd, weight, bias, out, scale, None)
    elif holds_data(x):
        write_outputs(torch_path.normalized(options, x, mean, rstd, weight, bias), request, out, scale, None)
    return out


@replayable_op
def norm_backward(
    options: NormOptions,
    dtypes: GradientDtypes,
    dy: Tensor,
    x: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
    dsummed: Tensor | None,
) -> NormGradients:
    """The gradients for the normalised tensor `x`, with `dsummed`, the residual stream's own gradient, added."""
    shape, device = x.shape, x.device
    grads = NormGradients(
        None if dtypes.input is None else empty(shape, dtypes.input, device),
        None if dtypes.residual is None else empty(shape, dtypes.residual, device),
        None if dtypes.weight is None else empty(shape[-1:], dtypes.weight, device),
        None if dtypes.bias is None else empty(shape[-1:], dtypes.bias, device),
    )
    if runs_kernels(x):
        _kernels().backward(options, dtypes.sm_margin, dy, x, mean, rstd, weight, dsummed, grads)
    elif holds_data(x):
        torch_path.backward(options, dy, x, mean, rstd, weight, dsummed, grads)
    return grads
