"""Size arithmetic, and the view of any tensor as a matrix of rows."""

import torch
from torch import Tensor

from te_norms.runtime.dtensor import with_own_memory


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def row_count(x: Tensor) -> int:
    return x.numel() // x.shape[-1]


def as_matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


def strided_rows(x: Tensor | None) -> tuple[Tensor | None, int]:
    """`x` as a kernel reads it: unit stride along each row, and the distance between rows. Copies only if it must."""
    if x is None:
        return None, 0
    if type(x) is not Tensor:
        x = with_own_memory(x)
    if not x.is_contiguous():
        x = as_matrix(x)
        if x.stride(1) == 1:
            return x, x.stride(0)
        x = x.contiguous()
    return x, x.shape[-1]


def packed(x: Tensor | None) -> Tensor | None:
    return None if x is None else with_own_memory(x).contiguous()


def with_leading_shape(matrix: Tensor, like: Tensor) -> Tensor:
    """A fresh `matrix` under the leading dimensions of `like`.

    Autograd forbids in-place changes to a view made inside a Function, so this one is not marked as a view.
    """
    if like.dim() == 2 and matrix._base is None:
        return matrix
    return torch.ops.aten._unsafe_view.default(matrix, (*like.shape[:-1], matrix.shape[-1]))
