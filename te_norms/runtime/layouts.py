"""Recognises a call's tensors as laid out like an earlier call's, for less than it costs to ask each of them."""

import itertools
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Matcher = Callable[[Sequence[Tensor | None]], bool]
_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_GUARDS = torch._C._dynamo.guards.TensorGuards


def are_plain(tensors: Sequence[Tensor | None]) -> bool:
    """Whether sizes and strides describe them. Dynamo's guard aborts the process on a tensor that has none."""
    return all(
        t is None or (type(t) in _PLAIN_TYPES and t.layout == torch.strided and not t.is_nested) for t in tensors
    )


def matcher_for(tensors: Sequence[Tensor | None]) -> Matcher:
    """Accepts tensors with the types, devices, dtypes, shapes and strides of these plain ones, and the same repeats."""
    model = (None, *tensors)
    firsts: dict[int, int] = {}
    origins = [firsts.setdefault(id(tensor), index) for index, tensor in enumerate(model)]
    distinct = [0 < index == origin for index, origin in enumerate(origins)]  # Dynamo's guard refuses a repeat
    check = _GUARDS(*itertools.compress(model, distinct), dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    at_origins, count = operator.itemgetter(*origins), len(tensors)

    def matches(others: Sequence[Tensor | None]) -> bool:
        given = (None, *others)
        return (
            len(others) == count
            and all(map(operator.is_, given, at_origins(given)))
            and check(*itertools.compress(given, distinct))
        )

    return matches
