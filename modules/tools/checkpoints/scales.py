"""Moves the rows of FP8 weights, and changes their scale blocks, with no new rounding."""

from collections.abc import Callable

import torch
from torch import Tensor

from te_norms.quantization.spec import MX_BLOCK, ROW, TENSOR, WHOLE, Spec
from te_norms.quantization.weight import FP8Weight
from te_norms.quantization.weight_codes import Block, covers, grid_shape, regridded

Tensors = dict[str, Tensor]


def decoded(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, FP8Weight) else tensor


def _by_row(weight: FP8Weight, width: int) -> Tensor:
    """A scale for each run of `width` in each row."""
    block = (1, width)
    return regridded(weight.scale_inv, weight.spec.block, block, grid_shape(block, weight.shape))


def from_rows(codes: Tensor, by_row: Tensor, spec: Spec, dtype: torch.dtype) -> FP8Weight | None:
    """The weight under `spec`, if the rows of each of its blocks have equal scales."""
    height = codes.shape[-2] if spec.block[0] == WHOLE else spec.block[0]
    grid = by_row[..., ::height, :].contiguous()
    weight = FP8Weight(codes.view(spec.dtype).contiguous(), grid, spec, dtype)
    return weight if torch.equal(_by_row(weight, spec.block[1]), by_row) else None


def reblocked(weight: FP8Weight, block: Block) -> FP8Weight | None:
    """The same codes under scales for `block`, if there are such scales."""
    if weight.spec.block == block:
        return weight
    if weight.spec.block == MX_BLOCK or not covers(weight.spec.block, (1, block[1])):
        return None
    return from_rows(weight.codes, _by_row(weight, block[1]), weight.spec._replace(block=block), weight.dtype)


def with_rows_moved(move: Callable[[Tensors], Tensors], tensors: Tensors) -> Tensors | None:
    """Applies `move`, which splits, joins or reorders rows, to FP8 weights. `None` if their blocks cannot follow."""
    weights = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, FP8Weight)}
    if len(weights) != len(tensors) or len({weight.spec.block[1] for weight in weights.values()}) != 1:
        return None
    first = next(iter(weights.values()))
    spec, (*_, columns) = first.spec, first.shape
    all_codes = move({name: weight.codes.view(torch.uint8) for name, weight in weights.items()})
    if any(codes.shape[-1] != columns for codes in all_codes.values()):
        return None
    scales = move({name: _by_row(weight, spec.block[1]) for name, weight in weights.items()})
    moved: Tensors = {}
    for name, codes in all_codes.items():
        by_row = scales[name].reshape(*codes.shape[:-1], -1)  # transformers 5.17 drops the sides of length 1
        weight = from_rows(codes, by_row, spec, first.dtype)
        if weight is None and spec.block == TENSOR:  # as for a gate and its partner, which had a scale each
            weight = from_rows(codes, by_row, spec._replace(block=ROW), first.dtype)
        if weight is None:
            return None
        moved[name] = weight
    return moved
