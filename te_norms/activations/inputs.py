"""How the activation kernels read a tile of their inputs."""

import triton
import triton.language as tl

from te_norms.activations.functions import value_and_derivatives
from te_norms.quantization.tiles import (
    load_tile,
    load_vector,
)


@triton.jit
def _load_halves(source: tl.tuple, lanes: tl.tuple, rows: tl.tensor, cols: tl.tensor, ACT: tl.constexpr) -> tl.tuple:
    x, x_stride, up, up_stride, _ = source
    _, first_col, row, col = lanes
    if ACT.interleaved:
        both = 2 * first_col + tl.arange(0, 2 * col.shape[0])
        pairs = load_tile(x, x_stride, row, both, (row < rows)[:, None] & (both < 2 * cols)[None, :])
        a, b = tl.split(tl.reshape(pairs, (row.shape[0], col.shape[0], 2)))
    else:
        mask = (row < rows)[:, None] & (col < cols)[None, :]
        a = load_tile(x, x_stride, row, col, mask)
        if not ACT.gated:
            b = a
        elif up is None:
            b = load_tile(x + cols, x_stride, row, col, mask)
        else:
            b = load_tile(up, up_stride, row, col, mask)
    return a, b


@triton.jit
def evaluate(source: tl.tuple, lanes: tl.tuple, rows: tl.tensor, cols: tl.tensor, ACT: tl.constexpr) -> tl.tuple:
    """`value_and_derivatives` of a tile."""
    _, _, row, col = lanes
    a, b = _load_halves(source, lanes, rows, cols, ACT)
    bias = source[4]
    if bias is not None:
        a += load_vector(bias, col, cols)[None, :]
        if ACT.gated:
            b += load_vector(bias + cols, col, cols)[None, :]
    y, by_a, by_b = value_and_derivatives(a, b, ACT)
    if bias is not None:  # without one, zeros outside the matrix give zero
        y = tl.where((row < rows)[:, None] & (col < cols)[None, :], y, 0.0)
    return y, by_a, by_b


@triton.jit
def row_factors(factors: tl.tuple, first_row: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Each row's slot, and the factor in that."""
    slot = tl.load(factors.slots + first_row + row, mask, other=0)
    return slot, tl.load(factors.weights + slot, mask, other=0.0).to(tl.float32)
