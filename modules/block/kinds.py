"""Tells each layer's kind from its tensors, and takes apart the weights that are stored in FP8."""

from collections.abc import Sequence
from typing import Any

from te_norms.modules.block.joining import stand_in_for
from te_norms.modules.block.layer import Layer
from te_norms.modules.block.tensors import Inputs, LayerKind
from te_norms.quantization.outputs import Matrix
from te_norms.quantization.spec import BLOCK_2D, TENSOR
from te_norms.quantization.weight import FP8Weight
from te_norms.runtime.notices import warn_of_slow_path


def _is_transpose(weight: FP8Weight) -> bool:
    is_turned = weight.shape == weight.codes.shape[::-1] and weight.stride() == (1, weight.shape[0])
    return is_turned and weight.spec.block in (TENSOR, BLOCK_2D)


def _stored(sources: Sequence[Any]) -> tuple[Matrix, ...]:
    """Their codes and scales, if all have one scale block, and each is a whole weight or the transpose of one."""
    stored: tuple[Matrix, ...] = ()
    for part in sources:
        if type(part) is not FP8Weight or part.is_cut or part.spec.block != sources[0].spec.block:
            return ()
        if part.is_whole:
            stored += (Matrix(part.codes, part.scale_inv),)
        elif _is_transpose(part):
            stored += (Matrix(part.codes.T, part.scale_inv.T),)
        else:
            return ()
    return stored


def _taken_apart(layer: Layer) -> tuple[Layer, LayerKind]:
    weight, parts, spec = layer.weight, layer.parts, None
    sources: Any = parts if parts[1:] else (weight,)
    if stored := _stored(sources):
        weight, parts, spec = weight if parts[1:] else stand_in_for(sources), (), sources[0].spec
    elif FP8Weight in [type(part) for part in sources]:
        warn_of_slow_path("a layer's weight is only partly in FP8, or in unlike forms, so each call decodes it")
        plain = Layer.joined(tuple([each.clone() if type(each) is FP8Weight else each for each in sources]), None)
        weight, parts = plain.weight, plain.parts
    return Layer(weight, layer.bias, layer.adapters, None, parts, stored, layer.seed), LayerKind(spec, layer.places)


def with_plain_tensors(inputs: Inputs) -> tuple[Inputs, tuple[LayerKind, ...]]:
    """`inputs` with no `FP8Weight` and no options, and the `kinds` of its call."""
    for layer in inputs.layers:
        if layer.adapters or FP8Weight in [type(part) for part in layer.parts or (layer.weight,)]:
            pairs = [_taken_apart(each) for each in inputs.layers]
            return Inputs(inputs.x, tuple([pair[0] for pair in pairs]), *inputs[2:]), tuple([pair[1] for pair in pairs])
    return inputs, ()
