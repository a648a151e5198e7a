"""Weights that are stored in FP8, as the GEMMs read them. Each is kept once, so backward makes the transposed copy."""

from collections.abc import Sequence

import torch
from torch import Tensor

from te_norms.quantization.cast import cast_stack, recast_joined
from te_norms.quantization.outputs import Matrix, Outputs, Request
from te_norms.quantization.parts import PUBLIC_BLOCKS
from te_norms.quantization.spec import BLOCK_2D, MX_BLOCK, TENSOR, Spec
from te_norms.quantization.weight_codes import covers, decoded, grid_shape, regridded
from te_norms.runtime.shapes import reshaped, round_up
from te_norms.runtime.slow_paths import warn_once
from te_norms.runtime.steps import from_torch, zeros

Parts = Sequence[Matrix]  # each with its grid of scales


def _fits(source: Spec, wanted: Spec) -> bool:
    return source.dtype == wanted.dtype and covers(source.block, wanted.block) and not wanted.swizzled


def is_exact(source: Spec, request: Request) -> bool:
    """Whether `request`, which is for one direction, takes the codes as they are. Only square blocks transpose."""
    assert request.spec is not None
    return _fits(source, request.spec) and (request.rowwise or source.block in (TENSOR, BLOCK_2D))


def warn_unless_exact(source: Spec, request: Request) -> None:
    """For the forward's request, whose result would then differ from that of a server."""
    if request.spec is not None and source.block != request.spec.block and not is_exact(source, request):
        stored, wanted = (PUBLIC_BLOCKS[spec.block] for spec in (source, request.spec))
        advice = "choose a recipe whose weights have such scales"
        if source.block == MX_BLOCK:
            advice = "only Blackwell's GEMMs read MXFP8 scales, under the MXFP8 recipe"
        warn_once(
            f"weights that are stored in FP8 with block={stored!r} are cast again on every call, since the recipe's "
            f"GEMMs read block={wanted!r} in that direction: {advice}"
        )


def _unscaled(like: Tensor) -> Tensor:
    """A given scale that is unset counts as 1. Zeros, unlike ones, cost a replay no launch."""
    return zeros(1, like.device)


def _smallest_scale(*scales_inv: Tensor) -> Tensor:
    return torch.cat(scales_inv).amax(0).reciprocal_()


def _transposed_grid(*grids: Tensor) -> Tensor:
    return torch.cat([grid.T for grid in grids], 1).contiguous()


def _stacked_grid(transposes: bool, count: int, *grids: Tensor) -> Tensor:
    grid = (torch.stack(grids) if grids[1:] else grids[0]).view(count, *grids[0].shape[-2:])
    return (grid.mT if transposes else grid).clone(memory_format=torch.contiguous_format)


def _as_gemm_reads(grid: Tensor, source: Spec, spec: Spec, shape: Sequence[int], in_fours: bool) -> Tensor:
    """`shape` is that of the codes. `in_fours` pads each row of 128x128 scales, as `empty_scales` does."""
    if spec.block == TENSOR:
        return reshaped(grid, (shape[0] if len(shape) == 3 else 1,))
    *others, across = grid_shape(spec.block, shape)
    across = round_up(across, 4) if in_fours and spec.block == BLOCK_2D else across
    return regridded(grid, source.block, spec.block, (*others, across))


def _transposed(source: Spec, request: Request, parts: Parts) -> Outputs:
    """Parts with a scale each take the largest. That rounds none that were cast together."""
    assert request.spec is not None
    (codes, grids), unscaled = zip(*parts, strict=True), Spec(source.dtype, TENSOR)
    by_codes = request._replace(spec=unscaled, keep_scale=False, scale_may_be_unset=False)
    if source.block == TENSOR and parts[1:]:
        out = recast_joined(unscaled, by_codes, codes, grids, from_torch((1,), torch.float32, _smallest_scale, *grids))
        grid = reshaped(out.scale_inv, (1, 1))
    else:
        out, grid = recast_joined(unscaled, by_codes, codes, (), _unscaled(codes[0])), grids[0]
        if source.block != TENSOR:
            shape = grid.shape[1], sum([each.shape[0] for each in grids])
            grid = from_torch(shape, torch.float32, _transposed_grid, *grids)
    return Outputs(data_t=out.data_t, scale_inv_t=_as_gemm_reads(grid, source, request.spec, out.data_t.shape, True))


def matrix_operand(source: Spec, request: Request, parts: Parts) -> Outputs:
    """The rowwise data of several parts stays apart, as tuples."""
    splits_blocks = source.block == BLOCK_2D and any([part.data.shape[0] % BLOCK_2D[0] for part in parts[:-1]])
    if request.spec is None or not is_exact(source, request) or (splits_blocks and request.columnwise):
        codes, grids = zip(*parts, strict=True)
        return recast_joined(source, request._replace(scale_may_be_unset=False), codes, grids, None)
    if request.columnwise:
        return _transposed(source, request, parts)
    codes = tuple([part.data for part in parts])
    scales = tuple([_as_gemm_reads(grid, source, request.spec, data.shape, False) for data, grid in parts])
    return Outputs(None, codes, scales) if parts[1:] else Outputs(None, codes[0], scales[0])


def _stacked_values(source: Spec, parts: Parts, dtype: torch.dtype) -> tuple[Tensor, ...]:
    return tuple([decoded(part, source, dtype) for part in parts])


def stack_operand(source: Spec, parts: Parts, count: int, request: Request) -> Outputs:
    """For `count` experts: one stack, or a matrix for each."""
    first, spec = parts[0].data, request.spec
    if spec is None:
        values = _stacked_values(source, parts, request.dtype)
        shape = count * first.shape[0], first.shape[1]
        return Outputs(from_torch(shape, request.dtype, torch.cat, values) if parts[1:] else values[0])
    if not is_exact(source, request):
        return cast_stack(request, _stacked_values(source, parts, torch.bfloat16), count, None)

    grid, transposes = parts[0].scale_inv, request.columnwise
    if first.dim() == 2 or transposes:
        down, across = grid.shape[-2:][:: -1 if transposes else 1]
        grids = [part.scale_inv for part in parts]
        grid = from_torch((count, down, across), grid.dtype, _stacked_grid, transposes, count, *grids)
    if first.dim() == 2 or transposes or any([size % request.pad for size in first.shape[-2:]]):
        by_codes = request._replace(spec=Spec(source.dtype, TENSOR), keep_scale=False, scale_may_be_unset=False)
        out = cast_stack(by_codes, tuple([part.data for part in parts]), count, _unscaled(grid))
        first = out.data_t if transposes else out.data
    scale_inv = _as_gemm_reads(grid, source, spec, first.shape, True)
    return Outputs(data_t=first, scale_inv_t=scale_inv) if transposes else Outputs(None, first, scale_inv)
