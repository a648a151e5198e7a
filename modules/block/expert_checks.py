"""Checks the inputs of a block of experts against each other."""

import torch
from torch import Tensor

from te_norms.gemm.grouped_stage import Grouping
from te_norms.modules.block.adapter import check_adapters
from te_norms.modules.block.layer import Layer
from te_norms.modules.block.tensors import Inputs, Routing
from te_norms.quantization.groups import SLAB
from te_norms.runtime.checks import MAX_ROWS, check_companion, check_float_tensor, check_same_device

_INDEX_DTYPES = (torch.int32, torch.int64)


def check_integers(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in _INDEX_DTYPES:
        raise TypeError(f"{name} must be a tensor of int32 or int64, got {getattr(tensor, 'dtype', type(tensor))}")


def _check_routing(routing: Routing, experts: int, x: Tensor) -> None:
    name, given = ("the counts", routing.counts) if routing.index is None else ("top_k_index", routing.index)
    check_integers(name, given)
    check_same_device(name, given, x)
    if routing.index is None and given.shape != (experts,):
        raise ValueError(f"{experts} experts need as many counts, got a tensor of shape {tuple(given.shape)}")
    if routing.index is not None and given.numel() + experts * SLAB > MAX_ROWS:
        raise ValueError(f"top_k_index of shape {tuple(given.shape)} is over the limit of {MAX_ROWS} choices")
    check_companion("top_k_weights", routing.factors, given.shape, x)


def _checked_outputs(name: str, layer: Layer, width: int, grouping: Grouping, x: Tensor) -> int:
    weight, experts, parts = layer.weight, grouping.experts, layer.sources()
    check_float_tensor(name, weight)
    stacked = weight.dim() == 3 and weight.shape[0] == experts
    if not (stacked or (weight.dim() == 2 and len(parts) == experts)) or grouping.sizes(weight.shape)[1] != width:
        raise ValueError(
            f"{name} of shape {tuple(weight.shape)} cannot take {width} features for each of {experts} experts "
            f"(the input has shape {tuple(x.shape)})"
        )
    if kinds := {(tuple(part.shape), part.dtype) for part in parts} - {(tuple(parts[0].shape), parts[0].dtype)}:
        raise ValueError(
            f"the experts' weights must be alike, got {tuple(parts[0].shape)} {parts[0].dtype} and {kinds}"
        )
    check_same_device(name, weight, x)
    outputs = grouping.sizes(weight.shape)[0]
    check_companion("the bias", layer.bias, (experts, outputs), x)
    check_adapters(layer.adapters, (experts,), outputs, width, x)
    return outputs


def check_experts(inputs: Inputs, gated: bool, grouping: Grouping) -> None:
    x, (first, *others) = inputs.x, inputs.layers
    assert inputs.routing is not None
    _check_routing(inputs.routing, grouping.experts, x)
    hidden = _checked_outputs("the weight", first, x.shape[-1], grouping, x)
    if gated and hidden % 2:
        raise ValueError(f"a gated activation needs an even number of outputs from each expert, got {hidden}")
    for second in others:
        _checked_outputs("the second weight", second, hidden // (1 + gated), grouping, x)
