"""Recognises a call's tensors as laid out like an earlier call's, for less than it costs to ask each of them."""

import itertools
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Matcher = Callable[[Sequence[Tensor | None]], bool]
PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))
_GUARDS = torch._C._dynamo.guards.TensorGuards


def matcher_for(tensors: Sequence[Tensor | None]) -> Matcher:
    """Accepts tensors of the same types, devices, dtypes, shapes and strides, missing and repeated as these are."""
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
