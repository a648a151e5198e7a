"""Gathers a tensor that FSDP2 has sharded."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from te_norms.modules.tools.checkpoints.scales import from_rows
from te_norms.quantization.outputs import Matrix
from te_norms.quantization.weight import FP8Weight
from te_norms.quantization.weight_codes import grid_shape, with_common_scales
from te_norms.runtime.dtensor import is_dtensor
from te_norms.runtime.stand_in import packed_strides


def local_part(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()


def check_gatherable(name: str, tensor: Any) -> None:
    if tensor.device_mesh.size() != dist.get_world_size():
        raise ValueError(f"{name!r} is sharded over only some of the ranks, so an export cannot gather it")
    by_rows = all(each.is_replicate() or each.is_shard(0) for each in tensor.placements)
    if isinstance(local_part(tensor), FP8Weight) and not by_rows:
        raise ValueError(f"{name!r} is stored in FP8 and not sharded by rows, so an export cannot gather it")


def _gathered(part: Tensor, like: Any, shape: tuple[int, ...]) -> Tensor:
    layout = {"shape": torch.Size(shape), "stride": packed_strides(shape)}
    part = part.to(like.device_mesh.device_type)  # it may have been offloaded
    return type(like).from_local(part, like.device_mesh, like.placements, **layout).full_tensor()


def whole(tensor: Any) -> Tensor:
    """An FP8 weight travels as its codes, with scales for each row."""
    part = local_part(tensor)
    if not is_dtensor(tensor):
        return part
    if not isinstance(part, FP8Weight):
        return _gathered(part, tensor, tensor.shape)
    spec, by_row = part.spec, (1, part.spec.block[1])
    stored = part.as_stored(by_row)
    assert stored is not None
    codes = _gathered(stored.data.view(torch.uint8), tensor, tensor.shape).view(spec.dtype)
    scales = _gathered(stored.scale_inv, tensor, grid_shape(by_row, tensor.shape))
    weight = from_rows(codes, scales, spec, part.dtype)
    return FP8Weight(*with_common_scales(Matrix(codes, scales), spec), spec, part.dtype) if weight is None else weight
