"""The scaling state through checkpoints, copies and moves."""

import copy
import gc
import io
import pickle
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import te_norms as te
from te_norms.quantization.delayed import positions_given_back
from tests.support.training import RECIPES, WIDTH, Block, assert_same, batch, compiled, linear, snapshot, train, twins

DATA = Path(__file__).parents[1] / "data"
CPU = torch.device("cpu")


def through_torch(source, target, path):
    torch.save(source.state_dict(), path / "state.pt")
    target.load_state_dict(torch.load(path / "state.pt", weights_only=True))


def through_safetensors(source, target, path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_model(source, path / "state.safetensors")
    safetensors.load_model(target, path / "state.safetensors")


def through_distributed_checkpoint(source, target, path):
    dcp.save(get_model_state_dict(source), checkpoint_id=path)
    state = get_model_state_dict(target)
    dcp.load(state, checkpoint_id=path)
    set_model_state_dict(target, state)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("recipe", "bound", "transfer"),
    [
        *((recipe, True, through_torch) for recipe in RECIPES),
        ("delayed", True, through_safetensors),
        ("delayed", True, through_distributed_checkpoint),
        ("delayed", False, through_torch),
        ("delayed", False, through_safetensors),
    ],
)
def test_three_steps_save_load_three_steps_equals_six(default_device, tmp_path, recipe, bound, transfer):
    model, resumed, entered = Block(default_device), Block(default_device), None if bound else recipe
    for module in (model, resumed) if bound else ():
        te.set_recipe(module, recipe)
    train(model, recipe=entered)
    transfer(model, resumed, tmp_path)
    assert_same(train(resumed, recipe=entered, steps=range(3, 6)), train(model, recipe=entered, steps=range(3, 6)))


def test_a_load_reaches_a_graph_that_is_already_compiled(tmp_path):
    model, resumed = twins(linear(CPU))
    call = compiled(resumed, CPU)
    train(model, recipe="delayed"), train(resumed, call, "delayed", steps=[5, 4])
    through_torch(model, resumed, tmp_path)
    assert_same(train(resumed, call, "delayed"), train(model, recipe="delayed"))


def trained(recipe="delayed"):
    model = linear(CPU)
    te.set_recipe(model, recipe)
    train(model)
    return model


def test_keys_and_shapes_are_fixed_by_the_binding():
    def shapes(model):
        return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}

    fresh, parameters = linear(CPU), {"weight": (WIDTH, WIDTH), "bias": (WIDTH,)}
    te.set_recipe(fresh, "delayed")
    assert shapes(fresh) == shapes(trained()) == parameters | {"_extra_state": (3, 3 + 1024)}
    stateless = trained("current")
    stateless.load_state_dict(trained().state_dict())
    assert shapes(stateless) == parameters


def test_foreign_weights_load_with_fresh_state():
    model, fresh, weights = trained(), linear(CPU), torch.nn.Linear(WIDTH, WIDTH).state_dict()
    te.set_recipe(fresh, "delayed")
    model.load_state_dict(weights), fresh.load_state_dict(weights)
    assert_same(train(model), train(fresh))


def test_a_partial_load_keeps_the_state_of_other_modules():
    model = torch.nn.Sequential(trained(), trained())
    before = snapshot(model[1])
    model.load_state_dict({"0.bias": torch.ones(WIDTH)}, strict=False)
    assert_same(snapshot(model[1]), before)


def changed(state, column, value):
    return state.index_fill(1, torch.tensor(column), value)


def pickled(value):
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)


class Calls:
    def __reduce__(self):
        return print, ("ran",)


DAMAGE = {
    "format version": lambda state: changed(state, 0, 2.0),
    "2 slots": lambda state: state[:2],
    "amax_history_len=1024": lambda state: state[:, :10],
    "bfloat16": lambda state: state.bfloat16(),
    "non-finite": lambda state: changed(state, 1, torch.nan),
    "negative": lambda state: changed(state, 5, -1.0),
    "got dict": lambda state: {"scale": state},
    "not readable": lambda state: pickled({"scale_fwd": state})[:40],
    "builtins.print, which is not allowed": lambda state: pickled(Calls()),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_state_leaves_the_module_as_it_was(message, capsys):
    model, state = trained(), trained().state_dict()
    before = snapshot(model)
    with pytest.raises(RuntimeError, match=f"_extra_state.*{message}"):
        model.load_state_dict(state | {"_extra_state": DAMAGE[message](state["_extra_state"])})
    assert_same(snapshot(model), before)
    assert capsys.readouterr().out == ""


def test_version_1_still_loads():
    """An MLP with a history of 4, after three steps. The next step's scales follow from the file alone."""
    saved = torch.load(DATA / "scaling_state_v1.pt", weights_only=True)
    model = te.LayerNormMLP(16, 16, device=CPU)
    te.set_recipe(model, te.recipe.DelayedScaling(amax_history_len=4))
    model.load_state_dict(saved)
    assert_same(model.state_dict(), saved)
    te.update_scales(model)
    amaxes = saved["_extra_state"][:, [4, 5, 6, 2]]
    state = model.state_dict()["_extra_state"]
    assert_same(state[:, 3:], amaxes)
    assert_same(state[:, 1], torch.tensor([448.0] * 4 + [57344.0] * 2) / amaxes.amax(1))


@pytest.mark.parametrize("index", [0, 1])
def test_transformer_engines_checkpoints_load(index):
    recorded = torch.load(DATA / "te_recorded.pt", weights_only=True)["modules"][index]
    for run in recorded["runs"]:
        model = getattr(te, recorded["class"])(*recorded["args"], **recorded["kwargs"], device=CPU)
        model.load_state_dict(recorded["state_dict"] | {"_extra_state": run["extra_state"]})
        assert ("_extra_state" in model.state_dict()) == bool(run["scales"])
        if run["scales"]:
            state, last = model.state_dict()["_extra_state"], run["scales"][-1]
            forward, backward = ([0, 1, 3, 4], [0, 2]) if len(state) == 6 else ([0, 1], [0])
            history = torch.cat((last["fwd"]["amax_history"][:, forward], last["bwd"]["amax_history"][:, backward]), 1)
            assert_same(state[:, 1], torch.cat((last["fwd"]["scale"][forward], last["bwd"]["scale"][backward])))
            assert_same(state[:, 4:], history[1:].T)


def test_the_nested_state_of_transformer_engines_fusible_ops_loads():
    history = torch.tensor([[0.0, 0, 0], [1, 2, 4]])
    forward = {"scale_fwd": torch.tensor([448.0, 224]), "amax_history_fwd": history[:, :2]}
    backward = {"scale_bwd": torch.tensor([14336.0]), "amax_history_bwd": history[:, 2:]}
    model = linear(CPU)
    model.load_state_dict(model.state_dict() | {"_extra_state": pickled({"forward": forward, "backward": backward})})
    expected = torch.tensor([[1.0, 448, 0, 0, 1], [1, 224, 0, 0, 2], [1, 14336, 0, 0, 4]])
    assert_same(model.state_dict()["_extra_state"], expected)


def saved_whole(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_whole])
@pytest.mark.parametrize("bound", [True, False])
def test_a_copy_goes_on_as_the_original_and_shares_nothing(default_device, duplicate, bound):
    model, entered = Block(default_device), None if bound else "delayed"
    te.set_recipe(model, "delayed" if bound else None)
    train(model, recipe=entered)
    twin = duplicate(model)
    assert_same(train(twin, recipe=entered), train(model, recipe=entered))


def test_throwaway_modules_do_not_shift_the_positions_that_ranks_share():
    first = linear(CPU)
    with positions_given_back():
        throwaway = trained()
    assert linear(CPU)._scaling.position == first._scaling.position + 2
    assert "_extra_state" not in throwaway.state_dict()


def test_the_update_keeps_no_dead_module_alive_and_finds_new_ones():
    old, model = linear(CPU), linear(CPU)
    train(old, recipe="delayed")
    state = weakref.ref(old._scaling)
    del old
    gc.collect()
    assert state() is None
    assert train(model, recipe="delayed")[-1]["_extra_state"][:, 1].all()


def test_dtype_changes_leave_the_state_in_fp32():
    model = trained()
    before = model.state_dict()["_extra_state"]
    assert_same(model.bfloat16().state_dict()["_extra_state"], before)


@pytest.mark.gpu
def test_the_state_follows_the_module():
    model = trained()
    before = model.state_dict()["_extra_state"]
    assert_same(model.cuda().state_dict()["_extra_state"], before.cuda())
    (step,) = train(model, steps=[3])
    assert_same(step["_extra_state"][:, -1], before[:, 2].cuda())
    assert_same(model.cpu().state_dict()["_extra_state"], step["_extra_state"].cpu())


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("compile", [False, True])
def test_meta_initialisation(default_device, assign, compile):
    with torch.device("meta"):
        model = te.Linear(WIDTH, WIDTH)
    te.set_recipe(model, "delayed")
    assert model(torch.empty(3, WIDTH, device="meta")).is_meta
    twin = linear(default_device)
    te.set_recipe(twin, "delayed")
    train(twin)
    if not assign:
        model.to_empty(device=default_device)
    model.load_state_dict(copy.deepcopy(twin.state_dict()), assign=assign)
    call = compiled(model, default_device, inductor=False) if compile else model
    assert_same(train(model, call), train(twin))


@pytest.mark.parametrize("recipe", RECIPES)
def test_training_follows_inference_mode(default_device, recipe):
    model, twin = twins(Block(default_device))
    x = batch(1, model)[0].detach()
    with torch.inference_mode(), te.autocast(recipe=recipe):
        y = model(x, True)
    with torch.no_grad(), te.autocast(recipe=recipe):
        assert_same(y, twin(x))
    assert_same(train(model, lambda x: model(x, False), recipe), train(twin, recipe=recipe))
