"""Delayed scaling in a compiled graph: ops that read and update the state in place, as `raise_amax` raises it.

They declare an ordered effect and no mutation. A declared mutation would raise the version of a tensor that an
earlier forward has saved, and so forbid a second forward before the first one's backward.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_norms.quantization.cohort import Purpose, begin_call, whole_process
from te_norms.quantization.delayed import ScalingState, state_with
from te_norms.quantization.delayed_update import update_all
from te_norms.quantization.recall import in_backward, may_see_backward
from te_norms.quantization.scheme import RULES
from te_norms.runtime.internals import process_group_named
from te_norms.runtime.ops import effect


def group_key(group: Any) -> str:
    """The name under which a process group crosses into a graph."""
    return "" if group is None else group.group_name


def _group(key: Any) -> Any:
    return process_group_named(key) if key else None


def _snapshot_like(scale: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(scale)


@effect("(Tensor scale, str rule, str group, bool[] purpose) -> Tensor", _snapshot_like)
def read_scales(scale: Tensor, rule: str, group: str, purpose: Sequence[bool]) -> Tensor:
    """A copy, so that a graph's backward sees the scales of its forward."""
    checked = begin_call(state_with(scale), RULES[rule], _group(group), scale.device, Purpose._make(purpose))
    return scale.neg() if checked else scale.clone()


@effect("(Tensor[] scales, str rule, str group, bool grad_enabled) -> ()")
def start_step(scales: list[Tensor], rule: str, group: str, grad_enabled: bool) -> None:
    """For the model that `scales` belong to, or with none for the whole process.

    It decides as it runs, so that a forward and its recompute share one graph.
    """
    if (grad_enabled or may_see_backward()) and not in_backward():
        cohort = state_with(scales[0]).bound_cohort if scales else whole_process(_group(group), RULES[rule].reduce_amax)
        cohort.start_step(RULES[rule], _group(group), in_graph=True)


@effect("(Tensor[] scales) -> ()")
def update_now(scales: list[Tensor]) -> None:
    update_all([state_with(scale) for scale in scales], in_graph=True)


def scales_of(states: Sequence[ScalingState]) -> list[Tensor]:
    return [state.scale for state in states if state.allocated]
