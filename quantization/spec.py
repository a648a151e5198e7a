"""How one tensor is quantized. Everything below the modules works from this, never from a recipe class."""

from typing import NamedTuple

import torch

from te_norms.quantization.formats import FNUZ_TWIN
from te_norms.runtime.device import Capabilities
from te_norms.runtime.options import encodable
from te_norms.runtime.shapes import ceil_div

WHOLE = 0  # a block that spans its dimension
TENSOR = (WHOLE, WHOLE)
ROW = (1, WHOLE)
BLOCK_1D = (1, 128)
BLOCK_2D = (128, 128)
MX_BLOCK = (1, 32)


@encodable
class Spec(NamedTuple):
    """An FP8 format, the block of elements that share a scale, and the rule that gives the scale from their amax.

    | rule | scale |
    |---|---|
    | `exact` | `fp8_max / amax` |
    | `pow2` | the same with its mantissa cleared |
    | `ceil` | the inverse of `amax * (1 / fp8_max)` rounded up to a power of two |
    | `floor` | the OCP MX rule: the inverse of `2 ** (floor(log2(amax)) - fp8_max_exponent)`, which can clip |
    """

    dtype: torch.dtype
    block: tuple[int, int] = TENSOR
    rule: str = "exact"
    amax_epsilon: float = 0.0
    swizzled: bool = False  # MX scales lie in the 128x4 tiles that Blackwell's GEMM reads

    @property
    def e8m0(self) -> bool:
        """Whether `scale_inv` is stored as exponent bytes rather than as fp32."""
        return self.block == MX_BLOCK

    def scale_shape(self, rows: int, cols: int) -> tuple[int, ...]:
        if self.block == TENSOR:
            return (1,)
        block_rows, block_cols = self.block
        return ceil_div(rows, block_rows), 1 if block_cols == WHOLE else ceil_div(cols, block_cols)

    def on(self, device: Capabilities) -> "Spec":
        """The same spec in the flavour of FP8 that `device` computes in."""
        return self._replace(dtype=FNUZ_TWIN.get(self.dtype, self.dtype)) if device.fnuz else self
