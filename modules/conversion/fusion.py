"""The fused forward of a decoder layer and of its MLP.

Wrappers and hooks can come and go at any time, so each call looks at who reads a result. Converted linear layers get
FP8 alone; if anyone else reads it, high precision is written in the same pass.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from te_norms.activations.functional import activate
from te_norms.modules.conversion.families import ACTIVATION_CLASSES, MLPS, Family, qualified_name
from te_norms.modules.conversion.leaves import ConvertedLinear, ConvertedNorm, is_ordinary
from te_norms.modules.conversion.swap import Swapped, forward_owner
from te_norms.quantization.order import NO_CAST, Order, attach, release_attached
from te_norms.runtime.checks import check_input
from te_norms.runtime.internals import is_unobserved

_CACHE_ARGUMENTS = ("cache", "past_key_values", "layer_past")


def base_layer(module: Any) -> Any:
    """What PEFT's wrappers hold."""
    while "base_layer" in module._modules:
        module = module._modules["base_layer"]
    return module


def _shared_order(parent: nn.Module, names: Sequence[str], device: torch.device) -> tuple[Order, bool]:
    """The cast that the children `names` share, and whether high precision is needed as well."""
    linears, dense, trains = [], False, False
    for name in names:
        child = getattr(parent, name)
        linear = base_layer(child)
        if isinstance(linear, ConvertedLinear) and is_ordinary(linear.weight):
            linears.append(linear)
            dense = dense or linear is not child or not is_unobserved(linear)
            trains = trains or linear.weight.requires_grad
        else:
            dense = True
    # FP8 that is attached to a tensor needs that tensor's version, which neither a graph nor inference mode keeps.
    if not linears or (dense and (torch.compiler.is_compiling() or torch.is_inference_mode_enabled())):
        return NO_CAST, dense
    scheme = linears[0]._scheme() if linears[1:] else None
    for linear in linears[1:]:
        if (other := linear._scheme()) is not scheme and other != scheme:
            return NO_CAST, dense
    return linears[0]._input_order(device, trains), dense


def _handed_over(result: Any, order: Order, dense: bool) -> Any:
    return attach(result, order) if dense and order.spec is not None else result


def _applied(parent: nn.Module, name: str | None, x: Tensor) -> Tensor:
    return x if name is None else getattr(parent, name)(x)


class ConvertedMLP(Swapped):
    def _adopt(self) -> None:
        self._family = MLPS[qualified_name(self._original)]
        self._activation_class = type(getattr(self, self._family.activation))
        names = ACTIVATION_CLASSES[qualified_name(self._activation_class)]
        self._activation_name = names[len(self._family.mlp_inputs) - 1]

    def forward(self, x: Any) -> Tensor:
        family = self._family
        hidden = getattr(self, family.mlp_inputs[0])(x)
        up = getattr(self, family.mlp_inputs[1])(x) if len(family.mlp_inputs) == 2 else None
        activation = getattr(self, family.activation)
        fits = is_ordinary(hidden) and (up is None or up.dtype == hidden.dtype)
        if fits and type(activation) is self._activation_class and is_unobserved(activation):
            order, dense = _shared_order(self, (family.mlp_output,), hidden.device)
            check_input(hidden)
            results = activate(hidden, up, None, self._activation_name, (), order, hidden.dtype, hidden.dtype, dense)
            hidden = _handed_over(order.deliver(results, dense), order, dense)
        else:
            hidden = activation(hidden) if up is None else activation(hidden) * up
        out = getattr(self, family.mlp_output)(hidden)
        release_attached(hidden)
        return _applied(self, family.mlp_dropout, out)


def _add_and_norm(
    norm: nn.Module, stream: Tensor, branch: Tensor | None, reader: nn.Module | None, names: Sequence[str]
) -> tuple[Any, Tensor]:
    """`norm(stream + branch)` and the sum. `reader` is known to do nothing with it but call its children `names`."""
    fits = is_ordinary(stream) and is_ordinary(branch)
    if not (fits and isinstance(norm, ConvertedNorm) and is_unobserved(norm) and is_ordinary(norm.weight)):
        stream = stream if branch is None else stream + branch
        return norm(stream), stream
    order, dense = NO_CAST, True
    if reader is not None and is_unobserved(reader):
        order, dense = _shared_order(reader, names, stream.device)
    result, stream = norm.fused(stream, branch, order, dense)
    return _handed_over(result, order, dense), stream


def stock_attention_class(layer: nn.Module, family: Family) -> type | None:
    """The class of the layer's attention, unless its forward is not the one that the family describes."""
    attention = getattr(layer, family.attention)
    is_stock = type(attention).__module__ == family.module and forward_owner(attention) is None
    return type(attention) if is_stock else None


class LayerForward:
    """Set as a decoder layer's `forward`. The layer keeps its class, which FSDP policies and transformers go by."""

    def __init__(self, layer: Any, family: Family) -> None:
        self.layer, self.family = layer, family
        self.attention_class = stock_attention_class(layer, family)
        parameters = list(inspect.signature(type(layer).forward).parameters.values())[2:]
        self.argument_names = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
        # The layer's defaults, for the arguments that attention cannot do without.
        wanted = inspect.signature(type(getattr(layer, family.attention)).forward).parameters
        required = {name for name, p in wanted.items() if p.default is p.empty}
        self.defaults = {p.name: p.default for p in parameters if p.name in required and p.default is not p.empty}
        # transformers checkpoints in `__call__`, or in newer versions in the forward that this one hides.
        self.checkpoints = type(layer).__call__ is nn.Module.__call__

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layer = self.layer
        if len(args) > len(self.argument_names):
            raise TypeError(f"{type(layer).__name__} takes at most {len(self.argument_names) + 1} positional arguments")
        kwargs = {**self.defaults, **dict(zip(self.argument_names[: len(args)], args, strict=True)), **kwargs}
        if self.family.stock_argument is not None and kwargs.get(self.family.stock_argument) is not None:
            return type(layer).forward(layer, hidden_states, **kwargs)
        if not (self.checkpoints and layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()):
            return self.run(hidden_states, **kwargs)
        # A recompute would write to the cache a second time.
        kwargs = {name: None if name in _CACHE_ARGUMENTS else value for name, value in kwargs.items()}
        if "use_cache" in kwargs:
            kwargs["use_cache"] = False
        return layer._gradient_checkpointing_func(functools.partial(self.run, **kwargs), hidden_states)

    def run(self, stream: Tensor, **kwargs: Any) -> Tensor:
        layer, family = self.layer, self.family
        attention, mlp = getattr(layer, family.attention), layer.mlp

        reader: Any = attention if type(attention) is self.attention_class else None
        x, stream = _add_and_norm(getattr(layer, family.attention_norm), stream, None, reader, family.attention_inputs)
        branch = (attention(hidden_states=x, **kwargs) if family.attention_by_keyword else attention(x, **kwargs))[0]
        release_attached(x)
        branch = _applied(layer, family.after_attention, branch)

        parallel = family.parallel_flag is not None and getattr(layer, family.parallel_flag)
        norm, reader = getattr(layer, family.mlp_norm), mlp if isinstance(mlp, ConvertedMLP) else None
        x, stream = _add_and_norm(norm, stream, None if parallel else branch, reader, family.mlp_inputs)
        out = _applied(layer, family.after_mlp, mlp(x))
        release_attached(x)
        return out + branch + stream if parallel else stream + out
