"""The activations by name. A gated one splits its input into halves `a` and `b`, and gives `function(a) * b`."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from te_norms.quantization.outputs import Outputs, Request, Requested
from te_norms.runtime.checks import check_choice
from te_norms.runtime.options import encodable


@encodable
class Activation(NamedTuple):
    function: str
    gated: bool
    alpha: float = 1.0  # "swish" is x * sigmoid(alpha * x)
    limit: float | None = None  # clamps `a` from above and `b` on both sides
    linear_offset: float = 0.0  # added to `b` after the clamp
    interleaved: bool = False  # `a` is in the even columns, and `b` in the odd ones


class ActivationGradients(NamedTuple):
    input: Outputs
    rebuilt: Outputs  # the forward's result again


class GroupedGradients(NamedTuple):
    input: Outputs
    rebuilt: Outputs
    factors: Requested


NO_REBUILD = Request(torch.float32)  # asks backward for nothing of the forward's result
ACTIVATIONS = {
    "gelu": Activation("gelu_tanh", False),
    "geglu": Activation("gelu_tanh", True),
    "gelu_exact": Activation("gelu_erf", False),
    "geglu_exact": Activation("gelu_erf", True),
    "qgelu": Activation("swish", False, alpha=1.702),
    "qgeglu": Activation("swish", True, alpha=1.702),
    "relu": Activation("relu", False),
    "reglu": Activation("relu", True),
    "srelu": Activation("squared_relu", False),
    "sreglu": Activation("squared_relu", True),
    "silu": Activation("swish", False),
    "swiglu": Activation("swish", True),
    "glu": Activation("sigmoid", True),
    "clamped_swiglu": Activation("swish", True, alpha=1.702, limit=7.0, linear_offset=1.0),
}
_CLAMPED_PARAMETERS = {"limit": "limit", "alpha": "alpha", "glu_linear_offset": "linear_offset"}


def activation_named(name: str, parameters: Mapping[str, float] | None = None) -> Activation:
    check_choice("activation", name, tuple(ACTIVATIONS))
    if not parameters:
        return ACTIVATIONS[name]
    if name != "clamped_swiglu":
        raise ValueError(f"activation {name!r} takes no parameters, got {dict(parameters)}")
    for key, value in parameters.items():
        check_choice("a parameter of clamped_swiglu", key, tuple(_CLAMPED_PARAMETERS))
        if not math.isfinite(value) or (key == "limit" and value <= 0):
            raise ValueError(f"clamped_swiglu needs finite parameters and a positive limit, got {key}={value}")
    changes = {_CLAMPED_PARAMETERS[key]: float(value) for key, value in parameters.items()}
    return ACTIVATIONS[name]._replace(**changes)  # type: ignore[arg-type]
