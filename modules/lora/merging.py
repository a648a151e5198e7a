"""Merges adapters into weights that are stored in FP8. PEFT's own code runs, on copies in high precision."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from te_norms.quantization.weight import FP8Weight
from te_norms.quantization.weight_codes import checksum

_UNMERGED = "_unmerged_weights"


@contextlib.contextmanager
def _decoded(base: Any, names: Sequence[str]) -> Iterator[dict[str, tuple[FP8Weight, Tensor]]]:
    """Gives each stored weight, with the copy that stands in for it meanwhile."""
    weights = {name: weight for name in names if isinstance(weight := getattr(base, name), FP8Weight)}
    pairs = {name: (weight, nn.Parameter(weight.dequantize(torch.float32), False)) for name, weight in weights.items()}
    try:
        for name, (_, values) in pairs.items():
            setattr(base, name, values)
        yield pairs  # type: ignore[misc]
    finally:
        for name, weight in weights.items():
            setattr(base, name, weight)
    for name in names:  # PEFT writes through `data`, which a cache of FP8 weights cannot see
        if not (weight := getattr(base, name)).is_inference():
            torch.autograd.graph.increment_version(weight)


def _before_merges(wrapper: Any, name: str, weight: FP8Weight) -> Tensor | None:
    """`None` if the weight was stored only after a merge, or has been changed since, as by a load."""
    before, merged = vars(wrapper).get(_UNMERGED, {}).get(name, (None, None))
    return before if merged == checksum(weight.codes) else None


@contextlib.contextmanager
def merging(wrapper: Any, names: Sequence[str]) -> Iterator[None]:
    """Rounding cannot be undone, so the wrapper keeps the codes for `unmerging`."""
    merged_before = len(wrapper.merged_adapters)
    with _decoded(wrapper.get_base_layer(), names) as pairs:
        yield
    if len(wrapper.merged_adapters) == merged_before:
        return
    for name, (_, values) in pairs.items():
        if not values.isfinite().all():
            del wrapper.merged_adapters[merged_before:]
            raise ValueError(f"merging the adapter would give {name!r} values that are not finite")
    with torch.no_grad():
        for name, (weight, values) in pairs.items():
            before = _before_merges(wrapper, name, weight) if merged_before else copy.deepcopy(weight.detach())
            weight.copy_(weight.plus(values - weight.dequantize(torch.float32)))
            vars(wrapper).setdefault(_UNMERGED, {})[name] = before, checksum(weight.codes)


@contextlib.contextmanager
def unmerging(wrapper: Any, names: Sequence[str]) -> Iterator[None]:
    """A weight without its earlier codes gets the difference."""
    was_merged = wrapper.merged
    with _decoded(wrapper.get_base_layer(), names) as pairs:
        yield
    with torch.no_grad():
        for name, (weight, values) in pairs.items() if was_merged else ():
            before = _before_merges(wrapper, name, weight)
            weight.copy_(weight.plus(values - weight.dequantize(torch.float32)) if before is None else before)
    vars(wrapper).pop(_UNMERGED, None)
