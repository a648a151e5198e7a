"""Ops that only change a tensor's format: cast with transpose and column sums, and its inverse."""

import torch
from torch import Tensor

from te_norms.quantization import reference
from te_norms.quantization.groups import Groups, by_row, sorted_row_count
from te_norms.quantization.outputs import Matrix, Outputs, Request, allocate, write_outputs
from te_norms.quantization.spec import Spec
from te_norms.quantization.stacks import allocate_slabs, allocate_stack, write_matrices, write_slabs
from te_norms.runtime.device import holds_data, runs_kernels
from te_norms.runtime.ops import lazy_module, replayable_op
from te_norms.runtime.shapes import as_matrix
from te_norms.runtime.steps import from_torch

_kernels = lazy_module("te_norms.quantization.cast_kernels")
_stack_kernels = lazy_module("te_norms.quantization.stack_kernels")


@replayable_op
def cast(request: Request, x: Tensor, scale: Tensor | None, amax: Tensor | None) -> Outputs:
    """`x` as `request` asks for it. A given whole-tensor `scale` is used as it is, and `amax` is raised in place."""
    out = allocate(request, x.shape, x.device)
    if runs_kernels(x):
        _kernels().cast(request, x, out, scale, amax)
    elif holds_data(x):
        write_outputs(x, request, out, scale, amax)
    return out


@replayable_op
def cast_joined(
    request: Request, x: Tensor, second: Tensor, third: Tensor | None, scale: Tensor | None, amax: Tensor | None
) -> Outputs:
    """`cast` for two or three matrices of one dtype and width, each below the one before."""
    below = (second,) if third is None else (second, third)
    out = allocate(request, (sum([part.shape[0] for part in below], x.shape[0]), x.shape[1]), x.device)
    if runs_kernels(x):
        _kernels().cast(request, x, out, scale, amax, below)
    elif holds_data(x):
        write_outputs(torch.cat((x, *below)), request, out, scale, amax)
    return out


@replayable_op
def cast_groups(request: Request, groups: Groups, x: Tensor, scale: Tensor | None, amax: Tensor | None) -> Outputs:
    """`cast` for each group of rows. If `groups` gathers its rows, `x` holds the tokens."""
    out = allocate_slabs(request, groups, sorted_row_count(groups, x), x.shape[-1])
    if runs_kernels(x):
        _stack_kernels().cast_groups(request, groups, x, out, scale, amax)
    elif holds_data(x):
        write_slabs(by_row(groups, as_matrix(x), per_token=True), request, groups, out, scale, amax)
    return out


@replayable_op
def cast_stack(request: Request, parts: tuple[Tensor, ...], count: int, scale: Tensor | None) -> Outputs:
    """FP8 of `count` matrices, each with scales of its own. `parts` has them one by one, or in a single tensor.

    Parts in E4M3 count as values, so that a `scale` of 1 only lays their codes out anew.
    """
    first, cols = parts[0], parts[0].shape[-1]
    rows = first.numel() // cols * len(parts) // count
    out = allocate_stack(request, (count, rows, cols), rows, count, count, first.device)
    if runs_kernels(first):
        _stack_kernels().cast_stack(request, parts, rows, out, scale)
    elif holds_data(first):
        write_matrices(parts if len(parts) > 1 else first.reshape(count, rows, cols), request, out, scale)
    return out


def _recast(source: Spec, request: Request, parts: list[Matrix], scale: Tensor | None) -> Outputs:
    first = parts[0].data
    out = allocate(request, (sum([part.data.shape[0] for part in parts]), first.shape[1]), first.device)
    if runs_kernels(first):
        _kernels().recast(source, request, parts, out, scale)
    elif holds_data(first):
        values = [
            data.float() if scales is None else reference.dequantize(data, scales, source.block)
            for data, scales in parts
        ]
        write_outputs(torch.cat(values) if values[1:] else values[0], request, out, scale, None)
    return out


@replayable_op
def recast(source: Spec, request: Request, data: Tensor, scale_inv: Tensor) -> Outputs:
    """The values of an FP8 matrix, as `request` asks for them."""
    if holds_data(data) and source.swizzled:
        scale_inv = from_torch(scale_inv.shape, scale_inv.dtype, reference.unswizzle, scale_inv)
    return _recast(source, request, [Matrix(data, scale_inv)], None)


@replayable_op
def recast_joined(
    source: Spec, request: Request, data: tuple[Tensor, ...], scale_inv: tuple[Tensor, ...], scale: Tensor | None
) -> Outputs:
    """`recast` for matrices of one width, each below the one before. A given whole-tensor `scale` is used as it is.

    Without any `scale_inv`, the codes are the values.
    """
    return _recast(source, request, list(map(Matrix, data, scale_inv or [None] * len(data))), scale)
