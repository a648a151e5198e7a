"""What PEFT's LoRA layers become around converted modules, which then run the adapters themselves."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from te_norms.modules.conversion.converted_experts import ConvertedExperts
from te_norms.modules.conversion.fallback import is_ordinary
from te_norms.modules.conversion.families import qualified_name
from te_norms.modules.conversion.leaves import ConvertedLinear
from te_norms.modules.conversion.ownership import forward_owner
from te_norms.modules.conversion.structure import base_layer
from te_norms.modules.conversion.swap import Swapped, can_unswap, original_class, swap, unswap
from te_norms.modules.lora.merging import merging, unmerging
from te_norms.modules.lora.reading import active_adapters, expert_adapter
from te_norms.quantization.weight import FP8Weight


class _ConvertedWrapper(Swapped):
    _name_prefix = ""  # PEFT tells some of its layers by their names

    def _weight_name(self) -> str:
        return getattr(self, "parameter_name", "weight")

    def merge(self, *args: Any, **kwargs: Any) -> None:
        with merging(self, (self._weight_name(),)):
            super().merge(*args, **kwargs)  # type: ignore[misc]

    def unmerge(self) -> None:
        with unmerging(self, (self._weight_name(),)):
            super().unmerge()  # type: ignore[misc]


class ConvertedLora(_ConvertedWrapper):
    def plain_base(self) -> ConvertedLinear | None:
        base = self._modules["base_layer"]
        return base if isinstance(base, ConvertedLinear) else None

    def forward(self, x: Tensor) -> Tensor:
        base = self.plain_base()
        layer = base._plain_layer() if base is not None and is_ordinary(x) else None
        adapters = None if layer is None else active_adapters(self, layer.weight.shape[0], layer.weight.dtype)
        return self._original.forward(self, x) if base is None or adapters is None else base._adapted(x, adapters)


class ConvertedParameterLora(_ConvertedWrapper):
    """PEFT adds its product to the weight, and casting that sum to FP8 again would round a small change away."""

    @contextlib.contextmanager
    def _activate_lora(self: Any, names: Sequence[str]) -> Iterator[None]:
        base, weight = base_layer(self), self.parameter_name
        if not (isinstance(getattr(base, weight), FP8Weight) and isinstance(base, ConvertedExperts)):
            with super()._activate_lora(names):  # type: ignore[misc]
                yield
            return
        outer = base._adapters
        own = [expert_adapter(self, name, base._plan.transposed) for name in names if name in self.lora_A]
        base._adapters = (*outer, *[(weight, adapter) for adapter in own])
        try:
            yield
        finally:
            base._adapters = outer


_WRAPPERS = {
    "peft.tuners.lora.layer.Linear": ConvertedLora,
    "peft.tuners.lora.layer.ParamWrapper": ConvertedParameterLora,
}


def adapt(wrapper: nn.Module) -> None:
    """Converts `wrapper` if it is one of PEFT's around a converted module, and reverts it if it no longer is."""
    mixin = _WRAPPERS.get(qualified_name(original_class(wrapper)))
    if mixin is None:
        return
    is_wanted = isinstance(base_layer(wrapper), (ConvertedLinear, ConvertedExperts))
    if is_wanted and not isinstance(wrapper, Swapped) and not forward_owner(wrapper):
        swap(wrapper, mixin)
    elif not is_wanted and isinstance(wrapper, Swapped) and can_unswap(wrapper):
        unswap(wrapper)
