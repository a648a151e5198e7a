"""Tells each layer's kind from its tensors, and takes apart the weights that are stored in FP8."""

from typing import Any

from torch import Tensor

from te_norms.modules.block.joining import stand_in_for
from te_norms.modules.block.layer import Layer
from te_norms.modules.block.tensors import Inputs, LayerKind
from te_norms.quantization.outputs import Matrix
from te_norms.quantization.spec import BLOCK_2D, TENSOR
from te_norms.quantization.weight import FP8Weight
from te_norms.runtime.notices import warn_of_slow_path


def _stored(weight: Tensor) -> Matrix | None:
    """Its codes and scales, if it is a whole weight or the transpose of one."""
    if not isinstance(weight, FP8Weight) or weight.is_cut:
        return None
    if weight.is_whole:
        return Matrix(weight.codes, weight.scale_inv)
    is_transpose = weight.shape == weight.codes.shape[::-1] and weight.stride() == (1, weight.shape[0])
    return (
        Matrix(weight.codes.T, weight.scale_inv.T) if is_transpose and weight.spec.block in (TENSOR, BLOCK_2D) else None
    )


def _taken_apart(layer: Layer) -> tuple[Layer, LayerKind]:
    weight, parts, spec = layer.weight, layer.parts, None
    sources: Any = parts if parts[1:] else (weight,)
    stored: Any = ()
    if FP8Weight in [type(part) for part in sources]:
        stored = tuple([_stored(part) for part in sources])
        if all([each is not None for each in stored]) and len({part.spec.block for part in sources}) == 1:
            weight, parts, spec = weight if parts[1:] else stand_in_for(sources), (), sources[0].spec
        else:
            warn_of_slow_path("a layer's weight is only partly in FP8, or in unlike forms, so each call decodes it")
            plain = Layer.joined(tuple([each.clone() if type(each) is FP8Weight else each for each in sources]), None)
            weight, parts, stored = plain.weight, plain.parts, ()
    return Layer(weight, layer.bias, layer.adapters, None, parts, stored, layer.seed), LayerKind(spec, layer.places)


def with_plain_tensors(inputs: Inputs) -> tuple[Inputs, tuple[LayerKind, ...]]:
    """`inputs` with no `FP8Weight` and no options, and the `kinds` of its call."""
    for layer in inputs.layers:
        if layer.adapters or FP8Weight in [type(part) for part in layer.parts or (layer.weight,)]:
            pairs = [_taken_apart(each) for each in inputs.layers]
            return Inputs(inputs.x, tuple([pair[0] for pair in pairs]), *inputs[2:]), tuple([pair[1] for pair in pairs])
    return inputs, ()
