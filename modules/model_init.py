"""`quantized_model_init`: new modules store their weights in FP8."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from te_norms.gemm.stage import operand_specs
from te_norms.quantization.formats import E4M3
from te_norms.quantization.recipes import Recipe, as_recipe
from te_norms.quantization.spec import Spec
from te_norms.quantization.weight import FP8Weight
from te_norms.quantization.weight_codes import blank
from te_norms.runtime.device import capabilities, default_device


class _Choice(NamedTuple):
    recipe: Recipe
    keeps_initial_value: bool


_CHOICE: contextvars.ContextVar[_Choice | None] = contextvars.ContextVar("quantized_model_init", default=None)


@contextlib.contextmanager
def quantized_model_init(
    enabled: bool = True, recipe: Recipe | str | None = None, preserve_high_precision_init_val: bool = False
) -> Iterator[None]:
    """The te_norms modules that are built inside it keep their GEMMs' weights in FP8 alone.

    Such a weight gets its gradient in high precision, and `copy_` casts into it, for an optimizer with master weights.

    Args:
        recipe: the one that they will run under, which decides the scales; by default one for each weight.
        preserve_high_precision_init_val: keeps each weight's initial values on the CPU, behind its
            `get_high_precision_init_val()` and `clear_high_precision_init_val()`.
    """
    recipe = as_recipe("current" if recipe is None else recipe, runs=enabled)
    token = _CHOICE.set(_Choice(recipe, preserve_high_precision_init_val) if enabled else None)
    try:
        yield
    finally:
        _CHOICE.reset(token)


fp8_model_init = quantized_model_init  # Transformer Engine's older name


def stored_spec(recipe: Recipe, device: torch.device) -> Spec:
    """How to store a weight for the GEMMs of `device`, in the format that checkpoints have."""
    spec = operand_specs(recipe._scheme, capabilities(default_device() if device.type == "meta" else device))[1]
    return spec._replace(dtype=E4M3, swizzled=False)


class InitialValue:
    def __init__(self) -> None:
        self.values: Tensor | None = None

    def get(self) -> Tensor | None:
        return self.values

    def clear(self) -> None:
        self.values = None


def empty_weight(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.nn.Parameter:
    if (choice := _CHOICE.get()) is None:
        return torch.nn.Parameter(torch.empty(shape, dtype=dtype, device=device))
    device = torch.empty(0, device=device).device
    spec = stored_spec(choice.recipe, device)
    weight = torch.nn.Parameter(FP8Weight(*blank(spec, shape, device), spec, dtype))
    if choice.keeps_initial_value:  # callers tell by `hasattr`
        kept = InitialValue()
        vars(weight).update(get_high_precision_init_val=kept.get, clear_high_precision_init_val=kept.clear)
    return weight


def note_initial_value(weight: Tensor, values: Tensor) -> None:
    if (getter := getattr(weight, "get_high_precision_init_val", None)) is not None and not values.is_meta:
        getter.__self__.values = values.cpu()
