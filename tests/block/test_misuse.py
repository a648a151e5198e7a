"""Calls that could pass for working while they did something else."""

import pytest
import torch
from torch import nn

import te_norms as te


def test_a_positional_residual_is_refused():
    x = torch.randn(4, 16)
    with pytest.raises(TypeError, match="residual="):
        te.LayerNormMLP(16, 16, device="cpu")(x, x)


def test_compiled_scaled_matmul_refuses_a_gradient():
    quantizer = te.Float8CurrentScalingQuantizer(torch.float8_e4m3fn)
    product = torch.compile(lambda x: x + te.scaled_matmul(quantizer(x), quantizer(x)), backend="aot_eager")
    with pytest.raises(RuntimeError, match="has no gradient"):
        product(torch.randn(16, 16, requires_grad=True)).sum().backward()


def test_a_quantizers_format_cannot_be_assigned():
    with pytest.raises(AttributeError, match="force_pow_2_scales"):
        te.Float8CurrentScalingQuantizer(torch.float8_e4m3fn).force_pow_2_scales = True


@pytest.mark.parametrize("name", ["Float8CurrentScaling", "Float8RowwiseScaling", "Float8BlockScaling"])
def test_a_format_in_the_place_of_a_flag_is_refused(name):
    with pytest.raises(TypeError, match=r"use_\w+_scales must be a bool"):
        getattr(te.recipe, name)(te.recipe.Format.E4M3)


def test_a_bad_amax_callable_is_named_and_fails_once():
    layer = te.Linear(16, 16, device="cpu")
    with te.autocast(recipe=te.recipe.DelayedScaling(amax_compute_algo=torch.max)):
        layer(torch.randn(4, 16)).sum().backward()
    next_step = te.autocast(recipe="delayed")
    with pytest.raises(ValueError, match=r"amax_compute_algo must return a tensor of shape \(2,\)"), next_step:
        pass
    with next_step:
        assert layer(torch.randn(4, 16)).isfinite().all()


def test_cutting_a_loaded_history_warns():
    saved, loaded = (te.Linear(16, 16, device="cpu") for _ in range(2))
    te.set_recipe(saved, "delayed")
    loaded.load_state_dict(saved.state_dict())
    with pytest.warns(UserWarning, match="1024 steps is cut to amax_history_len=16"):
        te.set_recipe(loaded, te.recipe.DelayedScaling(amax_history_len=16))


@pytest.mark.parametrize("name", ["RMSNorm", "Linear", "LayerNormLinear", "LayerNormMLP"])
def test_reset_parameters_ends_deferred_initialisation(name):
    sizes = (16,) if name == "RMSNorm" else (16, 16)
    module = getattr(te, name)(*sizes, device="meta")
    module.reset_parameters(defer_init=True)
    assert all(parameter.is_meta for parameter in module.parameters())
    torch.manual_seed(0)
    module.reset_parameters()
    torch.manual_seed(0)
    assert all(map(torch.equal, module.parameters(), getattr(te, name)(*sizes).parameters()))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_converted_encoder_evaluates_in_fp8():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 8, 32), torch.arange(8).expand(2, 8) >= 6
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        te.convert(model)
        change = (model(x, src_key_padding_mask=padding) - expected)[:, :6].abs().max()
        te.revert(model)
        assert 1e-3 < change < 0.2
        assert torch.equal(model(x, src_key_padding_mask=padding), expected)


@pytest.mark.parametrize("kind", [te.LayerNormLinear, te.LayerNormMLP])
def test_an_assigned_normalization_takes_effect(kind):
    module, rms = kind(16, 16, device="cpu"), kind(16, 16, normalization="RMSNorm", device="cpu")
    torch.nn.init.normal_(module.layer_norm_bias)
    rms.load_state_dict(module.state_dict(), strict=False)
    x = torch.randn(4, 16) + 1
    before = module(x)
    module.normalization = "RMSNorm"
    assert torch.equal(module(x), rms(x))
    with pytest.raises(ValueError, match="normalization must be one of"):
        module.normalization = "rms"
    assert module.normalization == "RMSNorm"
    module.normalization = "LayerNorm"
    assert torch.equal(module(x), before)


def test_other_assigned_options_take_effect():
    given = {"limit": 7.0}
    module = te.LayerNormMLP(16, 16, activation="clamped_swiglu", activation_params=given, device="cpu")
    x = torch.randn(4, 16)
    before, given["limit"] = module(x), 0.01
    assert torch.equal(module(x), before)
    module.activation_params["limit"] = 0.01
    assert not torch.equal(module(x), before)

    norm, op = te.RMSNorm(16, device="cpu"), te.ops.Linear(16, 16, device="cpu")
    norm.sequence_parallel, op.accumulate_into_main_grad = True, True
    assert norm.weight.sequence_parallel
    with pytest.raises(ValueError, match="sm_margin"):
        norm.sm_margin = -1
    with pytest.raises(RuntimeError, match="main_grad"):
        op(x)


@pytest.mark.parametrize("option", [{"parallel_mode": "row"}, {"sequence_parallel": True}, {"delay_wgrad_compute": 1}])
def test_an_option_that_cannot_take_effect_is_refused(option):
    module = te.Linear(16, 16, parallel_mode="column", tp_size=2, device="cpu")
    with pytest.raises(AttributeError, match="cannot change after construction"):
        setattr(module, *option.popitem())
    module.parallel_mode, module.sequence_parallel = "column", False
