"""`TransformerLayer` against results of Transformer Engine 2.20.2 on an H100, which `mixes.py` recorded."""

import functools
from pathlib import Path

import pytest
import torch

import te_norms as te
from tests.attention import mixes


@functools.cache
def recorded():
    return torch.load(Path(__file__).parent.parent / "data" / "te_layers.pt", weights_only=True)


@pytest.mark.parametrize("name", mixes.MIXES)
def test_its_state_dict_loads_and_gives_its_results_in_fp32(name, default_device):
    theirs, layer = recorded()["layers"][name], mixes.build(te, name, default_device)
    layer.load_state_dict(theirs["state_dict"])
    assert [key for key, _ in layer.named_parameters()] == [k for k in theirs["state_dict"] if "_extra_state" not in k]
    results = mixes.results_of(layer, *mixes.call_for(te, name, recorded()["inputs"], default_device, torch.float32))
    assert results.keys() == theirs["fp32"].keys()
    for key, right in theirs["fp32"].items():
        torch.testing.assert_close(
            results[key], right, rtol=1e-4, atol=1e-4, msg=lambda text, key=key: f"{key}: {text}"
        )


@pytest.mark.parametrize("recipe", mixes.RECIPES)
@pytest.mark.parametrize("name", mixes.MIXES)
def test_each_error_is_within_a_quarter_of_its_own(name, recipe, default_device):
    theirs = recorded()["layers"][name]
    results, _ = mixes.under_recipe(
        te, te.recipe, name, recipe, theirs["state_dict"], recorded()["inputs"], default_device
    )
    ratios = {
        key: error / theirs["errors"][recipe][key] for key, error in mixes.errors(results, theirs["fp32"]).items()
    }
    assert max(ratios.values()) <= 1.25, ratios
    assert recipe == "bf16" or ratios["y"] > 0.5, "FP8 was not used"
