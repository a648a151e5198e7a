"""Libraries wrap a module's `forward`, and leave a copy of it on the module when they unwrap it."""

import pickle

import pytest
import torch
from torch import nn

import te_norms as te
from te_norms.runtime.slow_paths import warn_once
from tests.conversion.models import assert_equal, step, tiny, tokens
from tests.conversion.test_families import Casts

accelerate = pytest.importorskip("accelerate")


def offload(model):
    accelerate.cpu_offload(model, torch.device("cpu"))


def hook_twice(model):
    for module in model.modules():
        for _ in range(2):
            accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook(), append=True)


def unhook(model):
    accelerate.hooks.remove_hook_from_module(model, recurse=True)


def model_of(family):
    return tiny(family, num_hidden_layers=1, tie_word_embeddings=False).eval()


def logits(model):
    with torch.no_grad():
        return model(tokens(), use_cache=False).logits


def casts_of(model):
    with Casts() as casts:
        logits(model)
    return casts.seen


def assert_stock(model, family):
    assert_equal(logits(model), logits(model_of(family)))
    unhook(model)
    assert b"te_norms" not in pickle.dumps(model)
    assert not any("te_norms" in repr(getattr(m.forward, "__module__", "")) for m in model.modules())
    assert_equal(step(model), step(model_of(family)))


with_hooks = pytest.mark.parametrize(("family", "hook"), [("llama", offload), ("gpt2", hook_twice)])


@with_hooks
@pytest.mark.parametrize("unhook_first", [True, False])
def test_revert_after_hooks(family, hook, unhook_first):
    model = model_of(family)
    te.convert(model)
    hook(model)
    assert 0 < (logits(model) - logits(model_of(family))).norm() < 0.2 * logits(model).norm()
    if unhook_first:
        unhook(model)
    te.revert(model)
    assert_stock(model, family)


@with_hooks
@pytest.mark.parametrize("convert_first", [True, False])
def test_hooks_that_came_and_went_leave_everything_fused(family, hook, convert_first):
    model, untouched = model_of(family), model_of(family)
    report = te.convert(untouched)
    if convert_first:
        te.convert(model)
    hook(model)
    unhook(model)
    if not convert_first:
        assert te.convert(model) == report
    assert casts_of(model) == casts_of(untouched)
    assert_equal(step(model), step(untouched))
    te.revert(model)
    assert_stock(model, family)


def test_compiling_right_after_hooks_are_gone_warns():
    torch._dynamo.reset()
    mlp, x = model_of("llama").model.layers[0].mlp, torch.randn(9, 48)
    te.convert(mlp)
    expected = mlp(x)
    hook_twice(mlp)
    unhook(mlp)
    warn_once.cache_clear()
    with pytest.warns(te.SlowPathWarning, match="compiled unfused"):
        torch.testing.assert_close(torch.compile(mlp, backend="eager", fullgraph=True)(x), expected)


@with_hooks
def test_a_second_conversion_goes_under_the_hooks(family, hook):
    model, untouched = model_of(family), model_of(family)
    te.convert(model)
    hook(model)
    for each in (model, untouched):
        te.convert(each, "rowwise", skip="mlp")
    assert (logits(model) - logits(untouched)).norm() < 1e-5
    te.revert(model)
    assert_stock(model, family)


def test_hooked_modules_are_left_alone_with_a_warning():
    model = model_of("llama")
    offload(model)
    with pytest.warns(te.SlowPathWarning, match="accelerate owns its forward"):
        assert te.convert(model)["model.layers.0.mlp.up_proj"].action == "left alone"
    torch.testing.assert_close(logits(model), logits(model_of("llama")), rtol=0, atol=1e-5)


@pytest.fixture
def accelerator():
    accelerate.state.AcceleratorState._reset_state(True)  # one state serves the whole process
    yield accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize("unwrap_first", [True, False])
def test_mixed_precision_wraps_and_unwraps_a_converted_module(accelerator, unwrap_first):
    linear, x = nn.Linear(32, 32), torch.randn(4, 32)
    stock = linear(x)
    te.convert(linear)
    in_fp8 = linear(x)
    accelerator.prepare(linear)
    assert te.convert(linear)[""].action == "cast"
    if unwrap_first:
        assert_equal(accelerator.unwrap_model(linear, keep_fp32_wrapper=False)(x), in_fp8)
    te.revert(linear)
    torch.testing.assert_close(linear(x), stock, rtol=0, atol=0.02)
    assert_equal(accelerator.unwrap_model(linear, keep_fp32_wrapper=False)(x), stock)
    assert te.convert(linear)[""].action == "cast"
    assert_equal(linear(x), in_fp8)


def test_any_wrapper_of_a_converted_forward_survives_revert():
    model = model_of("gpt2")
    te.convert(model)
    for module in model.modules():
        module.forward = lambda *args, inner=module.forward, **kwargs: inner(*args, **kwargs)
    te.revert(model)
    assert_equal(logits(model), logits(model_of("gpt2")))
