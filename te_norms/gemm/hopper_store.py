"""How the Hopper GEMM writes a half of 64 rows, and its peaks."""

from typing import NamedTuple

import triton

from te_norms.gemm.hopper_schedule import Tile
from te_norms.gemm.hopper_sums import ACROSS, HALF
from te_norms.runtime.gluon import gl, hopper, jit, tma, tma_store


class Epilogue(NamedTuple):
    out: tma.tensor_descriptor
    buffer: gl.tensor  # results pass through it on their way out
    a_scale: gl.tensor
    b_scale: gl.tensor
    bias: gl.tensor
    peaks: gl.tensor
    rank: gl.tensor
    targets: gl.tuple  # of an ending


@jit
def left_and_right(values: gl.tensor) -> gl.tuple:
    """The halves of a product. Each thread holds the same places in both."""
    return gl.split(gl.permute(gl.reshape(values, (values.shape[0], 2, values.shape[1] // 2)), (0, 2, 1)))


@jit
def _copy_out(epilogue: Epilogue, values: gl.tensor, corner: gl.tuple, col: gl.tensor) -> None:
    WIDTH: gl.constexpr = values.shape[1]
    BOX: gl.constexpr = epilogue.buffer.shape[len(corner)]
    if WIDTH > BOX:
        left, right = left_and_right(values)
        _copy_out(epilogue, left, corner, col)
        _copy_out(epilogue, right, corner, col + WIDTH // 2)
    else:
        tma.store_wait(0)
        (epilogue.buffer if len(corner) == 1 else epilogue.buffer.reshape((HALF, BOX))).store(values)
        hopper.fence_async_shared()
        tma_store(epilogue.out, corner + (col,), epilogue.buffer)


@jit
def _corner_of_half(tile: Tile, MODE: gl.constexpr, ROW: gl.constexpr) -> gl.tuple:
    """With groups, the result is described as windows of 64 rows, one ending at each row: see `hopper.windows`."""
    if MODE.grouping == "none":
        return (tile.row + ROW,)
    else:
        rows = gl.minimum(gl.maximum(tile.height - ROW, 0), HALF)
        return tile.row + ROW + rows, HALF - rows


@jit
def store_half(
    epilogue: Epilogue, values: gl.tensor, bias: gl.tensor, tile: Tile, MODE: gl.constexpr, ROW: gl.constexpr
) -> gl.tensor:
    """Returns the values as they are stored."""
    if MODE.bias:
        values += gl.convert_layout(bias.to(gl.float32), ACROSS)[None, :]
    values = values.to(epilogue.out.dtype)
    _copy_out(epilogue, values, _corner_of_half(tile, MODE, ROW), tile.col)
    return values


@triton.constexpr_function
def _larger_magnitudes_ptx(is_bf16: bool) -> str:
    return f"max.NaN.xorsign.abs.{'bf16x2' if is_bf16 else 'f16x2'} $0, $1, $2;"


@jit
def _peak_bits(values: gl.tensor) -> gl.tensor:
    """Of each row of 16-bit `values`. They order as the magnitudes do, with NaN on top."""
    if values.shape[1] > 8:  # a thread then has several pairs in a row, and one instruction compares two pairs
        PTX: gl.constexpr = _larger_magnitudes_ptx(values.dtype == gl.bfloat16)
        larger = gl.inline_asm_elementwise(PTX, "=r,r,r", left_and_right(values), values.dtype, is_pure=True, pack=2)
        return _peak_bits(larger)
    else:
        return gl.max(values.to(gl.int16, bitcast=True).to(gl.int32) & 0x7FFF, 1)


@jit
def store_peaks(pointer: gl.tensor, values: gl.tensor, rows: gl.tensor) -> None:
    bits = _peak_bits(values)
    row = gl.arange(0, bits.shape[0], bits.type.layout)
    gl.store(pointer + row, bits.to(gl.int16).to(pointer.dtype.element_ty, bitcast=True), row < rows)
