"""The fused forward of a decoder layer and of its MLP.

Wrappers and hooks can come and go at any time, so each call looks at who reads a result. Converted linear layers get
FP8 alone; if anyone else reads it, high precision is written in the same pass.
"""

import functools
import inspect
from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from te_norms.activations.functional import activate
from te_norms.modules.conversion.contract import WEIGHTS_FLAG, Contract, contract_of
from te_norms.modules.conversion.fallback import falls_back_for_transform, is_ordinary
from te_norms.modules.conversion.families import ACTIVATION_CLASSES, MLPS, Family, qualified_name
from te_norms.modules.conversion.leaves import ConvertedLinear, ConvertedNorm
from te_norms.modules.conversion.ownership import (
    WRAPPED_FORWARDS,
    drop_leftover_forward,
    forward_owner,
    has_leftover_forward,
)
from te_norms.modules.conversion.swap import Swapped
from te_norms.quantization.order import NO_CAST, Order, attach, release_attached
from te_norms.runtime.checks import check_input
from te_norms.runtime.internals import is_unobserved
from te_norms.runtime.options import at_trace_time
from te_norms.runtime.slow_paths import warn_once

_CACHE_ARGUMENTS = ("cache", "past_key_values", "layer_past")
_SAVED_ATTRIBUTES = ("layer", "family", "attention_class", "defaults")
REPLICATE = "_replicate_for_data_parallel"  # the method by which DataParallel copies a module for each GPU


def base_layer(module: Any) -> Any:
    """What PEFT's wrappers hold."""
    while "base_layer" in module._modules:
        module = module._modules["base_layer"]
    return module


@at_trace_time
def _warn_of_leftover_forward() -> None:
    warn_once(
        "a removed wrapper, such as accelerate's hook, left a `forward` attribute on a module, so that step is "
        "compiled unfused; run the model once before compiling it"
    )


def _is_unobserved(module: nn.Module) -> bool:
    """A wrapper that has come and gone must not end the fusion."""
    if is_unobserved(module):
        return True
    if not has_leftover_forward(module):
        return False
    if torch.compiler.is_compiling():  # a graph must not change its modules
        _warn_of_leftover_forward()
        return False
    drop_leftover_forward(module)
    return is_unobserved(module)


def _shared_order(parent: nn.Module, names: Sequence[str], device: torch.device) -> tuple[Order, bool]:
    """The cast that the children `names` share, and whether high precision is needed as well."""
    linears, dense, trains = [], False, False
    for name in names:
        child = getattr(parent, name)
        linear = base_layer(child)
        if isinstance(linear, ConvertedLinear) and is_ordinary(linear.weight):
            linears.append(linear)
            dense = dense or linear is not child or not _is_unobserved(linear)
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
        if fits and type(activation) is self._activation_class and _is_unobserved(activation):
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
    if not (fits and isinstance(norm, ConvertedNorm) and _is_unobserved(norm) and is_ordinary(norm.weight)):
        stream = stream if branch is None else stream + branch
        return norm(stream), stream
    order, dense = NO_CAST, True
    if reader is not None and _is_unobserved(reader):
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

    __name__ = "forward"

    def __init__(self, layer: Any, family: Family) -> None:
        self.layer, self.family = layer, family
        self._take_layer()
        self.read_attention()

    def _take_layer(self) -> None:
        vars(self.layer)[REPLICATE] = self.replicate_layer
        cls: Any = type(self.layer)
        self.contract = contract_of(cls, self.family)
        if self.contract is None:
            warn_once(f"a saved model's {cls.__name__} is not the one that te_norms knows, so it is no longer fused")
        # transformers checkpoints in `__call__`, or in newer versions in the forward that this one hides.
        self.checkpoints = cls.__call__ is nn.Module.__call__

    def read_attention(self) -> None:
        layer, family = self.layer, self.family
        self.attention_class = stock_attention_class(layer, family)
        parameters = list(inspect.signature(type(layer).forward).parameters.values())[2:]
        # The layer's defaults, for the arguments that attention cannot do without.
        wanted = inspect.signature(type(getattr(layer, family.attention)).forward).parameters
        required = {name for name, p in wanted.items() if p.default is p.empty}
        self.defaults = {p.name: p.default for p in parameters if p.name in required and p.default is not p.empty}

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED_ATTRIBUTES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in _SAVED_ATTRIBUTES})
        self._take_layer()  # another version of transformers may have saved it

    def replicate_layer(self) -> nn.Module:
        """A plain copy would keep this forward, and so run the original layer's weights."""
        replica = getattr(type(self.layer), REPLICATE)(self.layer)
        del vars(replica)[REPLICATE]
        if vars(replica).get("forward") is self:
            # The twin shares the replica's children. The replica itself would make a cycle, which kept its weights.
            twin, forward = object.__new__(type(replica)), object.__new__(LayerForward)
            vars(twin).update(vars(replica))
            vars(forward).update(vars(self), layer=twin)
            replica.forward = forward
        return replica

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(type(self.layer).forward, self.layer))

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        layer, contract = self.layer, self.contract
        if contract is None or falls_back_for_transform(hidden_states):
            return type(layer).forward(layer, hidden_states, *args, **kwargs)
        given = dict(zip(contract.argument_names, args, strict=False), **kwargs) if args else kwargs
        misfit = len(given) < len(args) + len(kwargs)  # the layer's own forward then raises its TypeError
        if misfit or given.get(self.family.stock_argument) is not None:  # type: ignore[arg-type]
            return type(layer).forward(layer, hidden_states, *args, **kwargs)
        kwargs = {**self.defaults, **given}
        if not (self.checkpoints and layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()):
            return self._run(contract, hidden_states, kwargs)
        # A recompute would write to the cache a second time.
        kwargs = {name: None if name in _CACHE_ARGUMENTS else value for name, value in kwargs.items()}
        if "use_cache" in kwargs:
            kwargs["use_cache"] = False
        return layer._gradient_checkpointing_func(functools.partial(self._run, contract, kwargs=kwargs), hidden_states)

    def _run(self, contract: Contract, stream: Tensor, kwargs: dict[str, Any]) -> Any:
        layer, family = self.layer, self.family
        attention, mlp = getattr(layer, family.attention), layer.mlp
        returns_weights = contract.returns_tuple and kwargs.get(WEIGHTS_FLAG)
        if contract.withheld:
            kwargs = {name: value for name, value in kwargs.items() if name not in contract.withheld}

        reader: Any = attention if type(attention) is self.attention_class else None
        x, stream = _add_and_norm(getattr(layer, family.attention_norm), stream, None, reader, family.attention_inputs)
        attended = attention(hidden_states=x, **kwargs) if family.attention_by_keyword else attention(x, **kwargs)
        release_attached(x)
        branch = _applied(layer, family.after_attention, attended[0])

        parallel = family.parallel_flag is not None and getattr(layer, family.parallel_flag)
        norm, reader = getattr(layer, family.mlp_norm), mlp if isinstance(mlp, ConvertedMLP) else None
        x, stream = _add_and_norm(norm, stream, None if parallel else branch, reader, family.mlp_inputs)
        out = _applied(layer, family.after_mlp, mlp(x))
        release_attached(x)
        out = out + branch + stream if parallel else stream + out
        if not contract.returns_tuple:
            return out
        return (out, attended[1]) if returns_weights else (out,)


def layer_forward_of(module: nn.Module) -> LayerForward | None:
    """The fused forward that a layer runs, by itself or inside accelerate's wrappers."""
    forwards = (vars(module).get(name) for name in ("forward", *WRAPPED_FORWARDS))
    return next((forward for forward in forwards if isinstance(forward, LayerForward)), None)
