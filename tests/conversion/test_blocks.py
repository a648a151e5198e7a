"""A converted layer runs two native blocks, and does what its modules would."""

import copy
from unittest import mock

import pytest
import torch

import te_norms as te
from te_norms.modules.attention import buckets
from te_norms.modules.conversion.fusion import layer_forward_of
from tests.conversion.models import assert_equal, module_by_module, relative_error, step, tiny, tokens
from tests.conversion.test_families import Casts

WITH_BLOCKS = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "gpt_neox", "phi3", "granite")


def ops_of(call):
    with Casts() as casts:
        call()
    return {key[0]: count for key, count in casts.seen.items() if key[1]}


def attention_of(model):
    layer = model.base_model.layers[0]
    return getattr(layer, layer_forward_of(layer).plan.attention.body[0])


@pytest.mark.parametrize("family", WITH_BLOCKS)
def test_a_layer_has_four_gemms_and_casts_inside_its_kernels(family):
    model = tiny(family, num_hidden_layers=1)
    te.convert(model)
    model(tokens(), output_attentions=True, output_hidden_states=True)  # leaves hooks of transformers' own
    ops = ops_of(lambda: step(model))
    # The four weights, the input of attention's output projection, and the two gradients that leave the stream.
    # Under SDPA, backward casts that input again.
    assert ops.pop("cast") + ops.pop("cast_joined", 0) == 7 + (model.config._attn_implementation == "sdpa")
    fused = {"activation_forward": 1, "activation_backward": 1, "heads_backward": 1}
    assert ops == fused | {"norm_forward": 2, "norm_replay": 2}


@pytest.mark.parametrize(
    ("family", "backend"),
    [("llama", "eager"), ("gemma2", "eager"), ("qwen3", "sdpa"), ("mistral", "sdpa"), ("gpt_neox", "sdpa")],
)
def test_masks_positions_the_cache_and_the_weights_are_the_originals(family, backend):
    original = tiny(family, attention_dropout=0.5).eval()
    original.set_attn_implementation(backend)
    model, ids = copy.deepcopy(original), tokens()
    te.convert(model, None)
    call = {"attention_mask": (torch.arange(9) >= torch.tensor([[0], [3]])).long(), "use_cache": True}
    call |= {"position_ids": torch.arange(18).view(2, 9), "output_attentions": backend == "eager"}
    results = []
    for each in (original, model):
        with mock.patch.object(buckets, "_plans_each_length"):
            out = each(ids, **call)
            plain = each(ids, use_cache=False).logits
        generated = each.generate(ids, max_new_tokens=3, do_sample=False)
        results.append((out.logits[:, 3:], out.attentions or (), plain, generated))
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)


def test_attention_drops_out_in_training_alone():
    model = tiny("llama", attention_dropout=0.5)
    expected = step(model)
    te.convert(model, None)
    assert relative_error(step(model), expected) < 1e-5


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama", lambda attention: setattr(attention, "scaling", 2.0)),
        ("qwen3", lambda attention: setattr(attention.k_norm, "variance_epsilon", 0.5)),
        ("qwen3", lambda attention: attention.q_norm.register_forward_hook(lambda _, __, out: out * 3)),
        ("qwen2", lambda attention: setattr(attention.k_proj, "bias", None)),
        ("llama", lambda attention: attention.v_proj.register_forward_hook(lambda _, __, out: out + 1)),
        ("llama", lambda attention: attention.k_proj.weight.requires_grad_(False)),
    ],
)
@pytest.mark.filterwarnings("ignore:`scaling` of a converted module has changed")
def test_a_later_change_counts(family, change):
    original, model = tiny(family), tiny(family)
    te.convert(model, None)
    change(attention_of(model)), change(original.model.layers[0].self_attn)
    assert relative_error(step(model), step(original)) < 1e-5


@pytest.mark.parametrize("twist", ["clamp", "scale by position", "swap", "gate"])
def test_attention_that_does_anything_more_is_called_as_it_is(twist):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")

    model = tiny("llama", num_hidden_layers=1, num_key_value_heads=2)
    globals().update({name: getattr(llama, name) for name in ("eager_attention_forward", "ALL_ATTENTION_FUNCTIONS")})

    class Attention(type(model.model.layers[0].self_attn)):
        def forward(self, hidden_states, position_embeddings, attention_mask, position_ids=None, **kwargs):
            linears = self.q_proj, self.k_proj, self.v_proj
            q, k, v = (each(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for each in linears)
            q, k = llama.apply_rotary_pos_emb(q.clamp(-30, 30) if self.twist == "clamp" else q, k, *position_embeddings)
            if self.twist == "scale by position" and position_ids is not None:
                q = q * (1 + position_ids[:, None, :, None])
            k, v = (v, k) if self.twist == "swap" else (k, v)
            name = self.config._attn_implementation
            backend = eager_attention_forward if name == "eager" else ALL_ATTENTION_FUNCTIONS[name]  # noqa: F821
            out, weights = backend(self, q, k, v, attention_mask, scaling=self.scaling)
            return self.o_proj((out * out.sigmoid() if self.twist == "gate" else out).flatten(2)), weights

    attention = model.model.layers[0].self_attn
    attention.__class__ = Attention
    for attention.twist in (None, twist):
        te.convert(model, "current")
        assert ("heads_backward" in ops_of(lambda: step(model))) == (attention.twist is None)


def test_delayed_scales_are_the_same_with_and_without_blocks():
    joined, apart = tiny("llama"), tiny("llama")
    for model in (joined, apart):
        te.convert(model, "delayed")
        for seed in range(3):
            step(model, seed)
    module_by_module(apart)
    assert relative_error(step(apart), step(joined)) < 0.1
    states = te.scaling_state_dict(apart)
    assert not any(states[f"model.layers.0.self_attn.{name}_proj._extra_state"][:, 1:].any() for name in "kv")
    weights = [
        state["model.layers.0.self_attn.q_proj._extra_state"][1] for state in (states, te.scaling_state_dict(joined))
    ]
    assert_equal(*weights)


def test_the_separate_scales_of_an_earlier_release_are_merged_on_load():
    earlier, model = tiny("llama"), tiny("llama")
    for each in (earlier, model):
        te.convert(each, "delayed")
    module_by_module(earlier)
    for module in earlier.modules():
        vars(module).pop("_scale_owner", None)
    step(earlier), step(earlier)
    saved = te.scaling_state_dict(earlier)
    te.load_scaling_state_dict(model, saved)
    parts = torch.stack([saved[f"model.layers.0.self_attn.{name}_proj._extra_state"] for name in "qkv"])
    merged = te.scaling_state_dict(model)["model.layers.0.self_attn.q_proj._extra_state"]
    assert_equal(
        (merged[:, 1], merged[:, 2:]),
        (parts[..., 1].where(parts[..., 1] > 0, torch.inf).amin(0), parts[..., 2:].amax(0)),
    )


def test_a_resumed_run_equals_an_unbroken_one():
    model, resumed = tiny("qwen3"), tiny("qwen3")
    for each in (model, resumed):
        te.convert(each, "delayed")
    step(model, 0), step(model, 1)
    te.load_scaling_state_dict(resumed, te.scaling_state_dict(model))
    twin, expected = copy.deepcopy(model), step(model, 2)
    assert_equal(step(resumed, 2), expected)
    assert_equal(step(twin, 2), expected)


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_the_kernels_match(family, kernel_device):
    model = tiny(family, kernel_device, num_hidden_layers=1)
    expected = step(model)
    te.convert(model, None)
    assert relative_error(step(model), expected) < 1e-5
