"""Finds the routers and the experts of a mixture. There is no common form to probe, so it goes by shapes and names."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from te_norms.modules.conversion.structure import base_layer, is_linear

_ROUTER_NAME = re.compile(r"router|^gat(e|ing)$|_gate$|^wg$|^coefficient$")
_ROUTER_CLASS = re.compile(r"Router$|Gating$|Mo[eE]Gate$")
_TOP_K = ("top_k", "topk", "num_experts_per_tok", "num_experts_per_token", "moe_top_k", "moe_topk", "moe_k", "k")


def _count(module: nn.Module) -> int | None:
    """How many experts `module` would hold: as a list, or stacked in its weights."""
    if isinstance(module, (nn.ModuleList, nn.ModuleDict)):
        return len(module) if len(module) > 1 else None
    if "Conv" not in type(module).__name__:
        for parameter in module.parameters(recurse=False):
            if parameter.dim() == 3 and min(parameter.shape) > 1:
                return parameter.shape[0]
    count = getattr(module, "num_experts", None)
    return count if isinstance(count, int) and type(module).__name__.endswith("Experts") else None


def _mixtures(model: nn.Module) -> Iterator[tuple[nn.Module, list[nn.Module], dict[nn.Module, int]]]:
    """Each block that has experts, with its routers and with the count in each holder of experts."""
    for block in model.modules():
        children = dict(block.named_children())
        counts = {child: count for child in (block, *children.values()) if (count := _count(base_layer(child)))}
        if isinstance(block, (nn.ModuleList, nn.ModuleDict)):
            counts.pop(block, None)
        if not counts and not any("expert" in name for name in children):
            continue
        routers = [
            child
            for name, child in children.items()
            if _ROUTER_NAME.search(name)
            or _ROUTER_CLASS.search(type(child).__name__)
            or getattr(base_layer(child), "out_features", None) in counts.values()
        ]
        # A stack of layers beside a classifier of as many classes is no mixture.
        named = any(_ROUTER_NAME.search(name) or "expert" in name for name in children)
        if routers and (named or not any(_has_norm(holder) for holder in counts)):
            yield block, routers, {holder: count for holder, count in counts.items() if holder not in routers}


def _has_norm(module: nn.Module) -> bool:
    return any("Norm" in type(part).__name__ for part in module.modules())


def routers(model: nn.Module) -> list[nn.Module]:
    """With the gates of shared experts. A rounding error in a router sends a token to other experts."""
    found = [router for _, routers, _ in _mixtures(model) for router in routers]
    for name, module in model.named_modules():
        last = name.rpartition(".")[2]
        if _ROUTER_CLASS.search(type(module).__name__) or ("router" in last and is_linear(base_layer(module))):
            found.append(module)
    return found


def _top_k(holders: list[Any]) -> int | None:
    values = (getattr(holder, name, None) for holder in holders for name in _TOP_K)
    return next((value for value in values if type(value) is int and value > 0), None)


def expert_shares(model: nn.Module) -> dict[nn.Module, float]:
    """For each module of the experts, the share of the tokens that it sees; all of them, if the model does not say."""
    shares: dict[nn.Module, float] = {}
    for block, routers, counts in _mixtures(model):
        modules = [block, *routers, *counts]
        configs = [getattr(module, "config", None) for module in (*modules, model)]
        # A configuration's own `top_k` is that of sampling.
        top_k = _top_k(modules) or next(filter(None, (getattr(c, "num_experts_per_tok", None) for c in configs)), None)
        for holder, count in counts.items():
            parts = [holder] if holder is block else holder.modules()
            shares |= dict.fromkeys(parts, min(1.0, top_k / count) if isinstance(top_k, int) else 1.0)
    return shares
