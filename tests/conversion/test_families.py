"""A converted Hugging Face model computes what the original does, and fuses what its report says."""

import copy
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import te_norms as te
from te_norms.runtime.options import decode
from tests.conversion.models import (
    FAMILIES,
    RECIPES,
    UNKNOWN,
    assert_equal,
    module_by_module,
    relative_error,
    step,
    tiny,
    tokens,
)


class Casts(TorchDispatchMode):
    """Counts te_norms' ops, as (name, writes FP8, writes high precision)."""

    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        names = [argument.name for argument in op._schema.arguments]
        if op.namespace == "te_norms" and "request" in names:
            request = decode(args[names.index("request")])
            self.seen[op._opname, request.spec is not None, request.dense] += 1
        return op(*args, **(kwargs or {}))


def unfused(model):
    """A hook on each module has all of them run one by one."""
    for module in model.modules():
        module.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("family", [*FAMILIES, *UNKNOWN])
def test_without_a_recipe_logits_and_gradients_match(family):
    model = tiny(family)
    expected = step(model)
    report = te.convert(model, recipe=None)
    torch.testing.assert_close(step(model), expected, rtol=0, atol=1e-5)
    assert any(entry.action == "fused" for entry in report.entries) == (family in FAMILIES)
    te.revert(model)
    assert_equal(step(model), expected)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_kernels_match_too(family, kernel_device):
    model = tiny(family, kernel_device, num_hidden_layers=1)
    expected = step(model)
    te.convert(model, recipe=None)
    torch.testing.assert_close(step(model), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("recipe", RECIPES)
def test_fp8_stays_close_on_the_default_device(recipe, default_device):
    model = tiny("llama", default_device, torch.bfloat16)
    expected = step(model)
    te.convert(model, recipe)
    for _ in range(3):  # delayed scaling starts with no history
        assert 0.02 < relative_error(step(model), expected) < 0.2


@pytest.mark.parametrize("family", [*FAMILIES, *UNKNOWN])
def test_fp8_stays_close_for_every_family(family):
    model = tiny(family)
    expected = step(model)
    te.convert(model, "rowwise")
    assert 0.01 < relative_error(step(model), expected) < 0.2


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt2"])
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
def test_each_norm_rounds_as_its_family_does(family, weight_dtype):
    model = tiny(family, dtype=weight_dtype)
    norms = [module for module in model.modules() if type(module).__name__.endswith("Norm")]
    inputs = [torch.randn(256, norm.weight.numel()).bfloat16() for norm in norms]
    expected = [norm(x) for norm, x in zip(norms, inputs, strict=True)]
    te.convert(model, None)
    for norm, x, y in zip(norms, inputs, expected, strict=True):
        assert type(norm).__name__.startswith("Fused")
        assert norm(x).dtype == y.dtype
        assert (norm(x) != y).float().mean() < 0.002  # the wrong rounding changes a quarter


@pytest.mark.parametrize("recipe", RECIPES)
def test_fusing_the_norms_changes_no_byte(recipe):
    fused, separate = tiny("qwen2", hidden_act="relu"), unfused(tiny("qwen2", hidden_act="relu"))
    te.convert(fused, recipe)
    te.convert(separate, recipe)
    module_by_module(fused)
    for seed in range(3):  # the delayed scales of the shared casts must follow those of the separate ones
        ours, theirs = step(fused, seed), step(separate, seed)
        assert_equal(ours["logits"], theirs["logits"])
        assert relative_error(ours, theirs) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_a_layer_writes_fp8_alone_between_norm_and_gemm(family):
    model = tiny(family, num_hidden_layers=1)
    report = te.convert(model)
    module_by_module(model)
    model(tokens(), output_attentions=True, output_hidden_states=True)  # leaves hooks of transformers' own
    with Casts() as casts:
        model(tokens())
    linears = sum(entry.kind in ("Linear", "Conv1D") and entry.action != "left alone" for entry in report.entries)
    assert {key: count for key, count in casts.seen.items() if key[1]} == {
        ("norm_forward", True, False): 2,
        ("activation_forward", True, False): 1,
        ("cast", True, False): linears + 1,  # the weights, and the input of attention's output projection
    }


def test_delayed_scales_learn_nothing_without_gradients():
    quiet, evaluated = tiny("llama"), tiny("llama")
    for model in (quiet, evaluated):
        te.convert(model, "delayed")
        step(model)
    with torch.no_grad():
        evaluated(inputs_embeds=torch.eye(48)[None])  # a norm's output is at its largest for a one-hot row
    assert_equal(step(evaluated, 1), step(quiet, 1))


def test_calibrating_in_fp8_records_what_a_fused_activation_casts():
    model = tiny("llama")
    te.convert(model, None)
    with torch.no_grad(), te.autocast(recipe="delayed", calibrating=True):
        model(inputs_embeds=torch.eye(48)[None])
    assert model.model.layers[0].mlp.down_proj._scaling.forward_amax.all()


@pytest.mark.parametrize("bound", [None, "mxfp8"])
def test_an_enclosing_autocast_wins(bound):
    model, other = tiny("llama"), tiny("llama")
    plain = step(model)
    te.convert(model, bound)
    te.convert(other, "rowwise")
    with te.autocast(recipe="rowwise"):
        assert_equal(step(model), step(other))
    with te.autocast(enabled=False):
        assert relative_error(step(model), plain) < 1e-5


def test_projections_with_different_recipes_share_no_cast():
    fused, separate = tiny("llama", hidden_act="relu"), unfused(tiny("llama", hidden_act="relu"))
    for model in (fused, separate):
        te.convert(model, "current", skip=["layers.1.self_attn.q_proj", "layers.1.mlp.up_proj"])
        te.set_recipe(model.model.layers[0].self_attn.k_proj, "mxfp8")
        te.set_recipe(model.model.layers[0].mlp.gate_proj, None)
    assert_equal(step(fused)["logits"], step(separate)["logits"])


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_torch_autocast_with_fp32_parameters(family):
    model = tiny(family)
    with torch.autocast("cpu", torch.bfloat16):
        expected = step(model)
        te.convert(model, None)
        actual = step(model)
        te.convert(model, "rowwise")
        in_fp8 = step(model)
    assert {name: t.dtype for name, t in in_fp8.items()} == {name: t.dtype for name, t in expected.items()}
    assert relative_error(actual, expected) < 0.03
    assert relative_error(in_fp8, expected) < 0.2


def test_hooks_see_real_tensors_and_their_changes_count():
    original = tiny("llama")
    model = copy.deepcopy(original)
    te.convert(model, "rowwise")
    seen = {}
    for each in (original, model):
        first, second = each.model.layers
        first.self_attn.q_proj.register_forward_pre_hook(lambda _, args: args[0].mul_(-1))  # k and v see this too
        first.mlp.act_fn.register_forward_hook(lambda _, __, out: out + 1)
        second.input_layernorm.register_forward_hook(lambda _, __, out: out.flip(-1))
        second.mlp.register_forward_pre_hook(lambda _, args, each=each: seen.update({each: args[0].detach()}))
    assert relative_error(step(model), step(original)) < 0.2
    assert (seen[model] - seen[original]).norm() < 0.2 * seen[original].norm()


def test_an_activation_with_no_kernel_is_left_alone():
    model = tiny("llama", hidden_act="mish")
    expected = step(model)
    report = te.convert(model, None)
    assert report["model.layers.0.mlp"][2:4] == ("left alone", "MishActivation has no fused form")
    assert report["model.layers.0.mlp.down_proj"].action == "cast"
    torch.testing.assert_close(step(model), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "name", ["swish", "relu", "relu2", "gelu", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "quick_gelu"]
)
@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_each_fused_activation_is_the_one_that_it_replaces(family, name):
    mlp = tiny(family, hidden_act=name, num_hidden_layers=1).base_model.layers[0].mlp
    x = 3 * torch.randn(9, 48)
    expected = mlp(x)
    assert te.convert(mlp, None)[""].action == "fused"
    torch.testing.assert_close(mlp(x), expected, rtol=1e-5, atol=1e-5)


def test_cross_attention_keeps_the_stock_layer():
    model = tiny("gpt2", add_cross_attention=True).eval()
    memory = torch.randn(2, 5, 48)
    expected = model(tokens(), encoder_hidden_states=memory).logits
    assert te.convert(model, None)["transformer.h.0"].action == "left alone"
    torch.testing.assert_close(model(tokens(), encoder_hidden_states=memory).logits, expected, rtol=0, atol=1e-5)


def test_a_forward_that_others_own_is_reported_and_kept():
    model = tiny("llama")
    layer = model.model.layers[0]
    for module in (layer.input_layernorm, layer.mlp, model.model.layers[1].self_attn):
        module.forward = lambda *args, stock=module.forward, **kwargs: stock(*args, **kwargs)
    expected = step(model)
    report = te.convert(model, "rowwise")
    for name in ("0.input_layernorm", "0.mlp", "1.self_attn"):
        assert "tests owns its forward" in report[f"model.layers.{name}"].reason
    assert report["model.layers.0.self_attn.q_proj"].action == "cast"
    assert relative_error(step(model), expected) < 0.2


def test_a_patched_class_is_reported_and_kept(monkeypatch):
    model = tiny("llama")
    monkeypatch.setattr(type(model.model.norm), "forward", lambda self, x: x * self.weight)
    expected = step(model)
    assert te.convert(model, None)["model.norm"].reason == "tests owns its forward"
    torch.testing.assert_close(step(model), expected, rtol=0, atol=1e-5)


def test_a_layer_casts_for_itself_if_a_hook_changes_its_recipe():
    def output(observes_the_activation):
        mlp, context = tiny("llama").model.layers[0].mlp, te.autocast(recipe="current")
        te.convert(mlp, "delayed")
        x = torch.randn(2, 9, 48)
        for _ in range(2):
            mlp(x / 30).sum().backward()  # leaves scales that would clip the next input
        mlp.down_proj.register_forward_pre_hook(lambda *_: context.__enter__())
        mlp.down_proj.register_forward_hook(lambda *_: context.__exit__())
        if observes_the_activation:  # it is then not fused, and casts nothing
            mlp.act_fn.register_forward_hook(lambda *_: None)
        return mlp(x)

    torch.testing.assert_close(output(False), output(True))


def test_a_converted_norm_refuses_a_bad_eps():
    norm = torch.nn.Sequential(torch.nn.LayerNorm(8))
    te.convert(norm, None)
    with pytest.raises(ValueError, match="eps must be finite"):
        norm[0].eps = -1.0
    assert norm[0].eps == 1e-5
