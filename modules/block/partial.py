"""A backward pass that is asked for only some gradients, as when a pipeline runs the inputs' and weights' apart."""

from typing import Any

import torch
from torch import Tensor

from te_norms.adapters.types import Pair
from te_norms.modules.block.layer import Layer
from te_norms.modules.block.tensors import Inputs, LayerKind
from te_norms.runtime.internals import backward_keeps_graph, current_node, is_demanded, is_returned, is_tracing
from te_norms.runtime.ops import effect


def _demanded_of_layer(nodes: Layer, dtypes: Layer) -> Layer:
    pairs = zip(nodes.adapters, dtypes.adapters, strict=True)
    adapters = tuple([pair if any(map(is_demanded, own)) else Pair() for own, pair in pairs])
    if is_demanded(nodes.weight):
        return Layer(dtypes.weight, dtypes.bias, adapters)
    return Layer(None, dtypes.bias if is_demanded(nodes.bias) else None, adapters)


def demanded(node: Any, dtypes: tuple[torch.dtype | None, ...], kinds: tuple[LayerKind, ...]) -> Inputs:
    """Of the gradients with these flat `dtypes`, the dtypes of those that this pass through `node` needs.

    Asking about one that `autograd.grad` returns is slow, so gradients that one kernel writes together count as one.
    """
    edges, wanted = (each for each, _ in node.next_functions if each is not None), Inputs.from_flat(dtypes, kinds)
    nodes = Inputs.from_flat([dtype and next(edges) for dtype in dtypes], kinds)
    layers = list(map(_demanded_of_layer, nodes.layers, wanted.layers))
    upstream = any(map(is_demanded, (nodes.x, nodes.residual, nodes.norm_weight, nodes.norm_bias)))
    if upstream:
        return wanted._replace(layers=tuple(layers))
    return Inputs(None, tuple(layers), heads=wanted.heads, routing=wanted.routing)


def is_weight_pass_for(weight: Tensor) -> bool:
    """Whether `autograd.grad` has come back for this gradient, as torch's pipelines do. It then refuses a `None`."""
    if is_tracing() or not getattr(current_node(), "is_weight_pass", False):
        return False
    return is_returned(torch.autograd.graph.get_gradient_edge(weight).node)


@effect("(Tensor gradient) -> ()")
def refuse_split_backward(gradient: Tensor) -> None:
    """A compiled backward computes every gradient, so each part of a split one would add to `main_grad`.

    Taking the `gradient` keeps the compiler from moving this op into the forward.
    """
    node = current_node() if backward_keeps_graph() else None
    if node is not None and not all(each is None or is_demanded(each) for each, _ in node.next_functions):
        raise NotImplementedError(
            "a compiled backward with fuse_wgrad_accumulation=True cannot be split into passes for some of its inputs"
        )
