"""Looks through what torch and PEFT wrap around a model and its modules."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

_HOLDERS = ("_orig_mod", "_checkpoint_wrapped_module")
_DATA_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
Adapter = tuple[Any, str]  # a layer of PEFT's, and the name of one of its adapters


class Held(NamedTuple):
    name: str  # in the stock model
    module: nn.Module
    tensor: Tensor
    adapters: list[Adapter]  # to be added to it


def _is_from_peft(module: nn.Module) -> bool:
    return any(cls.__module__.startswith("peft.") for cls in type(module).__mro__)


def _refuse(name: str, what: str) -> ValueError:
    return ValueError(f"{name!r} has {what}, which an export cannot merge: call merge_and_unload() first")


def _unmerged(name: str, layer: Any) -> list[Adapter]:
    """The adapters that the layer's forward would add."""
    if layer.disable_adapters and layer.merged:
        raise ValueError(f"{name!r} has adapters that are merged but disabled: call unmerge_adapter() first")
    if layer.disable_adapters or layer.merged:
        return []
    stores = [getattr(layer, store) for store in layer.adapter_layer_names]
    active = [adapter for adapter in layer.active_adapters if any(adapter in store for store in stores)]
    for adapter in active:
        is_lora = any(cls.__module__ == "peft.tuners.lora.layer" for cls in type(layer).__mro__)
        if not is_lora or hasattr(layer, "lora_E") or adapter in layer.lora_variant or layer.lora_bias[adapter]:
            raise _refuse(name, f"an adapter, {adapter!r}, that is no plain LoRA")
    return [(layer, adapter) for adapter in active]


def _inner(name: str, module: Any, adapters: list[Adapter]) -> nn.Module | None:
    """What `module` wraps, if anything. A wrapper's own adapters join `adapters`."""
    if holder := next((holder for holder in _HOLDERS if holder in module._modules), None):
        return module._modules[holder]
    if isinstance(module, _DATA_PARALLEL):
        return module.module
    if not _is_from_peft(module):
        return None
    if "base_layer" in module._modules:
        adapters += _unmerged(name, module)
        return module.base_layer
    if "modules_to_save" in module._modules:
        tuned = [] if module.disable_adapters else [a for a in module.active_adapters if a in module.modules_to_save]
        return module.modules_to_save[tuned[0]] if tuned else module.original_module
    if name:
        raise _refuse(name, f"PEFT's {type(module).__name__}")
    if any(config.is_prompt_learning for config in module.peft_config.values()):
        raise ValueError("a learnt prompt is no part of the weights, so a checkpoint cannot hold it")
    return module._modules.get("base_model", module._modules.get("model"))


def unwrapped(name: str, module: nn.Module) -> tuple[nn.Module, list[Adapter]]:
    adapters: list[Adapter] = []
    while (inner := _inner(name, module, adapters)) is not None:
        module = inner
    return module, adapters


def held_tensors(module: nn.Module, name: str = "") -> Iterator[Held]:
    """Every parameter and buffer, under each name that it has."""
    module, adapters = unwrapped(name, module)
    prefix = f"{name}." if name else ""
    own = {key: tensor for key, tensor in (module._parameters | module._buffers).items() if tensor is not None}
    targets = [getattr(layer, "parameter_name", "weight") for layer, _ in adapters]
    if not own.keys() >= set(targets):
        raise _refuse(name, "an adapter of several weights")
    for key, tensor in own.items():
        added = [adapter for adapter, target in zip(adapters, targets, strict=True) if target == key]
        yield Held(prefix + key, module, tensor, added)
    for key, child in module._modules.items():
        if child is not None:
            yield from held_tensors(child, prefix + key)
