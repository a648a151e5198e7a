"""`GroupedLinear` and the permutations against Transformer Engine 2.20.2 on an H100, which `cases.py` recorded."""

import functools
from itertools import product
from pathlib import Path

import pytest
import torch

import te_norms as te
from te_norms.quantization.slots import by_gemm
from te_norms.routing import functional
from tests.attention.mixes import RECIPES, errors
from tests.experts import cases

IT_FAILS = ("op", "blockwise"), ("scale_bias", "blockwise")  # cuBLAS has no kernel for its call, so there is no result


@functools.cache
def recorded():
    return torch.load(Path(__file__).parent.parent / "data" / "te_experts.pt", weights_only=True)


def loaded(name, device, dtype):
    layer = cases.build(te, name, device, dtype)
    layer.load_state_dict(recorded()["layers"][name]["state_dict"])
    return layer


@pytest.mark.parametrize("name", cases.LAYERS)
def test_its_state_dict_loads_and_gives_its_results_in_fp32(name, default_device):
    theirs, layer = recorded()["layers"][name], loaded(name, default_device, torch.float32)
    results = cases.results_of(te, name, layer, recorded()["inputs"])
    torch.testing.assert_close(results, theirs["fp32"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", cases.LAYERS)
def test_the_parameters_are_in_its_order(name):
    """An optimizer's state dict goes by position."""
    theirs = [key for key in recorded()["layers"][name]["state_dict"] if not key.endswith("_extra_state")]
    assert [key for key, _ in cases.build(te, name, "cpu", torch.float32).named_parameters()] == theirs


@pytest.mark.parametrize(("name", "recipe"), [pair for pair in product(cases.LAYERS, RECIPES) if pair not in IT_FAILS])
def test_each_error_is_within_a_quarter_of_its_own(name, recipe, default_device):
    """In the first step, so that delayed scaling runs on the scales that were loaded."""
    theirs, layer = recorded()["layers"][name], loaded(name, default_device, torch.bfloat16)
    results = cases.results_of(te, name, layer, recorded()["inputs"], RECIPES[recipe](te.recipe))
    pairs = {key: (error, theirs["errors"][recipe][key]) for key, error in errors(results, theirs["fp32"]).items()}
    assert all(ours <= 1.25 * its for ours, its in pairs.values()), pairs
    assert all(its < 0.1 for _, its in pairs.values()), "its own results are no standard"
    assert recipe == "bf16" or pairs["y"][0] > 0.5 * pairs["y"][1], "FP8 was not used"


@pytest.mark.parametrize("name", cases.LAYERS)
def test_the_delayed_scales_of_its_groups_fold_into_one_that_covers_them_all(name, default_device):
    state = loaded(name, default_device, torch.bfloat16).state_dict()
    (saved,) = (value.cpu() for key, value in state.items() if key.endswith("_extra_state"))
    (slots,) = by_gemm(saved)
    for slot, key, largest in ((slots.input, "x", 448), (slots.gradient, "dy", 57344)):
        amax = recorded()["inputs"][key].abs().max().item()
        (_, scale, _), history = slot[:3].tolist(), slot[3:].tolist()
        assert scale == pytest.approx(largest / amax) and history == [0, amax, amax, amax]


@pytest.mark.parametrize("name", cases.PERMUTATIONS)
def test_a_permutation_gives_its_results(name, device):
    results = cases.permutation_results(functional, name, recorded()["inputs"], device)
    theirs = recorded()["permutations"][name]
    assert torch.equal(results["rows"], theirs["rows"])
    torch.testing.assert_close(results, theirs)
