"""`set_recipe` and `update_scales`: a recipe that belongs to a model, with no context to enter."""

from typing import Any

import torch
from torch import nn

from te_norms.modules.base import FP8Module
from te_norms.quantization.autocast import HIGH_PRECISION, Settings, starts_step
from te_norms.quantization.delayed import ScalingState
from te_norms.quantization.delayed_update import update, update_after_backward, update_traced
from te_norms.quantization.recipes import Recipe, as_recipe


def fp8_modules(model: nn.Module) -> list[FP8Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, got {type(model).__name__}")
    return [module for module in model.modules() if isinstance(module, FP8Module)]


class _UpdateBeforeForward:
    def __init__(self, states: list[ScalingState], recipe: Recipe) -> None:
        self.states, self.recipe = states, recipe

    def __call__(self, _module: nn.Module, _args: Any) -> None:
        if not starts_step():
            return
        states = [state for state in self.states if state.allocated and state.rule is not None]
        if states and torch.compiler.is_compiling():
            update_traced(states, True)
        elif states:
            update_after_backward(states, self.recipe._rule, states[0].group)


def _add_update_hook(model: nn.Module, recipe: Recipe) -> None:
    if type(model).forward is nn.Module.forward:  # a container such as ModuleList is never called
        for child in model.children():
            _add_update_hook(child, recipe)
    elif states := [module._scaling for module in fp8_modules(model)]:
        model.register_forward_pre_hook(_UpdateBeforeForward(states, recipe))


def set_recipe(model: nn.Module, recipe: Recipe | str | None, *, amax_reduction_group: Any = None) -> None:
    """Binds `recipe` to every te_norms module in `model`; `None` restores high precision. An enclosing `autocast` wins.

    Delayed scales are then updated before each forward of `model` that follows a backward. Any other recipe drops them.
    """
    settings = HIGH_PRECISION if recipe is None else Settings(as_recipe(recipe), True, False, amax_reduction_group)
    modules = fp8_modules(model)
    if recipe is not None and not modules:
        raise ValueError(f"{type(model).__name__} has no te_norms module with a GEMM, so the recipe would do nothing")
    for module in model.modules():
        hooks = module._forward_pre_hooks
        for key in [key for key, hook in hooks.items() if isinstance(hook, _UpdateBeforeForward)]:
            del hooks[key]
    for module in modules:
        module._bind(settings)
    if settings.recipe is not None and settings.recipe._rule is not None:
        _add_update_hook(model, settings.recipe)


def update_scales(model: nn.Module) -> None:
    """Moves the delayed scales of `model` on, from the amaxes seen since the last update. Every rank must call it."""
    states = [module._scaling for module in fp8_modules(model)]
    if not torch.compiler.is_compiling():
        update(states, after_backward_only=False)
    elif ready := [state for state in states if state.allocated and state.rule is not None]:
        update_traced(ready, False)
