"""What a module of transformers' experts interface becomes.

Its class is swapped, as a linear layer's is. A function registered with the interface would be chosen for a whole
configuration, and not for a module, and would have nowhere to keep a recipe or its scales.
"""

from typing import Any

import torch
from torch import Tensor

from te_norms.gemm.grouped_stage import Grouping
from te_norms.modules.base import compute_dtype
from te_norms.modules.block.adapter import Adapter, one_for_experts
from te_norms.modules.block.expert_checks import check_integers
from te_norms.modules.block.layer import Layer
from te_norms.modules.block.plan import Structure
from te_norms.modules.conversion.experts_probe import ExpertsPlan, experts_plan
from te_norms.modules.conversion.fallback import (
    flags_hold,
    is_ordinary,
    is_ordinary_weight,
    value_at,
    warn_of_unusual_tensor,
)
from te_norms.modules.conversion.leaves import ConvertedGemms
from te_norms.modules.conversion.ownership import has_leftover_forward
from te_norms.modules.conversion.stand_ins import Probes
from te_norms.modules.experts.base import GroupedModule
from te_norms.runtime.hooks import has_own_hooks
from te_norms.runtime.notices import warn_of_slow_path


def _is_intercepted(module: Any) -> bool:
    """Hooks on all modules do not count: they come from tools that measure, and must not turn FP8 off."""
    return has_own_hooks(module) or ("forward" in module.__dict__ and not has_leftover_forward(module))


class ConvertedExperts(ConvertedGemms, GroupedModule):
    _plan: ExpertsPlan
    _is_outdated = False  # loading found that its class has changed
    _adapters: tuple[tuple[str, Adapter], ...] = ()  # during a call from PEFT's wrappers, each with its weight's name
    num_experts: int

    def _adopt(self, *details: Any) -> None:
        (self._plan,), self._is_outdated = details, False
        if "_structure" in vars(self):  # converted again: its scales stay
            self._refresh_structure()
        else:
            self._start(2)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Another version of transformers may have saved it, so it is probed again."""
        super().__setstate__(state)
        plan = experts_plan(self, Probes())
        if isinstance(plan, str):
            self._is_outdated = True
        else:
            self._adopt(plan)

    def _describe(self) -> Structure:
        return Structure(activation=self._plan.activation, grouping=Grouping(self.num_experts, self._plan.transposed))

    def _weight_names(self) -> tuple[tuple[str, ...], ...]:
        return tuple([(weight,) for weight, _ in self._plan.layers])

    def _is_as_probed(self) -> bool:
        """If not, it warns."""
        if self._is_outdated:
            warn_of_slow_path("a saved model's experts compute something else now, so they run without FP8")
            return False
        for path, cls in self._plan.called:
            child = value_at(self, path)
            if type(child) is not cls or _is_intercepted(child):
                warn_of_slow_path(
                    f"`{'.'.join(path)}` of converted experts has been replaced or has hooks, "
                    "so they run their original forward, without FP8"
                )
                return False
        return flags_hold(self, self._plan.flags)

    def _layer(self, weight: str, bias: str | None, dtype: torch.dtype) -> Layer:
        layer = Layer(getattr(self, weight), None if bias is None else getattr(self, bias))
        adapters = [adapter for name, adapter in self._adapters if name == weight]
        return layer.with_adapters((one_for_experts(adapters, dtype),)) if adapters else layer

    def _unfused(self, *arguments: Tensor) -> Tensor:
        if self._adapters:
            raise NotImplementedError("adapters on experts that are stored in FP8 need their converted forward")
        return self._original.forward(self, *arguments)

    def forward(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        if not self._is_as_probed():
            return self._unfused(x, index, weights)
        first, second = [self._layer(weight, bias, compute_dtype(x)) for weight, bias in self._plan.layers]
        plain = [is_ordinary(t) for t in (x, weights, first.bias, second.bias)]
        if not (all(plain) and is_ordinary_weight(first.weight) and is_ordinary_weight(second.weight)):
            warn_of_unusual_tensor()
            return self._unfused(x, index, weights)
        check_integers("top_k_index", index)
        # transformers skips every index past the last expert, and returns the input's dtype even under autocast.
        return self._run_routed(x, index.clamp(max=self.num_experts), weights, (first, second)).to(x.dtype)
