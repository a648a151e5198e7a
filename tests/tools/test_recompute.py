"""Recompute changes no bit of the gradients or the scales, with backward outside `autocast`."""

import contextlib
import functools

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import te_norms as te
from tests.support.training import (
    RECIPES,
    WIDTH,
    Block,
    assert_same,
    batch,
    compiled,
    linear,
    no_recompile,
    snapshot,
    train,
    twins,
    under,
)

CPU = torch.device("cpu")


def saving(*names):
    def policy(ctx, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op.__name__.split(".")[0] in names else CheckpointPolicy.PREFER_RECOMPUTE

    return {"use_reentrant": False, "context_fn": functools.partial(create_selective_checkpoint_contexts, policy)}


MODES = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "saving products": saving("fp8_matmul"),
    "saving casts": saving("cast", "norm_forward"),
}


def checkpointed(function, mode):
    return lambda *args: checkpoint(function, *args, **MODES[mode])


def bound_or_entered(model, recipe, bound):
    return (*twins(model, recipe if bound else None), None if bound else recipe)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("recipe", "bound"), [*((recipe, False) for recipe in RECIPES), ("delayed", True)])
def test_stock_checkpoint(default_device, recipe, bound, mode):
    model, twin, entered = bound_or_entered(Block(default_device), recipe, bound)
    assert_same(train(model, checkpointed(model, mode), entered), train(twin, recipe=entered))


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_the_mlps_own_checkpoint(default_device, recipe):
    model, twin = twins(Block(default_device), recipe)
    model.mlp.checkpoint = True
    assert_same(train(model), train(twin))


def under_each_recipe_then_backward(model, call):
    """One module under several recipes, before any of their backwards."""
    inputs = [batch(step, model) for step in range(4)]
    outputs = []
    for (x, _), recipe in zip(inputs, (None, "rowwise", "delayed", None), strict=True):
        with under(recipe):
            outputs.append(call(x))
    with te.autocast(recipe="mxfp8"):  # which no forward ran under
        for index in (2, 0, 3, 1):
            outputs[index].backward(inputs[index][1])
    return snapshot(model, *outputs, *(x.grad for x, _ in inputs))


@pytest.mark.parametrize("mode", ["reentrant", "non-reentrant"])
@pytest.mark.parametrize("compile", [False, True])
def test_each_recompute_finds_the_recipe_of_its_own_forward(default_device, mode, compile):
    model, twin = twins(linear(default_device))
    call = compiled(model, default_device, inductor=False) if compile else model
    expected = under_each_recipe_then_backward(twin, twin)
    assert_same(under_each_recipe_then_backward(model, checkpointed(call, mode)), expected)


@pytest.mark.parametrize("mode", ["reentrant", "non-reentrant"])
@pytest.mark.parametrize("compile", [False, True])
def test_autocast_inside_the_checkpointed_function(default_device, mode, compile):
    model, twin = twins(linear(default_device))

    def mixed(call):
        def forward(x):
            x = call(x)
            with te.autocast(recipe="rowwise"):
                return call(x).sin()

        return forward

    call = compiled(model, default_device, inductor=False) if compile else model
    actual = train(model, checkpointed(mixed(call), mode), "delayed")
    assert_same(actual, train(twin, mixed(twin), "delayed"))


@pytest.mark.parametrize("outer", ["reentrant", "non-reentrant"])
@pytest.mark.parametrize("inner", ["reentrant", "non-reentrant"])
def test_nested_checkpoints_after_a_change_of_recipe(default_device, outer, inner):
    model, twin = twins(linear(default_device))
    nested = checkpointed(lambda x: checkpointed(model, inner)(x).sin(), outer)
    for recipe in (None, "delayed", "rowwise"):
        assert_same(train(model, nested, recipe), train(twin, lambda x: twin(x).sin(), recipe))
        te.update_scales(twin)  # the twin's own `autocast` has already moved the model's


@pytest.mark.parametrize("mode", ["reentrant", "non-reentrant"])
@pytest.mark.parametrize("bound", [False, True])
def test_checkpoint_of_a_compiled_block_with_a_high_precision_graph_cached(default_device, mode, bound):
    model, twin = twins(linear(default_device))
    call = checkpointed(compiled(model, default_device, mode == "non-reentrant" and not bound), mode)
    train(model, call, steps=[0])
    twin.load_state_dict(model.state_dict())
    for module in (model, twin) if bound else ():
        te.set_recipe(module, "delayed")
    entered = None if bound else "delayed"
    record = train(model, call, entered, steps=[0])
    with no_recompile():
        record += train(model, call, entered, steps=[1, 2])
    assert_same(record, train(twin, recipe=entered))


@pytest.mark.parametrize(
    ("recipe", "bound", "mode"),
    [
        *((recipe, False, "non-reentrant") for recipe in RECIPES),
        ("delayed", True, "non-reentrant"),
        ("delayed", False, "reentrant"),
        ("delayed", False, "saving products"),
    ],
)
def test_compiled_checkpoint(default_device, recipe, bound, mode):
    model, twin, entered = bound_or_entered(Block(default_device), recipe, bound)
    call = compiled(checkpointed(model, mode), default_device, recipe == "delayed" and mode != "reentrant")
    assert_same(train(model, call, entered), train(twin, recipe=entered))


def test_a_compiled_checkpoint_saves_no_activation():
    model = Block(CPU)
    te.set_recipe(model, "delayed")
    x, saved = batch(0, model, tokens=48)[0], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compiled(checkpointed(model, "non-reentrant"), CPU)(x)
    assert [t.data_ptr() for t in saved if 48 in t.shape] == [x.data_ptr()]


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("compile", [False, True])
def test_te_checkpoint_passes_keywords_and_their_gradients(use_reentrant, compile):
    model, twin = twins(te.LayerNormLinear(WIDTH, WIDTH, device=CPU))

    def forward(x):
        return sum(te.checkpoint(model, x, residual=x * 2, return_residual=True, use_reentrant=use_reentrant))

    actual = train(model, compiled(forward, CPU) if compile else forward, "delayed")
    assert_same(actual, train(twin, lambda x: sum(twin(x, residual=x * 2)), "delayed"))


class Tracker:
    def __init__(self):
        self.states = {"dropout": torch.Generator().manual_seed(1)}

    def get_states(self):
        return self.states

    def set_states(self, states):
        self.states = states

    def draw(self):
        return torch.rand(4, generator=self.states["dropout"])


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_te_checkpoint_rewinds_the_tracker_and_enters_the_contexts(use_reentrant):
    tracker, twin, entered = Tracker(), Tracker(), []

    @contextlib.contextmanager
    def noting(name):
        entered.append(name)
        yield

    x = torch.ones(4, requires_grad=True)
    options = {"get_rng_state_tracker": lambda: tracker, "context_fn": lambda: (noting("forward"), noting("again"))}
    y = te.checkpoint(lambda x: x * tracker.draw(), x, use_reentrant=use_reentrant, **options)
    tracker.draw()
    y.sum().backward()
    assert_same([x.grad, tracker.draw()], [twin.draw() for _ in range(3)][::2])
    assert entered == ["forward", "again"]


def test_te_checkpoint_refuses_what_it_cannot_honour():
    model = linear(CPU)
    x, quantizer = batch(0, model)[0], te.Float8RowwiseQuantizer(torch.float8_e4m3fn)
    with pytest.raises(NotImplementedError, match="distribute_saved_activations"):
        te.checkpoint(model, x, distribute_saved_activations=True)
    with pytest.raises(NotImplementedError, match="debug"):
        te.checkpoint(model, x, debug=True)
    with pytest.raises(TypeError, match="use_reentrant=False"):
        te.checkpoint(model, quantizer(x))
    with pytest.raises(TypeError, match="use_reentrant=False"):
        te.checkpoint(quantizer, x)
