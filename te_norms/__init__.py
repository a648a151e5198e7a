"""FP8 training for PyTorch, with Transformer Engine's API. The public names are those listed here."""

import importlib
from types import ModuleType

from te_norms import compat, ops, recipe
from te_norms.activations.functional import activation
from te_norms.alias import alias_transformer_engine
from te_norms.gemm.availability import (
    get_device_compute_capability,
    is_bf16_available,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from te_norms.gemm.functional import scaled_matmul
from te_norms.losses.functional import cross_entropy
from te_norms.modules.attention.dot_product import DotProductAttention
from te_norms.modules.attention.multihead import MultiheadAttention
from te_norms.modules.attention.rotary import RotaryPositionEmbedding
from te_norms.modules.attention.transformer import TransformerLayer
from te_norms.modules.binding import load_scaling_state_dict, scaling_state_dict, set_recipe, update_scales
from te_norms.modules.conversion import convert, register_class, revert
from te_norms.modules.experts.linear import GroupedLinear
from te_norms.modules.experts.mlp import Experts
from te_norms.modules.head.function import linear_cross_entropy
from te_norms.modules.linear import LayerNormLinear, Linear
from te_norms.modules.mlp import LayerNormMLP
from te_norms.modules.model_init import fp8_model_init, quantized_model_init
from te_norms.modules.norm import LayerNorm, RMSNorm
from te_norms.modules.poly_norm import PolyNorm
from te_norms.modules.tools.checkpoints.exporting import export, fp8_state_dict
from te_norms.modules.tools.checkpoints.loading import load_pretrained
from te_norms.modules.tools.checkpoints.plain_save import decode_for_save_pretrained
from te_norms.modules.tools.comparison import compare
from te_norms.modules.tools.graphs import make_graphed_callables
from te_norms.modules.tools.lora_dispatch import accept_lora_targets
from te_norms.modules.tools.monitoring import monitor
from te_norms.modules.tools.recompute import checkpoint
from te_norms.modules.tools.stored_weights import quantize_weights
from te_norms.norms.functional import layer_norm, rms_norm
from te_norms.norms.inplace import fused_add_rms_norm_
from te_norms.norms.poly.functional import poly_norm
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
from te_norms.quantization.saving import prepare_for_saving, restore_from_func_ctx, restore_from_saved
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.rope.functional import apply_rotary_pos_emb
from te_norms.routing.functional import (
    moe_permute,
    moe_permute_and_pad_with_probs,
    moe_permute_with_probs,
    moe_sort_chunks_by_index,
    moe_sort_chunks_by_index_with_probs,
    moe_unpermute,
)
from te_norms.runtime.device import use_backend
from te_norms.runtime.released import register_moved_modules
from te_norms.runtime.slow_paths import SlowPathWarning

__version__ = "0.5.0"

__all__ = [
    "DType",
    "DotProductAttention",
    "Experts",
    "Float8BlockQuantizer",
    "Float8CurrentScalingQuantizer",
    "Float8Quantizer",
    "Float8RowwiseQuantizer",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MXFP8Quantizer",
    "MultiheadAttention",
    "PolyNorm",
    "QuantizedTensor",
    "Quantizer",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "SlowPathWarning",
    "TransformerLayer",
    "activation",
    "alias_transformer_engine",
    "apply_rotary_pos_emb",
    "autocast",
    "checkpoint",
    "compare",
    "compat",
    "convert",
    "cross_entropy",
    "export",
    "fp8_autocast",
    "fp8_model_init",
    "fp8_state_dict",
    "fused_add_rms_norm_",
    "get_default_recipe",
    "get_device_compute_capability",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "layer_norm",
    "linear_cross_entropy",
    "load_pretrained",
    "load_scaling_state_dict",
    "make_graphed_callables",
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
    "monitor",
    "ops",
    "poly_norm",
    "prepare_for_saving",
    "quantize_weights",
    "quantized_model_init",
    "recipe",
    "register_class",
    "restore_from_func_ctx",
    "restore_from_saved",
    "revert",
    "rms_norm",
    "scaled_matmul",
    "scaling_state_dict",
    "set_recipe",
    "swizzle_scales",
    "update_scales",
    "use_backend",
]

register_moved_modules()
accept_lora_targets()
decode_for_save_pretrained()


def __getattr__(name: str) -> ModuleType:
    if name == "parallel":  # on first use, since it imports torch.distributed.tensor
        return importlib.import_module("te_norms.parallel")
    raise AttributeError(f"module 'te_norms' has no attribute {name!r}")
