"""`compare` measures what a recipe would do, and leaves the model as it was."""

import pytest
import torch
from torch import nn

import te_norms as te
from te_norms.quantization.positions import end_of_built
from tests.conversion.mixtures import EXPERTS, mixture, routed
from tests.conversion.models import RECIPES, assert_equal, step, tiny, tokens


def test_losses_are_those_of_the_converted_model():
    model, batch = tiny("gpt2"), {"input_ids": tokens(), "labels": tokens()}
    before, positions = repr(model), end_of_built()
    comparison = te.compare(model, batch)
    assert repr(model) == before and model.training
    assert end_of_built() == positions  # ranks match their delayed scales by these
    assert list(comparison.results) == list(RECIPES)
    stock = model.eval()(**batch)
    assert comparison.loss == pytest.approx(stock.loss.item(), abs=1e-5)
    for recipe in RECIPES:
        te.convert(model, recipe)
        out, result = model(**batch), comparison[recipe]
        assert result.loss == out.loss.item()
        assert result.loss_change == result.loss - comparison.loss
        assert result.output_error == pytest.approx(
            ((out.logits - stock.logits).norm() / stock.logits.norm()).item(), 1e-3
        )
        assert len(result.layer_errors) == 8


def test_the_layer_that_suffers_most_comes_first():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64, bias=False), nn.Linear(64, 64))
    with torch.no_grad():  # an outlier that carries no signal, and flushes the rest to zero
        model[0].bias[0], model[1].weight[:, 0] = 1e6, 0
    comparison = te.compare(model, torch.randn(32, 64), ["current"])
    (worst, error), *others = comparison["current"].layer_errors.items()
    assert worst == "1" and error > 0.9
    assert all(error < 0.1 for _, error in others)
    assert comparison.loss is None and "1 100.0%, " in str(comparison)


def test_training_goes_on_as_if_nothing_had_happened():
    plain, compared = tiny("llama"), tiny("llama")
    for model in (plain, compared):
        te.convert(model, "delayed", skip="down_proj")
        step(model, 0)
        step(model, 1)
    comparison = te.compare(compared, tokens(), [te.recipe.DelayedScaling(amax_history_len=1), "mxfp8"])
    assert not any("down_proj" in name for name in comparison["DelayedScaling"].layer_errors)
    assert_equal(step(compared, 2), step(plain, 2))


def test_experts_have_errors_of_their_own():
    model = mixture("gpt_oss")
    before, comparison = repr(model), te.compare(model, tokens())
    assert all(0.01 < comparison[recipe].layer_errors["model.layers.0.mlp.experts"] < 0.15 for recipe in RECIPES)
    assert repr(model) == before
    native = te.compare(te.Experts(EXPERTS, 48, 32, device="cpu"), routed(), "current")["current"]
    assert 0.01 < native.output_error == native.layer_errors["(the model)"] < 0.15
    grouped = te.compare(te.GroupedLinear(2, 48, 32, device="cpu"), (routed()[0], [4, 7]), "current")["current"]
    assert 0.01 < grouped.output_error == grouped.layer_errors["(the model)"] < 0.15


def test_native_modules_labels_and_a_loss_function():
    mlp, x = te.LayerNormMLP(32, 64, device="cpu"), torch.randn(8, 32)
    keys = list(mlp.state_dict())
    recipes = {"a": "delayed", "b": te.recipe.MXFP8BlockScaling(scale_rounding="floor")}
    comparison = te.compare(mlp, (x,), recipes, loss_fn=lambda y: y.square().sum())
    assert comparison.loss == mlp(x).square().sum().item()
    assert 0 < comparison["b"].output_error == comparison["b"].layer_errors["(the model)"] < 0.2
    assert list(mlp.state_dict()) == keys


@pytest.mark.parametrize(
    ("model", "width", "recipes", "message"),
    [
        (nn.Linear(4, 4), 4, [], "at least one recipe"),
        (nn.Linear(4, 4), 4, ["fp4"], "recipe must be one of"),
        (nn.Linear(4, 4), 5, "current", "cannot take 5 features"),
        (nn.LayerNorm(4), 4, "current", "no linear layer"),
    ],
)
def test_an_error_leaves_the_model_unconverted(model, width, recipes, message):
    with pytest.raises(ValueError, match=message):
        te.compare(model, torch.ones(2, width), recipes)
    assert type(model) in (nn.Linear, nn.LayerNorm) and model.training
