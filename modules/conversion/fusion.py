"""The fused forward of a layer and of an MLP."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from te_norms.modules.conversion.blocks import Lead, attention_block, mlp_block
from te_norms.modules.conversion.bound import BoundForward
from te_norms.modules.conversion.contract import attention_arguments, layer_plan, mlp_plan
from te_norms.modules.conversion.fallback import falls_back_for_transform, flags_hold, value_at
from te_norms.modules.conversion.ownership import WRAPPED_FORWARDS, runs_plainly
from te_norms.modules.conversion.plans import CACHE_ARGUMENTS, WEIGHTS_FLAG, Branch, Contract, LayerPlan, Mlp
from te_norms.modules.conversion.stand_ins import Probes
from te_norms.modules.conversion.steps import applied, branch_input, run_mlp
from te_norms.modules.conversion.structure import base_layer
from te_norms.modules.conversion.swap import Swapped
from te_norms.modules.conversion.symbols import is_checkpointing_layer
from te_norms.quantization.order import release_attached
from te_norms.runtime.internals import run_forward_hooks
from te_norms.runtime.notices import warn_of_slow_path
from te_norms.runtime.released import upgraded_mlp
from te_norms.runtime.slow_paths import warn_once


def _warn_of_other_class(module: nn.Module) -> None:
    warn_once(f"a saved model's {type(module).__name__} computes something else now, so it is no longer fused")


class ConvertedMLP(Swapped):
    _plan: Mlp | None  # None if loading found that its class has changed

    def _adopt(self, *details: Any) -> None:
        (self._plan,) = details

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgraded_mlp(state))
        plan = mlp_plan(self, Probes())
        self._plan = plan if plan is not None and plan.function is not None else None
        if self._plan is None:
            _warn_of_other_class(self)

    def forward(self, x: Any) -> Tensor:
        plan = self._plan
        if plan is None or not flags_hold(self, plan.flags):
            return self._original.forward(self, x)
        return run_mlp(self, plan, x)


def _first(branch: Branch, result: Any) -> Tensor:
    """Some layers take a tuple or a tensor, whichever comes."""
    return result[0] if branch.unpacks or isinstance(result, tuple) else result


def _lead(layer: nn.Module, branch: Branch, stream: Tensor, addend: Tensor | None) -> Lead:
    return Lead(None if branch.norm is None else value_at(layer, branch.norm), stream, addend)


def _attention_as_block(layer: nn.Module, plan: LayerPlan, stream: Tensor, given: dict[str, Any]) -> Any:
    args, kwargs = attention_arguments(plan.contract, None, given)
    if plan.contract.stream_keyword is None:
        args = args[1:]
    else:
        del kwargs[plan.contract.stream_keyword]
    return attention_block(layer, plan.attention, _lead(layer, plan.attention, stream, None), args, kwargs)


def _mlp_as_block(layer: nn.Module, branch: Branch, stream: Tensor, addend: Tensor | None) -> Any:
    if branch.mlp is not None:
        return mlp_block(layer, branch.mlp, _lead(layer, branch, stream, addend))
    body = value_at(layer, branch.body or ())
    if not isinstance(body, ConvertedMLP) or body._plan is None or branch.unpacks or not runs_plainly(body):
        return None
    if not flags_hold(body, body._plan.flags):
        return None
    done = mlp_block(body, body._plan, _lead(layer, branch, stream, addend))
    if done is not None:
        run_forward_hooks(body, done[0])
    return done


def run_layer(layer: nn.Module, plan: LayerPlan, as_blocks: bool, stream: Tensor, given: dict[str, Any]) -> Any:
    attention, mlp, contract = plan.attention, plan.mlp, plan.contract
    as_blocks = as_blocks and not plan.shares_norm

    if as_blocks and (done := _attention_as_block(layer, plan, stream, given)) is not None:
        attended, stream = done
    else:
        x, stream = branch_input(layer, attention, stream, None)
        args, kwargs = attention_arguments(contract, x, given)
        attended = value_at(layer, attention.body or ())(*args, **kwargs)
        if not plan.shares_norm:
            release_attached(x)
    first = applied(layer, attention.after, _first(attention, attended))

    addend = first if plan.parallel is None else None
    if as_blocks and (done := _mlp_as_block(layer, mlp, stream, addend)) is not None:
        result, stream = done
    else:
        if not plan.shares_norm:
            x, stream = branch_input(layer, mlp, stream, addend)
        result = value_at(layer, mlp.body or ())(x) if mlp.mlp is None else run_mlp(layer, mlp.mlp, x)
        release_attached(x)
    second = applied(layer, mlp.after, _first(mlp, result))

    if plan.parallel is None:
        out = stream + second
    else:
        a, b, c = [(stream, first, second)[index] for index in plan.parallel]
        out = a + b + c
    if not contract.returns_tuple:
        return out
    return (out, attended[1]) if WEIGHTS_FLAG in contract.names and given[WEIGHTS_FLAG] else (out,)


def _bound_arguments(contract: Contract, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Every argument by name. `None` if the layer's own forward must take the call, or raise its TypeError."""
    given = dict(zip(contract.names, args, strict=False), **kwargs)
    if len(given) < len(args) + len(kwargs):
        return None
    for name in contract.stock_arguments:
        if given.get(name) is not None and given[name] is not contract.defaults.get(name):
            warn_of_slow_path(f"a converted layer that is given `{name}` runs its original forward, unfused")
            return None
    given = {**contract.defaults, **given}
    if not contract.takes_others and len(given) > len(contract.names):
        return None
    for name in contract.names:
        if name not in given:
            return None
    return given


class LayerForward(BoundForward):
    plan: LayerPlan | None  # None if loading found that its class has changed

    def __init__(self, layer: Any, plan: LayerPlan | None, as_blocks: bool = True) -> None:
        super().__init__(layer)
        cls: Any = type(layer)
        self.plan, self.as_blocks = plan, as_blocks
        # transformers checkpoints in `__call__`, or in newer versions in the forward that this one hides.
        self.checkpoints = is_checkpointing_layer(cls) and cls.__call__ is nn.Module.__call__

    def __getstate__(self) -> dict[str, Any]:
        return {"layer": self.layer, "as_blocks": self.as_blocks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Another version of transformers may have saved the layer, so it is probed again."""
        self.layer = layer = state["layer"]
        self.as_blocks = state.get("as_blocks", False)  # an earlier release's model keeps its separate scales
        if "_modules" in vars(layer):
            self._probe_again()
        else:  # this forward is a part of the layer's state, which is set next
            vars(layer)["__setstate__"] = self._set_layer_state

    def _set_layer_state(self, state: dict[str, Any]) -> None:
        del vars(self.layer)["__setstate__"]
        self.layer.__setstate__(state)
        self._probe_again()

    def _probe_again(self) -> None:
        LayerForward.__init__(self, self.layer, layer_plan(self.layer, Probes()), self.as_blocks)
        if self.plan is None:
            _warn_of_other_class(self.layer)

    def _fits(self, plan: LayerPlan) -> bool:
        for path, cls in plan.inlined:
            child = value_at(self.layer, path)
            if type(child) is not cls or not runs_plainly(child):
                return False
        return flags_hold(self.layer, plan.flags)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer, plan = self.layer, self.plan
        given = _bound_arguments(plan.contract, args, kwargs) if plan is not None and self._fits(plan) else None
        if plan is None or given is None or falls_back_for_transform(given[plan.contract.names[0]]):
            return type(layer).forward(layer, *args, **kwargs)
        if not (self.checkpoints and layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()):
            stream = given.pop(plan.contract.names[0])
            return run_layer(layer, plan, self.as_blocks, stream, given)
        if not getattr(layer, "_can_checkpoint_with_cache", False):  # a recompute would write to it a second time
            given = {name: None if name in CACHE_ARGUMENTS else value for name, value in given.items()}
        if given.get("use_cache"):
            given["use_cache"] = False
        # A reentrant checkpoint gives gradients to positional arguments alone.
        positional = [given.pop(name) for name in plan.contract.names[: max(1, len(args))]]
        return layer._gradient_checkpointing_func(functools.partial(self._recomputed, plan, given), *positional)

    def _recomputed(self, plan: LayerPlan, given: dict[str, Any], stream: Tensor, *args: Any) -> Any:
        given = dict(zip(plan.contract.names[1:], args, strict=False), **given)
        return run_layer(self.layer, plan, self.as_blocks, stream, given)


def layer_forward_of(module: nn.Module) -> LayerForward | None:
    """The fused forward that a layer runs, by itself or inside accelerate's wrappers."""
    forwards = (vars(module).get(name) for name in ("forward", *WRAPPED_FORWARDS))
    return next((forward for forward in forwards if isinstance(forward, LayerForward)), None)


def joined_linears(module: nn.Module) -> Iterator[list[Any]]:
    """The groups of linear layers in a fused layer, or in an MLP, that a block runs as one."""
    forward = layer_forward_of(module)
    groups: list[tuple[Any, Any]] = []
    if isinstance(module, ConvertedMLP) and module._plan is not None:
        groups.append((module, module._plan.inputs))
    if forward is not None and forward.plan is not None:
        attention, mlp = forward.plan.attention, forward.plan.mlp.mlp
        groups += [] if mlp is None else [(module, mlp.inputs)]
        if attention.inside is not None:
            groups.append((value_at(module, attention.body or ()), attention.inside.projections))
    for parent, paths in groups:
        yield [base_layer(value_at(parent, path)) for path in paths]
