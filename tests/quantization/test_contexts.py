"""A recipe belongs to its thread and to its forward, and no failure leaves one behind."""

import contextlib
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import te_norms as te
from te_norms.modules.block import run
from tests.support.replicas import on_one_replica
from tests.support.training import Block, assert_same, batch, compiled, linear, train, twins, under

CPU = torch.device("cpu")


def results(model, x):
    """Of each recipe, in this thread."""
    found = {}
    for recipe in (None, "current", "mxfp8"):
        with under(recipe):
            found[recipe] = model(x)
    return found


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("shared", [False, True])
def test_contexts_are_per_thread(compile, shared):
    model = linear(CPU)
    x = batch(0, model)[0]
    expected, call = results(model, x), compiled(model, CPU) if compile else model
    call(x)  # without a GPU, torch 2.11 crashes once the first thread that compiled has ended
    first = te.autocast(recipe="current")
    second, recipe = (first, "current") if shared else (te.autocast(recipe="mxfp8"), "mxfp8")
    with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b:

        def outputs():
            return [a.submit(call, x).result(), b.submit(call, x).result(), call(x)]

        a.submit(first.__enter__).result()
        assert_same(outputs(), [expected["current"], expected[None], expected[None]])
        b.submit(second.__enter__).result()
        assert_same(outputs(), [expected["current"], expected[recipe], expected[None]])
        a.submit(first.__exit__).result()
        assert_same(outputs(), [expected[None], expected[recipe], expected[None]])
        b.submit(second.__exit__).result()
        assert_same(outputs(), [expected[None]] * 3)


def test_an_autocast_across_a_graph_break_stays_in_its_thread():
    model = linear(CPU)
    x, seen = batch(0, model)[0], []

    @torch.compiler.disable
    def ask_another_thread():
        with ThreadPoolExecutor(1) as other:
            seen.append(other.submit(model, x).result())

    def forward(x):
        with te.autocast():
            ask_another_thread()
            return model(x)

    expected = results(model, x)
    assert_same([compiled(forward, CPU, fullgraph=False)(x), *seen], [expected["current"], expected[None]])


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_threads_recompute_finds_its_own_recipe(reentrant):
    model = linear(CPU).requires_grad_(False)

    def forward(recipe, recomputed=True):
        x = batch(0, model)[0]
        with under(recipe):
            return x, (checkpoint(model, x, use_reentrant=reentrant) if recomputed else model(x)).square().sum()

    with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b:
        runs = [(pool, recipe, *pool.submit(forward, recipe).result()) for pool, recipe in ((a, "mxfp8"), (b, None))]
        for pool, recipe, x, loss in runs:
            pool.submit(loss.backward).result()
            plain, loss = forward(recipe, False)
            loss.backward()
            assert_same(x.grad, plain.grad)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("compile", [False, True])
def test_a_recompute_finds_the_recipe_of_another_threads_forward(default_device, reentrant, compile):
    model, twin = twins(linear(default_device))
    call = compiled(model, default_device, inductor=False) if compile else model
    x, dy = batch(0, model)

    def forward(recipe):
        with under(recipe):
            return checkpoint(call, x, use_reentrant=reentrant)

    outputs = {None: forward(None)}
    with ThreadPoolExecutor(1) as a, ThreadPoolExecutor(1) as b:
        outputs |= {recipe: pool.submit(forward, recipe).result() for pool, recipe in ((a, "mxfp8"), (b, "current"))}
        for recipe, y in reversed(outputs.items()):
            model.zero_grad()
            y.backward(dy)
            with under(recipe):
                assert_same([model.weight.grad], torch.autograd.grad(twin(x), twin.weight, dy))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recompute_tells_its_thread_from_an_ended_one_with_the_same_identifier(reentrant):
    model, twin = twins(linear(CPU))
    x, dy = batch(0, model)

    def forward(recipe):
        with under(recipe):
            return checkpoint(model, x, use_reentrant=reentrant)

    outputs = []
    for recipe in ("mxfp8", None, "current") * 5:
        with ThreadPoolExecutor(1) as thread:  # it usually gets the identifier of an earlier one
            outputs.append((recipe, thread.submit(forward, recipe).result()))
    for recipe, y in outputs:
        model.zero_grad()
        y.backward(dy)
        with under(recipe):
            assert_same([model.weight.grad], torch.autograd.grad(twin(x), twin.weight, dy))


@pytest.mark.parametrize("recipe", ["current", "delayed"])
@pytest.mark.parametrize("bound", [False, True])
def test_a_replica_runs_under_its_callers_recipe(recipe, bound):
    model, twin = twins(linear(CPU), recipe if bound else None)
    entered = None if bound else recipe
    assert_same(train(model, on_one_replica(model), entered), train(twin, recipe=entered))


def test_a_replica_on_another_device_leaves_the_state_where_it_is():
    model = linear(CPU)
    te.set_recipe(model, "delayed")
    before = train(model)[-1]["_extra_state"]
    with torch.no_grad():
        replica = model._replicate_for_data_parallel()
    vars(replica).update({name: parameter.detach().to("meta") for name, parameter in model.named_parameters()})
    with pytest.warns(te.SlowPathWarning, match="first GPU alone"):
        replica(torch.empty(4, 128, device="meta", requires_grad=True)).sum().backward()
    assert_same(model.state_dict()["_extra_state"], before)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["rowwise", "delayed"])
def test_data_parallel_runs_fp8(recipe):
    model, twin = twins(Block(torch.device("cuda", 0)))
    ours = train(model, nn.DataParallel(model, [0, 0]), recipe)
    theirs = train(twin, lambda x: torch.cat([twin(half) for half in x.chunk(2)]), recipe)
    assert_same(ours[0]["result 0"], theirs[0]["result 0"])
    if recipe == "delayed":
        assert_same(ours[1]["second._extra_state"][:, 1], theirs[1]["second._extra_state"][:, 1])


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise ZeroDivisionError


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("compile", [False, True])
def test_a_failed_backward_does_not_lend_its_recipe(default_device, reentrant, compile):
    model, twin = twins(Block(default_device))
    call = compiled(model, default_device, inductor=False) if compile else model
    x, dy = batch(0, model)
    plain = checkpoint(call, x, use_reentrant=reentrant)
    with te.autocast():
        failing = checkpoint(call, Fails.apply(x), use_reentrant=reentrant)
    with pytest.raises(ZeroDivisionError) as kept:  # its traceback stays alive, as in a notebook
        failing.backward(dy)
    model.zero_grad()
    plain.backward(dy)
    twin(x).backward(dy)
    assert_same([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert kept.tb is not None


@contextlib.contextmanager
def interrupted_at(count, files):
    """Raises KeyboardInterrupt before the `count`th line of `files` that runs, outside the code that cleans up."""
    lines = itertools.count()

    def on_line(frame, event, _):
        if event == "line" and next(lines) == count:
            raise KeyboardInterrupt
        return on_line

    def on_call(frame, *_):
        code = frame.f_code
        return on_line if code.co_filename.endswith(files) and code.co_name not in ("__exit__", "__del__") else None

    previous, grad_enabled = sys.gettrace(), torch.is_grad_enabled()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)
        torch.set_grad_enabled(grad_enabled)  # torch's own contexts can be interrupted too


def small():
    return te.Linear(16, 16, device=CPU)


def step(model, recipe, first=None):
    x = torch.linspace(-2, 2, 64).view(4, 16)
    with under(recipe):
        y = model(x, first)
    y.sum().backward()
    return float((y.detach() - nn.functional.linear(x, model.weight, model.bias)).norm().detach() / y.detach().norm())


SHORT, LONG = (te.recipe.DelayedScaling(amax_history_len=length) for length in (2, 4))
ACTIONS = {
    "first step": (lambda model: None, lambda model: step(model, SHORT)),
    "second step": (lambda model: step(model, SHORT), lambda model: step(model, SHORT, True)),
    "longer history": (lambda model: step(model, SHORT), lambda model: step(model, LONG)),
    "binding": (lambda model: None, lambda model: te.set_recipe(model, SHORT)),
    "load": (lambda model: None, lambda model: model.set_extra_state(torch.tensor([[1.0, 99, 2, 0, 2]] * 3))),
}
STATE_FILES = ("autocast.py", "delayed.py", "cohort.py", "weight_cache.py", "recipe_holder.py", "state_dict.py")


@pytest.mark.parametrize("action", ACTIONS)
def test_the_next_step_works_after_an_interrupt_at_any_line(action):
    prepare, act = ACTIONS[action]

    def sweep():
        for count in itertools.count():
            model = small()
            prepare(model)
            try:
                with interrupted_at(count, STATE_FILES):
                    act(model)
                return count
            except KeyboardInterrupt:
                assert step(small(), None) == 0, f"FP8 was left on at line {count}"
                assert all(step(model, SHORT, False) < 0.1 for _ in range(2)), count
                assert model._scaling.scale.all(), count

    with ThreadPoolExecutor(1) as thread, te.use_backend("torch"):  # whatever torch leaves behind goes with the thread
        assert thread.submit(sweep).result() > 20


def test_an_outer_context_closes_an_inner_one_that_was_interrupted_as_it_left():
    with te.autocast():
        te.autocast(recipe="mxfp8").__enter__()
    assert step(small(), None) == 0
    with pytest.raises(RuntimeError, match="not open in this thread"):
        te.autocast().__exit__()


def test_running_out_of_memory_leaves_no_half_of_a_weight_cache(default_device):
    model, twin = twins(Block(default_device).mlp, "current")
    x, casts, prepare = batch(0, model)[0], itertools.count(), run.weight_operand

    def second_fails(*arguments):
        if next(casts):
            raise torch.OutOfMemoryError
        return prepare(*arguments)

    with mock.patch.object(run, "weight_operand", second_fails), pytest.raises(torch.OutOfMemoryError):
        model(x, True)
    assert_same(model(x, False), twin(x))
