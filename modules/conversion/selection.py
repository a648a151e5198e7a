"""Which modules a conversion leaves alone at the user's wish, or for the part that they play."""

import fnmatch
import warnings
from collections.abc import Callable, Iterable

from torch import nn

from te_norms.modules.conversion.experts import routers

Predicate = Callable[[str, nn.Module], bool]
Skip = str | Predicate | Iterable[str | Predicate] | None

ROUTER = "a router, which is never cast"
SKIPPED = "skipped on request"
_HEAD_NAMES = ("lm_head", "embed_out")
_HEAD_NAMES_OF_A_MODEL = ("head", "output", "classifier", "score", "qa_outputs")  # common deeper down too


def _rules(skip: Skip) -> list[str | Predicate]:
    if skip is None:
        return []
    rules = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, (str, nn.Module)) else [skip]
    for rule in rules:
        if isinstance(rule, (type, nn.Module)) or not (isinstance(rule, str) or callable(rule)):
            raise TypeError(f"skip takes name patterns and functions of (name, module), got {rule!r}")
    return rules


def _matches(rule: str | Predicate, name: str, module: nn.Module) -> bool:
    return fnmatch.fnmatchcase(f".{name}", f"*.{rule}") if isinstance(rule, str) else bool(rule(name, module))


def _heads(model: nn.Module) -> list[nn.Module]:
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    heads = []
    for module in model.modules():
        is_model = module is model or hasattr(type(module), "get_output_embeddings")
        names = _HEAD_NAMES + (_HEAD_NAMES_OF_A_MODEL if is_model else ())
        heads += [child for name, child in module.named_children() if name in names]
        if isinstance(module, nn.Linear) and id(module.weight) in embeddings:
            heads.append(module)
        if hasattr(type(module), "get_output_embeddings"):
            heads.append(module.get_output_embeddings())  # type: ignore[operator]
    return [head for head in heads if isinstance(head, nn.Module)]


def _adapters(model: nn.Module) -> list[nn.Module]:
    """PEFT's own layers, beside the layer that each wrapper holds."""
    wrappers = [module for module in model.modules() if "base_layer" in module._modules]
    return [child for wrapper in wrappers for name, child in wrapper.named_children() if name != "base_layer"]


def exclusions(model: nn.Module, skip: Skip, include_head: bool) -> dict[nn.Module, str]:
    """The reason for each module that must stay as it is. Leaving a module alone leaves all within it alone."""
    roots = [(adapter, "part of an adapter") for adapter in _adapters(model)]
    roots += [(router, ROUTER) for router in routers(model)]
    if not include_head:
        roots += [(head, "the output head; include_head=True converts it") for head in _heads(model)]
    named = list(model.named_modules(remove_duplicate=False))
    for rule in _rules(skip):
        matched = [module for name, module in named if _matches(rule, name, module)]
        if not matched and isinstance(rule, str):
            warnings.warn(f"the skip pattern {rule!r} matches no module of {type(model).__name__}", stacklevel=3)
        roots += [(module, SKIPPED) for module in matched]
    return {module: reason for root, reason in roots for module in root.modules()}
