"""CUDA graphs. A graph runs eager's kernels, so it gives eager's bits."""

import contextlib

import pytest
import torch
from torch import nn

import te_norms as te
from tests.support.training import (
    RECIPES,
    WIDTH,
    Block,
    assert_same,
    assert_tracks,
    batch,
    descend,
    linear,
    no_recompile,
    snapshot,
    train,
    twins,
    under,
)

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
BINDINGS = [*((recipe, None) for recipe in RECIPES), (None, "delayed")]


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("bound", "entered", "way"),
    [*((*binding, "call") for binding in BINDINGS), ("delayed", None, "forward"), (None, "delayed", "open autocast")],
)
def test_a_whole_step_is_captured(bound, entered, way):
    model, twin = twins(Block(GPU), bound)
    x, dy = (tensor.detach() for tensor in batch(0, model))

    def stepper(model, way):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True, capturable=True)

        def step():
            optimizer.zero_grad()
            with under(entered if way == "call" else None):
                y = model(x) if way == "call" else model.forward(x)
            y.backward(dy)
            optimizer.step()
            return y.detach()

        return step

    step, eager_step = stepper(model, way), stepper(twin, "call")
    around = None if way == "call" else entered
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), under(around):
        step(), step()
    torch.cuda.current_stream().wait_stream(stream)
    eager_step(), eager_step()
    graph = torch.cuda.CUDAGraph()
    with under(around), torch.cuda.graph(graph, stream=stream):
        y = step()

    for index in range(1, 5):
        for static, fresh in zip((x, dy), batch(index, model), strict=True):
            static.copy_(fresh.detach())
        graph.replay()
        actual = snapshot(model, y)  # the twin's autocast will update every module that is due
        with no_host_sync():
            expected = eager_step()
        assert_same(actual, snapshot(twin, expected))


@pytest.mark.parametrize(("bound", "entered"), BINDINGS)
def test_reduce_overhead_replays_graphs(bound, entered):
    model, twin = twins(Block(GPU), bound)
    counters = torch._dynamo.utils.counters
    counters.clear()
    call = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    record = train(model, call, entered, steps=range(2))
    with no_recompile():
        record += train(model, call, entered, steps=range(2, 6))
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert any(torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots.values())
    assert_same(record, train(twin, recipe=entered, steps=range(6)))


@pytest.mark.parametrize("graphs", ["reduce-overhead", "graphed callable"])
def test_a_graphed_part_moves_its_scales_when_the_root_is_gone_around(graphs):
    model, twin = twins(nn.Sequential(Block(GPU)), "delayed")
    if graphs == "reduce-overhead":
        model[0].compile(fullgraph=True, mode=graphs)
    else:
        te.make_graphed_callables(model[0], (batch(1, model)[0],))
    record = train(model, steps=range(4)) + train(model, model[0], steps=range(4, 8))
    assert_same(record, train(twin, steps=range(8)))


def test_a_captured_evaluation_checks_its_scales():
    model, graph = linear(GPU), torch.cuda.CUDAGraph()
    te.set_recipe(model, "delayed")
    train(model)
    x = batch(0, model)[0]
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            y = model(x)
        model.weight.mul_(8)
        graph.replay()
        expected = nn.functional.linear(x, model.weight, model.bias)
    assert (y - expected).norm() < 0.05 * expected.norm()


def test_reduce_overhead_accumulates_into_main_grad():
    model, twin = twins(linear(GPU, fuse_wgrad_accumulation=True), "current")
    for module, call in ((model, torch.compile(model, fullgraph=True, mode="reduce-overhead")), (twin, twin)):
        module.weight.main_grad = torch.zeros(WIDTH, WIDTH, device=GPU)
        train(module, call, steps=range(5))
    assert_same(model.weight.main_grad, twin.weight.main_grad)


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_bf16_training_under_inductor_tracks_eager(recipe):
    """Inductor may round a sum of bf16 gradients at other places than eager, which moves a few FP8 codes."""
    model, twin = twins(Block(GPU, torch.bfloat16), recipe)
    assert_tracks(train(model, torch.compile(model, fullgraph=True)), train(twin), 0.05)


@pytest.mark.parametrize(("bound", "entered"), BINDINGS)
def test_graphed_callables_train_as_eager(bound, entered):
    model, twin = twins(Block(GPU), bound)
    train(model, recipe=entered, steps=[5]), train(twin, recipe=entered, steps=[5])
    before = snapshot(model)
    assert te.make_graphed_callables(model, (batch(1, model)[0],), recipe=entered) is model
    assert_same(snapshot(model), before)
    assert_same(train(model, recipe=entered, steps=range(4)), train(twin, recipe=entered, steps=range(4)))


def test_several_fresh_modules_under_the_older_keywords():
    model, twin = twins(nn.Sequential(linear(GPU), linear(GPU)))
    recipe, x = te.recipe.DelayedScaling(amax_history_len=4), batch(1, model)[0]
    te.make_graphed_callables(tuple(model), ((x,), (x,)), fp8_enabled=True, fp8_recipe=recipe)
    assert_same(train(model, recipe=recipe), train(twin, recipe=recipe))


@pytest.mark.parametrize("fused", [False, True])
def test_cached_weights_and_accumulated_gradients(fused):
    model, twin = twins(linear(GPU, fuse_wgrad_accumulation=fused), "delayed")
    for module in (model, twin):
        module.weight.main_grad = torch.ones(WIDTH, WIDTH, device=GPU)
    te.make_graphed_callables(model, (batch(1, model)[0],), cache_quantized_params=True)
    assert_same(model.weight.main_grad, twin.weight.main_grad)

    def run(model):
        record = []
        for step in range(6):
            x, dy = batch(step, model)
            y = model(x, is_first_microbatch=step % 3 == 0)
            y.backward(dy)
            record.append(snapshot(model, y, x.grad, model.weight.main_grad))
            if step % 3 == 2:
                descend(model)
        return record

    assert_same(run(model), run(twin))


def test_torchs_own_graphed_callables_update_delayed_scales():
    model = linear(GPU)
    with te.autocast(recipe="delayed"):
        torch.cuda.make_graphed_callables(model, (batch(0, model)[0],))
    record = train(model, recipe="delayed", steps=range(4))
    amaxes = [batch(step, model)[0].abs().max() for step in (1, 2)]
    assert_same(record[-1]["_extra_state"][0, -2:], torch.stack(amaxes).detach())


def test_reset_frees_the_graphs_memory():
    model, twin = twins(Block(GPU), "current")
    x = batch(0, model, tokens=4096)[0]
    te.make_graphed_callables(model, (x,))
    held = torch.cuda.memory_allocated()
    model.reset()
    assert torch.cuda.memory_allocated() <= held - 3 * x.nbytes  # the static input, output and output gradient
    te.make_graphed_callables(model, (batch(0, model)[0],))
    assert_same(train(model), train(twin))
