"""The layers that are compared with Transformer Engine's: `python -m tests.attention.mixes FILE` records its results.

That needs a Hopper GPU, and `NVIDIA_TF32_OVERRIDE=0`, without which its fp32 GEMMs round to TF32.
"""

import contextlib
import sys

import torch

HIDDEN, FFN, HEADS, LENGTH, BATCH, MEMORY = 64, 64, 4, 32, 2, 48
RECIPES = {
    "bf16": lambda recipes: None,
    "delayed": lambda recipes: recipes.DelayedScaling(amax_history_len=4),
    "current": lambda recipes: recipes.Float8CurrentScaling(),
    "blockwise": lambda recipes: recipes.Float8BlockScaling(),
}
LLAMA = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False, "num_gqa_groups": 2}
BSHD, FUSED = {"attn_input_format": "bshd"}, {"fuse_qkv_params": True}
# The constructor's arguments, and what the call gets.
MIXES = {
    "gpt": ({}, ()),
    "llama": (LLAMA | BSHD, ("rope",)),
    "interleaved": (LLAMA | FUSED | {"rotary_pos_interleaved": True, "qk_norm_type": "LayerNorm"}, ("half rope",)),
    "qwen3": (
        LLAMA | FUSED | {"qkv_weight_interleaved": False, "qk_norm_type": "RMSNorm", "qk_norm_before_rope": True},
        ("rope",),
    ),
    "gemma": (
        LLAMA | BSHD | {"activation": "geglu", "zero_centered_gamma": True, "softcap": 2.0, "window_size": (7, 0)},
        ("rope",),
    ),
    "packed": (LLAMA | {"attn_input_format": "thd", "self_attn_mask_type": "padding_causal"}, ("rope", "packed")),
    "bert": (BSHD | FUSED | {"output_layernorm": True, "self_attn_mask_type": "padding"}, ("padding",)),
    "bloom": (FUSED | {"apply_residual_connection_post_layernorm": True}, ("alibi",)),
    "parallel": ({"parallel_attention_mlp": True, "qk_norm_type": "L2Normalization", "kv_channels": 32}, ("rope",)),
    "arbitrary": ({"self_attn_mask_type": "arbitrary", "softmax_type": "off-by-one"}, ("arbitrary", "pre_scale_bias")),
    "sinks": (LLAMA | {"softmax_type": "learnable", "window_size": (15, 0)}, ("rope",)),
    "t5": ({"self_attn_mask_type": "no_mask", "window_size": (5, 9), "activation": "silu"}, ("post_scale_bias",)),
    "decoder": (
        FUSED | {"layer_type": "decoder", "num_gqa_groups": 2, "enc_dec_attn_mask_type": "causal_bottom_right"},
        ("memory", "rope"),
    ),
    "padded decoder": (
        BSHD | {"layer_type": "decoder", "self_attn_mask_type": "padding_causal", "enc_dec_attn_mask_type": "padding"},
        ("memory", "padding"),
    ),
}


def build(package, name, device, dtype=torch.float32, **changes):
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "params_dtype": dtype, "device": device}
    return package.TransformerLayer(HIDDEN, FFN, HEADS, **options | MIXES[name][0] | changes)


def drawn_inputs():
    """One set serves every mix."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"x": (LENGTH * BATCH, HIDDEN), "dy": (LENGTH * BATCH, HIDDEN), "memory": (MEMORY * BATCH, HIDDEN)}
    shapes["bias"] = (1, HEADS, LENGTH, LENGTH)
    return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}


def call_for(package, name, inputs, device, dtype):
    """The input, the output's gradient, and the call's keywords."""
    options, features = MIXES[name]
    layout = options.get("attn_input_format", "sbhd")

    def tokens(key):
        shape = {"sbhd": (-1, BATCH), "bshd": (BATCH, -1), "thd": (-1,)}[layout]
        return inputs[key].to(device, dtype, copy=True).unflatten(0, shape)

    def padding(*lengths):
        return (torch.arange(lengths[0], device=device) >= torch.tensor(lengths, device=device)[:, None])[:, None, None]

    call = {}
    if "rope" in features or "half rope" in features:
        width, share = options.get("kv_channels", HIDDEN // HEADS), 0.5 if "half rope" in features else 1.0
        rope = package.RotaryPositionEmbedding(width, share, interleaved=options.get("rotary_pos_interleaved", False))
        call["rotary_pos_emb"] = rope(64).to(device)
    if "packed" in features:
        totals = torch.tensor([0, 9, 41, 64], dtype=torch.int32, device=device)
        call |= {"cu_seqlens_q": totals, "cu_seqlens_kv": totals, "max_seqlen_q": 32, "max_seqlen_kv": 32}
    if "memory" in features:
        call["encoder_output"] = tokens("memory").requires_grad_()
    if "padding" in features:
        call["attention_mask"] = padding(LENGTH, 19)
    if "padding" in features and "memory" in features:
        call["enc_dec_attn_mask"] = padding(LENGTH, 19), padding(MEMORY, 30)
    if "arbitrary" in features:
        call["attention_mask"] = (inputs["bias"][0, :BATCH, None] > 0.5).to(device)
    for bias in {"alibi", "pre_scale_bias", "post_scale_bias"} & set(features):
        call["core_attention_bias_type"] = bias
        call["core_attention_bias"] = None if bias == "alibi" else inputs["bias"].to(device, dtype, copy=True)
    return tokens("x").requires_grad_(), tokens("dy"), call


def results_of(layer, x, dy, call, context=contextlib.nullcontext, steps=1):
    """The output and every gradient of the last step."""
    leaves = {"x": x, **dict(layer.named_parameters())}
    if "encoder_output" in call:
        leaves["encoder_output"] = call["encoder_output"]
    for _ in range(steps):
        for leaf in leaves.values():
            leaf.grad = None
        with context():
            y = layer(x, **call)
        y.backward(dy)
    return {"y": y.detach().cpu()} | {name: leaf.grad.cpu() for name, leaf in leaves.items()}


def under_recipe(package, recipes, name, recipe_name, state, inputs, device):
    """The results in bf16, after enough steps for delayed scales to settle; and the layer."""
    layer, recipe = build(package, name, device, torch.bfloat16), RECIPES[recipe_name](recipes)
    layer.load_state_dict(state)
    context = contextlib.nullcontext if recipe is None else lambda: package.autocast(recipe=recipe)
    call = call_for(package, name, inputs, device, torch.bfloat16)
    return results_of(layer, *call, context, 3 if recipe_name == "delayed" else 1), layer


def errors(results, exact):
    """Of each matrix, and of all the vectors together: a few dozen values would give no steady figure."""
    squares = {}
    for name, right in exact.items():
        group = name if right.dim() > 1 else "vectors"
        sums = torch.stack(((results[name].double() - right).square().sum(), right.double().square().sum()))
        squares[group] = squares.get(group, 0) + sums
    return {group: float((error / size).sqrt()) for group, (error, size) in squares.items()}


def record(name, inputs):
    import transformer_engine.pytorch as package
    from transformer_engine.common import recipe as recipes

    torch.manual_seed(0)
    layer = build(package, name, "cuda")
    with torch.no_grad():
        for parameter in layer.parameters():
            noise = torch.randn_like(parameter)
            values = parameter + 0.2 * noise if parameter.dim() == 1 else noise * parameter.shape[1] ** -0.5
            parameter.copy_(values.bfloat16())
    state = layer.state_dict()
    recorded = {"fp32": results_of(layer, *call_for(package, name, inputs, "cuda", torch.float32)), "errors": {}}
    for recipe in RECIPES:
        results, trained = under_recipe(package, recipes, name, recipe, state, inputs, "cuda")
        recorded["errors"][recipe] = errors(results, recorded["fp32"])
        if recipe == "delayed":
            recorded["state_dict"] = {key: value.cpu().clone() for key, value in trained.state_dict().items()}
    return recorded


if __name__ == "__main__":
    given = drawn_inputs()
    torch.save({"inputs": given, "layers": {name: record(name, given) for name in MIXES}}, sys.argv[1])
