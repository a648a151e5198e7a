"""Learns what a decoder layer's class takes and returns, by running its forward on stand-ins.

A class's name and children prove little: transformers 4 and 5 return different things from the same class.
"""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from te_norms.modules.conversion.families import Family

WEIGHTS_FLAG = "output_attentions"
_STREAM, _WEIGHTS = 1, object()


class Contract(NamedTuple):
    argument_names: tuple[str, ...]  # those after `hidden_states`
    withheld: tuple[str, ...]  # the ones that attention is not given
    returns_tuple: bool  # of the output and, if `WEIGHTS_FLAG` asks, attention's weights


def _child(name: str | None, x: int) -> int:
    """Stands for a child. Sums of integers are exact, so equal results mean the same expression."""
    return x if name is None else hash((name, x))


def _described_output(family: Family, parallel: bool) -> int:
    attended = _child(family.attention, _child(family.attention_norm, _STREAM))
    stream = _STREAM + _child(family.after_attention, attended)
    return stream + _child(family.after_mlp, _child("mlp", _child(family.mlp_norm, _STREAM if parallel else stream)))


def _probe(forward: Callable[..., Any], family: Family, parallel: bool, arguments: dict[str, Any]) -> tuple[Any, Any]:
    """What `forward` returns, and the keywords that it gives to attention."""
    received: dict[str, Any] = {}

    def attention(hidden_states: int, **keywords: Any) -> tuple[int, object]:
        received.update(keywords)
        return _child(family.attention, hidden_states), _WEIGHTS

    members: dict[str, Any] = {name: functools.partial(_child, name) for name in family.layer_children()}
    members[family.attention] = attention
    if family.parallel_flag is not None:
        members[family.parallel_flag] = parallel
    return forward(SimpleNamespace(**members), _STREAM, **arguments), received


@functools.cache
def _contract_of(forward: Callable[..., Any], family: Family) -> Contract | None:
    _, stream, *parameters = inspect.signature(forward).parameters.values()
    named = [p for p in parameters if p.kind is not p.VAR_KEYWORD]
    if stream.name != "hidden_states" or named == parameters or any(p.kind != p.POSITIONAL_OR_KEYWORD for p in named):
        return None
    # Each argument stands for itself, and one more for those that `**kwargs` takes.
    given = {name: name for name in (*(p.name for p in named), "any_other") if name != family.stock_argument}
    required = {p.name: p.name for p in named if p.default is p.empty}
    try:
        output, received = _probe(forward, family, False, given)
        returns_tuple = isinstance(output, tuple)
        for parallel in {False, family.parallel_flag is not None}:
            for arguments in (given, required, {name: name for name in given if name != WEIGHTS_FLAG}):
                expected: Any = _described_output(family, parallel)
                if returns_tuple:
                    expected = (expected, _WEIGHTS) if WEIGHTS_FLAG in arguments else (expected,)
                if _probe(forward, family, parallel, arguments)[0] != expected:
                    return None
    except Exception:  # it needs more of a layer, or of a tensor, than its family describes
        return None
    if "any_other" not in received or not received.items() <= given.items():
        return None
    names = tuple(p.name for p in named)
    return Contract(names, tuple(name for name in names if name not in received), returns_tuple)


def contract_of(layer_class: Any, family: Family) -> Contract | None:
    """`None` if the class's forward does not compute what `family` describes."""
    return _contract_of(inspect.unwrap(layer_class.forward), family)
