"""How FSDP2 gathers an `FP8Weight`: as its codes and its scales."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from te_norms.quantization.outputs import Matrix
from te_norms.quantization.weight import FP8Weight
from te_norms.quantization.weight_codes import grid_shape, with_common_scales


def send(shard: FP8Weight, mesh: Any, shape: torch.Size) -> tuple[tuple[Tensor, ...], tuple[int, Tensor | None]]:
    """A shard is a view of its padded base. Where shards are uneven, FSDP takes only tensors of that one's shape."""
    codes = shard.codes.view(torch.uint8)
    if len(codes) * mesh.size() == shape[0]:
        return (codes, shard.scale_inv), (shape[0], None)
    scales = [torch.empty_like(shard.scale_inv) for _ in range(mesh.size())]
    dist.all_gather(scales, shard.scale_inv, mesh.get_group())
    return (codes,), (shape[0], torch.cat(scales))


def receive(shard: FP8Weight, gathered: tuple[Tensor, ...], facts: Any, dtype: torch.dtype, out: Any) -> Any:
    """The codes stay in FSDP's buffer. Writes go through `data`, since backward holds the tensors from the forward."""
    rows, scales = facts
    codes = gathered[0][:rows].view(shard.codes.dtype)
    scales = (gathered[1] if scales is None else scales)[: grid_shape(shard.own_spec.block, codes.shape)[0]]
    if shard.is_cut:
        rescaled, scales = with_common_scales(Matrix(codes, scales), shard.spec)
        codes.data.copy_(rescaled)
    if out is None:
        return FP8Weight(codes, scales.clone(), shard.spec, dtype), ()
    out.scale_inv.data.copy_(scales)
    return None
