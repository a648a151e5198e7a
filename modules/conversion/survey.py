"""Decides what becomes of each module of a model, and changes nothing."""

import inspect
from typing import NamedTuple

from torch import nn

from te_norms.modules.base import FP8Module
from te_norms.modules.conversion.contract import contract_of
from te_norms.modules.conversion.families import (
    ACTIVATION_CLASSES,
    LAYERS,
    LINEARS,
    MLPS,
    NORMS,
    Family,
    qualified_name,
)
from te_norms.modules.conversion.fusion import ConvertedMLP, base_layer, layer_forward_of, stock_attention_class
from te_norms.modules.conversion.leaves import ConvertedLinear, ConvertedNorm
from te_norms.modules.conversion.ownership import forward_owner, has_leftover_forward
from te_norms.modules.conversion.report import CAST, FUSED, LEFT, SWAPPED, Entry
from te_norms.modules.conversion.swap import Swapped, original_class
from te_norms.runtime.checks import FLOAT_DTYPES

# For each token, FP8 saves a time in proportion to in * out, and its casts cost one in proportion to in + out.
# An H100's GEMM rates and bandwidth put the balance near this value of in * out / (in + out).
_BREAK_EVEN = 600


class Verdict(NamedTuple):
    action: str
    reason: str
    change: type[Swapped] | Family | None = None


def _class_name(module: nn.Module) -> str:
    """The name to look up. FSDP puts a subclass with no forward of its own in front of a layer that it shards."""
    cls = original_class(module)
    return qualified_name(cls.__bases__[-1] if cls.__name__.startswith("FSDP") and len(cls.__bases__) == 2 else cls)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or _class_name(module) in LINEARS


def _obstacle(module: nn.Module) -> str | None:
    """Why a module of a known class cannot be swapped."""
    if owner := forward_owner(module):
        return f"{owner} owns its forward"
    if _class_name(module) != qualified_name(original_class(module)):
        return "FSDP has sharded it on its own; convert first"
    for parameter in module.parameters(recurse=False):
        if parameter.dtype not in FLOAT_DTYPES:
            return f"its parameters are {parameter.dtype}"
        if parameter.numel() == 0:
            return "its parameters are empty"
    return None


def _differs(mlp: nn.Module, children: set[str]) -> bool:
    """Whether `mlp` has other children, or its forward uses other names, than its family's description."""
    names = set(inspect.unwrap(original_class(mlp).forward).__code__.co_names)
    return set(mlp._modules) != children or names != children


def _mlp_verdict(mlp: nn.Module, family: Family) -> Verdict:
    if obstacle := _obstacle(mlp):
        return Verdict(LEFT, obstacle)
    if _differs(mlp, family.mlp_children()):
        return Verdict(LEFT, f"it is not built like the {family.mlp_class} that te_norms knows")
    activation = getattr(mlp, family.activation)
    if qualified_name(type(activation)) not in ACTIVATION_CLASSES:
        return Verdict(LEFT, f"{type(activation).__name__} has no fused form")
    return Verdict(FUSED, "activation in one kernel", ConvertedMLP)


def _layer_verdict(layer: nn.Module, family: Family) -> Verdict:
    if layer_forward_of(layer) is None:
        replaced = "forward" in vars(layer) and not has_leftover_forward(layer)
        if replaced or inspect.unwrap(type(layer).forward).__module__ != family.module:
            return Verdict(LEFT, f"{forward_owner(layer)} owns its forward")
    if set(layer._modules) != family.layer_children() or contract_of(type(layer), family) is None:
        return Verdict(LEFT, f"it is not built like the {family.layer_class} that te_norms knows")
    return Verdict(FUSED, "the residual stream passes through its norms", family)


def _own_verdict(module: nn.Module) -> Verdict | None:
    """The verdict on `module` by itself; `None` for one that is of no concern."""
    name = _class_name(module)
    if name in LAYERS:
        return _layer_verdict(module, LAYERS[name])
    if name in MLPS:
        return _mlp_verdict(module, MLPS[name])
    if name in LINEARS or name in NORMS:
        if obstacle := _obstacle(module):
            return Verdict(LEFT, obstacle)
        if name in LINEARS:
            return Verdict(CAST, "casts its own input", ConvertedLinear)
        return Verdict(SWAPPED, "one kernel, high-precision output", ConvertedNorm)
    if isinstance(module, FP8Module):
        return Verdict(LEFT, "already a te_norms module; it takes the recipe")
    if is_linear(module) or "RMSNorm" in type(module).__name__ or "LayerNorm" in type(module).__name__:
        return Verdict(LEFT, f"{name.partition('.')[0]} defines its class, and it may compute something else")
    return None


def _note_fusion(
    verdicts: dict[nn.Module, Verdict], producer: nn.Module, what: str, parent: nn.Module, names: tuple[str, ...]
) -> None:
    linears = {name: base_layer(getattr(parent, name)) for name in names}
    linears = {name: linear for name, linear in linears.items() if linear in verdicts and verdicts[linear].change}
    if linears and producer in verdicts and verdicts[producer].change:
        verdicts[producer] = verdicts[producer]._replace(action=FUSED, reason=f"{what} for {', '.join(linears)}")
        for linear in linears.values():
            verdicts[linear] = verdicts[linear]._replace(action=FUSED, reason=f"its input comes from {what}")


def _note_fusions(verdicts: dict[nn.Module, Verdict]) -> None:
    for module, (_, _, change) in list(verdicts.items()):
        if change is ConvertedMLP:
            _note_fusion(verdicts, module, "activation + cast", module, (MLPS[_class_name(module)].mlp_output,))
        elif isinstance(change, Family):
            attention, mlp = getattr(module, change.attention), module.get_submodule("mlp")
            if stock_attention_class(module, change):
                norm = getattr(module, change.attention_norm)
                _note_fusion(verdicts, norm, "norm + cast", attention, change.attention_inputs)
            else:
                owner = forward_owner(attention) or type(attention).__module__.partition(".")[0]
                verdicts[attention] = Verdict(LEFT, f"{owner} owns its forward, so it reads high precision")
            if mlp in verdicts and verdicts[mlp].change:
                adds = not (change.parallel_flag and getattr(module, change.parallel_flag))
                what = "add + norm + cast" if adds else "norm + cast"
                _note_fusion(verdicts, getattr(module, change.mlp_norm), what, mlp, change.mlp_inputs)


def survey(model: nn.Module, excluded: dict[nn.Module, str]) -> dict[nn.Module, Verdict]:
    verdicts = {}
    for module in model.modules():
        if verdict := _own_verdict(module):
            verdicts[module] = Verdict(LEFT, excluded[module]) if verdict.change and module in excluded else verdict
    _note_fusions(verdicts)
    return verdicts


def entry_for(name: str, module: nn.Module, verdict: Verdict) -> Entry:
    too_small = False
    if verdict.change is ConvertedLinear:
        rows, cols = module.weight.shape  # type: ignore[misc]
        too_small = rows * cols < _BREAK_EVEN * (rows + cols)
    return Entry(name, original_class(module).__name__, verdict.action, verdict.reason, too_small)
