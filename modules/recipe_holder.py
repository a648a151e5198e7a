"""What a module holds for its recipe: the binding, the scaling state and the FP8 weight cache."""

from typing import Any, ClassVar

import torch

from te_norms.modules.run import Scaling
from te_norms.modules.state_dict import ScalingStateInDict
from te_norms.modules.weight_cache import WeightCache
from te_norms.quantization.autocast import CONTEXT, HIGH_PRECISION, Settings, SettingsMemory, in_backward
from te_norms.quantization.delayed import LIVE_STATES, ScalingState
from te_norms.quantization.delayed_update import update_traced
from te_norms.quantization.outputs import Outputs
from te_norms.quantization.scheme import DelayedRule
from te_norms.runtime.options import at_trace_time


@at_trace_time
def _ready_all_states(device: torch.device, *rule: Any) -> None:
    """One graph may serve many modules, and a graph cannot allocate lasting state, so all of them get it now."""
    for state in list(LIVE_STATES.values()):
        if state.rule is None:
            state.adopt(DelayedRule(*rule), device)
        state.replayed = True


@at_trace_time
def _refuse_forgotten_recipe(has_recipe: bool) -> None:
    if has_recipe:
        RecipeHolder._traced_under_autocast = True
    elif RecipeHolder._traced_under_autocast and in_backward():
        raise RuntimeError(
            "a compiled block is being recomputed after its te_norms.autocast has exited; "
            "bind the recipe with te_norms.set_recipe, or compile the checkpoint together with the block"
        )


class RecipeHolder(ScalingStateInDict):
    _traced_under_autocast: ClassVar[bool] = False

    def _start_scaling(self, gemms: int) -> None:
        self._bound = HIGH_PRECISION
        self._memory = SettingsMemory()
        self._weight_cache = WeightCache()
        self._scaling = ScalingState(gemms)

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

    def _settings(self) -> Settings:
        if not torch.compiler.is_compiling():
            return self._memory.resolve(self._bound)
        if self._bound.recipe is None:
            _refuse_forgotten_recipe(CONTEXT.settings is not None)
        return self._bound if CONTEXT.settings is None else CONTEXT.settings

    def _scaling_for(self, settings: Settings, rule: DelayedRule, device: torch.device) -> Scaling:
        state = self._scaling
        if torch.compiler.is_compiling():
            _ready_all_states(device, *rule)
            if settings.updates_in_graph:
                update_traced([state], True)
            return state.scale, state.forward_amax, state.backward_amax
        if state.rule is not rule or state.scale.device != device:
            state.adopt(rule, device)
        state.group, state.in_use = settings.group, True
        return state

    def _cache_for(self, is_first_microbatch: bool | None, scheme_text: str | None) -> list[Outputs] | None:
        if torch.compiler.is_compiling():
            return None
        if is_first_microbatch is not None and scheme_text is not None:
            return self._weight_cache.entries(is_first_microbatch, scheme_text, list(self.parameters(recurse=False)))
        if self._weight_cache.operands:
            self._weight_cache.clear()
        return None
