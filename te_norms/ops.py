"""Small ops under the names of `transformer_engine.pytorch.ops`, and a `Sequential` that fuses neighbours."""

from te_norms.modules.fusible.activations import (
    GEGLU,
    GELU,
    GLU,
    QGEGLU,
    QGELU,
    ClampedSwiGLU,
    ReGLU,
    ReLU,
    SiLU,
    SReGLU,
    SReLU,
    SwiGLU,
)
from te_norms.modules.fusible.basic import AddExtraInput, Bias, MakeExtraOutput
from te_norms.modules.fusible.linear import Linear
from te_norms.modules.fusible.quantize import Quantize
from te_norms.modules.fusible.sequential import Sequential
from te_norms.modules.norm import LayerNorm, RMSNorm

__all__ = [
    "GEGLU",
    "GELU",
    "GLU",
    "QGEGLU",
    "QGELU",
    "AddExtraInput",
    "Bias",
    "ClampedSwiGLU",
    "LayerNorm",
    "Linear",
    "MakeExtraOutput",
    "Quantize",
    "RMSNorm",
    "ReGLU",
    "ReLU",
    "SReGLU",
    "SReLU",
    "Sequential",
    "SiLU",
    "SwiGLU",
]
