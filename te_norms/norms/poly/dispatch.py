"""The PolyNorm stage. Inputs have any rank and any strides."""

from typing import NamedTuple

import torch
from torch import Tensor

from te_norms.norms.poly import torch_path
from te_norms.quantization.outputs import Outputs, Request, allocate, write_outputs
from te_norms.runtime.device import holds_data, runs_kernels
from te_norms.runtime.ops import lazy_module, op
from te_norms.runtime.shapes import row_count

_kernels = lazy_module("te_norms.norms.poly.launchers")


class PolyResult(NamedTuple):
    out: Outputs
    stats: Tensor


class PolyGradients(NamedTuple):
    input: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


@op
def poly_norm_forward(
    eps: float, request: Request, x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor | None, amax: Tensor | None
) -> PolyResult:
    out = allocate(request, x.shape, x.device)
    stats = torch.empty(4, row_count(x), dtype=torch.float32, device=x.device)
    if runs_kernels(x):
        _kernels().forward(eps, request, x, weight, bias, out, stats, scale, amax)
    elif holds_data(x):
        stats.copy_(torch_path.statistics(x, eps))
        write_outputs(torch_path.polynomial(x, stats, weight, bias), request, out, scale, amax)
    return PolyResult(out, stats)


@op
def poly_norm_backward(
    needs: tuple[bool, bool, bool], dy: Tensor, x: Tensor, stats: Tensor, weight: Tensor, bias: Tensor
) -> PolyGradients:
    """`needs` says which gradients to compute. `bias` gives only its shape and dtype."""
    grads = PolyGradients._make(
        like.new_empty(like.shape) if needed else None for like, needed in zip((x, weight, bias), needs, strict=True)
    )
    if runs_kernels(x):
        _kernels().backward(dy, x, stats, weight, *grads)
    elif holds_data(x):
        for target, values in zip(grads, torch_path.backward(dy, x, stats, weight), strict=True):
            if target is not None:
                target.copy_(values.reshape(target.shape))
    return grads
