"""Between a model's tensors and those of its files, which may have other names, and hold the experts one by one."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from te_norms.modules.tools.checkpoints.scales import Tensors, decoded, with_rows_moved

# transformers' conversions that can only move whole rows, unless they change the number of columns.
_ROW_MOVES = {"Chunk", "Concatenate", "Interleave", "MergeModulelist", "PermuteForRope", "Split", "SplitModulelist"}


class Group(NamedTuple):
    """Tensors that are converted together."""

    names: list[str]
    operations: set[str]
    convert: Callable[[Tensors], Tensors]

    def converted(self, tensors: Tensors) -> Tensors:
        """FP8 weights keep their codes where they can, and are decoded where they cannot."""
        if not self.operations:
            return self.convert(tensors)
        moved = with_rows_moved(self.convert, tensors) if self.operations <= _ROW_MOVES else None
        return moved or self.convert({name: decoded(tensor) for name, tensor in tensors.items()})


class _Kinds(NamedTuple):
    renamings: list[Any]
    converters: list[Any]

    @classmethod
    def of(cls, transforms: list[Any]) -> "_Kinds":
        converters = [each for each in transforms if hasattr(each, "operations")]
        return cls([each for each in transforms if each not in converters], converters)

    def converter(self, pattern: str | None) -> Any:
        return next((each for each in reversed(self.converters) if pattern in each.source_patterns), None)

    def operations(self, pattern: str | None) -> set[str]:
        return {type(operation).__name__ for operation in getattr(self.converter(pattern), "operations", ())}


def groups_to_file(model: Any, names: Iterable[str]) -> list[Group]:
    """The files get the layout of the architecture's first checkpoints, since servers expect that one."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange, rename_source_key, revert_weight_conversion

    transforms = get_model_conversion_mapping(model, add_legacy=False)
    model._weight_conversions = [each for each in transforms if not isinstance(each, PrefixChange)]
    kinds = _Kinds.of([each.reverse_transform() for each in reversed(model._weight_conversions)])
    convert = functools.partial(revert_weight_conversion, model)
    groups: dict[str, Group] = {}
    for name in names:
        target, pattern = rename_source_key(name, *kinds, reverse=True)
        groups.setdefault(target, Group([], kinds.operations(pattern), convert)).names.append(name)
    return list(groups.values())


def _to_model(model: Any, target: str, converter: Any, patterns: dict[str, Any], tensors: Tensors) -> Tensors:
    if converter is None:
        return {target: next(iter(tensors.values()))}
    converter = copy.deepcopy(converter)  # it collects the tensors in itself
    for name, pattern in patterns.items():
        converter.add_tensor(target, name, pattern, tensors[name])
    results = converter.convert(target, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


def groups_from_file(model: Any, names: Iterable[str]) -> dict[str, Group]:
    """By the first tensor that each gives. The model may have no such tensor."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    kinds, known = _Kinds.of(get_model_conversion_mapping(model)), model.state_dict()
    members: dict[str, dict[str, Any]] = {}
    for name in sorted(names, key=dot_natural_key):  # the order in which experts are stacked
        target, pattern = rename_source_key(name, *kinds, model.base_model_prefix, known)
        if target not in known and name in known:
            target, pattern = name, None
        members.setdefault(target, {})[name] = pattern
    groups = {}
    for target, patterns in members.items():
        first = next(iter(patterns.values()))
        convert = functools.partial(_to_model, model, target, kinds.converter(first), patterns)
        groups[target] = Group(list(patterns), kinds.operations(first), convert)
    return groups
