"""Checks a block's inputs against each other."""

import torch
from torch import Tensor

from te_norms.gemm.grouped_stage import Grouping
from te_norms.modules.block.adapter import check_adapters
from te_norms.modules.block.expert_checks import check_experts
from te_norms.modules.block.layer import Layer
from te_norms.modules.block.tensors import Inputs
from te_norms.norms.stage import check_norm_arguments
from te_norms.rope.stage import check_heads
from te_norms.rope.types import Heads
from te_norms.runtime.checks import check_companion, check_float_tensor, check_input, check_same_device
from te_norms.runtime.layouts import Described, Layouts, describe

_MAX_REMEMBERED = 4096
_passed: set[tuple[Layouts | None, bool, Heads | None, Grouping | None]] = set()


def _check_layer(name: str, layer: Layer, width: int, x: Tensor) -> None:
    weight = layer.weight
    check_float_tensor(name, weight)
    if weight.dim() != 2 or weight.shape[1] != width:
        raise ValueError(
            f"{name} of shape {tuple(weight.shape)} cannot take {width} features (the input has shape {tuple(x.shape)})"
        )
    check_same_device(name, weight, x)
    check_companion("the bias", layer.bias, weight.shape[:1], x)
    check_adapters(layer.adapters, (), weight.shape[0], width, x)


def _check(inputs: Inputs, gated: bool, heads: Heads | None, grouping: Grouping | None) -> None:
    x, (first, *others) = inputs.x, inputs.layers
    check_input(x)
    if grouping is not None:
        check_experts(inputs, gated, grouping)
        return
    _check_layer("the weight", first, x.shape[-1], x)
    check_norm_arguments(x, inputs.residual, inputs.norm_weight, inputs.norm_bias)
    for second in others:
        _check_layer("fc2_weight", second, first.weight.shape[0] // (2 if gated else 1), x)
    if heads is not None and inputs.heads is not None:
        check_heads(heads, inputs.heads, first.weight.shape[0], x)


def check_inputs(
    inputs: Inputs, gated: bool, heads: Heads | None, grouping: Grouping | None = None
) -> Described | None:
    """In eager mode it remembers the layouts that have passed, and returns these, which a replay needs too."""
    if torch.compiler.is_compiling():
        _check(inputs, gated, heads, grouping)
        return None
    described = describe(inputs)
    if (described.layouts, gated, heads, grouping) not in _passed:
        _check(inputs, gated, heads, grouping)
        if len(_passed) >= _MAX_REMEMBERED:
            _passed.clear()
        if described.layouts is not None:
            _passed.add((described.layouts, gated, heads, grouping))
    return described
