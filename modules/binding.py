"""`set_recipe` and `update_scales`: a recipe that belongs to a model, with no context to enter."""

from typing import Any

import torch
from torch import nn

from te_norms.modules.base import FP8Module
from te_norms.quantization.autocast import HIGH_PRECISION, Settings, starts_step
from te_norms.quantization.delayed import ScalingState
from te_norms.quantization.delayed_ops import group_key, scales_of, start_step, update_now
from te_norms.quantization.delayed_update import update_after_backward, update_all
from te_norms.quantization.recipes import Recipe, as_recipe
from te_norms.runtime.internals import forward_pre_hooks


def fp8_modules(model: nn.Module) -> list[FP8Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, got {type(model).__name__}")
    return [module for module in model.modules() if isinstance(module, FP8Module)]


class _UpdateBeforeForward:
    def __init__(self, states: list[ScalingState], settings: Settings) -> None:
        self.states, self.settings = states, settings

    def __call__(self, _module: nn.Module, _args: Any) -> None:
        recipe, group = self.settings.recipe, self.settings.group
        if recipe is None or not starts_step():
            return
        if not torch.compiler.is_compiling():
            if any(state.allocated for state in self.states):
                update_after_backward(self.states, recipe._rule, group)
        elif scales := scales_of(self.states):
            start_step(scales, recipe._rule_key, group_key(group), torch.is_grad_enabled())


def update_hooks(model: nn.Module) -> list[_UpdateBeforeForward]:
    hooks = [hook for module in model.modules() for hook in forward_pre_hooks(module).values()]
    return [hook for hook in hooks if isinstance(hook, _UpdateBeforeForward)]


def _add_update_hook(model: nn.Module, settings: Settings) -> None:
    if type(model).forward is nn.Module.forward:  # a container such as ModuleList is never called
        for child in model.children():
            _add_update_hook(child, settings)
    elif states := [module._scaling for module in fp8_modules(model)]:
        model.register_forward_pre_hook(_UpdateBeforeForward(states, settings))


def set_recipe(model: nn.Module, recipe: Recipe | str | None, *, amax_reduction_group: Any = None) -> None:
    """Binds `recipe` to every te_norms module in `model`; `None` restores high precision. An enclosing `autocast` wins.

    Delayed scales are then updated before each forward of `model` that follows a backward. Any other recipe drops them.
    """
    settings = HIGH_PRECISION if recipe is None else Settings(as_recipe(recipe), True, False, amax_reduction_group)
    modules = fp8_modules(model)
    if recipe is not None and not modules:
        raise ValueError(f"{type(model).__name__} has no te_norms module with a GEMM, so the recipe would do nothing")
    for module in model.modules():
        hooks = forward_pre_hooks(module)
        for key in [key for key, hook in hooks.items() if isinstance(hook, _UpdateBeforeForward)]:
            del hooks[key]
    for module in modules:
        module._bind(settings)
    if settings.recipe is not None and settings.recipe._rule is not None:
        _add_update_hook(model, settings)


def update_scales(model: nn.Module) -> None:
    """Moves the delayed scales of `model` on, from the amaxes seen since the last update. Every rank must call it."""
    states = [module._scaling for module in fp8_modules(model)]
    if not torch.compiler.is_compiling():
        update_all(states)
    else:
        update_now(scales_of(states))
