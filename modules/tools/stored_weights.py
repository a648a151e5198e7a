"""`quantize_weights`."""

import warnings
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from te_norms.modules.base import FP8Module
from te_norms.modules.binding import fp8_modules
from te_norms.modules.conversion.api import convert
from te_norms.modules.model_init import stored_spec
from te_norms.modules.stored_parameters import stored_part
from te_norms.quantization.recipes import Recipe, as_recipe
from te_norms.quantization.spec import BLOCK_2D, TENSOR, Spec
from te_norms.quantization.weight import FP8Weight
from te_norms.runtime.dtensor import is_dtensor

Places = dict[Tensor, list[tuple[str, nn.Module, str]]]  # where each parameter is held: its full name, and in what


class _Layer(NamedTuple):
    """The weights that one GEMM reads."""

    module: FP8Module
    weights: list[Tensor]


def _places(model: nn.Module) -> Places:
    places = defaultdict(list)
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places[parameter].append((f"{prefix}.{name}".lstrip("."), module, name))
    return places


def _frozen_layers(model: nn.Module, places: Places) -> list[_Layer]:
    """A weight that any other module holds too stays as it is. So does a head, which PEFT saves with its adapters."""
    owners: Any = [module for module in model.modules() if hasattr(type(module), "get_output_embeddings")]
    heads = {part for owner in owners if (head := owner.get_output_embeddings()) is not None for part in head.modules()}
    layers: dict[Any, _Layer] = {}
    readers: dict[Tensor, int] = defaultdict(int)
    for module in fp8_modules(model):
        for index, names in enumerate(module._weight_names()):
            weights = [getattr(module, name) for name in names]
            for weight in weights:
                readers[weight] += 1
            if module not in heads and not any(
                weight.requires_grad or stored_part(weight) is not None for weight in weights
            ):
                layers.setdefault((module._scales_holder(), index), _Layer(module, [])).weights.extend(weights)
    found = [
        _Layer(at, [w for w in weights if readers[w] == len(places.get(w, ()))]) for at, weights in layers.values()
    ]
    return [layer for layer in found if layer.weights]


def _check(weight: Tensor, name: str) -> None:
    if is_dtensor(weight):
        raise NotImplementedError(f"{name!r} is sharded: call quantize_weights before `fully_shard`")
    if not weight.is_meta and not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"{name!r} has values that are not finite")


def _spec_for(module: Any, recipe: Recipe | None, device: torch.device) -> Spec:
    """Where a weight's rows are its inputs, only square blocks serve the forward as they are."""
    spec, grouping = (
        stored_spec(recipe or module._settings().recipe or module._bound.recipe or as_recipe("current"), device),
        module._structure.grouping,
    )
    transposed = getattr(module, "_transposed", False) or (grouping is not None and grouping.transposed)
    return Spec(spec.dtype) if transposed and spec.block not in (TENSOR, BLOCK_2D) else spec


def _cast(layer: _Layer, recipe: Recipe | None) -> list[FP8Weight]:
    """Under one scale for each tensor, the parts of a layer get the same one, as when they are cast for each call."""
    module, weights = layer
    spec = _spec_for(module, recipe, weights[0].device)
    kinds = {(weight.shape[1:], weight.device) for weight in weights}
    if spec.block != TENSOR or len(weights) == 1 or len(kinds) > 1 or module._structure.grouping is not None:
        return [FP8Weight.cast(weight, spec) for weight in weights]
    joined = FP8Weight.cast(torch.cat(weights), spec)
    parts = zip(joined.codes.split([len(weight) for weight in weights]), weights, strict=True)
    return [FP8Weight(codes.clone(), joined.scale_inv.clone(), spec, weight.dtype) for codes, weight in parts]


def quantize_weights(model: nn.Module, recipe: Recipe | str | None = None) -> None:
    """Keeps the frozen weights of `model`'s FP8 layers in FP8 alone, in place, a layer at a time.

    They become new parameters, so an optimizer that holds frozen ones too should be built afterwards.

    Args:
        recipe: the one that they will run under, which decides the scales. By default it is each module's own, or
            else current scaling. A model that has no FP8 layer is first converted with it.
    """
    recipe = None if recipe is None else as_recipe(recipe)
    if not fp8_modules(model):
        convert(model, recipe or "current")
    places = _places(model)
    layers = _frozen_layers(model, places)
    if not layers and not any(stored_part(weight) is not None for weight in places):
        message = f"{type(model).__name__} has no frozen weight in an FP8 layer, so nothing was quantized"
        warnings.warn(f"{message}: add adapters or call requires_grad_(False) first", stacklevel=2)
    for weight in (weight for layer in layers for weight in layer.weights):
        _check(weight, places[weight][0][0])
    while layers:  # so that each layer's old weights are freed before the next is cast
        layer = layers.pop()
        with torch.inference_mode(False), torch.no_grad():
            for weight, stored in zip(layer.weights, _cast(layer, recipe), strict=True):
                parameter = nn.Parameter(stored, requires_grad=False)
                vars(parameter).update(vars(weight))
                for _, holder, name in places.pop(weight, ()):
                    setattr(holder, name, parameter)
        layer.module._weight_cache.clear()
