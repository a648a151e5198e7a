"""Small ops under the names of `transformer_engine.pytorch.ops`, and a `Sequential` that fuses neighbours."""

from te_norms.modules.experts.linear import GroupedLinearOp as GroupedLinear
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
from te_norms.modules.fusible.basic import (
    AddExtraInput,
    Bias,
    ConstantScale,
    Dropout,
    Identity,
    MakeExtraOutput,
    Reshape,
)
from te_norms.modules.fusible.l2_norm import L2Normalization
from te_norms.modules.fusible.linear import BasicLinear, Linear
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
    "BasicLinear",
    "Bias",
    "ClampedSwiGLU",
    "ConstantScale",
    "Dropout",
    "GroupedLinear",
    "Identity",
    "L2Normalization",
    "LayerNorm",
    "Linear",
    "MakeExtraOutput",
    "Quantize",
    "RMSNorm",
    "ReGLU",
    "ReLU",
    "Reshape",
    "SReGLU",
    "SReLU",
    "Sequential",
    "SiLU",
    "SwiGLU",
]
