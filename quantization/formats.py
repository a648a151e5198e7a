"""The FP8 number formats, and Transformer Engine's names for them."""

import enum
from typing import NamedTuple

import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E4M3_FNUZ, E5M2_FNUZ = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
FNUZ_TWIN = {E4M3: E4M3_FNUZ, E5M2: E5M2_FNUZ}


class Encoding(NamedTuple):
    max: float
    max_exponent: int
    mantissa_bits: int
    bias: int
    fnuz: bool  # no infinity and no negative zero; 0x80 is the only NaN


ENCODINGS = {
    E4M3: Encoding(448.0, 8, 3, 7, False),
    E5M2: Encoding(57344.0, 15, 2, 15, False),
    E4M3_FNUZ: Encoding(240.0, 7, 3, 8, True),
    E5M2_FNUZ: Encoding(57344.0, 15, 2, 16, True),
}


class DType(enum.IntEnum):
    """Transformer Engine's dtype codes. The FP8 ones mean the FNUZ formats on a GPU that computes in those."""

    kByte = 0
    kInt32 = 2
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8


TORCH_DTYPES = {
    DType.kByte: torch.uint8,
    DType.kInt32: torch.int32,
    DType.kFloat32: torch.float32,
    DType.kFloat16: torch.float16,
    DType.kBFloat16: torch.bfloat16,
    DType.kFloat8E4M3: E4M3,
    DType.kFloat8E5M2: E5M2,
}


class FormatLimits(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(enum.Enum):
    """The formats of a recipe. `HYBRID` is E4M3 for inputs and weights, and E5M2 for gradients."""

    E2M1 = FormatLimits(6.0, 6.0)  # NVFP4's, which no recipe here runs
    E4M3 = FormatLimits(448.0, 448.0)
    E5M2 = FormatLimits(57344.0, 57344.0)
    HYBRID = FormatLimits(448.0, 57344.0)


def fp8_torch_dtype(fp8_dtype: torch.dtype | DType) -> torch.dtype:
    dtype = TORCH_DTYPES[fp8_dtype] if isinstance(fp8_dtype, DType) else fp8_dtype
    if dtype not in ENCODINGS:
        raise ValueError(
            f"fp8_dtype must be DType.kFloat8E4M3, DType.kFloat8E5M2 or one of {list(ENCODINGS)}, got {fp8_dtype!r}"
        )
    return dtype
