"""Norms and layers are recognised by what they compute, and a near miss is left alone."""

import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import te_norms as te
from te_norms.modules.conversion import contract, register_class
from te_norms.runtime.slow_paths import warn_once
from tests.conversion.models import RELATIVES, assert_equal, relative_error, step, tiny, tokens
from tests.conversion.test_families import Casts

WIDTH = 32


def unit(x, eps):
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


NORMS = {
    "llama": lambda m, x: m.gain * unit(x, m.tiny).to(x.dtype),
    "fp32": lambda m, x: (m.gain * unit(x, m.tiny)).to(x.dtype),
    "offset": lambda m, x: ((1 + m.gain.float()) * unit(x, m.tiny)).to(x.dtype),
    "centered": lambda m, x: (m.gain * unit(x.float() - x.float().mean(-1, keepdim=True), m.tiny)).to(x.dtype),
    "fixed eps": None,  # a constant in the forward
}
NEAR_NORMS = {
    "offset in bf16": lambda m, x: ((1 + m.gain) * unit(x, m.tiny)).to(x.dtype),
    "eps outside": lambda m, x: (m.gain * x / (x.float().square().mean(-1, keepdim=True).sqrt() + m.tiny)).to(x.dtype),
    "twice the eps": lambda m, x: (m.gain * unit(x, 2 * m.tiny)).to(x.dtype),
    "grouped": lambda m, x: (m.gain * unit(x.view(-1, WIDTH // 2), m.tiny).view(x.shape)).to(x.dtype),
    "by head": lambda m, x: NORMS["fp32"](m, x.view(-1, WIDTH)).view(x.shape),
    "dropout": lambda m, x: F.dropout(NORMS["fp32"](m, x), 1e-6, m.training),
    "clamped": lambda m, x: NORMS["fp32"](m, x).clamp(-1e4, 1e4),
    "detached": lambda m, x: NORMS["fp32"](m, x.detach()),
    "fp32 result": lambda m, x: m.gain * unit(x, m.tiny),
    "stateful": lambda m, x: setattr(m, "last", 1) or NORMS["fp32"](m, x),
}


class Custom(nn.Module):
    def __init__(self, kind="fp32"):
        super().__init__()
        self.kind, self.tiny, self.gain = kind, 1e-6, nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        if self.kind == "fixed eps":
            return (self.gain * unit(x, 1e-3)).to(x.dtype)
        return (NORMS | NEAR_NORMS)[self.kind](self, x)


def test_each_instance_of_a_norm_class_is_judged_by_itself(default_device):
    model = nn.ModuleDict({kind: Custom(kind) for kind in NORMS | NEAR_NORMS}).to(default_device, torch.bfloat16).eval()
    original, x = copy.deepcopy(model), 3e-3 * torch.randn(256, WIDTH, device=default_device).bfloat16()
    assert [entry.name for entry in te.convert(model, None).entries] == list(NORMS)
    assert not hasattr(model["stateful"], "last")
    for eps in (1e-6, 1e-4):
        for kind in NORMS:
            model[kind].tiny = original[kind].tiny = eps
            assert (model[kind](x) != original[kind](x)).float().mean() < 0.002
    model["llama"].kind = "offset"
    warn_once.cache_clear()
    with pytest.warns(te.SlowPathWarning, match="`kind` of a converted module has changed"):
        assert_equal(model["llama"](x), NORMS["offset"](model["llama"], x))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask=None):
        return self.a(x).cumsum(-2) * self.b(x).sigmoid() + (0 if mask is None else mask)


class Peeking(Mixer):
    def forward(self, x, mask=None):
        return self.a(x) + self.b(x) + (x if mask is not None else 0)


class FeedForward(nn.Module):
    def __init__(self, swapped=False):
        super().__init__()
        self.swapped, self.both, self.out = swapped, nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        a, b = self.both(x).chunk(2, dim=-1)
        return self.out(a * F.silu(b) if self.swapped else F.silu(a) * b)


class Block(nn.Module):
    def __init__(self, quirk=None, mixer=Mixer):
        super().__init__()
        self.quirk, self.gain, self.rate = quirk, 0.5, 0.25
        self.n1, self.mix, self.n2, self.ff = Custom(), mixer(), Custom(), FeedForward(quirk == "swapped")

    def forward(self, x, mask=None, **options):
        normed = self.n1(x)
        branch = F.dropout(self.mix(normed, mask), self.rate, self.training or self.quirk == "always drops")
        if self.quirk == "skips" and self.training and random.random() < 1e-9:
            return x
        if self.quirk == "scales in training" and self.training:
            branch = branch * 2
        if self.quirk == "extra call":
            self.n2(x)
        h = (normed if self.quirk == "post-norm residual" else x) + branch * self.gain
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.quirk != "frozen"):
            branch = self.ff(self.n2(h))
        if self.quirk in ("takes a tuple", "adds up a tuple") and isinstance(branch, tuple):
            branch = branch[0] if self.quirk == "takes a tuple" else branch[0] + branch[1]
        if self.quirk == "looks at the mask" and isinstance(mask, torch.Tensor):
            branch = branch * mask * 2
        return h if options.get("early") else h + branch


FUSIBLE = None, "swapped", "takes a tuple"


def results(block, *args, **kwargs):
    torch.manual_seed(0)
    x = torch.randn(2, 5, WIDTH, requires_grad=True)
    y = block(x, *args, **kwargs)
    return y, torch.autograd.grad(y.square().mean(), [x, *block.parameters()], allow_unused=True)


@pytest.mark.parametrize(
    "quirk",
    [
        *FUSIBLE,
        "always drops",
        "skips",
        "scales in training",
        "extra call",
        "post-norm residual",
        "frozen",
        "adds up a tuple",
        "looks at the mask",
    ],
)
def test_a_layer_is_fused_only_if_every_step_has_its_place(quirk):
    model = nn.ModuleList([Block(), Block(quirk)])
    expected = results(model[1], torch.ones(WIDTH))
    report = te.convert(model.eval(), None)
    assert (report["0"].action, report["0.ff"].action) == ("fused", "fused")
    assert (report["1"].action == "fused") == (quirk in FUSIBLE)
    assert ("1.ff" in [entry.name for entry in report.entries]) == (quirk != "swapped")
    torch.testing.assert_close(results(model[1].train(), torch.ones(WIDTH)), expected, rtol=0, atol=1e-5)


def test_a_changed_attribute_or_a_hidden_keyword_runs_the_layers_own_forward():
    original = Block()
    block = copy.deepcopy(original)
    te.convert(block, None)
    warn_once.cache_clear()
    with pytest.warns(te.SlowPathWarning, match="given `early`"):
        torch.testing.assert_close(results(block, early=True), results(original, early=True))
    block.gain = original.gain = 2.0
    with pytest.warns(te.SlowPathWarning, match="`gain` of a converted module has changed"):
        torch.testing.assert_close(results(block), results(original))


@pytest.mark.parametrize(("mixer", "dense"), [(Mixer, 0), (Peeking, 1)])
def test_attention_that_may_read_its_input_gets_high_precision_too(mixer, dense):
    block = Block(mixer=mixer)
    te.convert(block, "current")
    with Casts() as casts:
        results(block, torch.ones(WIDTH))
    assert (casts.seen["norm_forward", True, True], casts.seen["norm_forward", True, False]) == (dense, 2 - dense)


def test_a_large_model_is_probed_once_and_with_no_trace(monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(hidden_size=8192, intermediate_size=28672, num_hidden_layers=8)
    probed, probe = [], contract._probe_layer
    monkeypatch.setattr(contract, "_probe_layer", lambda *args: probed.append(1) or probe(*args))
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
        states = torch.get_rng_state(), random.getstate()
        with torch.inference_mode(), torch.autocast("cpu"):
            report = te.convert(model, skip_small=True)
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert len(probed) == 1
    assert report["model.layers.7.input_layernorm"].reason == "norm + cast for q_proj, k_proj, v_proj"


@pytest.mark.parametrize("family", RELATIVES)
def test_llamas_relatives_need_no_entry(family, default_device):
    expected = step(tiny(family, default_device, num_hidden_layers=1))
    model = tiny(family, default_device, num_hidden_layers=1)
    assert te.convert(model, None)["model.layers.0"].action == "fused"
    loaded = pickle.loads(pickle.dumps(model))
    torch.testing.assert_close(step(loaded), expected, rtol=0, atol=1e-5)
    te.convert(loaded, "rowwise")
    assert 0.001 < relative_error(step(loaded), expected) < 0.2
    te.revert(model)
    assert b"te_norms" not in pickle.dumps(model)


def test_projections_share_a_cast_where_no_norm_precedes_them():
    model = tiny("olmo2", num_hidden_layers=1)
    te.convert(model)
    with Casts() as casts:
        model(tokens())
    assert casts.seen["cast", True, False] == 8  # five weights, and the inputs of attention, o_proj and the MLP
    assert casts.seen["cast_joined", True, False] == 1


@pytest.mark.parametrize("kind", ["vit", "clip_vision_model", "siglip_vision_model", "dinov2"])
def test_vision_blocks_are_fused(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, image_size=8, patch_size=4, hidden_dropout_prob=0.1, **sizes)
    model, pixels = transformers.AutoModel.from_config(config).train(), torch.randn(2, 3, 8, 8)

    def run():
        torch.manual_seed(0)
        y = model(pixels).last_hidden_state
        return y, torch.autograd.grad((y * torch.randn_like(y)).mean(), list(model.parameters()), allow_unused=True)

    expected = run()
    te.convert(model, None)
    torch.testing.assert_close(run(), expected, rtol=1e-4, atol=1e-5)
    with Casts() as casts, te.autocast(recipe="current"):
        run()
    assert casts.seen["norm_forward", True, False] + casts.seen["norm_forward", True, True] == 2
    assert casts.seen["activation_forward", True, False] >= 1


def test_a_registered_class_is_taken_at_its_word():
    class Dense(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + self.bias

    linear, x = Dense(WIDTH, WIDTH), torch.randn(4, WIDTH)
    expected = linear(x)
    with pytest.raises(TypeError, match="like must be a subclass"):
        register_class(Dense, linear)
    register_class(Dense, like=nn.Linear)
    assert te.convert(linear).fp8_share == 1
    assert 0 < (linear(x) - expected).norm() < 0.1 * expected.norm()
    te.revert(linear)
    assert type(linear) is Dense


@pytest.mark.parametrize("model_type", ["smollm3", "qwen3_moe", "gpt_oss", "starcoder2"])
def test_a_sample_of_every_causal_lm(model_type):
    pytest.importorskip("transformers")
    from ci import convert_all

    model = convert_all.tiny_model(model_type)
    outcome = convert_all.compare(model, convert_all.step(model))
    assert outcome.error < convert_all.TOLERANCE and outcome.fused_norms and outcome.fused_head
