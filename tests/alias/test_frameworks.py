"""Accelerate, Lightning and PEFT train in FP8 through the alias: on the FP8 units where the device has them."""

import json

import pytest

import te_norms as te
from tests.alias.support import run_python

STEPS = 8
LAYER = ["self_attention.layernorm_qkv", "self_attention.proj", "layernorm_mlp"]
# Each program's FP8 GEMMs, and the layers that end with delayed scales. A layer that trains has three GEMMs a step.
EXPECTED = {
    "accelerate": (6 * STEPS, ["1", "3"]),
    "accelerate_with_a_recipe": (6 * STEPS, ["1", "3"]),
    "fabric": (6 * STEPS, ["1", "3"]),
    "fabric_replacing_classes": (6 * STEPS, ["1", "3"]),
    "fabric_with_a_plain_head": (6 * STEPS, ["0"]),
    "lightning_trainer": (6 * STEPS + 2 * (STEPS + 2), ["1", "3"]),  # it validates before both fits and after each step
    "transformer_layer": (12 * STEPS, LAYER),
    "llama_of_transformer_layers": (15 * STEPS, [*(f"model.layers.0.{name}" for name in LAYER), "lm_head"]),
    "lora_on_their_layers": (3 * STEPS, []),  # only the second layer's input has a gradient
    "lora_on_a_converted_model": (7 * STEPS + 4 + 4, []),  # nor has the joined QKV; a forward, and a merged one, follow
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    run_python("-m", "te_norms", "run", "-m", "tests.alias.programs", "outcomes.json", cwd=folder)
    found = json.loads((folder / "outcomes.json").read_text())
    assert found.keys() == EXPECTED.keys()
    return found


@pytest.mark.parametrize("program", EXPECTED)
def test_it_trains_in_fp8(outcomes, program):
    outcome, (gemms, scaled) = outcomes[program], EXPECTED[program]
    if "missing" in outcome:
        pytest.skip(f"needs {' and '.join(outcome['missing'])}")
    assert "error" not in outcome, outcome["error"]
    losses, routes = outcome["losses"], outcome["routes"]
    assert len(losses) == STEPS and losses[-1] < 0.95 * losses[0], losses
    assert sum(routes.values()) == gemms, routes
    assert ("decoded" not in routes) == te.is_fp8_available(), routes
    assert outcome["scaled"] == scaled
