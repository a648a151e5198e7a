"""`convert` and `revert`."""

from typing import Any

from torch import nn

from te_norms.modules.binding import fp8_modules, set_recipe
from te_norms.modules.conversion.families import Family
from te_norms.modules.conversion.fast_path import leave_fast_paths
from te_norms.modules.conversion.fusion import LayerForward
from te_norms.modules.conversion.report import Report
from te_norms.modules.conversion.selection import Skip, exclusions
from te_norms.modules.conversion.survey import entry_for, survey
from te_norms.modules.conversion.swap import Swapped, can_unswap, swap, unswap
from te_norms.quantization.recipes import Recipe, as_recipe


def is_converted(module: nn.Module) -> bool:
    return isinstance(module, Swapped) or isinstance(vars(module).get("forward"), LayerForward)


def _check_revertible(named: list[tuple[str, nn.Module]]) -> None:
    for name, module in named:
        hidden = isinstance(vars(module).get("_old_forward"), LayerForward)  # where accelerate puts it
        if hidden or (isinstance(module, Swapped) and not can_unswap(module)):
            raise RuntimeError(f"cannot revert {name!r}: another library has built on its converted class or forward")


def _undo(module: Any) -> None:
    if isinstance(module, Swapped):
        unswap(module)
    elif is_converted(module):
        del module.forward


def convert(
    model: nn.Module,
    recipe: Recipe | str | None = "current",
    skip: Skip = None,
    *,
    include_head: bool = False,
    amax_reduction_group: Any = None,
) -> Report:
    """Gives `model` FP8 linear layers and fused norms, in place. Its parameters and state-dict keys stay the same.

    A second call replaces the choices of the first.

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

    for _, module in dropped:
        _undo(module)
    for _, module in named:
        change = verdicts[module].change
        if isinstance(change, Family):
            module.forward = LayerForward(module, change)
        elif change is not None and not isinstance(module, Swapped):
            swap(module, change)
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
