"""Tiny Hugging Face models with random weights, and one training step."""

import pytest
import torch

from te_norms.modules.conversion.fusion import layer_forward_of

RECIPES = ("delayed", "current", "rowwise", "blockwise", "mxfp8")
VOCABULARY = 61

_LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
_NEOX = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2}
FAMILIES = {
    "llama": ("llama", _LLAMA | {"tie_word_embeddings": True}),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 4}),
    "qwen2": ("qwen2", _LLAMA),
    "qwen3": ("qwen3", _LLAMA),
    "gemma2": ("gemma2", _LLAMA | {"sliding_window": 4}),
    "gemma3": ("gemma3_text", _LLAMA | {"sliding_window": 4}),
    "gpt2": ("gpt2", {"n_embd": 48, "n_inner": 80, "n_layer": 2, "n_head": 2, "n_positions": 64}),
    "gpt_neox": ("gpt_neox", _NEOX | {"hidden_dropout": 0.1}),
    "gpt_neox_sequential": ("gpt_neox", _NEOX | {"use_parallel_residual": False}),
}
_MOE = _LLAMA | {"num_experts_per_tok": 2, "output_router_logits": True}
RELATIVES = {
    "phi3": ("phi3", _NEOX | {"resid_pdrop": 0.1}),
    "olmo2": ("olmo2", _LLAMA),
    "granite": ("granite", _LLAMA | {"residual_multiplier": 0.3, "logits_scaling": 4.0}),
    "cohere": ("cohere", _NEOX),
    "mixtral": ("mixtral", _MOE | {"num_local_experts": 4, "router_jitter_noise": 0.1}),
    "qwen2_moe": (
        "qwen2_moe",
        _MOE | {"head_dim": 24, "num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    ),
}
UNKNOWN = {"opt": ("opt", _NEOX | {"ffn_dim": 80, "word_embed_proj_dim": 48})}
UNCONVERTIBLE = {"falcon": ("falcon", {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2})}


def tiny(family, device="cpu", dtype=torch.float32, **changes):
    """The same model at every call. Norm weights and biases are random, so that a mistake with one shows."""
    transformers = pytest.importorskip("transformers")
    kind, sizes = (FAMILIES | RELATIVES | UNKNOWN | UNCONVERTIBLE)[family]
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **tokens | sizes | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.3 if parameter.dim() == 1 else 0.05)
    return model.to(device, dtype).train()


def module_by_module(model):
    """The fused steps that a converted layer falls back on, where it cannot run blocks."""
    for forward in filter(None, map(layer_forward_of, model.modules())):
        forward.as_blocks = False


def tokens(device="cpu", seed=0):
    return torch.randint(2, VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(seed)).to(device)


def step(model, seed=0, call=None):
    """The logits and every gradient, by name, with the same dropout at every call."""
    ids = tokens(next(model.parameters()).device, seed)
    model.zero_grad()
    torch.manual_seed(seed)
    out = (model if call is None else call)(input_ids=ids, labels=ids, use_cache=False)
    out.loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
    return {"logits": (out.loss if out.logits is None else out.logits).detach(), **gradients}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def relative_error(actual, expected):
    """The larger of the errors in the logits and in the gradients as a whole."""
    gradients = [name for name in expected if name != "logits"]
    errors = []
    for names in (["logits"], gradients):
        ours, theirs = (torch.cat([result[name].float().flatten() for name in names]) for result in (actual, expected))
        errors.append(float((ours - theirs).norm() / theirs.norm()))
    return max(errors)
