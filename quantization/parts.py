"""The tensors inside a `QuantizedTensor`, and what can be done to them with no new rounding.

Those that a GEMM has ordered may be padded and swizzled. *Plain* ones are neither.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from te_norms.quantization import reference
from te_norms.quantization.formats import ENCODINGS
from te_norms.quantization.outputs import Matrix, Requested
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, MX_BLOCK, ROW, TENSOR, Spec

Parts = tuple[Requested, Requested, Requested, Requested]  # data, scale_inv, data_t, scale_inv_t
Block = str | tuple[int, int]
BLOCKS: dict[Block, tuple[int, int]] = {
    "tensor": TENSOR,
    "row": ROW,
    BLOCK_1D: BLOCK_1D,
    BLOCK_2D: BLOCK_2D,
    MX_BLOCK: MX_BLOCK,
}
PUBLIC_BLOCKS = {block: name for name, block in BLOCKS.items()}


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def directions(parts: Parts) -> tuple[Matrix | None, Matrix | None]:
    """The rowwise and the transposed matrix, each with its scales."""
    data, scale_inv, data_t, scale_inv_t = parts
    return (
        None if data is None else Matrix(data, scale_inv),
        None if data_t is None else Matrix(data_t, scale_inv if scale_inv_t is None else scale_inv_t),
    )


def joined(spec: Spec, rowwise: Matrix | None, columnwise: Matrix | None) -> Parts:
    """The inverse of `directions`."""
    data, scale_inv = rowwise or (None, None)
    data_t, scale_inv_t = columnwise or (None, None)
    if spec.block == TENSOR:
        return data, scale_inv_t if data is None else scale_inv, data_t, None
    return data, scale_inv, data_t, scale_inv_t


def cropped(matrix: Tensor, rows: int, cols: int) -> Tensor:
    return matrix if matrix.shape == (rows, cols) else matrix[:rows, :cols]


def packed_codes(data: Tensor) -> Tensor:
    return data if data.is_contiguous() else data.view(torch.uint8).contiguous().view(data.dtype)


def plain_scales(spec: Spec, scale_inv: Tensor, rows: int, cols: int) -> Tensor:
    if spec.block == TENSOR:
        return scale_inv
    return cropped(reference.unswizzle(scale_inv) if spec.swizzled else scale_inv, *spec.scale_shape(rows, cols))


def plain_matrix(spec: Spec, matrix: Matrix | None, rows: int, cols: int) -> Matrix | None:
    return matrix and Matrix(cropped(matrix.data, rows, cols), plain_scales(spec, matrix.scale_inv, rows, cols))


def plain_directions(spec: Spec, parts: Parts, shape: Sequence[int]) -> tuple[Matrix | None, Matrix | None]:
    (rowwise, columnwise), (rows, cols) = directions(parts), matrix_shape(shape)
    return plain_matrix(spec, rowwise, rows, cols), plain_matrix(spec, columnwise, cols, rows)


def plain_spec(spec: Spec) -> Spec:
    return Spec(spec.dtype, spec.block, spec.rule, spec.amax_epsilon)


def transposed(spec: Spec, rowwise: Matrix, rows: int, cols: int) -> Matrix:
    """The other direction, as a copy of the bytes. Only a square block is the same block in both."""
    if spec.block not in (TENSOR, BLOCK_2D):
        raise ValueError(
            f"this QuantizedTensor has no columnwise data, and with block={PUBLIC_BLOCKS[spec.block]!r} that cannot "
            "be had without rounding again: quantize the source with columnwise=True"
        )
    scale_inv = plain_scales(spec, rowwise.scale_inv, rows, cols)
    data_t = packed_codes(cropped(rowwise.data, rows, cols).T)
    return Matrix(data_t, scale_inv if spec.block == TENSOR else scale_inv.T.contiguous())


def spec_for(data: object, block: Block) -> Spec:
    """For data from outside. Its fp32 scales may be any numbers, which only the `exact` rule allows."""
    if not isinstance(data, Tensor) or data.dtype not in ENCODINGS:
        found = data.dtype if isinstance(data, Tensor) else type(data).__name__
        raise TypeError(f"data must be a tensor with one of the dtypes {list(ENCODINGS)}, got {found}")
    key = tuple(block) if isinstance(block, list) else block
    if key not in list(BLOCKS):
        raise ValueError(f"block must be one of {', '.join(map(repr, BLOCKS))}, got {block!r}")
    return Spec(data.dtype, BLOCKS[key], "ceil" if key == MX_BLOCK else "exact")


def _check_tensor(name: str, tensor: object, dtypes: tuple[torch.dtype, ...], device: torch.device) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{name} must be a tensor of dtype {' or '.join(map(str, dtypes))}, got {found}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the rest of the QuantizedTensor is on {device}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, and would get none: detach it")


def checked_matrix(spec: Spec, matrix: Matrix, suffix: str, shape: tuple[int, int], device: torch.device) -> Matrix:
    """A matrix from outside, made plain. Kernels trust these shapes. `suffix` ends the two tensors' names."""
    data, scale_inv = matrix
    _check_tensor("data" + suffix, data, (spec.dtype,), device)
    if data.shape != shape:
        raise ValueError(f"data{suffix} must have shape {shape}, got {tuple(data.shape)}")
    dtypes = (torch.float8_e8m0fnu, torch.uint8) if spec.e8m0 else (torch.float32,)
    _check_tensor("scale_inv" + suffix, scale_inv, dtypes, device)
    needed = spec.scale_shape(*shape)
    if spec.swizzled:
        needed = needed[0] + -needed[0] % 128, needed[1] + -needed[1] % 4
    if scale_inv.shape != needed and not (spec.block == TENSOR and scale_inv.numel() == 1):
        raise ValueError(
            f"scale_inv{suffix} must have shape {needed} for a matrix of shape {shape} with "
            f"block={PUBLIC_BLOCKS[spec.block]!r}, got {tuple(scale_inv.shape)}"
        )
    scale_inv = scale_inv.detach().view(torch.uint8) if spec.e8m0 else scale_inv.detach()
    # The copy is aligned, and safe from a caller who updates one scale in place from step to step.
    return Matrix(packed_codes(data.detach()), plain_scales(spec, scale_inv.reshape(needed), *shape).clone())


def checked_parts(
    spec: Spec, rowwise: Matrix | None, columnwise: Matrix | None, shape: Sequence[int], device: torch.device
) -> Parts:
    if rowwise is None and columnwise is None:
        raise ValueError("a QuantizedTensor needs data or data_t, got neither")
    rows, cols = matrix_shape(shape)
    return joined(
        spec,
        rowwise and checked_matrix(spec, rowwise, "", (rows, cols), device),
        columnwise and checked_matrix(spec, columnwise, "_t", (cols, rows), device),
    )
