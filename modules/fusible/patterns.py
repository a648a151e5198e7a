"""Which neighbours fuse, and how each group runs. A sequence of ops is spelled as a word, one letter for each."""

import functools
import re
from typing import Any

from torch import nn

from te_norms.modules.base import FP8Module
from te_norms.modules.experts.linear import GroupedLinearOp
from te_norms.modules.fusible.activations import ActivationOp
from te_norms.modules.fusible.basic import AddExtraInput, Bias, Identity, MakeExtraOutput, dense
from te_norms.modules.fusible.l2_norm import L2Normalization
from te_norms.modules.fusible.linear import BasicLinear, Linear
from te_norms.modules.fusible.quantize import Quantize
from te_norms.modules.norm import LayerNorm, RMSNorm
from te_norms.runtime.internals import is_unobserved
from te_norms.runtime.options import at_trace_time

# By exact type: a subclass may have another forward.
_LETTERS: dict[type, str] = {
    AddExtraInput: "A",
    Bias: "B",
    BasicLinear: "K",
    Linear: "L",
    MakeExtraOutput: "M",
    LayerNorm: "N",  # or D, over several dimensions
    RMSNorm: "N",
    L2Normalization: "N",
    Quantize: "Q",
    **dict.fromkeys(ActivationOp.__subclasses__(), "F"),
}
_ALONE = "."

# Tried in order at each position. A Linear casts its input anyway, so it absorbs a Quantize.
_LINEAR = "(L|KB?)"
_PATTERNS = {
    "norm": f"A?M?(NQ?{_LINEAR}?|D)",
    "activation": f"B?FQ?{_LINEAR}?",
    "linear": f"Q{_LINEAR}|KB",
    "alone": ".",
}
_GROUPS = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in _PATTERNS.items()))


def does_nothing(op: Any) -> bool:
    return type(op) is Identity and is_unobserved(op)


def letter_of(op: Any) -> str:
    letter = _LETTERS.get(type(op), _ALONE)
    if not is_unobserved(op):  # fusing would bypass its hooks
        return _ALONE
    if isinstance(op, (LayerNorm, RMSNorm)) and letter == "N" and len(op.normalized_shape) > 1:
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


def _run_norm(ops: dict[str, Any], later_bias: Any, x: Any, inputs: list[Any], outputs: list[Any]) -> Any:
    norm, x, emits = ops["N"] if "N" in ops else ops["D"], dense(x), "M" in ops
    residual = inputs.pop(0) if "A" in ops else None
    if "L" in ops:
        y, stream = ops["L"]._behind_norm(norm, x, residual, emits, later_bias)
    else:
        quantizer = ops["Q"]._order(x.device) if "Q" in ops else None
        result = norm.forward(x, residual=residual, return_residual=emits, quantizer=quantizer)
        y, stream = result if emits or residual is not None else (result, None)
    if emits:
        outputs.append(stream)
    return y


def _run_activation(ops: dict[str, Any], later_bias: Any, x: Any) -> Any:
    bias = ops["B"].bias if "B" in ops else None
    if "L" in ops:
        return ops["L"]._behind_activation(ops["F"], dense(x), bias, later_bias)
    return ops["F"].forward(x, bias=bias, quantizer=ops["Q"]._order(x.device) if "Q" in ops else None)


def _run_alone(op: nn.Module, x: Any, inputs: list[Any], outputs: list[Any]) -> Any:
    if isinstance(op, AddExtraInput):
        return op(x, inputs.pop(0))
    if isinstance(op, GroupedLinearOp):
        return op(dense(x), *[inputs.pop(0) for _ in range(op.num_extra_inputs)])
    if isinstance(op, MakeExtraOutput):
        x, extra = op(x)
        outputs.append(extra)
        return x
    return op(x if isinstance(op, (FP8Module, Identity)) else dense(x))


def run_group(pattern: str, word: str, ops: list[Any], x: Any, inputs: list[Any], outputs: list[Any]) -> Any:
    """Takes the extra inputs that the group needs from the front of `inputs`, and appends to `outputs`."""
    if pattern == "alone":
        return _run_alone(ops[0], x, inputs, outputs)
    later_bias = None
    if word.endswith("KB"):
        word, ops, later_bias = word[:-1], ops[:-1], ops[-1].bias
    by_letter = dict(zip(word.replace("K", "L"), ops, strict=True))
    if pattern == "norm":
        return _run_norm(by_letter, later_bias, x, inputs, outputs)
    if pattern == "activation":
        return _run_activation(by_letter, later_bias, x)
    return by_letter["L"]._alone(x, later_bias)
