"""All of `make_graphed_callables` but the capture, which a stand-in replaces so that these run on the CPU."""

import weakref

import pytest
import torch
from torch import nn

import te_norms as te
from te_norms.modules.tools import graphs
from te_norms.quantization.autocast import updates_paused
from tests.support.training import WIDTH, Block, assert_same, batch, descend, linear, snapshot, train, twins


def graphed(forward, parameters):
    """As a CUDA graph does, it runs no update and hands back the same gradient buffers every time."""
    buffers = {}

    class Graphed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.inputs = [t.detach().requires_grad_() for t in inputs[: -len(parameters)]]
            with torch.enable_grad(), updates_paused():
                ctx.outputs = forward(*ctx.inputs)
            return tuple(out.detach() for out in ctx.outputs)

        @staticmethod
        def backward(ctx, *grads):
            fresh = torch.autograd.grad(ctx.outputs, [*ctx.inputs, *parameters], grads, allow_unused=True)
            return tuple(
                g if g is None else buffers.setdefault(i, g.clone()).copy_(g).detach() for i, g in enumerate(fresh)
            )

    return lambda *tensors: Graphed.apply(*tensors, *parameters)


@pytest.fixture
def on_cpu(monkeypatch):
    def capture(modules, samples, warmups, allow_unused_input, pool):
        for module, args in zip(modules, samples, strict=True):
            for _ in range(warmups + 1):
                outputs = module(*args)
                grads = [torch.full_like(out, 1e4) for out in outputs]
                torch.autograd.grad(outputs, list(module.parameters()), grads, allow_unused=allow_unused_input)
            module.forward = graphed(module.forward, list(module.parameters()))

    monkeypatch.setattr(torch.cuda, "make_graphed_callables", capture)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(graphs, "_check_on_gpu", lambda tensors: None)


@pytest.mark.parametrize("how", ["recipe", "bound", "bound to a submodule"])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_the_warm_up_leaves_no_trace(on_cpu, how, steps_before):
    model = nn.Sequential(Block("cpu"), nn.BatchNorm1d(WIDTH), nn.Dropout())
    if how != "recipe":
        te.set_recipe(model if how == "bound" else model[0], "delayed")
    recipe = "delayed" if how == "recipe" else None

    def run(model, graph):
        torch.manual_seed(1)
        train(model, recipe=recipe, steps=range(steps_before))
        if graph:
            te.make_graphed_callables(model, (batch(1, model)[0],), recipe=recipe)
        return train(model, recipe=None if graph else recipe)

    model, twin = twins(model)
    assert_same(run(model, True), run(twin, False))


def test_keywords_constants_and_accumulation(on_cpu):
    model, twin = twins(te.LayerNormMLP(WIDTH, WIDTH, bias=False, return_bias=True, device="cpu"), "current")
    x, dy = batch(0, model)
    te.make_graphed_callables(model, (x,), sample_kwargs={"residual": x, "return_residual": True})

    def run(model):
        for step in range(2):
            y, bias, h = model(batch(step, model)[0], return_residual=True, residual=batch(3, model)[0])
            (y + h).backward(dy)
        assert bias is None
        return snapshot(model, y, h)

    assert_same(run(model), run(twin))


def test_evaluation_runs_eagerly_under_the_recipe(on_cpu):
    model, twin = twins(linear("cpu"))
    te.make_graphed_callables(model, (batch(0, model)[0],), fp8_enabled=True)
    x = batch(1, model, tokens=5)[0]
    with te.autocast():
        expected = twin(x)
    assert_same(model.eval()(x), expected)


def test_a_call_that_the_graph_cannot_serve_is_refused(on_cpu):
    model = linear("cpu")
    x = batch(0, model)[0].detach()
    te.make_graphed_callables(model, (x,), recipe="current")
    with pytest.raises(ValueError, match=r"captured for the arguments .*\(32, 128\).* got .*\(1, 128\)"):
        model(x[:1])
    with pytest.raises(ValueError, match="is_first_microbatch"):
        model(x, is_first_microbatch=True)
    with pytest.raises(ValueError, match="its sample did not"):
        model(x.clone().requires_grad_())
    with te.autocast(recipe="rowwise"), pytest.raises(RuntimeError, match="another recipe"):
        model(x)
    with pytest.raises(RuntimeError, match="activations of one forward"):
        (model(x) + model(x)).sum().backward()
    with pytest.raises(ValueError, match="graphed already"):
        te.make_graphed_callables(model, (x,))


def test_cached_weights_are_never_stale(on_cpu):
    model = linear("cpu", fuse_wgrad_accumulation=True)
    model.weight.main_grad = torch.ones(WIDTH, WIDTH)
    x, dy = batch(0, model)
    te.make_graphed_callables(model, (x,), enabled=True, cache_quantized_params=True)
    assert_same(model.weight.main_grad, torch.ones(WIDTH, WIDTH))
    with pytest.raises(TypeError, match="is_first_microbatch=True or False"):
        model(x)
    model(x, is_first_microbatch=True).backward(dy)
    once = model.weight.main_grad.clone()
    model(x, is_first_microbatch=False).backward(dy)
    assert_same(model.weight.main_grad, 2 * once)
    descend(model)
    with pytest.raises(RuntimeError, match="weights have changed"):
        model(x, is_first_microbatch=False)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "on a GPU, got one on cpu"),
        ({"recipe": "current", "fp8_recipe": "current"}, ValueError, "only one of fp8_recipe and recipe"),
        ({"enabled": (True, False)}, ValueError, "2 entries for 1 modules"),
        ({"_order": [1, -1]}, NotImplementedError, "_order"),
        ({"num_warmup_iters": 0}, ValueError, "num_warmup_iters"),
        ({"recipy": "current"}, TypeError, "recipy"),
    ],
)
def test_bad_arguments(options, error, message):
    model = linear("cpu")
    with pytest.raises(error, match=message):
        te.make_graphed_callables(model, (batch(0, model)[0],), **options)


def test_reset_frees_the_graphs_until_the_next_capture(on_cpu):
    model, twin = twins(linear("cpu"), "current")
    x, dy = batch(0, model)
    te.make_graphed_callables(model, (x,))
    pending = model(x)
    model.reset()
    for late in (lambda: model(x), lambda: pending.backward(dy)):
        with pytest.raises(RuntimeError, match="has been reset"):
            late()
    te.make_graphed_callables(model, (x,))
    assert_same(train(model), train(twin))
    capture = weakref.ref(model.forward._captures[0])
    model.reset()
    model.reset()
    assert capture() is None


def test_a_module_keeps_its_own_reset(on_cpu):
    model = linear("cpu")
    model.reset = lambda: "its own"
    te.make_graphed_callables(model, (batch(0, model)[0],))
    assert model.reset() == "its own"
