"""Transformer Engine's import paths, and the names that each serves."""

import importlib
from types import ModuleType
from typing import Any

from te_norms.alias.imports import ROOT

# Each path below `transformer_engine.pytorch`, and the name that it exists for. It is served once te_norms has that
# name, and then gives every public name: Transformer Engine's modules import each other's, and programs rely on it.
_PYTORCH_PATHS = {
    "attention": "DotProductAttention",
    "attention.dot_product_attention": "DotProductAttention",
    "attention.dot_product_attention.dot_product_attention": "DotProductAttention",
    "attention.inference": "InferenceParams",
    "attention.multi_head_attention": "MultiheadAttention",
    "attention.rope": "RotaryPositionEmbedding",
    "constants": "DType",
    "cpu_offload": "get_cpu_offload_context",
    "distributed": "checkpoint",
    "fp8": "fp8_autocast",
    "graph": "make_graphed_callables",
    "module": "Linear",
    "module.base": "TransformerEngineBaseModule",
    "module.grouped_linear": "GroupedLinear",
    "module.layernorm": "LayerNorm",
    "module.layernorm_linear": "LayerNormLinear",
    "module.layernorm_mlp": "LayerNormMLP",
    "module.linear": "Linear",
    "module.rmsnorm": "RMSNorm",
    "permutation": "moe_permute",
    "quantization": "autocast",
    "quantized_tensor": "QuantizedTensor",
    "tensor": "QuantizedTensor",
    "tensor.float8_blockwise_tensor": "Float8BlockQuantizer",
    "tensor.float8_tensor": "Float8Quantizer",
    "tensor.mxfp8_tensor": "MXFP8Quantizer",
    "tensor.quantized_tensor": "QuantizedTensor",
    "transformer": "TransformerLayer",
    "utils": "get_device_compute_capability",
}


def _public(module: str) -> dict[str, Any]:
    source = importlib.import_module(module)
    names = {name: getattr(source, name) for name in source.__all__}
    return {name: value for name, value in names.items() if not isinstance(value, ModuleType)}


def served_names() -> dict[str, dict[str, Any]]:
    """By the full name of each module."""
    recipes, ops = _public("te_norms.recipe"), _public("te_norms.ops")
    names = _public("te_norms") | _public("te_norms.alias.extras")
    wanted = [f"{path}." for path, needed in _PYTORCH_PATHS.items() if needed in names]
    paths = [path for path in _PYTORCH_PATHS if any(inner.startswith(f"{path}.") for inner in wanted)]
    return {
        ROOT: {},
        f"{ROOT}.common": {},
        f"{ROOT}.common.recipe": recipes,
        f"{ROOT}.pytorch": names,
        f"{ROOT}.pytorch.ops": ops,
        f"{ROOT}.pytorch.ops.basic": ops,
        **{f"{ROOT}.pytorch.{path}": recipes | names for path in paths},
    }
