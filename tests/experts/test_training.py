"""Experts in whole steps: compiled, recomputed, captured, cached, accumulated and resumed."""

import copy
import io

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import te_norms as te
from te_norms.runtime.replay import without_replays
from tests.conftest import HAS_GPU
from tests.experts.support import Mixture, Sorted
from tests.support.training import RECIPES, assert_same, batch, train, twins

MODELS = pytest.mark.parametrize("kind", [Mixture, Sorted])
SOME_RECIPES = pytest.mark.parametrize("recipe", [None, *RECIPES] if HAS_GPU else [None, "delayed"])


@MODELS
@SOME_RECIPES
def test_it_compiles_to_one_graph_for_every_length(default_device, kind, recipe):
    torch.compiler.reset()
    model, twin = twins(kind(default_device), recipe)
    call = torch.compile(model, fullgraph=True, dynamic=True, backend="inductor" if HAS_GPU else "aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        steps = train(model, call, tokens=lambda step: 33 + 70 * step)
    assert_same(steps, train(twin, tokens=lambda step: 33 + 70 * step))


@MODELS
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recipe", ["current", "delayed"])
def test_a_recompute_changes_no_bit(default_device, kind, recipe, reentrant):
    model, twin = twins(kind(default_device))
    assert_same(
        train(model, lambda x: checkpoint(model, x, use_reentrant=reentrant), recipe), train(twin, None, recipe)
    )


@pytest.mark.parametrize("recipe", RECIPES if HAS_GPU else ["current"])
def test_a_replay_changes_no_bit(kernel_device, recipe):
    model, twin = twins(Mixture(kernel_device, bias=True), recipe)
    steps = {"steps": range(3 if HAS_GPU else 1), "tokens": lambda step: 9 + 150 * step}
    with without_replays():
        expected = train(twin, **steps)
    assert_same(train(model, **steps), expected)


@MODELS
def test_a_resumed_run_equals_an_unbroken_one(default_device, kind):
    model, twin = twins(kind(default_device), "delayed")
    train(model)
    torch.save((model.state_dict(), model), saved := io.BytesIO())
    state, pickled = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    loaded, _ = twins(kind(default_device), "delayed")
    loaded.load_state_dict(state)
    expected = train(twin, steps=range(6))[3:]
    for resumed in (loaded, pickled):
        assert_same(train(resumed, steps=range(3, 6)), expected)


@MODELS
@pytest.mark.parametrize("recipe", RECIPES)
def test_cached_weights_serve_later_microbatches_until_they_change(default_device, kind, recipe):
    model, twin = twins(kind(default_device), recipe)
    x, _ = batch(0, model)
    assert_same(train(model, lambda x: model(x, True)), train(twin))
    model(x, True), twin(x)
    (cached,) = (m._weight_cache.operands for m in model.children())
    assert torch.equal(model(x, False), twin(x))
    assert all(m._weight_cache.operands is cached for m in model.children()) and cached
    with torch.no_grad():
        for parameter in (*model.parameters(), *twin.parameters()):
            parameter.mul_(2)
    assert torch.equal(model(x, False), twin(x))


@MODELS
@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("recipe", [None, "current"])
def test_weight_gradients_accumulate_in_main_grad(default_device, kind, recipe, deferred):
    model = kind(default_device, torch.float32, fuse_wgrad_accumulation=True, delay_wgrad_compute=deferred)
    twin = kind(default_device, torch.float32)
    twin.load_state_dict(model.state_dict())
    weights = [
        (p, q) for (name, p), q in zip(model.named_parameters(), twin.parameters(), strict=True) if "weight" in name
    ]
    for weight, _ in weights:
        weight.main_grad = torch.full_like(weight, torch.nan)
    for step in range(2):
        x, dy = batch(step, model)
        with te.autocast(recipe is not None, recipe=recipe):
            torch.autograd.backward((model(x, step == 0), twin(x)), (dy, dy))
        next(model.children()).backward_dw()
    assert all(weight.grad is None and torch.equal(weight.main_grad, plain.grad) for weight, plain in weights)


@pytest.mark.parametrize("recipe", ["current", "blockwise"])
def test_saving_the_original_input_changes_no_bit(default_device, recipe):
    model, twin = twins(Sorted(default_device), recipe)
    model.layer.save_original_input = True
    assert_same(train(model), train(twin))


def test_a_backward_in_high_precision_reads_the_original_operands(default_device):
    model, twin = twins(Sorted(default_device))
    recipe = te.recipe.Float8CurrentScaling(backward_override="high_precision")
    (ours,), (plain,) = train(model, recipe=recipe, steps=[0]), train(twin, steps=[0])
    assert not torch.equal(ours["result 0"], plain["result 0"])
    assert all(torch.equal(value, plain[name]) for name, value in ours.items() if name.endswith(".grad"))
    with pytest.raises(NotImplementedError, match="dequantized"):
        train(model, recipe=te.recipe.Float8CurrentScaling(backward_override="dequantized"))


@pytest.mark.gpu
@MODELS
@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_a_captured_step_follows_the_routing_of_each_replay(kind, recipe):
    """A capture fails if anything waits for the device."""
    model, _ = twins(kind("cuda"), recipe)
    x, dy = batch(0, model, 300)

    def step(model, x):
        y = model(x)
        return y.detach(), *torch.autograd.grad(y, (x, *model.parameters()), dy)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(model, x)
    with torch.cuda.graph(graph, stream=stream):
        results = step(model, x)
    twin = copy.deepcopy(model)
    for seed in (1, 2):
        x.data.copy_(other := batch(seed, model, 300)[0])
        graph.replay()
        assert_same(list(results), list(step(twin, other)))
