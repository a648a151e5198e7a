"""The Hopper GEMM's epilogue for peaks: the largest magnitude that a tile has in each of its rows."""

import triton

from te_norms.runtime.gluon import gl, jit


@jit
def left_and_right(values: gl.tensor) -> gl.tuple:
    """The halves of a product. Each thread holds the same places in both."""
    return gl.split(gl.permute(gl.reshape(values, (values.shape[0], 2, values.shape[1] // 2)), (0, 2, 1)))


@triton.constexpr_function
def _larger_magnitudes_ptx(is_bf16: bool) -> str:
    return f"max.NaN.xorsign.abs.{'bf16x2' if is_bf16 else 'f16x2'} $0, $1, $2;"


@jit
def peak_bits(values: gl.tensor) -> gl.tensor:
    """Of each row of 16-bit `values`. They order as the magnitudes do, with NaN on top."""
    if values.shape[1] > 8:  # a thread then has several pairs in a row, and one instruction compares two pairs
        PTX: gl.constexpr = _larger_magnitudes_ptx(values.dtype == gl.bfloat16)
        larger = gl.inline_asm_elementwise(PTX, "=r,r,r", left_and_right(values), values.dtype, is_pure=True, pack=2)
        return peak_bits(larger)
    else:
        return gl.max(values.to(gl.int16, bitcast=True).to(gl.int32) & 0x7FFF, 1)


@jit
def store_peaks(pointer: gl.tensor, bits: gl.tensor, rows: gl.tensor) -> None:
    row = gl.arange(0, bits.shape[0], bits.type.layout)
    gl.store(pointer + row, bits.to(gl.int16).to(pointer.dtype.element_ty, bitcast=True), row < rows)
