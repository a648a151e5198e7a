"""The routing stage. Rows move in either direction by gathering, so no two programs write to one place."""

import torch
from torch import Tensor

from te_norms.quantization.outputs import Outputs, Request, allocate, write_outputs
from te_norms.routing import torch_path
from te_norms.runtime.device import holds_data, runs_kernels
from te_norms.runtime.ops import lazy_module, replayable_op
from te_norms.runtime.steps import empty

_kernels = lazy_module("te_norms.routing.kernels")


@replayable_op
def gather_sum(request: Request, x: Tensor, index: Tensor, weights: Tensor | None) -> Outputs:
    """Row `t` is the sum over `j` of `weights[t, j] * x[index[t, j]]`, in that order and in fp32.

    `index` is int32. Where it names no row of `x`, the term is left out, and its weight is not read.
    """
    out = allocate(request, (index.shape[0], x.shape[1]), x.device)
    if runs_kernels(x) and runs_kernels(index):
        _kernels().gather_sum(request, x, index, weights, out)
    elif holds_data(x):
        write_outputs(torch_path.gather_sum(x, index, weights), request, out, None, None)
    return out


@replayable_op
def gather_dot(x: Tensor, index: Tensor, other: Tensor) -> Tensor:
    """The gradient of `gather_sum`'s weights, in fp32: `x[index[t, j]]` times `other[t]`, or 0 for a term left out."""
    out = empty(index.shape, torch.float32, x.device)
    if runs_kernels(x) and runs_kernels(index):
        _kernels().gather_dot(x, index, other, out)
    elif holds_data(x):
        torch_path.gather_dot(x, index, other, out)
    return out
