"""What a module holds for its recipe: the binding, the scaling state and the FP8 weight cache."""

import weakref
from typing import Any

import torch

from te_norms.modules.state_dict import ScalingStateInDict
from te_norms.modules.weight_cache import WeightCache
from te_norms.quantization.autocast import CONTEXT, HIGH_PRECISION, Settings, resolve
from te_norms.quantization.delayed import ScalingState
from te_norms.quantization.delayed_ops import group_key, read_scales
from te_norms.quantization.outputs import Outputs
from te_norms.quantization.recall import ForwardMemory
from te_norms.quantization.scheme import RULES, DelayedRule
from te_norms.runtime.device import warn_once
from te_norms.runtime.ops import dispatch_modes
from te_norms.runtime.options import at_trace_time

HOLDERS: "weakref.WeakSet[RecipeHolder]" = weakref.WeakSet()


@at_trace_time
def _ready_states_on(device: torch.device, rule_key: str) -> None:
    """One graph may serve many modules, and cannot allocate lasting state, so all on its device get theirs now.

    A module that does not run under the recipe is not marked `in_use`, and so saves nothing more than before.
    """
    for holder in list(HOLDERS):
        state, parameter = holder._scaling, next(holder.parameters(), None)
        if parameter is None or parameter.device == device:
            if not state.allocated:
                state.adopt(RULES[rule_key], device)
            state.move(device)


@at_trace_time
def _warn_of_no_cache(where: str) -> None:
    warn_once(f"is_first_microbatch keeps no FP8 weights under {where}: they are cast again for each microbatch")


class RecipeHolder(ScalingStateInDict):
    def _start_scaling(self, gemms: int) -> None:
        self._bound = HIGH_PRECISION
        self._memory: ForwardMemory[Settings] = ForwardMemory()
        self._weight_cache = WeightCache()
        self._scaling = ScalingState(gemms)
        HOLDERS.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._scaling.group = self._bound.group
        HOLDERS.add(self)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._apply(*args, **kwargs)
        self._weight_cache.clear()
        self._scaling.move(self._device())
        return result

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._weight_cache.clear()

    def _bind(self, settings: Settings) -> None:
        self._bound = settings
        rule = settings.recipe._rule if settings.recipe else None
        if rule is None:
            self._scaling.release()
        else:
            self._scaling_for(settings, rule, self._device())

    def _saves_scaling_state(self) -> bool:
        recipe = self._bound.recipe
        only_loaded = recipe is not None and recipe._rule is None and self._scaling.rule is None
        return super()._saves_scaling_state() and not only_loaded

    def _settings(self) -> Settings:
        if not torch.compiler.is_compiling() and CONTEXT.traced is None:
            return resolve(self._memory, self._bound)
        settings = CONTEXT.settings
        return self._bound if settings is None else settings

    def _scaling_for(self, settings: Settings, rule: DelayedRule, device: torch.device) -> Any:
        """The state; in a graph, the arguments of `slots_of`."""
        state = self._scaling
        if not torch.compiler.is_compiling():
            state.use(rule, settings.group, device)
            return state
        assert settings.recipe is not None
        key = settings.recipe._rule_key
        _ready_states_on(device, key)
        if not state.allocated or state.scale.device != device:
            raise RuntimeError(f"the module's parameters must be on {device}, as its input is, when it is compiled")
        return read_scales(state.scale, key, group_key(settings.group)), state.scale

    def _cache_for(self, is_first_microbatch: bool | None, scheme_text: str | None) -> list[Outputs] | None:
        wanted = is_first_microbatch is not None and scheme_text is not None
        if torch.compiler.is_compiling():
            if wanted:
                _warn_of_no_cache("torch.compile")
            return None
        if wanted and dispatch_modes():  # a recompute that hit the cache would not repeat its forward's ops
            _warn_of_no_cache("selective checkpointing or any other dispatch mode")
        elif is_first_microbatch is not None and scheme_text is not None:
            return self._weight_cache.entries(is_first_microbatch, scheme_text, list(self.parameters()))
        if self._weight_cache.operands:
            self._weight_cache.clear()
        return None
