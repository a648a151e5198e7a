"""A converted model's delayed scales are saved beside its weights, and never among them."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import te_norms as te
from tests.support.training import WIDTH, assert_same, train


def converted(device, recipe="delayed"):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)).to(device)
    te.convert(model, recipe)
    return model


@pytest.mark.parametrize("bound", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(default_device, bound):
    model, resumed = (converted(default_device, "delayed" if bound else None) for _ in range(2))
    entered = None if bound else "delayed"
    train(model, recipe=entered)
    weights, scales = copy.deepcopy(model.state_dict()), te.scaling_state_dict(torch.compile(model))
    assert list(weights) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert list(scales) == ["0._extra_state", "2._extra_state"]
    resumed.load_state_dict(weights)
    te.load_scaling_state_dict(resumed, scales)
    assert_same(train(resumed, recipe=entered, steps=range(3, 6)), train(model, recipe=entered, steps=range(3, 6)))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"1._extra_state": torch.ones(3, 4)}, "no te_norms module"), ({"2._extra_state": torch.ones(3, 4)}, "length 1")],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    model, other = converted("cpu"), converted("cpu")
    train(model), train(other, steps=[1])
    before = te.scaling_state_dict(model)
    with pytest.raises(ValueError, match=message):
        te.load_scaling_state_dict(model, te.scaling_state_dict(other) | change)
    assert_same(te.scaling_state_dict(model), before)


def test_wrappers_at_any_depth_add_nothing_to_the_keys():
    model = converted("cpu")
    train(model)
    wrapped = torch.compile(nn.DataParallel(nn.ModuleDict({"module": torch.compile(model)})))
    assert list(te.scaling_state_dict(wrapped)) == ["module.0._extra_state", "module.2._extra_state"]


@pytest.mark.parametrize("recipe", ["current", "delayed"])
def test_a_distributed_checkpoint_loads_through_a_wrapper(recipe):
    model, resumed = converted("cpu", recipe), converted("cpu", recipe)
    train(model)
    set_model_state_dict(torch.compile(resumed), get_model_state_dict(torch.compile(model)))
    assert_same(resumed.state_dict(), model.state_dict())


def test_the_trainer_example(capsys):
    pytest.importorskip("accelerate")
    pytest.importorskip("transformers")
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "trainer_resume.py"), run_name="__main__")
    assert "equals the whole one: True" in capsys.readouterr().out
