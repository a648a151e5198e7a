"""Triton twins of the reference quantizer's scalar rules: scales from amax, and FP8 codes from values and back."""

import triton
import triton.language as tl

from te_norms.quantization.formats import E4M3, ENCODINGS
from te_norms.runtime.compiler import Record

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
INFINITY_BITS = tl.constexpr(0x7F800000)
MANTISSA = tl.constexpr(0x7FFFFF)
SMALLEST_E8M0 = tl.constexpr(0x400000)  # 2^-127, a subnormal
FLOAT32_MAX = tl.constexpr(3.4028234663852886e38)
_STORED = Record(ENCODINGS[E4M3]) if INTERPRETED else tl.constexpr(Record(ENCODINGS[E4M3]))


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def magnitude_bits(values: tl.tensor) -> tl.tensor:
    """Integers that order as the magnitudes do, with NaN on top."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest_magnitude(tiles: tl.tuple, AXIS: tl.constexpr) -> tl.tensor:
    """The largest `magnitude_bits` in any of `tiles`, along one axis or along all."""
    magnitudes = tl.abs(tiles[0])
    for i in tl.static_range(1, len(tiles)):
        magnitudes = larger(magnitudes, tl.abs(tiles[i]))
    if INTERPRETED:  # it would call `larger` for each element
        bits = tl.max(magnitude_bits(magnitudes), AXIS)
    else:  # a float maximum takes the magnitudes in the same instruction
        bits = magnitude_bits(tl.reduce(magnitudes, AXIS, larger))
    return bits


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """Bytes are the codes of a weight that is stored in FP8."""
    if values.dtype == tl.uint8:
        wide = decode(values, _STORED)
    elif not INTERPRETED and values.dtype == tl.bfloat16 and values.numel > 1 and tl.target_info.is_cuda():
        # One instruction for each value. And where the compiler sees a plain cast, it transposes the input and
        # computes everything again in the second layout.
        ptx: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        wide = tl.inline_asm_elementwise(ptx, "=&r,=r,r", [values], tl.float32, is_pure=True, pack=2)
    else:
        wide = values.to(tl.float32)
    return wide


@triton.constexpr_function
def _rounding_ptx(dtype: str) -> str:
    if dtype == "bfloat16":
        return "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
    return "{ .reg .b16 half; cvt.rn.f16.f32 half, $1; cvt.f32.f16 $0, half; }"


@triton.jit
def round_to(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE != "float32":
        if not INTERPRETED and tl.target_info.is_cuda():
            # Given plain casts, the compiler narrows the arithmetic around them and fuses a rounding away.
            ptx: tl.constexpr = _rounding_ptx(DTYPE)
            values = tl.inline_asm_elementwise(ptx, "=r,r", [values], tl.float32, is_pure=True, pack=1)
        else:
            values = values.to(tl.bfloat16 if DTYPE == "bfloat16" else tl.float16).to(tl.float32)
    return values


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """`2 ** (exponent - 127)` for exponents from 0 to 254."""
    return as_float(tl.maximum(exponent << 23, SMALLEST_E8M0))


@triton.jit
def reciprocal(values: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, values)


@triton.jit
def scales_from_amax(amax: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """`(scale, scale_inv as it is stored)` from the bits of an amax."""
    if FORMAT.epsilon_bits != 0:
        amax = tl.maximum(amax, FORMAT.epsilon_bits)
    usable = amax < INFINITY_BITS
    if FORMAT.rule == "exact":
        quotient = tl.div_rn(FORMAT.fp8_max, as_float(amax))
        scale = tl.where(usable & (amax != 0), tl.minimum(quotient, FLOAT32_MAX), 1.0)
        scale_inv = reciprocal(scale)
    else:
        if FORMAT.rule == "pow2":
            # The quotient's exponent without a division: one lower if amax has a larger mantissa than fp8_max.
            exponent = ((amax + (MANTISSA - FORMAT.max_mantissa)) >> 23) - FORMAT.max_exponent
            usable = usable & (amax != 0)
        elif FORMAT.rule == "ceil":
            bits = (as_float(amax) * (1.0 / FORMAT.fp8_max)).to(tl.int32, bitcast=True)
            exponent = tl.where(bits <= SMALLEST_E8M0, 0, (bits + MANTISSA) >> 23)
        else:
            exponent = (amax >> 23) - FORMAT.max_exponent
        exponent = tl.where(usable, tl.maximum(exponent, 0), 127)
        scale = as_float((254 - exponent) << 23)
        scale_inv = exponent.to(tl.uint8) if FORMAT.e8m0 else power_of_two(exponent)
    return scale, scale_inv


@triton.jit
def _encode_in_software(scaled: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    DROPPED: tl.constexpr = 23 - FORMAT.mantissa_bits
    # Adding this power of two rounds a value to the spacing of FP8's subnormals, and leaves the code in the low bits.
    ROUNDER: tl.constexpr = (128 - FORMAT.bias + DROPPED) << 23
    magnitude = magnitude_bits(scaled)
    bits = tl.minimum(magnitude, ((FORMAT.max_exponent + 127) << 23) + FORMAT.max_mantissa)
    nearest_even = (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED
    normal = nearest_even - ((127 - FORMAT.bias) << FORMAT.mantissa_bits)
    subnormal = (as_float(bits) + as_float(tl.full((), ROUNDER, tl.int32))).to(tl.int32, bitcast=True) - ROUNDER
    code = tl.where(bits < ((128 - FORMAT.bias) << 23), subnormal, normal)
    signed = tl.where(scaled.to(tl.int32, bitcast=True) < 0, code | 0x80, code)
    if FORMAT.fnuz:
        signed = tl.where(code == 0, 0, signed)
    return tl.where(magnitude > INFINITY_BITS, 0x80 if FORMAT.fnuz else 0x7F, signed).to(tl.uint8)


@triton.jit
def without_infinities(values: tl.tensor) -> tl.tensor:
    """They become NaN, which a saturating cast keeps."""
    return tl.fma(values, 0.0, values)


@triton.constexpr_function
def _packing_ptx(mantissa_bits: int, third: int, fourth: int) -> str:
    """Casts operands 1, 2, `third` and `fourth` into the bytes of operand 0.

    Joined by `mov`, as Triton's own cast joins them, two pairs become one merging instruction, and ptxas 12 then
    leaves any other use of a pair undefined. A transpose is such a use, and so is a second run of equal values.
    Here each pair is cast the wrong way round, so that it takes a permutation to join them.
    """
    cast = f"cvt.rn.satfinite.{'e4m3' if mantissa_bits == 3 else 'e5m2'}x2.f32"
    return (
        f"{{ .reg .b16 low, high; .reg .b32 a, b; {cast} low, $1, $2; {cast} high, ${third}, ${fourth}; "
        "cvt.u32.u16 a, low; cvt.u32.u16 b, high; prmt.b32 $0, a, b, 0x4501; }"
    )


@triton.jit
def encode(scaled: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """FP8 codes, to nearest even and saturating."""
    DTYPE: tl.constexpr = tl.float8e4nv if FORMAT.mantissa_bits == 3 else tl.float8e5
    if not FORMAT.native_cast:
        codes = _encode_in_software(scaled, FORMAT)
    elif INTERPRETED:
        codes = scaled.to(DTYPE)
    else:
        ptx: tl.constexpr = _packing_ptx(FORMAT.mantissa_bits, 3, 4)
        codes = tl.inline_asm_elementwise(ptx, "=r,r,r,r,r", [scaled], tl.uint8, is_pure=True, pack=4)
        codes = codes.to(DTYPE, bitcast=True)
    return codes


@triton.jit
def encode_packed(groups: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The codes along the last of three axes, two or four, as one little-endian integer."""
    if groups.shape[2] == 2:
        parts = tl.split(groups)
    else:
        even, odd = tl.split(tl.reshape(groups, (groups.shape[0], groups.shape[1], 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        parts = (first, second, third, fourth)
    if FORMAT.native_cast and not INTERPRETED:
        ptx: tl.constexpr = _packing_ptx(FORMAT.mantissa_bits, len(parts) - 1, len(parts))
        constraints: tl.constexpr = "=r,r,r" if len(parts) == 2 else "=r,r,r,r,r"
        packed = tl.inline_asm_elementwise(ptx, constraints, parts, tl.uint32, is_pure=True, pack=1)
    else:
        packed = tl.zeros(parts[0].shape, tl.uint32)
        for i in tl.static_range(len(parts)):
            packed |= encode(parts[i], FORMAT).to(tl.uint8, bitcast=True).to(tl.uint32) << (8 * i)
    return packed.to(tl.uint16) if len(parts) == 2 else packed


@triton.jit
def decode(codes: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """The fp32 values of FP8 bytes."""
    code = codes.to(tl.int32)
    magnitude = code & 0x7F
    # Placed under fp32's exponent field, normals and subnormals alike are off by one power of two.
    values = as_float(((code & 0x80) << 24) | (magnitude << (23 - ENCODING.mantissa_bits)))
    values *= as_float(tl.full((), (254 - ENCODING.bias) << 23, tl.int32))
    if ENCODING.fnuz:
        values = tl.where(code == 0x80, float("nan"), values)
    elif ENCODING.mantissa_bits == 3:
        values = tl.where(magnitude == 0x7F, float("nan"), values)
    else:
        values = tl.where(magnitude > 0x7C, float("nan"), tl.where(magnitude == 0x7C, values * float("inf"), values))
    return values
