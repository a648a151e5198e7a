"""A model's tensors, to be read one at a time: from a model in memory, or from a checkpoint."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_norms.modules.tools.checkpoints.skeleton import Skeleton
from te_norms.quantization.weight import FP8Weight
from te_norms.quantization.weight_codes import Block

ORIGIN = "_fp8_origin"  # `load_pretrained` leaves the folder on its model, and whether that had 128x128 blocks


class Source(NamedTuple):
    """All names are those of the skeleton."""

    skeleton: Skeleton
    names: list[str]  # with one of each set of tied tensors
    read: Callable[[str], Tensor]
    chosen: Collection[str]  # the weights that may be written in FP8
    stored: dict[str, Block]  # those that are in FP8 already
    has_blocks: bool  # they come from a checkpoint with 128x128 blocks
    generation_config: Any
    origin: str  # the folder or the hub name that has the tokenizer
    is_sharded: bool = False  # every rank must read every tensor


def check_finite(name: str, tensor: Tensor) -> None:
    if isinstance(tensor, FP8Weight):
        scales = tensor.scale_inv
        if not (scales != 255 if tensor.spec.e8m0 else scales.isfinite() & (scales >= 0)).all():
            raise ValueError(f"{name!r} has scales that are negative or not finite")
        is_finite = tensor.codes.view(torch.uint8).bitwise_and(0x7F).amax() != 0x7F  # E4M3's one NaN, of either sign
    else:
        is_finite = tensor.isfinite().all()
    if not is_finite:
        raise ValueError(f"{name!r} has values that are not finite")


def some_of(names: Collection[str]) -> str:
    first, *others = names
    return repr(first) + (f" and {len(others)} more" if others else "")
