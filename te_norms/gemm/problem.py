"""One FP8 GEMM, as the kernels that run it need to know it."""

from typing import Any, NamedTuple

import torch

from te_norms.activations.types import Activation
from te_norms.quantization.sink import StoreFormat


class Ending(NamedTuple):
    """Takes a product on through an activation's backward, in place of storing it: see `through_activation`."""

    activation: Activation
    gradient: StoreFormat
    rebuilt: StoreFormat


class Target(NamedTuple):
    """The tensors of one result of an `Ending`, named as in a `Sink`."""

    data: Any
    scale_inv: Any
    data_t: Any
    scale_inv_t: Any
    given_scale: Any
    amax: Any = None
    partial_sums: Any = None


class Variant(NamedTuple):
    """All of a GEMM but its sizes."""

    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype]  # of a, b and the result, which is also the bias's
    blocks: tuple[tuple[int, int], tuple[int, int]]  # the elements of a, and of b, that share a scale
    bias: bool
    fast_accumulation: bool
    grouping: str = "none"  # or "rows" or "depth", as `hopper_schedule` describes them
    low_rank: bool = False  # `left @ right.T` is added, whose factors have the result's dtype
    peaks: bool = False  # those of a 16-bit result are written too: see `quantization.peaks`
    ending: Ending | None = None


class Problem(NamedTuple):
    """`a @ b.T` of packed, 16-byte aligned matrices, with scales laid out as `quantization.outputs` allocates them."""

    rows: int
    cols: int
    depth: int
    variant: Variant
    out_stride: int = 0  # the distance between the result's rows, if it is a part of a wider matrix
    low_rank: tuple[int, int, int] = (0, 0, 0)  # the rows of `left`, those of `right`, and the width of both
    tokens: int = 0  # the rows of an ending's activation input, which has no padding


class GroupedProblem(NamedTuple):
    """A `Problem` for each group, whose operands are stacks as `quantization.stacks` allocates them."""

    rows: int  # by rows, those of all groups
    cols: int
    depth: int  # by depth, that of one slab
    variant: Variant
    groups: int
    slabs: int
