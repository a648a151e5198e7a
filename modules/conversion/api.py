"""`convert` and `revert`."""

import warnings
from collections import Counter
from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch import nn

from te_norms.modules.base import FP8Module
from te_norms.modules.binding import fp8_modules, set_recipe
from te_norms.modules.conversion import head
from te_norms.modules.conversion.adapted import adapt
from te_norms.modules.conversion.bound import REPLICATE
from te_norms.modules.conversion.converted_experts import ConvertedExperts
from te_norms.modules.conversion.experts_probe import has_experts_interface
from te_norms.modules.conversion.fast_path import leave_fast_paths
from te_norms.modules.conversion.fusion import ConvertedMLP, LayerForward, joined_linears, layer_forward_of
from te_norms.modules.conversion.leaves import ConvertedLinear, ConvertedNorm
from te_norms.modules.conversion.ownership import HOOKED_FORWARD, drop_leftover_forward, is_swapped_forward
from te_norms.modules.conversion.report import FUSED, LEFT, SWAPPED, Entry, Report
from te_norms.modules.conversion.selection import SKIPPED, Skip, exclusions
from te_norms.modules.conversion.structure import is_linear
from te_norms.modules.conversion.survey import WITH_GEMMS, Verdict, Verdicts, survey
from te_norms.modules.conversion.swap import Swapped, can_unswap, original_class, swap, unswap
from te_norms.modules.conversion.work import Weight, fp8_share, weights_of
from te_norms.quantization.autocast import EVALUATIONS
from te_norms.quantization.recipes import Recipe, as_recipe
from te_norms.runtime.checks import check_choice
from te_norms.runtime.slow_paths import SlowPathWarning


def is_converted(module: nn.Module) -> bool:
    return isinstance(module, Swapped) or layer_forward_of(module) is not None or head.has_causal_loss(module)


def _is_fused(module: nn.Module) -> bool:
    """Whether an earlier verdict changed it."""
    mixins = ConvertedLinear, ConvertedNorm, ConvertedMLP, ConvertedExperts
    return isinstance(module, mixins) or layer_forward_of(module) is not None


def _check_revertible(named: list[tuple[str, nn.Module]]) -> None:
    for name, module in named:
        if isinstance(module, Swapped) and not can_unswap(module):
            raise RuntimeError(f"cannot revert {name!r}: another library has built on its converted class")


def _undo(module: Any) -> None:
    head.restore_loss(module)
    vars(module).pop(REPLICATE, None)
    if isinstance(module, Swapped):
        drop_leftover_forward(module)
        unswap(module)
    elif isinstance(vars(module).get("forward"), LayerForward):
        del module.forward
    hooked = vars(module).get(HOOKED_FORWARD)
    if isinstance(hooked, LayerForward) or is_swapped_forward(hooked):
        setattr(module, HOOKED_FORWARD, MethodType(type(module).forward, module))


def _make(verdict: Verdict, module: Any) -> None:
    assert verdict.change is not None
    drop_leftover_forward(module)
    if verdict.change is not LayerForward:
        if not isinstance(module, Swapped):
            swap(module, verdict.change, verdict.plan)
        elif verdict.plan is not None:
            module._adopt(verdict.plan)
    elif (forward := layer_forward_of(module)) is not None:
        forward.plan, forward.as_blocks = verdict.plan, True
    else:
        module.forward = LayerForward(module, verdict.plan)


def _share_scales(model: nn.Module) -> None:
    """Layers that a block joins have one delayed scale, even when they run apart, so that none goes stale."""
    for module in model.modules():
        if isinstance(module, ConvertedLinear):
            vars(module).pop("_scale_owner", None)
    for module in model.modules():
        for first, *others in joined_linears(module):
            if all(isinstance(linear, ConvertedLinear) for linear in (first, *others)):
                for other in others:
                    other._scale_owner = (first,)


def _loss_verdicts(model: nn.Module, excluded: dict[nn.Module, str], fuse_head: bool) -> Verdicts:
    verdicts = {}
    for module in filter(head.is_language_model, model.modules()):
        if obstacle := SKIPPED if excluded.get(module) == SKIPPED else head.loss_obstacle(module):
            verdicts[module] = Verdict(LEFT, obstacle)
        elif fuse_head and (obstacle := head.head_obstacle(module)) is None:
            verdicts[module] = Verdict(FUSED, "head + loss in training, which gives no logits")
        else:
            verdicts[module] = Verdict(SWAPPED, "no fp32 copy of the logits" + (f"; {obstacle}" if obstacle else ""))
    if fuse_head and not any(verdict.action == FUSED for verdict in verdicts.values()):
        why = "; ".join(verdict.reason for verdict in verdicts.values()) or "it is no language model of transformers"
        warnings.warn(f"the head of {type(model).__name__} is not fused: {why}", SlowPathWarning, stacklevel=3)
    return verdicts


def _entries(
    model: nn.Module, verdicts: Verdicts, losses: Verdicts, weights: list[Weight], excluded: dict[nn.Module, str]
) -> Iterator[Entry]:
    unlisted: dict[nn.Module, list[Weight]] = {}
    for weight in weights:
        owner = weight.module
        speaks_for_weights = is_linear(owner) or isinstance(owner, FP8Module) or has_experts_interface(owner)
        if not (owner in verdicts and speaks_for_weights):
            unlisted.setdefault(owner, []).append(weight)
    for name, module in model.named_modules():
        kind, prefix = original_class(module).__name__, f"{name}." if name else ""
        if verdict := verdicts.get(module):
            yield Entry(name, kind, verdict.action, verdict.reason, verdict.too_small)
        for weight in unlisted.get(module, ()):
            reason = "experts outside transformers' interface" if weight.is_expert else "it is in no linear layer"
            yield Entry(prefix + weight.name, kind, LEFT, excluded.get(module, reason))
        if verdict := losses.get(module):
            yield Entry(f"{prefix}loss_function", kind, verdict.action, verdict.reason)


def _warn_if_no_gemm(model: nn.Module, verdicts: Verdicts, wants_fp8: bool) -> None:
    native = any(not isinstance(module, Swapped) for module in fp8_modules(model))
    if native or any(verdict.change in WITH_GEMMS for verdict in verdicts.values()):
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
    fuse_head: bool = False,
    skip_small: bool = False,
    amax_reduction_group: Any = None,
    evaluation: str = "fp8",
) -> Report:
    """Gives `model` FP8 linear layers and experts, and fused norms, in place. Its parameters and keys stay the same.

    A second call replaces the choices of the first. It warns if it converts no linear layer.

    Args:
        recipe: bound as by `set_recipe`. With `None` the model runs in high precision, except under `autocast`.
        skip: modules to leave alone, with all that they contain: glob patterns for the end of a dotted name, such as
            `"down_proj"` or `"layers.0"`, and functions of `(name, module)`.
        include_head: converts the output head too.
        fuse_head: in training, a causal language model that is given labels computes its loss without ever holding
            all the logits, and returns none.
        skip_small: leaves alone the linear layers and experts that are too small to gain from FP8, and all of a module
            that has no larger one. Projections that share a cast count as one wide layer, and experts are judged by one
            expert's two matrices together.
        amax_reduction_group: the ranks that share delayed scales; by default all.
        evaluation: as for `set_recipe`.

    The head is what `get_output_embeddings()` returns, a linear layer tied to an embedding, a module named `lm_head` or
    `embed_out`, or a direct child named `head`, `output`, `classifier`, `score` or `qa_outputs`.
    """
    fp8_modules(model)  # checks its type
    recipe = None if recipe is None else as_recipe(recipe)
    for name, value in (("fuse_head", fuse_head), ("skip_small", skip_small)):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {value!r}")
    check_choice("evaluation", evaluation, EVALUATIONS)
    excluded = exclusions(model, skip, include_head)
    verdicts = survey(model, excluded, skip_small)
    changed = {module: verdict for module, verdict in verdicts.items() if verdict.change is not None}
    named = [(name, module) for name, module in model.named_modules() if module not in changed]
    dropped = [(name, module) for name, module in named if _is_fused(module)]
    _check_revertible(dropped)
    _warn_if_no_gemm(model, verdicts, recipe is not None)
    losses = _loss_verdicts(model, excluded, fuse_head)

    for _, module in dropped:
        _undo(module)
    for module, verdict in changed.items():
        _make(verdict, module)
    for module, verdict in losses.items():
        if verdict.action == LEFT:
            head.restore_loss(module)
        else:
            head.set_loss(module, verdict.action == FUSED)
    for module in model.modules():
        adapt(module)
    _share_scales(model)
    leave_fast_paths(model)
    has_gemms = bool(fp8_modules(model))
    set_recipe(model, recipe if has_gemms else None, amax_reduction_group=amax_reduction_group, evaluation=evaluation)
    label = "none" if recipe is None else type(recipe).__name__ + ("" if has_gemms else ", which no layer can use")
    weights = list(weights_of(model))
    share = 0.0 if recipe is None else fp8_share(weights)
    return Report(label, tuple(_entries(model, verdicts, losses, weights, excluded)), share)


def revert(model: nn.Module) -> None:
    """Undoes `convert` in place, and unbinds the recipe. The parameters keep their values, in high precision."""
    fp8_modules(model)  # checks its type
    named = list(model.named_modules())
    _check_revertible(named)
    if any(is_converted(module) for _, module in named):
        set_recipe(model, None)
    for _, module in named:
        _undo(module)
