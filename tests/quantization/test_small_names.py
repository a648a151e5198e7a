"""Names that Transformer Engine programs import and call on their way to training."""

import pickle

import pytest
import torch

import te_norms as te
from te_norms.gemm.availability import get_device_compute_capability, is_bf16_available
from te_norms.modules.model_init import fp8_model_init, quantized_model_init


def test_the_device_queries(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for capability, available in (((7, 5), False), ((8, 0), True)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda capability=capability: capability)
        assert get_device_compute_capability() == capability and is_bf16_available() is available
        assert ("7.5" in is_bf16_available(return_reason=True)[1]) is not available
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert is_bf16_available(True) == (False, "there is no GPU")
    with pytest.raises(RuntimeError, match="needs a GPU"):
        get_device_compute_capability()


def test_nvfp4_can_be_built_and_asked_about_but_not_run():
    recipe = te.recipe.NVFP4BlockScaling(disable_rht=True, fp4_format=te.recipe.Format.E2M1)
    assert isinstance(recipe, te.recipe.Recipe) and recipe.nvfp4() and not recipe.mxfp8()
    assert pickle.loads(pickle.dumps(recipe)) == recipe and not te.get_default_recipe().nvfp4()
    layer, x = te.Linear(8, 8, device="cpu"), torch.randn(2, 8)
    for use in (
        lambda: te.autocast(recipe=recipe),
        lambda: te.set_recipe(layer, recipe),
        lambda: te.convert(torch.nn.Sequential(torch.nn.Linear(16, 16)), recipe),
    ):
        with pytest.raises(NotImplementedError, match="cannot run NVFP4BlockScaling"):
            use()
    with te.autocast(enabled=False, recipe=recipe):
        torch.testing.assert_close(layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias))
    with pytest.raises(ValueError, match="fp8_format"):
        te.recipe.DelayedScaling(fp8_format=te.recipe.Format.E2M1)


@pytest.mark.parametrize("context", [quantized_model_init, fp8_model_init])
def test_model_init_is_accepted_while_it_is_off(context):
    with context(enabled=False, recipe=te.recipe.DelayedScaling(), preserve_high_precision_init_val=True):
        assert te.Linear(8, 8, device="cpu").weight.dtype == torch.float32
    with pytest.raises(TypeError, match="recipe"), context(False, 3):
        pass


@pytest.mark.parametrize("module", [te.Linear, te.LayerNormLinear, te.LayerNormMLP])
def test_warm_up_hints_bind_no_size(module):
    assert module(8, 8, device="cpu", seq_length=128, micro_batch_size=2)(torch.randn(3, 8)).shape == (3, 8)
    for name, value in (("seq_length", -1), ("micro_batch_size", 2.5)):
        with pytest.raises(ValueError, match=f"{name} must be a positive integer"):
            module(8, 8, device="cpu", **{name: value})
