"""The extra states that Transformer Engine's releases save, and the recipe arguments that programs pass to it."""

import io
import pickle

import pytest
import torch

import te_norms as te
from te_norms import ops
from te_norms.modules.fusible.activations import ActivationOp
from te_norms.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, QParams
from tests.support.training import assert_same

KEY, WIDTH = "_extra_state", 16


def pickled(value):
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)


def buffered(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file


def slots(direction, *amaxes):
    """One direction's state, with a history of two steps."""
    history = torch.tensor([[0.0] * len(amaxes), amaxes])
    scale = torch.where(history[1] > 0, 448 / history[1], 1.0)
    return {f"scale_{direction}": scale, f"amax_history_{direction}": history, "extra_fp8_variables": {}}


STATELESS_RECIPE = {"recipe": None, "extra_fp8_variables": {"fp8_checkpoint": True}}
EMPTY = {
    "module to 1.13": lambda: buffered(None),
    "module to 2.3": lambda: pickled(None),
    "None": lambda: None,
    "op in 1.13": lambda: torch.empty(0),
    "op to 2.8": lambda: pickled({}),
    "newest": lambda: torch.empty(0, dtype=torch.uint8),
    "module under current scaling": lambda: pickled(STATELESS_RECIPE),
    "op under current scaling": lambda: pickled({"forward": STATELESS_RECIPE, "backward": STATELESS_RECIPE}),
    "Quantize under current scaling": lambda: pickled({"forward": STATELESS_RECIPE}),
}


def every_module():
    """With the keys under which each one's twin saves an extra state."""
    for cls in (te.Linear, te.LayerNormLinear, te.LayerNormMLP):
        yield cls(WIDTH, WIDTH, device="cpu"), [KEY]
    for cls in (te.LayerNorm, te.RMSNorm, ops.LayerNorm, ops.RMSNorm, ops.Bias):
        yield cls(WIDTH, device="cpu"), [KEY]
    for cls in (ops.MakeExtraOutput, ops.AddExtraInput, ops.Quantize, *ActivationOp.__subclasses__()):
        yield cls(), [KEY]
    yield ops.Linear(WIDTH, WIDTH, device="cpu"), [f"basic_ops.0.{KEY}", f"basic_ops.1.{KEY}"]


@pytest.mark.parametrize("form", EMPTY)
def test_every_module_loads_every_empty_state_strictly(form):
    for module, keys in every_module():
        model = ops.Sequential(module)
        weights = {key: torch.randn_like(value) for key, value in model.state_dict().items()}
        model.load_state_dict(weights | {f"0.{key}": EMPTY[form]() for key in keys})
        assert_same(dict(model.state_dict()), weights)


SCALES = {
    "module to 1.13": lambda: buffered(slots("fwd", 1, 2, 8) | slots("bwd", 4, 8)),
    "op in 1.13": lambda: pickled({"input": slots("fwd", 1), "param": slots("fwd", 2), "grad_output": slots("bwd", 4)}),
    "op": lambda: pickled({"forward": slots("fwd", 1, 2), "backward": slots("bwd", 4)}),
}
LOADED = torch.tensor([[1.0, 448, 0, 0, 1], [1, 224, 0, 0, 2], [1, 112, 0, 0, 4]])


@pytest.mark.parametrize("form", SCALES)
def test_scales_carry_over_from_every_form(form):
    model = te.Linear(WIDTH, WIDTH, device="cpu")
    model.load_state_dict(model.state_dict() | {KEY: SCALES[form]()})
    assert_same(model.state_dict()[KEY], LOADED)


def test_scales_carry_over_beside_megatrons_recipe():
    state = pickle.dumps(
        slots("fwd", 1, 2, 8) | slots("bwd", 4, 8) | {"recipe": QParams}, protocol=3
    )  # names as plain text
    ours, theirs = (
        b"te_norms.quantization.recipes\nQParams",
        b"megatron.core.extensions.transformer_engine\nTEDelayedScaling",
    )
    assert ours in state
    model = te.Linear(WIDTH, WIDTH, device="cpu")
    model.set_extra_state(torch.frombuffer(bytearray(state.replace(ours, theirs)), dtype=torch.uint8))
    assert_same(model.state_dict()[KEY], LOADED)


def test_an_op_that_never_ran_fits_any_history_length():
    model = ops.Linear(WIDTH, WIDTH, device="cpu")
    te.set_recipe(model, DelayedScaling(amax_history_len=5))
    fresh = {key: value.clone() for key, value in model.state_dict().items()}
    unused = pickled({"forward": slots("fwd", 0, 0), "backward": slots("bwd", 0)})
    model.load_state_dict(fresh | {f"basic_ops.0.{KEY}": unused})
    assert_same(dict(model.state_dict()), fresh)


@pytest.mark.parametrize(
    ("forward", "backward", "state"),
    [
        (True, False, {"forward": slots("fwd", 1)}),
        (False, True, {"backward": slots("bwd", 1)}),
        (True, True, {"forward": slots("fwd", 1), "backward": slots("bwd", 1)}),
        (True, False, {"input": slots("fwd", 1), "param": None, "grad_output": None}),
    ],
)
def test_quantize_loads_a_slot_for_each_direction(forward, backward, state):
    model = ops.Sequential(ops.Quantize(forward, backward))
    te.set_recipe(model, "delayed")
    model.load_state_dict({f"0.{KEY}": pickled(state)})
    assert not model.state_dict()


@pytest.mark.parametrize("state", [SCALES["op"](), pickled({"step": 3}), pickled({})[:-1], pickled([])])
def test_a_state_that_holds_something_is_not_dropped(state):
    with pytest.raises(RuntimeError, match=f'Unexpected key.*"{KEY}"'):
        ops.GELU().load_state_dict({KEY: state})


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"step": 3}, "unknown fields step"),
        ({"forward": slots("fwd", 1)}, "1 Transformer Engine slots, and this module needs 3"),
        ({"forward": slots("fwd", 1, 2), "backward": {"scale_bwd": torch.ones(1)}}, "amax_history_bwd"),
    ],
)
def test_a_layer_refuses_a_state_that_is_not_its_own(state, message):
    with pytest.raises(ValueError, match=message):
        te.Linear(WIDTH, WIDTH, device="cpu").set_extra_state(pickled(state))


@pytest.mark.parametrize("interval", [1, -1])
@pytest.mark.parametrize("override", [(False,) * 3, [False] * 3])
def test_retired_arguments_are_accepted_where_they_change_nothing(interval, override):
    given = DelayedScaling(margin=1, interval=interval, override_linear_precision=override)
    assert given == DelayedScaling(margin=1) and repr(given) == repr(DelayedScaling(margin=1))
    assert given._rule_key == DelayedScaling(margin=1)._rule_key


@pytest.mark.parametrize(
    ("name", "value"),
    [("interval", 4), ("override_linear_precision", (False, False, True)), ("override_linear_precision", False)],
)
def test_other_values_of_retired_arguments_are_refused(name, value):
    with pytest.raises(NotImplementedError, match=name):
        DelayedScaling(**{name: value})
    recipe = DelayedScaling()
    with pytest.raises(NotImplementedError, match=name):
        setattr(recipe, name, value)
    assert getattr(recipe, name) == getattr(DelayedScaling(), name)


@pytest.mark.parametrize("name", ["random_hadamard_transform", "stochastic_rounding", "fp4_2d_quantization"])
@pytest.mark.parametrize("recipe", [Float8CurrentScaling, Float8BlockScaling])
def test_the_nvfp4_fields_of_qparams_are_accepted_only_when_off(recipe, name):
    assert recipe(fp8_quant_bwd_grad=QParams(True, **{name: False})) == recipe(fp8_quant_bwd_grad=QParams(True))
    with pytest.raises(NotImplementedError, match=name):
        recipe(fp8_quant_bwd_grad=QParams(**{name: True}))
