"""The tensors inside a weight that is stored in FP8: a matrix of codes or a stack of them, and a grid of scales.

The grid has a row and a column for each block, behind the stack's dimension: `(1, 1)` under one scale for a matrix.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from te_norms.quantization import reference
from te_norms.quantization.cast import cast, recast, recast_joined
from te_norms.quantization.formats import ENCODINGS
from te_norms.quantization.outputs import Matrix, Request
from te_norms.quantization.spec import MX_BLOCK, TENSOR, WHOLE, Spec
from te_norms.runtime.shapes import ceil_div, reshaped
from te_norms.runtime.steps import from_torch

Block = tuple[int, int]
_SEED = 0xF8E4_5EED  # unlike a user's, whose draws may have made the very values that are rounded


def grid_shape(block: Block, shape: Sequence[int]) -> tuple[int, ...]:
    counts = [1 if side == WHOLE else ceil_div(size, side) for size, side in zip(shape[-2:], block, strict=True)]
    return *shape[:-2], *counts


def blank(spec: Spec, shape: Sequence[int], device: torch.device) -> Matrix:
    """Zeros, under scales that are below any other."""
    codes = torch.zeros(shape, dtype=torch.uint8, device=device).view(spec.dtype)
    scale_dtype = torch.uint8 if spec.e8m0 else torch.float32
    return Matrix(codes, torch.zeros(grid_shape(spec.block, shape), dtype=scale_dtype, device=device))


def covers(coarse: Block, fine: Block) -> bool:
    """Whether scales for `coarse` blocks give those for `fine` ones. An MX scale cannot hold just any number."""
    fits = all(big == WHOLE or (small != WHOLE and big % small == 0) for big, small in zip(coarse, fine, strict=True))
    return coarse == fine or (fits and MX_BLOCK not in (coarse, fine))


def _repeated(scale_inv: Tensor, coarse: Block, fine: Block, shape: tuple[int, ...]) -> Tensor:
    for dim, big, small in zip((-2, -1), coarse, fine, strict=True):
        if big not in (WHOLE, small) or scale_inv.shape[dim] not in (1, shape[dim]):
            index = torch.arange(shape[dim], device=scale_inv.device) * small // big
            scale_inv = scale_inv.index_select(dim, index.clamp_max(scale_inv.shape[dim] - 1))
    return scale_inv.expand(shape).clone(memory_format=torch.contiguous_format)


def regridded(scale_inv: Tensor, coarse: Block, fine: Block, shape: tuple[int, ...]) -> Tensor:
    """The grid of this `shape` for blocks that `coarse` covers. For padding, the last scale repeats."""
    if coarse == fine and tuple(scale_inv.shape) == shape:
        return scale_inv
    return from_torch(shape, scale_inv.dtype, _repeated, scale_inv, coarse, fine, shape)


def _each_matrix(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.unbind() if tensor.dim() == 3 else (tensor,)


def cast_into(target: Matrix, spec: Spec, values: Tensor) -> None:
    request = Request(torch.float32, spec=spec, rowwise=True)
    for codes, scale_inv, matrix in zip(*map(_each_matrix, (*target, values)), strict=True):
        out = cast(request, matrix, None, None)
        codes.copy_(out.data)
        scale_inv.copy_(out.scale_inv)


def decoded(stored: Matrix, spec: Spec, dtype: torch.dtype) -> Tensor:
    codes, scale_inv = stored
    shape = codes.shape
    if codes.dim() == 3:  # one matrix of all rows, each with scales of its own
        by_row, rows = (1, spec.block[1]), math.prod(shape[:-1])
        scale_inv = regridded(scale_inv, spec.block, by_row, grid_shape(by_row, shape))
        codes, scale_inv = reshaped(codes, (rows, shape[-1])), reshaped(scale_inv, (rows, scale_inv.shape[-1]))
        spec = spec._replace(block=by_row)
    return reshaped(recast(spec, Request(dtype, dense=True), codes, scale_inv).dense, shape)


def cast_unless_equal(target: Matrix, spec: Spec, dtype: torch.dtype, values: Tensor) -> None:
    """Scales that came from a file, or that several weights share, are not those that a cast would find."""
    narrower = dtype if values.dtype == torch.float32 else values.dtype
    for codes, scale_inv, matrix in zip(*map(_each_matrix, (*target, values)), strict=True):
        same = (decoded(Matrix(codes, scale_inv), spec, narrower) == matrix.to(narrower)).all() & (scale_inv != 0).all()
        fresh = blank(spec, matrix.shape, matrix.device)
        cast_into(fresh, spec, matrix)
        codes.view(torch.uint8).copy_(torch.where(same, codes.view(torch.uint8), fresh.data.view(torch.uint8)))
        scale_inv.copy_(torch.where(same, scale_inv, fresh.scale_inv))


def checksum(codes: Tensor) -> int:
    return 0 if codes.is_meta else int(sum(each.view(torch.uint8).sum() for each in _each_matrix(codes)))


def _rounded_at_random(scaled: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    encoding = ENCODINGS[dtype]
    exponent = (torch.frexp(scaled).exponent - 1).clamp_min(1 - encoding.bias)
    step = torch.exp2((exponent - encoding.mantissa_bits).float())
    steps = scaled / step
    goes_up = steps - steps.floor() > torch.rand(steps.shape, generator=generator, device=steps.device)
    return ((steps.floor() + goes_up) * step).copysign_(scaled).clamp_(-encoding.max, encoding.max).to(dtype)


def added(stored: Matrix, spec: Spec, delta: Tensor) -> Matrix:
    """The sum, rounded up or down at random. A scale grows only where its block needs that.

    Values that lie on FP8's grid would round back to it, and so lose any change of less than half a step.
    The seed follows the codes: a result repeats, and yet a second sum does not round the same elements up again.
    """
    out, generator = (
        blank(spec, delta.shape, delta.device),
        torch.Generator(delta.device).manual_seed(_SEED + checksum(stored.data)),
    )
    for codes, scales, change, new_codes, new_scales in zip(*map(_each_matrix, (*stored, delta, *out)), strict=True):
        amax = reference.block_amax(reference.dequantize(codes, scales, spec.block) + change, spec.block)
        needed = reference.scales_from_amax(amax, spec)[1].view(scales.dtype).view(scales.shape)
        new_scales.copy_(torch.where(amax.view(scales.shape) > 0, torch.maximum(scales, needed), scales))
        old, new = (reference.decode_e8m0(each) if spec.e8m0 else each for each in (scales, new_scales))
        new = torch.where(new > 0, new, 1.0)
        ratio, divisor = (reference.spread(each, spec.block, *codes.shape) for each in (old / new, new))
        new_codes.copy_(_rounded_at_random(codes.float() * ratio + change / divisor, spec.dtype, generator))
    return out


def with_common_scales(stored: Matrix, spec: Spec) -> Matrix:
    """A matrix whose rows have scales of their own, under the largest in each of `spec`'s blocks.

    That is exact where a block's scales are equal or, but for underflow, differ by powers of two.
    """
    codes, by_row = stored
    height = spec.block[0] or len(by_row)
    common = torch.nn.functional.pad(by_row, (0, 0, 0, -len(by_row) % height)).unflatten(0, (-1, height)).amax(1)
    ratio = (by_row / common.repeat_interleave(height, 0)[: len(by_row)]).nan_to_num_(1.0)
    request = Request(torch.float32, spec=Spec(spec.dtype, TENSOR), rowwise=True)
    source = Spec(spec.dtype, (1, spec.block[1]))
    return Matrix(recast_joined(source, request, (codes,), (ratio,), ratio.new_ones(1)).data, common)
