"""PEFT's LoRA on the native modules."""

import copy
import importlib
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import te_norms as te
from te_norms.runtime.imports import when_imported
from tests.support.ops import assert_near, leaf
from tests.support.training import assert_same, compiled

SPLIT = {"parameters_split": {"query": 16, "key": 8}}


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


class Model(nn.Module):
    def __init__(self, device, **options):
        super().__init__()
        self.qkv = te.LayerNormLinear(32, 24, device=device, **options)
        self.proj = te.Linear(24, 32, device=device, return_bias=True)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)

    def forward(self, x, first=None, **keywords):
        results = self.qkv(x, first, **keywords)
        y, *others = results if isinstance(results, tuple) else (results,)
        return sum(self.proj(y, is_first_microbatch=first)), *others


def adapted(peft, model, **options):
    options = {"r": 4, "lora_alpha": 8, "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["qkv", "proj"], **options))


def adapter(layer, x):
    return x @ layer.lora_A.default.weight.T @ layer.lora_B.default.weight.T * 2


@pytest.mark.parametrize("recipe", [None, "current"])
@pytest.mark.parametrize(
    ("options", "stream"),
    [
        ({}, None),
        (SPLIT | {"normalization": "RMSNorm", "zero_centered_gamma": True, "bias": False}, "residual"),
        ({"return_layernorm_output": True, "return_bias": True}, "return_residual"),
    ],
)
def test_adapters_read_what_the_weight_reads(peft, options, stream, recipe, default_device):
    model = Model(default_device, **options)
    te.set_recipe(model, recipe)
    base, x, residual = copy.deepcopy(model), *(leaf(5, 3, 32, device=default_device) for _ in range(2))
    keywords = {None: {}, "residual": {"residual": residual}, "return_residual": {"return_residual": True}}[stream]
    results = adapted(peft, model)(x, **keywords)

    h, gamma = x + residual if stream == "residual" else x, base.qkv.layer_norm_weight
    if "normalization" in options:
        normed = F.rms_norm(h, (32,), 1 + gamma, 1e-5)
    else:
        normed = F.layer_norm(h, (32,), gamma, base.qkv.layer_norm_bias)
    y, *others = base.qkv(x, **keywords) if stream else (base.qkv(x),)
    y = y + adapter(model.qkv, normed)
    expected = sum(base.proj(y)) + adapter(model.proj, y), *others

    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert len(trained) == 4 and all("lora_" in name for name in trained)
    dy = torch.randn_like(x)
    ours, theirs = (
        (*outs, *torch.autograd.grad((outs[0] + outs[-1]), (x, *trained.values()), dy)) for outs in (results, expected)
    )
    for actual, wanted in zip(ours, theirs, strict=True):
        assert_near(actual, wanted, 2e-5)


@pytest.mark.parametrize("options", [{}, SPLIT])
@pytest.mark.filterwarnings("ignore:.*lora_bias=True")  # PEFT sees no `bias` on a split layer
def test_save_load_merge_and_unmerge(peft, options, default_device, tmp_path):
    base, x = Model(default_device, **options), leaf(6, 32, device=default_device)
    model = adapted(peft, copy.deepcopy(base), lora_bias=True)
    (expected,) = model(x)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    assert_same(loaded(x)[0], expected)

    with te.autocast():
        model(x, True)
        model.merge_adapter(safe_merge=True)
        assert_same(model(x, False), model(x))  # the cached FP8 weights are not the old ones
    assert_near(model(x)[0], expected, 2e-5)
    with model.disable_adapter():
        assert_near(model(x)[0], base(x)[0], 2e-5)
    assert_near(model(x)[0], expected, 2e-5)
    merged = loaded.merge_and_unload()
    assert type(merged.qkv) is te.LayerNormLinear and merged.state_dict().keys() == base.state_dict().keys()
    assert_near(merged(x)[0], expected, 2e-5)


def test_it_trains_in_bf16_compiled_under_delayed_scaling(peft, default_device):
    model = adapted(peft, Model(default_device, **SPLIT).bfloat16())
    te.set_recipe(model, "delayed")
    twin, x = copy.deepcopy(model), leaf(6, 32, device=default_device, dtype=torch.bfloat16)

    def gradients(model, call):
        y, _ = call(x, return_residual=True)
        assert y.dtype == x.dtype
        return torch.autograd.grad(y.sum(), [p for p in model.parameters() if p.requires_grad])

    call = compiled(model.base_model.model, default_device, inductor=False)
    assert_same(gradients(model, call), gradients(twin, twin))


def test_the_rest_is_refused(peft):
    for layer, options, message in (
        ({}, {"use_dora": True}, "Dora"),
        (SPLIT, {"init_lora_weights": "pissa"}, "'pissa' with parameters_split"),
        (SPLIT, {"bias": "all"}, "bias='all' with parameters_split"),
        ({"parallel_mode": "column", "tp_size": 2}, {}, "tensor parallelism"),
    ):
        with pytest.raises(NotImplementedError, match=message):
            adapted(peft, Model("cpu", **layer), **options)
    model = adapted(peft, Model("cpu"))
    assert model.peft_config["default"]._custom_modules is None
    for keywords in ({"fp8_output": True}, {"fp8_grad": True}, {"adapter_names": ["default"]}):
        with pytest.raises(NotImplementedError, match=next(iter(keywords))):
            model.qkv(torch.randn(1, 32), **keywords)
    before = copy.deepcopy(model.qkv.base_layer.state_dict())
    nn.init.constant_(model.qkv.lora_B.default.weight, torch.nan)
    with pytest.raises(ValueError, match="not finite"):
        model.merge_adapter(safe_merge=True)
    assert_same(model.qkv.base_layer.state_dict(), before)


def test_a_module_is_met_whichever_is_imported_first(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("value = 3")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    when_imported("imported_late", lambda module: seen.append(module.value))
    assert importlib.util.find_spec("imported_late").origin.endswith("imported_late.py") and not seen
    module = importlib.import_module("imported_late")
    when_imported("imported_late", lambda module: seen.append(module.value + 1))
    del sys.modules["imported_late"]
    assert seen == [3, 4] and type(module.__loader__) is importlib.machinery.SourceFileLoader
