"""`convert` and `revert`."""

import warnings
from collections import Counter
from types import MethodType
from typing import Any

from torch import nn

from te_norms.modules.binding import fp8_modules, set_recipe
from te_norms.modules.conversion.families import Family
from te_norms.modules.conversion.fast_path import leave_fast_paths
from te_norms.modules.conversion.fusion import REPLICATE, LayerForward, layer_forward_of
from te_norms.modules.conversion.leaves import ConvertedLinear
from te_norms.modules.conversion.ownership import HOOKED_FORWARD, drop_leftover_forward, is_swapped_forward
from te_norms.modules.conversion.report import Report
from te_norms.modules.conversion.selection import Skip, exclusions
from te_norms.modules.conversion.survey import Verdict, entry_for, is_linear, survey
from te_norms.modules.conversion.swap import Swapped, can_unswap, swap, unswap
from te_norms.quantization.recipes import Recipe, as_recipe
from te_norms.runtime.slow_paths import SlowPathWarning


def is_converted(module: nn.Module) -> bool:
    return isinstance(module, Swapped) or layer_forward_of(module) is not None


def _check_revertible(named: list[tuple[str, nn.Module]]) -> None:
    for name, module in named:
        if isinstance(module, Swapped) and not can_unswap(module):
            raise RuntimeError(f"cannot revert {name!r}: another library has built on its converted class")


def _undo(module: Any) -> None:
    vars(module).pop(REPLICATE, None)
    if isinstance(module, Swapped):
        drop_leftover_forward(module)
        unswap(module)
    elif isinstance(vars(module).get("forward"), LayerForward):
        del module.forward
    hooked = vars(module).get(HOOKED_FORWARD)
    if isinstance(hooked, LayerForward) or is_swapped_forward(hooked):
        setattr(module, HOOKED_FORWARD, MethodType(type(module).forward, module))


def _make(change: type[Swapped] | Family, module: Any) -> None:
    drop_leftover_forward(module)
    if not isinstance(change, Family):
        if not isinstance(module, Swapped):
            swap(module, change)
    elif (forward := layer_forward_of(module)) is not None:
        forward.read_attention()
    else:
        module.forward = LayerForward(module, change)


def _warn_if_no_gemm(model: nn.Module, verdicts: dict[nn.Module, Verdict], wants_fp8: bool) -> None:
    native = any(not isinstance(module, Swapped) for module in fp8_modules(model))
    if native or any(verdict.change is ConvertedLinear for verdict in verdicts.values()):
        return
    reasons = Counter(verdict.reason for module, verdict in verdicts.items() if is_linear(module))
    if reasons or wants_fp8:  # with neither, the caller can only have wanted the norms
        why = "; ".join(f"{count} left alone ({reason})" for reason, count in reasons.most_common())
        message = f"no linear layer of {type(model).__name__} was converted, so nothing will run in FP8"
        warnings.warn(f"{message}: {why or 'it has none that te_norms knows'}", SlowPathWarning, stacklevel=3)


def convert(
    model: nn.Module,
    recipe: Recipe | str | None = "current",
    skip: Skip = None,
    *,
    include_head: bool = False,
    amax_reduction_group: Any = None,
) -> Report:
    """Gives `model` FP8 linear layers and fused norms, in place. Its parameters and state-dict keys stay the same.

    A second call replaces the choices of the first. It warns if it converts no linear layer.

    Args:
        recipe: bound as by `set_recipe`. With `None` the model runs in high precision, except under `autocast`.
        skip: modules to leave alone, with all that they contain: glob patterns for the end of a dotted name, such as
            `"down_proj"` or `"layers.0"`, and functions of `(name, module)`.
        include_head: converts the output head too.
    """
    fp8_modules(model)  # checks its type
    recipe = None if recipe is None else as_recipe(recipe)
    verdicts = survey(model, exclusions(model, skip, include_head))
    named = [(name, module) for name, module in model.named_modules() if module in verdicts]
    dropped = [(name, module) for name, module in named if verdicts[module].change is None and is_converted(module)]
    _check_revertible(dropped)
    _warn_if_no_gemm(model, verdicts, recipe is not None)

    for _, module in dropped:
        _undo(module)
    for _, module in named:
        if (change := verdicts[module].change) is not None:
            _make(change, module)
    leave_fast_paths(model)
    has_gemms = bool(fp8_modules(model))
    set_recipe(model, recipe if has_gemms else None, amax_reduction_group=amax_reduction_group)
    label = "none" if recipe is None else type(recipe).__name__ + ("" if has_gemms else ", which no layer can use")
    return Report(label, tuple(entry_for(name, module, verdicts[module]) for name, module in named))


def revert(model: nn.Module) -> None:
    """Undoes `convert`, in place; the parameters keep their present values. It also unbinds the model's recipe."""
    fp8_modules(model)  # checks its type
    named = list(model.named_modules())
    _check_revertible(named)
    if any(is_converted(module) for _, module in named):
        set_recipe(model, None)
    for _, module in named:
        _undo(module)
