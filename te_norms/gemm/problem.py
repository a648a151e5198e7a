"""One FP8 GEMM, as the kernels that run it need to know it."""

from typing import NamedTuple

import torch


class Problem(NamedTuple):
    """`a @ b.T` of packed, 16-byte aligned matrices, with scales laid out as `quantization.outputs` allocates them."""

    rows: int
    cols: int
    depth: int
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype]  # of a, b and the result, which is also the bias's
    blocks: tuple[tuple[int, int], tuple[int, int]]
    bias: bool
    fast_accumulation: bool
