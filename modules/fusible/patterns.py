"""Which neighbours fuse, and how each group runs. A sequence of ops is spelled as a word, one letter for each."""

import functools
import re
from typing import Any

from torch import nn

from te_norms.modules.base import FP8Module
from te_norms.modules.fusible.activations import ActivationOp
from te_norms.modules.fusible.basic import AddExtraInput, Bias, MakeExtraOutput, dense
from te_norms.modules.fusible.linear import Linear
from te_norms.modules.fusible.quantize import Quantize
from te_norms.modules.norm import LayerNorm, RMSNorm
from te_norms.runtime.internals import is_unobserved
from te_norms.runtime.options import at_trace_time

# By exact type: a subclass may have another forward.
_LETTERS: dict[type, str] = {
    AddExtraInput: "A",
    Bias: "B",
    Linear: "L",
    MakeExtraOutput: "M",
    LayerNorm: "N",  # or D, over several dimensions
    RMSNorm: "N",
    Quantize: "Q",
    **dict.fromkeys(ActivationOp.__subclasses__(), "F"),
}
_ALONE = "."

# Tried in order at each position. A Linear casts its input anyway, so it absorbs a Quantize.
_PATTERNS = {
    "norm": "A?M?(NQ?L?|D)",
    "activation": "B?FQ?L?",
    "linear": "QL",
    "alone": ".",
}
_GROUPS = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _PATTERNS.items()))


def letter_of(op: Any) -> str:
    letter = _LETTERS.get(type(op), _ALONE)
    if not is_unobserved(op):  # fusing would bypass its hooks
        return _ALONE
    if letter == "N" and len(op.normalized_shape) > 1:
        return "D"
    if (letter == "A" and op.in_place) or (letter == "Q" and (op.quantize_backward or not op.quantize_forward)):
        return _ALONE
    return letter


@functools.lru_cache(maxsize=1024)
def _groups(word: str) -> tuple[tuple[Any, int, int], ...]:
    return tuple((found.lastgroup, *found.span()) for found in _GROUPS.finditer(word))


@at_trace_time
def groups_of(word: str) -> tuple[tuple[str, int, int], ...]:
    """The pattern, start and end of each group."""
    return _groups(word)


def _run_norm(ops: dict[str, Any], x: Any, inputs: list[Any], outputs: list[Any]) -> Any:
    norm, x, emits = ops["N"] if "N" in ops else ops["D"], dense(x), "M" in ops
    residual = inputs.pop(0) if "A" in ops else None
    if "L" in ops:
        y, stream = ops["L"]._behind_norm(norm, x, residual, emits)
    else:
        quantizer = ops["Q"]._order(x.device) if "Q" in ops else None
        result = norm.forward(x, residual=residual, return_residual=emits, quantizer=quantizer)
        y, stream = result if emits or residual is not None else (result, None)
    if emits:
        outputs.append(stream)
    return y


def _run_activation(ops: dict[str, Any], x: Any) -> Any:
    bias = ops["B"].bias if "B" in ops else None
    if "L" in ops:
        return ops["L"]._behind_activation(ops["F"], dense(x), bias)
    return ops["F"].forward(x, bias=bias, quantizer=ops["Q"]._order(x.device) if "Q" in ops else None)


def _run_alone(op: nn.Module, x: Any, inputs: list[Any], outputs: list[Any]) -> Any:
    if isinstance(op, AddExtraInput):
        return op(x, inputs.pop(0))
    if isinstance(op, MakeExtraOutput):
        x, extra = op(x)
        outputs.append(extra)
        return x
    return op(x if isinstance(op, FP8Module) else dense(x))


def run_group(pattern: str, word: str, ops: list[Any], x: Any, inputs: list[Any], outputs: list[Any]) -> Any:
    """Takes the extra inputs that the group needs from the front of `inputs`, and appends to `outputs`."""
    if pattern == "norm":
        return _run_norm(dict(zip(word, ops, strict=True)), x, inputs, outputs)
    if pattern == "activation":
        return _run_activation(dict(zip(word, ops, strict=True)), x)
    return _run_alone(ops[-1], x, inputs, outputs)
