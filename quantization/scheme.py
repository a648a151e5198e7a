"""What a recipe comes down to."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from te_norms.quantization.spec import Spec
from te_norms.runtime.options import at_trace_time


class Scheme(NamedTuple):
    input: Spec
    weight: Spec
    gradient: Spec
    fast_accumulation: tuple[bool, bool, bool] = (False, False, False)  # forward, input gradient, weight gradient
    delayed: bool = False
    exact: bool = False  # MXFP8 is never folded
    backward_override: str | None = None  # the backward GEMMs run in high precision, on these operands


class DelayedRule(NamedTuple):
    """How an amax history gives the next scales."""

    history_len: int
    margin: float
    forward_format: Any
    backward_format: Any
    pick_amax: str | Callable[[Tensor], Tensor]
    compute_scale: Callable[[Tensor, Tensor, float], Tensor] | None
    reduce_amax: bool


RULES: dict[str, DelayedRule] = {}


@at_trace_time
def rule_key(*fields: Any) -> str:
    """The name under which the rule with these fields crosses into a graph."""
    key = repr(fields)
    RULES.setdefault(key, DelayedRule(*fields))
    return key
