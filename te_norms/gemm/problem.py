"""One FP8 GEMM, as the kernels that run it need to know it."""

from typing import NamedTuple

import torch


class Variant(NamedTuple):
    """All of a GEMM but its sizes."""

    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype]  # of a, b and the result, which is also the bias's
    blocks: tuple[tuple[int, int], tuple[int, int]]  # the elements of a, and of b, that share a scale
    bias: bool
    fast_accumulation: bool
    grouping: str = "none"  # or "rows" or "depth", as `hopper_schedule` describes them
    low_rank: bool = False  # `left @ right.T` is added, whose factors have the result's dtype
    peaks: bool = False  # those of a 16-bit result are written too: see `quantization.peaks`


class Problem(NamedTuple):
    """`a @ b.T` of packed, 16-byte aligned matrices, with scales laid out as `quantization.outputs` allocates them."""

    rows: int
    cols: int
    depth: int
    variant: Variant
    out_stride: int = 0  # the distance between the result's rows, if it is a part of a wider matrix
    low_rank: tuple[int, int, int] = (0, 0, 0)  # the rows of `left`, those of `right`, and the width of both


class GroupedProblem(NamedTuple):
    """A `Problem` for each group, whose operands are stacks as `quantization.stacks` allocates them."""

    rows: int  # by rows, those of all groups
    cols: int
    depth: int  # by depth, that of one slab
    variant: Variant
    groups: int
    slabs: int
