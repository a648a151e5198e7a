"""To the code around it, a converted module takes and returns what the original does."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import te_norms as te
from te_norms.runtime.slow_paths import warn_once
from tests.conversion.models import FAMILIES, assert_equal, step, tiny, tokens
from tests.conversion.test_any_model import Doubled, network
from tests.conversion.test_families import Casts


def calls_of(model, module):
    """The arguments that `module` gets in a forward of `model`."""
    calls = []
    with module.register_forward_pre_hook(lambda _, args, kwargs: calls.append((args, kwargs)), with_kwargs=True):
        model(tokens(), use_cache=False)
    return calls


@pytest.mark.parametrize("family", [*FAMILIES, "torch"])
def test_every_module_keeps_its_signature(family):
    model = network() if family == "torch" else tiny(family, num_hidden_layers=1)
    expected = [inspect.signature(module.forward) for module in model.modules()]
    te.convert(model)
    assert [inspect.signature(module.forward) for module in model.modules()] == expected


@pytest.mark.parametrize(
    ("family", "name", "keyword", "released_keyword"),
    [
        ("torch", "block.norm", "input", "x"),
        ("torch", "bare", "x", "x"),
        ("torch", "block.up", "input", "input"),
        ("llama", "model.norm", "hidden_states", "x"),
        ("llama", "model.layers.0.mlp", "x", "x"),
        ("gpt2", "transformer.h.0.mlp.c_fc", "x", "input"),
        ("gpt2", "transformer.h.0.mlp", "hidden_states", "x"),
    ],
)
def test_the_input_goes_by_keyword_too(family, name, keyword, released_keyword):
    module = (network() if family == "torch" else tiny(family)).eval().get_submodule(name)
    x = torch.randn(5, 24 if family == "torch" else 48)
    stock = module(**{keyword: x})
    te.convert(nn.Sequential(module, nn.Linear(1, 1)), "current")
    expected = module(x)
    assert (expected - stock).norm() < 0.1 * stock.norm()
    assert_equal([module(**{keyword: x}), module(**{released_keyword: x})], [expected] * 2)
    with pytest.raises(TypeError, match=f"missing 1 required positional argument: '{keyword}'"):
        module()
    with pytest.raises(TypeError, match=f"multiple values for argument '{keyword}'"):
        module(x, **{keyword: x})
    with pytest.raises(TypeError, match="unexpected keyword argument 'residual'"):
        module(x, residual=x)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "gpt_neox"])
def test_a_layer_takes_its_arguments_in_any_form(family):
    model = tiny(family, num_hidden_layers=1).eval()
    layer = next(module for module in model.modules() if hasattr(module, "mlp"))
    [(args, kwargs)] = calls_of(model, layer)
    bound = inspect.signature(layer.forward).bind(*args, **kwargs)
    bound.apply_defaults()
    by_name = {name: value for name, value in bound.arguments.items() if name != "kwargs"}
    expected = layer(*args, **kwargs)
    te.convert(model, None)
    with Casts() as casts:
        torch.testing.assert_close([layer(*bound.args), layer(**by_name)], [expected] * 2, rtol=0, atol=1e-5)
    assert casts.seen["norm_forward", False, True] == (8 if family == "gemma2" else 4)
    with pytest.raises(TypeError, match="multiple values for argument 'attention_mask'"):
        layer(*bound.args, attention_mask=None)
    with pytest.raises(TypeError, match="positional arguments"):
        layer(*bound.args, None)


def test_attention_gets_no_argument_that_its_layer_withholds():
    model = tiny("gpt2", num_hidden_layers=1)
    attention = model.transformer.h[0].attn
    [(_, expected)] = calls_of(model, attention)
    te.convert(model, None)
    [(_, actual)] = calls_of(model, attention)
    assert actual.keys() == expected.keys()


def tuple_forward(self, hidden_states, attention_mask=None, output_attentions=False, **kwargs):
    """What a GPT-2 layer does in transformers 4."""
    kwargs |= {"attention_mask": attention_mask, "output_attentions": output_attentions}
    branch, weights = self.attn(self.ln_1(hidden_states), **kwargs)
    stream = hidden_states + branch
    stream = stream + self.mlp(self.ln_2(stream))
    return (stream, weights) if output_attentions else (stream,)


def post_norm_forward(self, hidden_states, **kwargs):
    stream = self.ln_1(hidden_states + self.attn(hidden_states, **kwargs)[0])
    return self.ln_2(stream + self.mlp(stream))


def scaled_forward(self, hidden_states, **kwargs):
    stream = 2 * hidden_states + self.attn(self.ln_1(hidden_states), **kwargs)[0]
    return stream + self.mlp(self.ln_2(stream))


def cache_returning_forward(self, hidden_states, use_cache=False, **kwargs):
    stream = hidden_states + self.attn(self.ln_1(hidden_states), **kwargs)[0]
    return (stream + self.mlp(self.ln_2(stream)),) + (None,) * (1 + bool(use_cache))


def gpt2_layer():
    return tiny("gpt2", num_hidden_layers=1, attn_implementation="eager").eval().transformer.h[0]


def install(forward, layer, monkeypatch):
    """Makes `forward` that of the layer's class, as if from another version of transformers."""
    monkeypatch.setattr(forward, "__module__", type(layer).__module__)
    monkeypatch.setattr(type(layer), "forward", forward)


@pytest.mark.parametrize("saved_before", [False, True])
def test_a_layer_that_returns_tuples_is_fused(saved_before, monkeypatch):
    original, layer, x = gpt2_layer(), gpt2_layer(), torch.randn(2, 9, 48)
    if not saved_before:
        install(tuple_forward, layer, monkeypatch)
    assert te.convert(layer, None)[""].action == "fused"
    saved = pickle.dumps(layer)
    install(tuple_forward, layer, monkeypatch)
    layer = pickle.loads(saved) if saved_before else layer
    for args, kwargs in [((), {}), ((None, True), {}), ((), {"output_attentions": True})]:
        actual, expected = layer(x, *args, **kwargs), original(x, *args, **kwargs)
        assert type(actual) is tuple
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    with Casts() as casts, te.autocast(recipe="current"):
        layer(x)
    assert casts.seen["norm_forward", True, False] == 2


@pytest.mark.parametrize("forward", [post_norm_forward, scaled_forward, cache_returning_forward])
def test_a_layer_that_computes_something_else_is_not_fused(forward, monkeypatch):
    original, layer, x = gpt2_layer(), gpt2_layer(), torch.randn(2, 9, 48)
    te.convert(layer, None)
    saved, layer = pickle.dumps(layer), copy.deepcopy(original)
    install(forward, layer, monkeypatch)
    assert te.convert(layer, None)[""][2:4] == ("left alone", "its forward is not one that te_norms can fuse")
    warn_once.cache_clear()
    with pytest.warns(te.SlowPathWarning, match="no longer fused"):
        loaded = pickle.loads(saved)
    expected = original(x, use_cache=True)
    torch.testing.assert_close([layer(x, use_cache=True), loaded(x, use_cache=True)], [expected] * 2, rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_attention_weights_are_returned(family):
    model = tiny(family, num_hidden_layers=1, attn_implementation="eager").eval()
    expected = model(tokens(), output_attentions=True).attentions
    te.convert(model, None)
    assert len(expected) == 1
    torch.testing.assert_close(model(tokens(), output_attentions=True).attentions, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("recipe", [None, "current"])
def test_a_model_with_no_converted_gemm_warns(recipe):
    model = tiny("falcon")
    expected = step(model)
    with pytest.warns(te.SlowPathWarning, match=r"no linear layer of FalconForCausalLM.*4 left alone \(transformers"):
        te.convert(model, recipe)
    torch.testing.assert_close(step(model), expected, rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("build", "skip", "why"),
    [
        (lambda: Doubled(8, 8), None, "tests defines its class"),
        (lambda: nn.Linear(8, 8), "1", "skipped on request"),
        (lambda: nn.Conv1d(8, 8, 1), None, "it has none"),
    ],
)
def test_that_warning_says_why_and_comes_before_any_change(build, skip, why):
    model = nn.Sequential(nn.LayerNorm(8), build())
    with pytest.raises(te.SlowPathWarning, match=why):
        te.convert(model, skip=skip)
    assert type(model[0]) is nn.LayerNorm


@pytest.mark.filterwarnings("error")
def test_a_native_gemm_or_a_wish_for_norms_alone_needs_no_warning():
    assert te.convert(nn.Sequential(nn.LayerNorm(16), te.Linear(16, 16)))["0"].action == "swapped"
    assert te.convert(nn.LayerNorm(16), None)[""].action == "swapped"
