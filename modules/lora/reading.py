"""Reads the active adapters of a PEFT layer, so that the layer that it wraps can run them itself."""

from typing import Any

from torch import Tensor, nn

from te_norms.modules.block.adapter import Adapter
from te_norms.runtime.checks import FLOAT_DTYPES
from te_norms.runtime.internals import is_unobserved
from te_norms.runtime.notices import warn_of_slow_path


def _is_plain_factor(factor: Any) -> bool:
    if type(factor) is not nn.Linear or factor.bias is not None or not is_unobserved(factor):
        return False
    return type(factor.weight) in (Tensor, nn.Parameter) and factor.weight.dtype in FLOAT_DTYPES


def _drops(dropout: Any) -> bool:
    inactive = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not (dropout.training and dropout.p))
    return not (inactive and is_unobserved(dropout))


def active_adapters(wrapper: Any, first_row: int = 0) -> tuple[Adapter, ...] | None:
    """`None`, with a warning, if they must run as PEFT's own modules."""
    if wrapper.merged or wrapper.disable_adapters:
        return None if wrapper.merged and wrapper.disable_adapters else ()  # PEFT's forward then unmerges them
    adapters, downs = [], wrapper.lora_A
    for name in wrapper.active_adapters:
        if name in downs:
            down, up = downs[name], wrapper.lora_B[name]
            if name in wrapper.lora_variant or not (_is_plain_factor(down) and _is_plain_factor(up)):
                warn_of_slow_path("an adapter that has a bias, hooks or a variant such as DoRA is not fused")
                return None
            if _drops(wrapper.lora_dropout[name]):
                warn_of_slow_path("an adapter with lora_dropout is not fused in training: set it to 0 for speed")
                return None
            adapters.append(Adapter(down.weight, up.weight, float(wrapper.scaling[name]), first_row))
    return tuple(adapters)


def expert_adapter(wrapper: Any, name: str, transposed: bool) -> Adapter:
    """PEFT keeps the factors of all experts in two matrices, which multiply to the weights as those are stored."""
    a, b, count = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.num_experts
    a, b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
    a_is_on_the_right = getattr(wrapper, "_did_swap_in_out_features", False)
    down, up = (a, b) if a_is_on_the_right != transposed else (b.mT, a.mT)
    return Adapter(down, up, float(wrapper.scaling[name]))
