"""Tiny mixtures of experts from transformers 5, and their experts alone."""

import pytest
import torch

from tests.conversion.models import VOCABULARY

EXPERTS, WIDTH, HIDDEN = 4, 48, 32
_SIZES = {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_GROUPED = {"n_routed_experts": EXPERTS, "moe_intermediate_size": HIDDEN, "n_group": 1, "topk_group": 1}
MIXTURES = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": HIDDEN, "head_dim": 16},
    "mixtral": {"num_local_experts": EXPERTS, "output_router_logits": True},
    "deepseek_v3": _LATENT | _GROUPED | {"first_k_dense_replace": 0},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 16},
}


def interface():
    return pytest.importorskip("transformers.integrations.moe", reason="transformers 4 has no experts interface")


def mixture(family, device="cpu", dtype=torch.float32, **changes):
    """The same model at every call."""
    transformers, _ = pytest.importorskip("transformers"), interface()
    config = transformers.AutoConfig.for_model(family, **_SIZES | MIXTURES[family] | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.to(device, dtype).train()


def experts_of(model):
    return model.model.layers[0].mlp.experts


def routed(device="cpu", dtype=torch.float32, tokens=11, size=1.0):
    """An input, its choices and their weights. The last expert gets no token."""
    generator = torch.Generator().manual_seed(0)
    x, weights = torch.randn(tokens, WIDTH, generator=generator) * size, torch.rand(tokens, 2, generator=generator)
    index = torch.rand(tokens, EXPERTS - 1, generator=generator).topk(2).indices
    return x.to(device, dtype).requires_grad_(), index.to(device), weights.to(device).requires_grad_()


def results(experts, x, index, weights):
    """The output and every gradient."""
    y = experts(x, index, weights)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return [y.detach(), *torch.autograd.grad(y, (x, weights, *experts.parameters()), dy)]


def worst_error(actual, expected):
    pairs = zip(actual, expected, strict=True)
    return torch.stack([(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]).max().item()
