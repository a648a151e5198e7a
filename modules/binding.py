"""A recipe that belongs to a model, with no context to enter; and the delayed scales of a whole model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from te_norms.modules.base import FP8Module
from te_norms.modules.state_dict import KEY
from te_norms.quantization.autocast import EVALUATIONS, HIGH_PRECISION, Settings, starts_step
from te_norms.quantization.checkpoint_format import covering, pack
from te_norms.quantization.cohort import Cohort
from te_norms.quantization.delayed import ScalingState
from te_norms.quantization.delayed_ops import group_key, scales_of, start_step, update_now
from te_norms.quantization.delayed_update import update_all
from te_norms.quantization.recipes import Recipe, as_recipe
from te_norms.runtime.checks import check_choice
from te_norms.runtime.internals import forward_pre_hooks

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_DATA_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def fp8_modules(model: nn.Module) -> list[FP8Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, got {type(model).__name__}")
    return [module for module in model.modules() if isinstance(module, FP8Module)]


class _UpdateBeforeForward:
    """Starts the step on every rank, and ahead of any graph. The modules do so themselves if it is gone around."""

    def __init__(self, states: list[ScalingState], settings: Settings) -> None:
        self.cohort, self.settings = Cohort(states), settings

    def __getstate__(self) -> dict[str, Any]:
        return {"states": self.cohort.states, "settings": self.settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _UpdateBeforeForward.__init__(self, **state)

    def __call__(self, module: nn.Module, _args: Any) -> None:
        recipe, group, states = self.settings.recipe, self.settings.group, self.cohort.states
        if recipe is None or recipe._rule is None or not states or not starts_step():
            return
        if getattr(module, "_is_replica", False):  # DataParallel's run side by side, after their step has begun
            return
        if not torch.compiler.is_compiling():
            self.cohort.start_step(recipe._rule, group)
        elif scales := scales_of(states):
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


def set_recipe(
    model: nn.Module, recipe: Recipe | str | None, *, amax_reduction_group: Any = None, evaluation: str = "fp8"
) -> None:
    """Binds `recipe` to every te_norms module in `model`; `None` restores high precision. An enclosing `autocast` wins.

    Delayed scales then move as each training forward that follows a backward starts. Any other recipe drops them.

    Args:
        evaluation: what a module does in eval mode. `"high_precision"` leaves FP8. `"cached"` keeps the FP8 weights
            while gradients are off, until one changes or `train` or `eval` is called; it cannot see a write to `.data`.
    """
    check_choice("evaluation", evaluation, EVALUATIONS)
    settings = Settings(
        None if recipe is None else as_recipe(recipe), recipe is not None, False, amax_reduction_group, evaluation
    )
    settings = HIGH_PRECISION if recipe is None and evaluation != "cached" else settings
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


def _by_state_key(model: nn.Module) -> dict[str, FP8Module]:
    """Without the levels that wrappers add to a name, so that a state loads whether or not those are there."""
    modules, named = set(fp8_modules(model)), dict(model.named_modules())
    prefixes = {"": ""}
    for name in list(named)[1:]:
        parent, _, part = name.rpartition(".")
        is_added = part in _WRAPPERS or isinstance(named[parent], _DATA_PARALLEL)
        prefixes[name] = prefixes[parent] + ("" if is_added else f"{part}.")
    return {prefixes[name] + KEY: module for name, module in named.items() if module in modules}


def scaling_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """The delayed-scaling state of `model` alone, which a converted model leaves out of its `state_dict`."""
    states = {key: module._scaling for key, module in _by_state_key(model).items()}
    return {key: pack(state) for key, state in states.items() if state.allocated and state.in_use}


def load_scaling_state_dict(model: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    """Restores what `scaling_state_dict` gave. Call it after loading the weights, which starts the scales afresh."""
    modules = _by_state_key(model)
    if unknown := sorted(state_dict.keys() - modules.keys()):
        raise ValueError(f"the model has no te_norms module for {len(unknown)} scaling states, such as {unknown[0]!r}")
    states = [module._checked(state_dict.get(key), key) for key, module in modules.items()]  # before any has changed
    by_module = dict(zip(modules.values(), states, strict=True))
    for module, state in by_module.items():  # earlier releases gave each of q, k and v scales of its own
        if (holder := module._scales_holder()) is not module and holder in by_module:
            by_module[holder], by_module[module] = covering(by_module[holder], state), None
    for module, state in by_module.items():
        module._install(state)
