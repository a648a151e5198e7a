"""An index into a quantized tensor, as a choice of its matrix's rows and columns."""

import math
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from te_norms.quantization.outputs import Matrix
from te_norms.quantization.parts import packed_codes
from te_norms.quantization.spec import TENSOR, WHOLE, Spec
from te_norms.runtime.shapes import ceil_div

Choice = slice | Tensor  # a run of neighbours, or any positions
_BASIC = (int, slice, EllipsisType, type(None))


def _dimensions_taken(item: Any) -> int:
    if item is None or item is ... or isinstance(item, bool):
        return 0
    return item.dim() if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8) else 1


def _as_item(item: Any) -> Any:
    if isinstance(item, (*_BASIC, Tensor)):
        return item
    positions = torch.as_tensor(item)
    return positions if positions.numel() else positions.long()


def split_index(index: Any, dimensions: int) -> tuple[tuple[Any, ...], slice]:
    """The index of the leading dimensions, and that of the last."""
    items = [_as_item(item) for item in (index if isinstance(index, tuple) else (index,))]
    spare, gaps = dimensions - sum(map(_dimensions_taken, items)), [i for i, item in enumerate(items) if item is ...]
    if spare < 0 or len(gaps) > 1:
        raise IndexError(f"too many indices for a QuantizedTensor of {dimensions} dimensions")
    gap = gaps[0] if gaps else len(items)
    *leading, last = items[:gap] + [slice(None)] * spare + items[gap + 1 :]
    if not isinstance(last, slice):
        raise IndexError("the last dimension of a QuantizedTensor stays last, and takes only a slice: dequantize first")
    return tuple(leading), last


def _first_position(shape: Sequence[int], index: tuple[Any, ...]) -> int:
    """The view's `storage_offset`, which Dynamo cannot trace."""
    start = 0
    for size, item in zip(shape, [item for item in index if item is not None], strict=True):
        first = (item.start or 0) if isinstance(item, slice) else item
        start = start * size + (max(first + size, 0) if first < 0 else first)
    return start


def positions(shape: Sequence[int], index: tuple[Any, ...], device: torch.device) -> Choice:
    """Of the elements that `index` takes from a packed tensor of `shape`."""
    if all(isinstance(item, _BASIC) and not isinstance(item, bool) for item in index):
        view = torch.empty(shape, device="meta")[index]
        if view.is_contiguous():
            start = _first_position(shape, index) if view.numel() else 0
            return slice(start, start + view.numel())
    return torch.arange(math.prod(shape), device=device).view(shape)[index].flatten()


def _blocks(choice: Choice, size: int) -> Choice | None:
    """The blocks of `size` that go with the chosen elements; `None` if those would not fall into the same blocks."""
    if size == WHOLE:
        return slice(None)
    if size == 1:
        return choice
    if isinstance(choice, Tensor) or choice.start % size:
        return None
    return slice(choice.start // size, ceil_div(choice.stop, size))


def chosen(spec: Spec, matrix: Matrix, rows: Choice, cols: Choice) -> Matrix | None:
    """That part of a plain matrix, unless it cuts across scale blocks."""
    down, across = _blocks(rows, spec.block[0]), _blocks(cols, spec.block[1])
    if down is None or across is None:
        return None
    data = packed_codes(matrix.data.view(torch.uint8)[rows][:, cols].view(spec.dtype))
    return Matrix(data, matrix.scale_inv if spec.block == TENSOR else matrix.scale_inv[down][:, across].contiguous())
