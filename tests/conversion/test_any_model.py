"""`convert` and `revert` on plain PyTorch models. Nothing here needs transformers."""

import copy
import subprocess
import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn

import te_norms as te
from te_norms.runtime.slow_paths import warn_once


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def network():
    torch.manual_seed(0)
    block = OrderedDict(
        norm=nn.LayerNorm(24), up=nn.Linear(24, 40), act=nn.GELU(), rms=nn.RMSNorm(40), down=nn.Linear(40, 24, False)
    )
    parts = OrderedDict(
        block=nn.Sequential(block),
        plane=nn.LayerNorm((5, 24), bias=False),
        bare=nn.RMSNorm(24, 1e-3, elementwise_affine=False),
        custom=Doubled(24, 24),
        head=nn.Linear(24, 7),
    )
    return nn.Sequential(parts)


def results(model, x):
    y = model(x)
    return y, torch.autograd.grad(y.square().mean(), list(model.parameters()))


def actions(report):
    return {entry.name: entry.action for entry in report.entries}


def test_safe_swaps_keep_the_results_and_revert_leaves_no_trace():
    model, x = network(), torch.randn(3, 5, 24)
    before = [(type(module), set(vars(module))) for module in model.modules()]
    expected = results(model, x)
    assert actions(te.convert(model, None)) == {
        **dict.fromkeys(("block.norm", "block.rms", "plane", "bare"), "swapped"),
        **dict.fromkeys(("block.up", "block.down"), "cast"),
        **dict.fromkeys(("custom", "head"), "left alone"),
    }
    assert isinstance(model.block.norm, nn.LayerNorm)
    torch.testing.assert_close(results(model, x), expected, rtol=0, atol=1e-5)
    te.convert(model, "delayed")
    assert 1e-3 < (results(model, x)[0] - expected[0]).norm() / expected[0].norm() < 0.1
    te.revert(model)
    assert [(type(module), set(vars(module))) for module in model.modules()] == before
    assert not model._forward_pre_hooks
    torch.testing.assert_close(results(model, x), expected, rtol=0, atol=0)


def test_a_linear_equals_the_native_one():
    linear, native, x = nn.Linear(24, 40), te.Linear(24, 40, device="cpu"), torch.randn(9, 24)
    native.load_state_dict(linear.state_dict())
    te.convert(linear, "mxfp8")
    te.set_recipe(native, "mxfp8")
    torch.testing.assert_close(results(linear, x), results(native, x), rtol=0, atol=0)


@pytest.mark.parametrize("norm_class", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_norm_keeps_its_epsilon_and_its_output_dtype(norm_class, autocast, default_device):
    original = norm_class(48, device=default_device, dtype=torch.bfloat16)
    norm, x = copy.deepcopy(original), 1e-3 * torch.randn(18, 48, device=default_device).bfloat16()
    te.convert(norm, None)
    with torch.autocast(default_device.type, torch.bfloat16, enabled=autocast):
        torch.testing.assert_close(norm(x), original(x), rtol=2**-7, atol=1e-3)
        norm.eps = original.eps = 1e-4
        torch.testing.assert_close(norm(x), original(x), rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize(
    ("skip", "skipped"),
    [
        ("up", {"block.up"}),
        (["block.d*", "plane"], {"block.down", "plane"}),
        ("block", {"block.norm", "block.up", "block.rms", "block.down"}),
        (lambda name, module: getattr(module, "in_features", 0) == 40, {"block.down"}),
    ],
)
@pytest.mark.filterwarnings("ignore:no linear layer")
def test_skip(skip, skipped):
    model = network()
    te.convert(model)  # a second call replaces the choices of the first
    report = te.convert(model, skip=skip)
    assert {entry.name for entry in report.entries if entry.reason == "skipped on request"} == skipped
    assert all(type(model.get_submodule(name)).__module__.startswith("torch.") for name in skipped)
    assert "output head" in report["head"].reason


def test_a_pattern_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="'own' matches no module"):
        te.convert(network(), skip=["own"])


def test_a_head_is_known_by_its_tied_weight_and_can_be_included():
    model = nn.Sequential(nn.Embedding(7, 8), nn.Linear(8, 8), nn.Linear(8, 7))
    model[2].weight = model[0].weight
    assert actions(te.convert(model)) == {"1": "cast", "2": "left alone"}
    assert actions(te.convert(model, include_head=True)) == {"1": "cast", "2": "cast"}


def test_the_report_folds_layers_and_says_which_are_too_small():
    with torch.device("meta"):
        model = nn.ModuleList([nn.Linear(4096, 1024), nn.Linear(4096, 1024), nn.Linear(576, 1536)])
    report = te.convert(model, "rowwise")
    assert [entry.too_small for entry in report.entries] == [False, False, True]
    title, share, _, _, large, small = str(report).splitlines()
    assert title == "Recipe: Float8RowwiseScaling. Modules: 0 fused, 3 cast, 0 swapped, 0 left alone."
    assert share == "100.0% of the weights' matmul work runs in FP8."
    assert large.split()[:4] == ["*", "2", "Linear", "cast"]
    assert small.startswith("2 ") and small.endswith("too small to gain from FP8")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"recipe": "fp4"}, ValueError, "recipe must be one of"),
        ({"recipe": 3}, TypeError, "recipe must be"),
        ({"skip": [3]}, TypeError, "skip takes"),
        ({"skip": nn.Linear}, TypeError, "skip takes"),
        ({"skip": lambda name, module: 1 / 0}, ZeroDivisionError, "division"),
    ],
)
def test_bad_arguments_change_nothing(arguments, error, message):
    model = network()
    with pytest.raises(error, match=message):
        te.convert(model, **arguments)
    assert repr(model) == repr(network())


@pytest.mark.parametrize("function", [te.convert, te.revert, te.monitor])
def test_only_modules_are_taken(function):
    with pytest.raises(TypeError, match=r"expected an nn\.Module, got list"):
        function([nn.Linear(2, 2)])


def test_float64_is_left_alone_or_falls_back_with_a_warning():
    with pytest.warns(te.SlowPathWarning, match="no linear layer"):
        assert te.convert(network().double())["block.up"].reason == "its parameters are torch.float64"
    model, x = network(), torch.randn(3, 5, 24, dtype=torch.float64)
    te.convert(model)
    warn_once.cache_clear()
    with pytest.warns(te.SlowPathWarning, match="original forward"):
        assert torch.equal(model.double()(x), network().double()(x))


def test_torch_transformer_layers_stay_right():
    model = nn.TransformerEncoderLayer(24, 2, 40, dropout=0.0, batch_first=True)
    x = torch.randn(3, 5, 24)
    expected = results(model, x)
    assert te.convert(model, None)["self_attn.out_proj"].action == "left alone"  # its weight is read directly
    torch.testing.assert_close(results(model, x), expected, rtol=0, atol=1e-5)


def test_revert_refuses_a_class_that_others_have_built_on():
    model = network()
    te.convert(model)
    nn.utils.parametrize.register_parametrization(model.block.down, "weight", nn.Identity())
    before = repr(model)
    with pytest.raises(RuntimeError, match=r"cannot revert 'block\.down'"):
        te.revert(model)
    assert repr(model) == before


def test_transformers_and_peft_stay_optional():
    code = (
        "import sys; sys.modules.update(transformers=None, peft=None); import torch, te_norms as te;"
        "print(te.convert(torch.nn.Linear(8, 8))[''].action)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "cast\n"
