"""FP8 training for PyTorch, with Transformer Engine's API. The public names are those listed here."""

from te_norms import recipe
from te_norms.activations.functional import activation
from te_norms.gemm.functional import scaled_matmul
from te_norms.modules.binding import set_recipe, update_scales
from te_norms.modules.linear import LayerNormLinear, Linear
from te_norms.modules.mlp import LayerNormMLP
from te_norms.modules.norm import LayerNorm, RMSNorm
from te_norms.norms.functional import layer_norm, rms_norm
from te_norms.quantization.autocast import autocast, fp8_autocast
from te_norms.quantization.formats import DType
from te_norms.quantization.quantizers import (
    Float8BlockQuantizer,
    Float8CurrentScalingQuantizer,
    Float8Quantizer,
    Float8RowwiseQuantizer,
    MXFP8Quantizer,
    Quantizer,
)
from te_norms.quantization.recipes import get_default_recipe
from te_norms.quantization.reference import swizzle as swizzle_scales
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.device import SlowPathWarning, use_backend

__all__ = [
    "DType",
    "Float8BlockQuantizer",
    "Float8CurrentScalingQuantizer",
    "Float8Quantizer",
    "Float8RowwiseQuantizer",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MXFP8Quantizer",
    "QuantizedTensor",
    "Quantizer",
    "RMSNorm",
    "SlowPathWarning",
    "activation",
    "autocast",
    "fp8_autocast",
    "get_default_recipe",
    "layer_norm",
    "recipe",
    "rms_norm",
    "scaled_matmul",
    "set_recipe",
    "swizzle_scales",
    "update_scales",
    "use_backend",
]
