"""A model in memory as a `Source`. Nothing in the model changes."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from te_norms.modules.conversion.leaves import ConvertedGemms
from te_norms.modules.conversion.swap import unsharded_class
from te_norms.modules.tools.checkpoints.formats import take_quantization
from te_norms.modules.tools.checkpoints.shards import check_gatherable, local_part, whole
from te_norms.modules.tools.checkpoints.skeleton import Skeleton
from te_norms.modules.tools.checkpoints.source import ORIGIN, Source, check_finite
from te_norms.modules.tools.checkpoints.wrappers import Held, held_tensors, unwrapped
from te_norms.quantization.weight import FP8Weight
from te_norms.runtime.dtensor import is_dtensor


def _stock_model(model: Any) -> Any:
    from transformers import PreTrainedModel

    stock = unwrapped("", model)[0] if isinstance(model, nn.Module) else model
    if not isinstance(stock, PreTrainedModel):
        raise TypeError(f"expected a model of transformers, got {type(stock).__name__}")
    return stock


def _skeleton(model: Any, held: dict[str, Held]) -> Skeleton:
    model_class, config = unsharded_class(model), copy.deepcopy(model.config)
    if take_quantization(config) is not None:
        raise ValueError("another library has quantized this model: open an FP8 checkpoint with te.load_pretrained")
    config.architectures = [model_class.__name__]
    config.dtype = next(each.tensor.dtype for each in held.values() if isinstance(each.tensor, nn.Parameter))
    skeleton = Skeleton(model_class, config)
    for follower, leader in skeleton.tied.items():
        if follower in skeleton.tied and follower in held and leader in held:
            first, second = held[follower], held[leader]
            if first.tensor is not second.tensor or first.adapters or second.adapters:
                skeleton = skeleton.untied(follower)
    return skeleton


def _check(skeleton: Skeleton, held: dict[str, Held]) -> None:
    """A loader builds the model from its configuration, so the two must agree."""
    known = dict(skeleton.model.named_parameters(remove_duplicate=False))
    for name, each in held.items():
        if isinstance(each.tensor, nn.Parameter) and name not in known:
            raise ValueError(f"a stock {skeleton.name} has no {name!r}, so a loader would drop it")
    for name, needed in skeleton.tensors.items():
        if name not in held:
            raise ValueError(f"the model lacks {name!r}, which a stock {skeleton.name} needs")
        tensor = held[name].tensor
        if tensor.shape != needed.shape:
            shapes = f"{tuple(tensor.shape)}, and the model's configuration gives {tuple(needed.shape)}"
            raise ValueError(f"{name!r} has shape {shapes}")
        if tensor.is_meta:
            raise ValueError(f"{name!r} has no data: it is offloaded, or on the meta device")
        if is_dtensor(tensor):
            check_gatherable(name, tensor)


@torch.no_grad()
def _value(held: Held) -> Tensor:
    value = whole(held.tensor)
    if isinstance(value, FP8Weight) and not value.is_whole:
        value = value.dequantize()
    if isinstance(held.tensor, nn.Parameter):  # a buffer may be a bound or a mask
        check_finite(held.name, value)
    if not held.adapters:
        return value
    with torch.autocast(value.device.type, enabled=False):
        deltas = [whole(layer.get_delta_weight(name)).to(value.device, torch.float32) for layer, name in held.adapters]
    delta = sum(deltas[1:], deltas[0])
    if not delta.isfinite().all():
        raise ValueError(f"the adapters of {held.name!r} have values that are not finite")
    return value.plus(delta) if isinstance(value, FP8Weight) else (value + delta).to(value.dtype)


def model_source(model: nn.Module) -> Source:
    stock = _stock_model(model)
    held = {each.name: each for each in held_tensors(stock)}
    skeleton = _skeleton(stock, held)
    _check(skeleton, held)
    names = [name for name in skeleton.tensors if name not in skeleton.tied]
    parts = {name: local_part(held[name].tensor) for name in names}
    stored = {name: part.spec.block for name, part in parts.items() if isinstance(part, FP8Weight)}
    converted = {name for name in names if isinstance(held[name].module, ConvertedGemms)}
    chosen = converted | stored.keys() if converted else names
    origin, has_blocks = vars(stock).get(ORIGIN, (stock.config.name_or_path, False))
    generation = stock.generation_config if stock.can_generate() else None
    is_sharded = any(is_dtensor(held[name].tensor) for name in names)
    return Source(
        skeleton, names, lambda name: _value(held[name]), chosen, stored, has_blocks, generation, origin, is_sharded
    )
