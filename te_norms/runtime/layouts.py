"""Describes the layouts of the tensors in a nest of tuples, as one object that is quick to look up."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_norms.runtime.internals import function_mode_count, function_modes_disabled, is_zero_tensor

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))


class Layouts:
    """Equal outlines share one instance. An outline is the nest with each tensor's layout in place of the tensor."""

    def __init__(self, outline: tuple[Any, ...]) -> None:
        self.outline = outline
        self.sizes: list[int] = []  # all its integers, in the order in which `filled` visits them
        self.has_empty_tensor = False
        self.kind = self._without_sizes(outline)  # what calls must have in common to share a recording

    def _without_sizes(self, outline: Any) -> Any:
        if type(outline) is int:
            self.sizes.append(outline)
            return int
        if outline[0] is not Tensor:
            return tuple([self._without_sizes(item) if type(item) in (int, tuple) else item for item in outline])
        _, shape, strides, *facts = outline
        self.sizes += *shape, *strides
        self.has_empty_tensor |= 0 in shape
        return len(shape), *facts


_shared_layouts = functools.lru_cache(maxsize=8192)(Layouts)


class Described(NamedTuple):
    nest: Any
    layouts: Layouts | None  # None if a tensor is a subclass, or has no plain memory
    tensors: list[Tensor]


def _outline(nest: tuple[Any, ...], tensors: list[Tensor]) -> tuple[Any, ...]:
    outline: list[Any] = [type(nest)]
    for item in nest:
        if item is None:  # most are
            pass
        elif type(item) in _PLAIN_TYPES:
            tensors.append(item)
            if not (address := item.data_ptr()) or item.is_neg() or is_zero_tensor(item):
                raise RuntimeError("its values are not at its address")
            item = Tensor, item.shape, item.stride(), item.dtype, item.device, address & 15
        elif isinstance(item, tuple):
            item = _outline(item, tensors) if item else (type(item),)
        elif not isinstance(item, (int, torch.dtype)):
            raise RuntimeError("not a plain tensor")  # `describe` catches this, as it does a sparse tensor's error
        outline.append(item)
    return tuple(outline)


def describe(nest: tuple[Any, ...]) -> Described:
    """`nest` holds tensors, sizes, dtypes and `None`."""
    tensors: list[Tensor] = []
    try:
        if function_mode_count():  # a mode would be called for every attribute
            with function_modes_disabled():
                outline = _outline(nest, tensors)
        else:
            outline = _outline(nest, tensors)
    except RuntimeError:
        return Described(nest, None, tensors)
    return Described(nest, _shared_layouts(outline), tensors)


def filled(outline: Any, size: Callable[[int], Any], tensor: Callable[..., Any]) -> Any:
    """The nest again, with `size(n)` for each integer and `tensor(shape, strides, dtype, device, misalignment)`."""
    if type(outline) is not tuple:
        return size(outline) if type(outline) is int else outline
    kind, *items = outline
    if kind is Tensor:
        return tensor(tuple(map(size, items[0])), tuple(map(size, items[1])), *items[2:])
    return tuple.__new__(kind, [filled(item, size, tensor) for item in items])


def leaves(nest: Any) -> list[Any]:
    return [leaf for item in nest for leaf in leaves(item)] if isinstance(nest, tuple) else [nest]


def mapped(function: Callable[[Any], Any], nest: Any, leaf_type: Any = ()) -> Any:
    """`nest` with `function` applied to all but its tuples, and to those of `leaf_type`."""
    if not isinstance(nest, tuple) or isinstance(nest, leaf_type):
        return function(nest)
    return tuple.__new__(type(nest), [mapped(function, item, leaf_type) for item in nest])
