"""Reads the active adapters of a PEFT layer, so that the layer that it wraps can run them itself."""

from typing import Any

import torch
from torch import Tensor, nn

from te_norms.adapters.types import Pair, Placement
from te_norms.modules.block.adapter import Adapter
from te_norms.runtime.checks import FLOAT_DTYPES
from te_norms.runtime.internals import FakeTensor, is_unobserved
from te_norms.runtime.notices import warn_of_slow_path

_TABLES = ("lora_A", "lora_B", "lora_dropout")
_PLAIN_TYPES = (Tensor, nn.Parameter, FakeTensor)  # torch.export traces with the last


def _weight_of(factor: Any) -> Tensor | None:
    """If that is all that there is to `factor`. Tables are read directly here, since a step reads thousands."""
    if type(factor) is not nn.Linear or not is_unobserved(factor) or factor._parameters.get("bias") is not None:
        return None
    weight = factor._parameters.get("weight")
    return weight if type(weight) in _PLAIN_TYPES and weight.dtype in FLOAT_DTYPES else None  # type: ignore[union-attr]


def _dropout_rate(dropout: Any) -> float | None:
    if type(dropout) not in (nn.Identity, nn.Dropout) or not is_unobserved(dropout):
        return None
    return float(dropout.p) if type(dropout) is nn.Dropout and dropout.training else 0.0


def _adapter(down: Tensor, up: Tensor, scaling: Any, first_row: int = 0, dropout: float = 0.0) -> Adapter:
    """PEFT makes the scaling a tensor where a compiled graph is to serve any value."""
    if isinstance(scaling, Tensor):
        return Adapter(Pair(down, up * scaling), Placement(1.0, first_row, dropout))
    return Adapter(Pair(down, up), Placement(float(scaling), first_row, dropout))


def active_adapters(wrapper: Any, outputs: int, dtype: torch.dtype, first_row: int = 0) -> tuple[Adapter, ...] | None:
    """For a layer of this `dtype`, with so many `outputs`. `None` if they must run as PEFT's own modules."""
    if wrapper.merged or wrapper.disable_adapters:
        return None if wrapper.merged and wrapper.disable_adapters else ()  # PEFT's forward then unmerges them
    adapters, (downs, ups, dropouts) = [], [wrapper._modules[name]._modules for name in _TABLES]
    for name in wrapper.active_adapters:
        if name in downs:
            down, up, rate = _weight_of(downs[name]), _weight_of(ups[name]), _dropout_rate(dropouts[name])
            if down is None or up is None or rate is None or name in wrapper.lora_variant or up.shape[0] != outputs:
                warn_of_slow_path("an adapter with a bias, hooks, unusual weights or a variant like DoRA is not fused")
                return None
            if dtype == torch.float16 and down.dtype != dtype and not torch.is_autocast_enabled(down.device.type):
                warn_of_slow_path("in fp16 without torch.autocast, an fp32 adapter is not fused, as it could underflow")
                return None
            adapters.append(_adapter(down, up, wrapper.scaling[name], first_row, rate))
    return tuple(adapters)


def expert_adapter(wrapper: Any, name: str, transposed: bool) -> Adapter:
    """PEFT keeps the factors of all experts in two matrices, which multiply to the weights as those are stored."""
    a, b, count = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.num_experts
    a, b = a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1)
    a_is_on_the_right = getattr(wrapper, "_did_swap_in_out_features", False)
    down, up = (a, b) if a_is_on_the_right != transposed else (b.mT, a.mT)
    return _adapter(down, up, wrapper.scaling[name])
