"""Reference quantizers in plain PyTorch. They define the numerics, and they are the path for devices without Triton."""

import einops
import torch
import torch.nn.functional as F
from torch import Tensor

from te_norms.quantization.formats import ENCODINGS
from te_norms.quantization.spec import TENSOR, WHOLE, Spec
from te_norms.runtime.shapes import round_up

FLOAT32_MAX = torch.finfo(torch.float32).max
# A scale fits a tensor if it is within these multiples of the tensor's own. Above, it clips by more than E4M3 rounds;
# below, it leaves too little of E4M3's range.
FIT_MOST, FIT_LEAST = 1.0625, 2.0**-8
# A smaller amax counts as nothing seen: its scale would saturate every ordinary step that follows.
SMALLEST_AMAX = 2.0**-100
# As a gradient's amax, this tells the update that the module's step is over, and does not enter the history.
STEP_WITHOUT_GRADIENT = SMALLEST_AMAX / 2
_MANTISSA = 0x7FFFFF
_SMALLEST_E8M0 = 0x400000  # the bits of 2^-127, a subnormal


def block_amax(matrix: Tensor, block: tuple[int, int]) -> Tensor:
    """The largest magnitude in each block, in fp32: 0 for an empty block, NaN for one that holds a NaN."""
    magnitude = matrix.abs().float()
    rows, cols = matrix.shape
    if block == TENSOR:
        return magnitude.amax().reshape(1) if matrix.numel() else magnitude.new_zeros(1)
    height, width = block
    if width == WHOLE:
        return magnitude.amax(1, keepdim=True) if cols else magnitude.new_zeros(rows, 1)
    padded = F.pad(magnitude, (0, -cols % width, 0, -rows % height))
    return einops.reduce(padded, "(m a) (k b) -> m k", "max", a=height, b=width)


def spread(scales: Tensor, block: tuple[int, int], rows: int, cols: int) -> Tensor:
    """The scale of each block, in a shape that broadcasts over the matrix."""
    height, width = block
    if width == WHOLE:
        return scales
    return einops.repeat(scales, "m k -> (m a) (k b)", a=height, b=width)[:rows, :cols]


def decode_e8m0(codes: Tensor) -> Tensor:
    """`2 ** (code - 127)` in fp32; code 255 is NaN."""
    codes = codes.view(torch.uint8).to(torch.int32)
    powers = (codes << 23).clamp_min(_SMALLEST_E8M0).view(torch.float32)
    return powers.masked_fill(codes == 255, torch.nan)


def scales_from_amax(amax: Tensor, spec: Spec) -> tuple[Tensor, Tensor]:
    """`(scale, scale_inv)`. A non-finite amax gives scale 1, so that the NaN stays with the elements that caused it."""
    encoding = ENCODINGS[spec.dtype]
    amax = amax.clamp_min(spec.amax_epsilon)
    finite = amax.isfinite()
    if spec.rule in ("exact", "pow2"):
        # A Python number on the left would multiply by the reciprocal, and round twice.
        scale = (torch.full_like(amax, encoding.max) / amax).clamp_max(FLOAT32_MAX)
        if spec.rule == "pow2":
            scale = (scale.view(torch.int32) & ~_MANTISSA).view(torch.float32)
        scale = torch.where(finite & (amax > 0), scale, 1.0)
        return scale, scale.reciprocal()
    if spec.rule == "ceil":
        bits = (amax * (1 / encoding.max)).view(torch.int32)
        exponent = torch.where(bits <= _SMALLEST_E8M0, 0, (bits + _MANTISSA) >> 23)
    else:
        exponent = ((amax.view(torch.int32) >> 23) - encoding.max_exponent).clamp_min(0)
    exponent = torch.where(finite, exponent, 127)
    scale = ((254 - exponent) << 23).view(torch.float32)
    codes = exponent.to(torch.uint8)
    return scale, codes.view(torch.float8_e8m0fnu) if spec.e8m0 else decode_e8m0(codes)


def chosen_scale(given: Tensor, own: Tensor) -> Tensor:
    """A positive `given` scale; for a negative one, its magnitude if that fits the tensor; else the tensor's `own`."""
    fits = (-given <= own * FIT_MOST) & (-given >= own * FIT_LEAST)
    return torch.where((given > 0) | fits, given.abs(), own)


def to_fp8(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`x * scale`, rounded to nearest even and saturated. An infinity becomes NaN, since saturation would hide it."""
    x, limit = x.float(), ENCODINGS[dtype].max
    return (x * scale).clamp_(-limit, limit).add_(x * 0).to(dtype)


def quantize(matrix: Tensor, spec: Spec, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`(data, scale_inv)` of a 2-D tensor. A whole-tensor `scale`, if given, replaces the one from its amax."""
    if scale is None:
        scale, scale_inv = scales_from_amax(block_amax(matrix, spec.block), spec)
    else:
        scale = scale.reshape(1)
        scale_inv = scale.reciprocal()
    return to_fp8(matrix, spread(scale, spec.block, *matrix.shape), spec.dtype), scale_inv


def dequantize(data: Tensor, scale_inv: Tensor, block: tuple[int, int]) -> Tensor:
    """The fp32 values that a 2-D `data` stands for."""
    if scale_inv.dtype != torch.float32:
        scale_inv = decode_e8m0(scale_inv)
    return data.float() * spread(scale_inv, block, *data.shape)


def swizzle(scale_inv: Tensor) -> Tensor:
    """MX scales, padded with zeros and reordered into the 128x4 tiles that Blackwell's GEMM reads."""
    rows, cols = scale_inv.shape
    padded = F.pad(scale_inv.view(torch.uint8), (0, -cols % 4, 0, -rows % 128))
    tiles = einops.rearrange(padded, "(m q r) (k c) -> (m k r q c)", q=4, r=32, c=4)
    return tiles.reshape(round_up(rows, 128), round_up(cols, 4)).view(scale_inv.dtype)


def unswizzle(swizzled: Tensor) -> Tensor:
    """The inverse of `swizzle`, padding included."""
    rows, cols = swizzled.shape
    tiles = swizzled.view(torch.uint8).flatten()
    plain = einops.rearrange(tiles, "(m k r q c) -> (m q r) (k c)", m=rows // 128, k=cols // 4, q=4, r=32, c=4)
    return plain.view(swizzled.dtype)
