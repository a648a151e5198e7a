"""Compiled modules. The ops are opaque to the compiler, so the results equal eager's bit for bit."""

import pytest
import torch
import torch._dynamo.testing
from torch import nn

import te_norms as te
from tests.support.training import (
    RECIPES,
    WIDTH,
    Block,
    assert_same,
    assert_tracks,
    batch,
    compiled,
    linear,
    no_recompile,
    snapshot,
    train,
    twins,
    under,
)


@pytest.mark.parametrize("recipe", RECIPES)
def test_bound_recipe_trains_as_eager_with_one_graph_for_all_lengths(default_device, recipe):
    model, twin = twins(Block(default_device), recipe)
    call, tokens = compiled(model, default_device, dynamic=True), (160, 256, 300, 131).__getitem__
    record = train(model, call, steps=[0], tokens=tokens)
    with no_recompile():
        record += train(model, call, steps=[1, 2, 3], tokens=tokens)
    assert_same(record, train(twin, steps=range(4), tokens=tokens))


def test_high_precision_tracks_eager(default_device):
    """Inductor may take a bias out of its GEMM, which changes the last bit."""
    model, twin = twins(Block(default_device))
    assert_tracks(train(model, compiled(model, default_device)), train(twin), 1e-5)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("where", ["outside", "inside"])
def test_autocast(default_device, recipe, where):
    model, twin = twins(linear(default_device))

    def inside(x):
        with te.autocast(recipe=recipe):
            return model(x)

    call = compiled(model if where == "outside" else inside, default_device, recipe == "delayed")
    around = recipe if where == "outside" else None
    record = train(model, call, around, steps=[0])
    with no_recompile():
        record += train(model, call, around, steps=[1, 2])
    assert_same(record, train(twin, recipe=recipe))


MADE_IN_PLACE = {
    "delayed": lambda: te.recipe.DelayedScaling(margin=1, amax_history_len=2, fp8_format=te.recipe.Format.E4M3),
    "current": lambda: te.recipe.Float8CurrentScaling(use_power_2_scales=True),
    "rowwise": lambda: te.recipe.Float8RowwiseScaling(fp8_quant_fwd_inp=te.recipe.QParams(amax_epsilon=0.5)),
    "blockwise": lambda: te.recipe.Float8BlockScaling(use_f32_scales=True),
    "mxfp8": lambda: te.recipe.MXFP8BlockScaling(route="exact"),
}


@pytest.mark.parametrize("make", MADE_IN_PLACE.values(), ids=MADE_IN_PLACE)
def test_recipe_constructed_in_compiled_code(make):
    cpu = torch.device("cpu")
    model, twin = twins(linear(cpu))

    def forward(x):
        with te.fp8_autocast(fp8_recipe=make()):
            return model(x)

    assert_same(train(model, compiled(forward, cpu, dynamic=True)), train(twin, recipe=make()))


def test_a_fresh_but_equal_recipe_reuses_the_graph_and_a_changed_one_takes_effect():
    cpu = torch.device("cpu")
    model, twin = twins(linear(cpu))
    call = compiled(model, cpu)

    def run(model, call, step, **fields):
        return train(model, call, te.recipe.DelayedScaling(**fields), steps=[step])

    record = run(model, call, 0)
    with no_recompile():
        record += run(model, call, 1)
    record += [*run(model, call, 2, margin=2, amax_history_len=3), *run(model, call, 3, margin=2, amax_history_len=3)]
    expected = [*run(twin, twin, 0), *run(twin, twin, 1)]
    expected += [*run(twin, twin, 2, margin=2, amax_history_len=3), *run(twin, twin, 3, margin=2, amax_history_len=3)]
    assert_same(record, expected)


def test_callable_scaling_rules():
    cpu = torch.device("cpu")
    recipe = te.recipe.DelayedScaling(
        amax_history_len=4,
        amax_compute_algo=lambda history: history.mean(0),
        scaling_factor_compute_algo=lambda amax, scale, fp8_max, recipe: fp8_max / amax / 8,
    )
    model, twin = twins(linear(cpu), recipe)
    assert_same(train(model, compiled(model, cpu, dynamic=True)), train(twin))


@pytest.mark.parametrize("how", ["autocast", "bound to the root", "bound to each block"])
def test_many_blocks_share_one_graph(default_device, how):
    container = nn.Sequential if how != "bound to each block" else lambda *blocks: nn.ModuleList(blocks)
    blocks = container(*(nn.Sequential(linear(default_device), nn.ReLU()) for _ in range(10)))
    model, twin = twins(blocks, None if how == "autocast" else "delayed")
    backend = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    for block in model:
        block.compile(fullgraph=True, backend=backend)

    def run(model):
        call = model if isinstance(model, nn.Sequential) else nn.Sequential(*model)
        return train(model, call, "delayed" if how == "autocast" else None)

    assert_same(run(model), run(twin))
    # Before torch 2.14 the update hook is a frame of its own.
    assert backend.frame_count == 1 + (how == "bound to each block" and torch.__version__ < "2.14")


def test_compiling_one_model_leaves_the_others_stateless():
    cpu = torch.device("cpu")
    model, bystander = twins(linear(cpu))
    train(model, compiled(model, cpu), "delayed", steps=[0])
    assert "_extra_state" in model.state_dict()
    assert list(bystander.state_dict()) == ["weight", "bias"]


def test_several_forwards_before_their_backwards(default_device):
    model, twin = twins(linear(default_device), "delayed")

    def run(model, call):
        record = []
        for step in (0, 2, 4):
            (x1, dy1), (x2, dy2) = batch(step, model), batch(step + 1, model)
            y1, y2 = call(x1), call(call(x2))
            y2.backward(dy2)
            y1.backward(dy1)
            record.append(snapshot(model, y1, y2, x1.grad, x2.grad))
        return record

    assert_same(run(model, compiled(model, default_device)), run(twin, twin))


def test_update_scales_in_a_graph_follows_its_forward():
    cpu = torch.device("cpu")
    model, twin = twins(linear(cpu), "delayed")

    def twice(model, x):
        y = model(x)
        te.update_scales(model)
        return model(y * 100)

    call = compiled(twice, cpu)
    assert_same(train(model, lambda x: call(model, x)), train(twin, lambda x: twice(twin, x)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_leaves_the_scaling_state_alone(mode):
    cpu = torch.device("cpu")
    model, twin = twins(linear(cpu), "delayed")
    train(model), train(twin)
    before, x = snapshot(model), batch(5, model)[0].detach()
    with mode():
        assert_same(compiled(model, cpu)(x), twin(x))
    assert_same(snapshot(model), before)


def test_calibration():
    cpu = torch.device("cpu")
    model, twin = twins(linear(cpu))
    x = batch(0, model)[0]
    with torch.no_grad(), te.autocast(enabled=False, calibrating=True):
        assert_same(compiled(model, cpu)(x), twin(x))
    assert_same(snapshot(model), snapshot(twin))
    assert model.state_dict()["_extra_state"][0, 2] == x.abs().max()


def test_the_reduction_group_crosses_into_the_graph(tmp_path, monkeypatch):
    cpu = torch.device("cpu")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        group, model, bound = torch.distributed.new_group([0]), linear(cpu), linear(cpu)

        def forward(x):
            with te.autocast(recipe="delayed", amax_reduction_group=group):
                return model(x)

        train(model, compiled(forward, cpu), steps=[0])
        te.set_recipe(bound, "delayed", amax_reduction_group=group)
        bound, twin = twins(bound)
        assert_same(train(bound, compiled(bound, cpu)), train(twin))
        assert all(module._scaling.group is group for module in (model, bound, twin))
    finally:
        torch.distributed.destroy_process_group()


def test_a_graph_break_inside_autocast():
    cpu = torch.device("cpu")
    model, twin = twins(nn.Sequential(linear(cpu), linear(cpu)))

    def forward(x):
        with te.autocast(recipe="delayed"):
            x = model[0](x)
            torch._dynamo.graph_break()
            return model[1](x)

    assert_same(train(model, compiled(forward, cpu, fullgraph=False)), train(twin, recipe="delayed"))
    x = batch(0, model)[0]
    assert_same(model[0](x), nn.functional.linear(x, model[0].weight, model[0].bias))


def test_the_kernels_run_in_a_graph(kernel_device):
    model, twin = twins(linear(kernel_device), te.recipe.DelayedScaling(amax_history_len=4))
    record = train(model, compiled(model, kernel_device, inductor=False))
    assert_same(record, train(twin))
    amaxes = [batch(step, model)[0].detach().abs().max() for step in range(2)]
    assert_same(record[-1]["_extra_state"][0, -2:], torch.stack(amaxes))


def test_the_eager_backend():
    model, twin = twins(linear("cpu"), "delayed")
    assert_same(train(model, torch.compile(model, fullgraph=True, backend="eager")), train(twin))


def test_inductor_keeps_the_scaling_ops_in_order(default_device):
    model, twin = twins(linear(default_device, bias=False), "delayed")
    assert_same(train(model, torch.compile(model, fullgraph=True)), train(twin))


def test_torch_autocast_with_fp32_parameters(default_device):
    model, twin = twins(Block(default_device), "current")

    def in_bf16(call):
        return torch.autocast(default_device.type, torch.bfloat16)(call)

    call = compiled(model, default_device, inductor=False)
    assert_same(train(model, in_bf16(call), steps=[0]), train(twin, in_bf16(twin), steps=[0]))


def test_is_first_microbatch_says_that_it_keeps_no_cache():
    cpu = torch.device("cpu")
    model, twin = twins(linear(cpu), "current")
    x = batch(0, model)[0]
    te.runtime.slow_paths.warn_once.cache_clear()
    with pytest.warns(te.SlowPathWarning, match="is_first_microbatch keeps no FP8 weights under torch.compile"):
        assert_same(compiled(model, cpu)(x, True), twin(x, True))


def test_main_grad_accumulation(default_device):
    model, twin = twins(linear(default_device, fuse_wgrad_accumulation=True), "current")

    def run(model, call):
        model.weight.main_grad = torch.full((WIDTH, WIDTH), 7.0, device=default_device)
        for step, first in enumerate((True, False, False)):
            x, dy = batch(step, model)
            call(x, first).backward(dy)
        return snapshot(model, model.weight.main_grad)

    assert_same(run(model, compiled(model, default_device)), run(twin, twin))
    assert model.weight.grad is None


def test_delayed_weight_gradients_are_refused():
    cpu = torch.device("cpu")
    model = linear(cpu, delay_wgrad_compute=True)
    with under("current"), pytest.raises(Exception, match="delay_wgrad_compute=True cannot be compiled"):
        compiled(model, cpu)(batch(0, model)[0])
