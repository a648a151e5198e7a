"""Decides what becomes of each module of a model, and changes nothing."""

from typing import Any, NamedTuple

from torch import nn

from te_norms.modules.base import FP8Module
from te_norms.modules.conversion.contract import layer_plan, may_be_layer, mlp_plan
from te_norms.modules.conversion.converted_experts import ConvertedExperts
from te_norms.modules.conversion.experts_probe import experts_plan, has_experts_interface
from te_norms.modules.conversion.fallback import is_ordinary_weight, value_at
from te_norms.modules.conversion.families import LINEARS, Path, qualified_name
from te_norms.modules.conversion.fusion import ConvertedMLP, LayerForward, layer_forward_of
from te_norms.modules.conversion.leaves import ConvertedLinear, ConvertedNorm
from te_norms.modules.conversion.norm_probe import norm_style, takes_one_input
from te_norms.modules.conversion.ownership import forward_owner
from te_norms.modules.conversion.plans import Branch, LayerPlan
from te_norms.modules.conversion.report import CAST, FUSED, LEFT, SWAPPED
from te_norms.modules.conversion.stand_ins import Probes
from te_norms.modules.conversion.structure import base_layer, is_linear
from te_norms.modules.conversion.swap import Swapped, described_class, original_class, unsharded_class
from te_norms.runtime.checks import FLOAT_DTYPES
from te_norms.runtime.dtensor import is_dtensor

# For each token, FP8 saves a time in proportion to in * out, and its casts cost one in proportion to in + out.
# An H100's GEMM rates and bandwidth put the balance near this value of in * out / (in + out).
_BREAK_EVEN = 600
WITH_GEMMS = (ConvertedLinear, ConvertedExperts)


class Verdict(NamedTuple):
    action: str
    reason: str
    change: type | None = None  # a `Swapped` mixin, or `LayerForward`
    plan: Any = None  # what a probe learnt
    too_small: bool = False


Verdicts = dict[nn.Module, Verdict]


def _is_small(shapes: list[tuple[Any, Any]]) -> bool:
    return bool(sum(rows * cols - _BREAK_EVEN * (rows + cols) for rows, cols in shapes) < 0)


def _obstacle(module: nn.Module) -> str | None:
    """Why a module that was recognised cannot be swapped."""
    if owner := forward_owner(module):
        return f"{owner} owns its forward"
    if unsharded_class(module) is not original_class(module):
        return "FSDP has sharded it on its own; convert first"
    if not has_experts_interface(module) and not takes_one_input(module):
        return "its forward takes more than one input"
    for parameter in module.parameters(recurse=False):
        if parameter.dtype not in FLOAT_DTYPES:
            return f"its parameters are {parameter.dtype}"
        if parameter.numel() == 0:
            return "its parameters are empty"
    return None


def _swap_verdict(module: nn.Module, probes: Probes) -> Verdict | None:
    if qualified_name(described_class(module)) in LINEARS:
        return Verdict(CAST, "casts its own input", ConvertedLinear)
    if style := norm_style(module, probes):
        return Verdict(SWAPPED, "one kernel, high-precision output", ConvertedNorm, style)
    if (mlp := mlp_plan(module, probes)) is None:
        return None
    if mlp.function is None:
        return Verdict(LEFT, f"{getattr(mlp.activation_class, '__name__', '')} has no fused form")
    return Verdict(FUSED, "activation in one kernel", ConvertedMLP, mlp)


def _experts_verdict(experts: nn.Module, probes: Probes) -> Verdict:
    if obstacle := _obstacle(experts):
        return Verdict(LEFT, obstacle)
    for parameter in experts.parameters(recurse=False):
        if not is_dtensor(parameter):
            if not is_ordinary_weight(parameter):
                return Verdict(LEFT, f"its parameters are of the class {type(parameter).__name__}")
        elif not getattr(experts, "_is_fsdp_managed_module", False):  # FSDP gives the forward whole tensors
            return Verdict(LEFT, "its parameters are split over ranks")
    if isinstance(plan := experts_plan(experts, probes), str):
        return Verdict(LEFT, plan)
    small = _is_small([getattr(experts, name).shape[1:] for name, _ in plan.layers])
    return Verdict(FUSED, "gather + cast, both GEMMs of all experts, weighted sum", ConvertedExperts, plan, small)


def _layer_verdict(layer: nn.Module, probes: Probes) -> Verdict:
    if layer_forward_of(layer) is None and (owner := forward_owner(layer)):
        return Verdict(LEFT, f"{owner} owns its forward")
    if plan := layer_plan(layer, probes):
        joins = "" if plan.attention.inside is None else "; q, k, v and RoPE in one block"
        return Verdict(FUSED, f"attention and an MLP on a residual stream{joins}", LayerForward, plan)
    return Verdict(LEFT, "its forward is not one that te_norms can fuse")


def _own_verdict(module: nn.Module, probes: Probes) -> Verdict | None:
    """The verdict on `module` by itself; `None` for one that is of no concern."""
    if isinstance(module, FP8Module) and not isinstance(module, Swapped):
        return Verdict(LEFT, "already a te_norms module; it takes the recipe")
    home, name = unsharded_class(module).__module__.partition(".")[0], unsharded_class(module).__name__
    if home == "te_norms":
        return None
    if has_experts_interface(module):
        return _experts_verdict(module, probes)
    if verdict := _swap_verdict(module, probes):
        return Verdict(LEFT, obstacle) if (obstacle := _obstacle(module)) else verdict
    if is_linear(module):
        return Verdict(LEFT, f"{home} defines its class, and it may compute something else")
    if "RMSNorm" in name or "LayerNorm" in name:
        owner = forward_owner(module)
        return Verdict(LEFT, f"{owner} owns its forward" if owner else "it computes or rounds as no te_norms norm does")
    if home != "torch" and may_be_layer(module):
        return _layer_verdict(module, probes)
    return None


def _linears(verdicts: Verdicts, parent: nn.Module, paths: tuple[Path, ...]) -> dict[str, nn.Module]:
    """Those at `paths` that will be converted."""
    found = {".".join(path): base_layer(value_at(parent, path)) for path in paths}
    return {name: linear for name, linear in found.items() if linear in verdicts and verdicts[linear].change}


def _readers(verdicts: Verdicts, layer: nn.Module, branch: Branch) -> dict[str, nn.Module]:
    return _linears(verdicts, value_at(layer, branch.body or ()), branch.readers.paths)


def _note(verdicts: Verdicts, module: nn.Module, reason: str) -> None:
    verdicts[module] = verdicts[module]._replace(action=FUSED, reason=reason)


def _note_readers(verdicts: Verdicts, linears: dict[str, nn.Module], what: str) -> None:
    for linear in linears.values():
        _note(verdicts, linear, f"its input comes from {what}")


def _note_branch(verdicts: Verdicts, layer: nn.Module, branch: Branch, adds: bool) -> None:
    body, linears = value_at(layer, branch.body or ()), _readers(verdicts, layer, branch)
    if branch.mlp is not None:
        _note_readers(verdicts, _linears(verdicts, layer, (branch.mlp.output,)), "activation + cast")
    elif owner := forward_owner(body):
        verdicts.setdefault(body, Verdict(LEFT, f"{owner} owns its forward, so it reads high precision"))
        linears = {}
    if branch.norm is None:
        if branch.readers.exclusive and 1 < len(linears) == len(branch.readers.paths):
            _note_readers(verdicts, linears, "a shared cast")
    elif (norm := value_at(layer, branch.norm)) in verdicts and verdicts[norm].change is ConvertedNorm:
        what = "add + " * adds + "norm" + " + cast" * bool(linears)
        if linears or adds:
            _note(verdicts, norm, f"{what} for {', '.join(linears)}" if linears else what)
        _note_readers(verdicts, linears, what)


def _note_fusions(verdicts: Verdicts) -> None:
    for module, (_, _, change, plan, _) in list(verdicts.items()):
        if change is ConvertedMLP and (linears := _linears(verdicts, module, (plan.output,))):
            _note(verdicts, module, f"activation + cast for {', '.join(linears)}")
            _note_readers(verdicts, linears, "activation + cast")
        elif change is LayerForward:
            _note_branch(verdicts, module, plan.mlp, plan.parallel is None)
            _note_branch(verdicts, module, plan.attention, False)


def _mark_small(verdicts: Verdicts) -> None:
    """Linear layers that share a cast count as one wide layer."""
    groups = {module: [module] for module, verdict in verdicts.items() if verdict.change is ConvertedLinear}
    for layer, verdict in verdicts.items():
        if isinstance(verdict.plan, LayerPlan):
            for branch in (verdict.plan.attention, verdict.plan.mlp):
                group = list(_readers(verdicts, layer, branch).values())
                groups |= dict.fromkeys(group, group)
    for module, group in groups.items():
        shapes = [linear.weight.shape[:: -1 if _is_transposed(linear) else 1] for linear in group]  # type: ignore[index]
        rows, cols = sum(shape[0] for shape in shapes), shapes[0][1]
        verdicts[module] = verdicts[module]._replace(too_small=_is_small([(rows, cols)]))


def _is_transposed(linear: nn.Module) -> bool:
    return LINEARS[qualified_name(described_class(linear))]


def _leave_small(model: nn.Module, verdicts: Verdicts) -> None:
    """Where every linear layer is small the host bounds the step, so the norms and activations there would lose too."""
    left = set()
    for module in model.modules():
        inside = [verdicts[part] for part in module.modules() if part in verdicts]
        sizes = [verdict.too_small for verdict in inside if verdict.change in WITH_GEMMS]
        if sizes and all(sizes):
            left |= {part for part in module.modules() if part in verdicts and verdicts[part].change}
    verdicts |= dict.fromkeys(left, Verdict(LEFT, "too small to gain from FP8"))


def survey(model: nn.Module, excluded: dict[nn.Module, str], skip_small: bool) -> Verdicts:
    verdicts, probes = {}, Probes()
    for module in model.modules():
        if verdict := _own_verdict(module, probes):
            verdicts[module] = Verdict(LEFT, excluded[module]) if verdict.change and module in excluded else verdict
    _mark_small(verdicts)
    if skip_small:
        _leave_small(model, verdicts)
    _note_fusions(verdicts)
    return verdicts
