"""What a bound recipe does in eval mode."""

import copy
from unittest import mock

import pytest
import torch

import te_norms as te
from te_norms.modules.block import layer
from tests.conversion.models import step, tiny, tokens
from tests.support.training import assert_same


def logits(model):
    with torch.no_grad():
        return model(input_ids=tokens(next(model.parameters()).device)).logits


@pytest.mark.parametrize("recipe", ["delayed", "current"])
def test_high_precision_holds_in_eval_mode_alone(recipe, default_device):
    model, always, never = (tiny("llama", default_device) for _ in range(3))
    te.convert(model, recipe, evaluation="high_precision")
    te.convert(always, recipe)
    te.convert(never, None)
    for seed in range(2):
        assert_same(step(model.train(), seed), step(always, seed))
        assert_same(logits(model.eval()), logits(never))
    with te.autocast(recipe="blockwise"):
        assert_same(logits(model), logits(never))


def test_weights_are_stored_for_the_recipe_that_trains():
    layer = te.Linear(8, 8, device="cpu").requires_grad_(False).eval()
    te.set_recipe(layer, "blockwise", evaluation="high_precision")
    te.quantize_weights(layer)
    assert layer.weight.spec.block == (128, 128)


def test_cached_weights_are_cast_once_for_a_whole_generation(default_device):
    model, plain = tiny("llama", default_device).eval(), tiny("llama", default_device).eval()
    te.convert(model, evaluation="cached")
    te.convert(plain)
    options = {"max_new_tokens": 3, "do_sample": False}
    with mock.patch.object(layer, "_cast_weight", wraps=layer._cast_weight) as cast, torch.inference_mode():
        generated = model.generate(tokens(default_device), **options)
    assert cast.call_count == 2 * 4 and not any(call.args[1].columnwise for call in cast.call_args_list)
    assert_same(generated, plain.generate(tokens(default_device), **options))
    model.train()
    assert not any(module._weight_cache.operands for module in model.modules() if hasattr(module, "_weight_cache"))


def fused_step(model):
    step(model)
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


CHANGES = {
    "in place": lambda model: torch.nn.init.normal_(model.model.layers[0].self_attn.v_proj.weight),
    "replaced": lambda model: setattr(model.model.layers[1].mlp.down_proj.weight, "data", torch.randn(48, 80)),
    "loaded": lambda model: model.load_state_dict({name: -each for name, each in model.state_dict().items()}),
    "data, then eval": lambda model: (model.model.layers[0].mlp.up_proj.weight.data.mul_(2), model.eval()),
    "stepped": fused_step,
}


@pytest.mark.parametrize("change", CHANGES)
def test_cached_weights_follow_a_change(change):
    model = tiny("llama").eval()
    te.convert(model, evaluation="cached")
    before = logits(model)
    CHANGES[change](model)
    assert_same(after := logits(model), logits(copy.deepcopy(model)))
    assert not torch.equal(after, before)


def test_cached_weights_follow_a_merge():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny("llama"), peft.LoraConfig(init_lora_weights=False)).eval()
    te.convert(model, evaluation="cached")
    logits(model)
    model.merge_adapter()
    assert_same(logits(model), logits(copy.deepcopy(model)))


@pytest.mark.parametrize("bind", [te.convert, te.set_recipe])
def test_an_unknown_choice_is_refused(bind):
    with pytest.raises(ValueError, match="evaluation must be one of"):
        bind(te.Linear(8, 8, device="cpu"), "current", evaluation="bf16")
