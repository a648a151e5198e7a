"""Results that are stacks of FP8 matrices: the slabs of grouped rows, or the weights of experts.

Each matrix has the layout of a lone one, along a new first dimension. A scale that spans rows is that of a whole group.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from te_norms.quantization.groups import SLAB, Groups, Span, spans
from te_norms.quantization.outputs import Matrix, Outputs, Request, allocate, empty_scales, write_outputs
from te_norms.quantization.spec import BLOCK_2D, ROW, TENSOR, Spec
from te_norms.runtime.shapes import round_up
from te_norms.runtime.steps import empty

_SWIZZLED_TILE = 512  # bytes


def allocate_stack(
    request: Request, dense_shape: Sequence[int], height: int, matrices: int, groups: int, device: torch.device
) -> Outputs:
    """For `matrices` of `height` rows each. Column sums, like whole-tensor scales, come for each group."""
    spec, cols = request.spec, dense_shape[-1]
    dense = empty(dense_shape, request.dtype, device) if request.dense else None
    sums = None if request.sum_dtype is None else empty((groups, cols), request.sum_dtype, device)
    if spec is None or not (request.rowwise or request.columnwise):
        return Outputs(dense, column_sums=sums)

    rows, cols = round_up(height, request.pad), round_up(cols, request.pad)
    data = empty((matrices, rows, cols), spec.dtype, device) if request.rowwise else None
    data_t = empty((matrices, cols, rows), spec.dtype, device) if request.columnwise else None
    if spec.block == TENSOR:
        scale = empty((groups,), torch.float32, device) if request.keep_scale else None
        return Outputs(dense, data, empty((groups,), torch.float32, device), data_t, None, scale, sums)
    transposes = (groups if spec.block == ROW else matrices,)
    scale_inv = empty_scales(spec, rows, cols, True, device, (matrices,)) if request.rowwise else None
    scale_inv_t = empty_scales(spec, cols, rows, True, device, transposes) if request.columnwise else None
    return Outputs(dense, data, scale_inv, data_t, scale_inv_t, None, sums)


def allocate_slabs(request: Request, groups: Groups, rows: int, cols: int) -> Outputs:
    return allocate_stack(
        request, (rows, cols), SLAB, groups.slabs.shape[0], groups.bounds.shape[0], groups.bounds.device
    )


def _views(spec: Spec, stack: Matrix, span: Span, transposed: bool) -> Matrix:
    """One group's part of a stack of slabs, with its elements in the order of a lone matrix."""
    data, scale_inv = stack.data[span.slabs], stack.scale_inv
    if spec.block == TENSOR:
        scale_inv = scale_inv[span.group : span.group + 1]
    elif not transposed:
        scale_inv = scale_inv[span.slabs]
    elif spec.block == ROW:
        scale_inv = scale_inv[span.group]
    elif spec.swizzled:
        scale_inv = scale_inv[span.slabs].view(len(data), -1, _SWIZZLED_TILE).transpose(0, 1)
    else:
        scale_inv = scale_inv[span.slabs, :, : 1 if spec.block == BLOCK_2D else None].transpose(0, 1)
    return Matrix(data.transpose(0, 1) if transposed else data, scale_inv)


def rows_of_group(spec: Spec, stack: Matrix, span: Span, transposed: bool) -> Matrix:
    """A group's slabs as one matrix."""
    data, scale_inv = _views(spec, stack, span, transposed)
    data = data.flatten(1) if transposed else data.flatten(0, 1)
    return Matrix(data, scale_inv if spec.block == TENSOR else scale_inv.reshape(len(data) // spec.block[0], -1))


def matrix_of_group(spec: Spec, stack: Matrix, group: int) -> Matrix:
    """Of a stack that has one for each group."""
    return Matrix(stack.data[group], stack.scale_inv[group].view(1) if spec.block == TENSOR else stack.scale_inv[group])


def _copy_into(view: Tensor, matrix: Tensor) -> None:
    """Leaves out the columns that pad a row of scales."""
    view.copy_(matrix.reshape(len(matrix), -1)[:, : view.numel() // len(matrix)].reshape(view.shape))


def _lone(values: Tensor, request: Request, group: int, scale: Tensor | None, amax: Tensor | None) -> Outputs:
    """A given `scale` is that of all groups, or has an entry for each."""
    out = allocate(request, values.shape, values.device)
    write_outputs(values, request, out, scale if scale is None or len(scale) == 1 else scale[group : group + 1], amax)
    return out


def write_slabs(
    values: Tensor, request: Request, groups: Groups, out: Outputs, scale: Tensor | None, amax: Tensor | None
) -> None:
    """The PyTorch twin of the store, for sorted rows: each group gets what it would get alone."""
    for tensor in out:
        if tensor is not None:
            tensor.zero_()
    write_outputs(values[:0], request, Outputs(), None, amax)  # a step may end without any rows
    for span in spans(groups) if len(values) else ():
        own = _lone(values[span.rows], request, span.group, scale, amax)
        pairs = (out.dense, span.rows, own.dense), (out.column_sums, span.group, own.column_sums)
        for target, place, source in (*pairs, (out.scale, span.group, own.scale)):
            if target is not None:
                target[place] = source
        for transposed, stack, matrix in ((False, out[1:3], own[1:3]), (True, out.for_backward(), own.for_backward())):
            if request.spec is not None and (out.data_t if transposed else out.data) is not None:
                for view, source in zip(_views(request.spec, Matrix(*stack), span, transposed), matrix, strict=True):
                    _copy_into(view, source)


def write_matrices(matrices: Iterable[Tensor], request: Request, out: Outputs, scale: Tensor | None) -> None:
    """The PyTorch twin of the store, for a stack that has a matrix for each group."""
    for group, matrix in enumerate(matrices):
        for target, source in zip(out, _lone(matrix, request, group, scale, None), strict=True):
            if target is not None:
                target[group] = source
