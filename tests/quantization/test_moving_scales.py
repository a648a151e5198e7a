"""Delayed scales move however a module is reached, and evaluation applies none that is stale."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import te_norms as te
from tests.support.training import (
    WIDTH,
    Block,
    assert_same,
    batch,
    compiled,
    linear,
    no_recompile,
    train,
    twins,
    under,
)

CPU = torch.device("cpu")


class Net(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.body = Block(device)

    def forward(self, x):
        return self.body(x)


def error(actual, expected):
    return float((actual.detach() - expected).norm() / expected.norm())


def in_high_precision(model, x):
    with torch.no_grad(), te.autocast(enabled=False):
        return model(x)


WAYS = {
    "child": lambda net, device: net.body,
    "forward": lambda net, device: net.forward,
    "functional": lambda net, device: lambda x: torch.func.functional_call(net.body, {}, (x,)),
    "compiled child": lambda net, device: compiled(net.body, device),
    "checkpointed child": lambda net, device: lambda x: te.checkpoint(net.body, x),
}


@pytest.mark.parametrize("way", WAYS)
def test_going_around_the_root_changes_no_bit(default_device, way):
    net, twin = twins(Net(default_device), "delayed")
    record = train(net, steps=range(2)) + train(net, WAYS[way](net, default_device), steps=range(2, 6))
    assert_same(record, train(twin, steps=range(6)))


def test_gradients_that_grow_behind_the_root_are_followed(default_device):
    net = Net(default_device)
    reference = copy.deepcopy(net)
    te.set_recipe(net, "delayed")
    x, dy = batch(0, net)
    for call, gain in [(net, 1)] * 2 + [(net.body, 10)] * 5:
        net.zero_grad()
        call(x).backward(dy * gain)
    reference(x).backward(dy * 10)
    assert error(net.body.mlp.fc2_weight.grad, reference.body.mlp.fc2_weight.grad) < 0.12


def test_a_copy_of_a_part_of_a_bound_model_goes_on_as_the_original(default_device):
    net = Net(default_device)
    te.set_recipe(net, "delayed")
    train(net)
    part = copy.deepcopy(net.body)
    assert_same(train(part, steps=range(3, 6)), train(net.body, net, steps=range(3, 6)))


def test_one_autocast_around_a_whole_run(default_device):
    model, twin = twins(Block(default_device))
    with te.autocast(recipe="delayed"):
        record = train(model, steps=range(4))
    assert_same(record, train(twin, recipe="delayed", steps=range(4)))


def test_a_part_that_is_bound_again_still_moves():
    net, twin = twins(Net(CPU), "delayed")
    te.set_recipe(net.body.second, "delayed")
    net = copy.deepcopy(net)
    assert_same(train(net), train(twin))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("through", ["root", "forward"])
def test_a_teacher_that_no_backward_reaches_follows_its_weights(frozen, through):
    teacher, optimizer = linear(CPU), torch.optim.SGD(linear(CPU).parameters(), lr=0.0)
    te.set_recipe(teacher, "delayed")
    train(teacher)
    teacher.requires_grad_(not frozen).weight.data.mul_(8)
    x = batch(1, teacher)[0].detach()
    for _ in range(4):
        y = (teacher if through == "root" else teacher.forward)(x).detach()
        optimizer.step()
    assert error(y, in_high_precision(teacher, x)) < 0.05


def test_a_compiled_optimizer_does_not_recompile_for_our_hook():
    model = linear(CPU)
    train(model, recipe="delayed")
    step = torch.compile(torch.optim.SGD(model.parameters(), lr=0.1).step, backend="eager")
    model.weight.grad = torch.ones_like(model.weight)
    step(), step()
    with no_recompile():
        step(), step()


def grown(model, gain):
    """Written through `.data`, as moving averages are, which leaves no trace on the host."""
    for parameter in model.parameters():
        parameter.data.mul_(gain)
    return model


EVALUATIONS = {
    "no_grad": lambda model, device: torch.no_grad()(model),
    "inference_mode": lambda model, device: torch.inference_mode()(model),
    "frozen in eval mode": lambda model, device: model.eval().requires_grad_(False),
    "a copy in eval mode": lambda model, device: model.eval(),
    "reentrant checkpoint": lambda model, device: torch.no_grad()(lambda x: te.checkpoint(model, x.requires_grad_())),
    "compiled in a checkpoint": lambda model, device: EVALUATIONS["reentrant checkpoint"](
        compiled(model, device, inductor=False), device
    ),
    "compiled": lambda model, device: torch.no_grad()(compiled(model, device, inductor=False)),
    "cached weights": lambda model, device: torch.no_grad()(lambda x: (model(x, True), model(x, False))[1]),
}


@pytest.mark.parametrize("gain", [4.0, 2.0**-10])
@pytest.mark.parametrize("way", EVALUATIONS)
def test_a_copy_with_other_weights_is_evaluated_accurately(default_device, way, gain):
    model = Block(default_device).mlp
    te.set_recipe(model, "delayed")
    train(model)
    average, x = grown(copy.deepcopy(model), gain), batch(0, model)[0].detach()
    for name in ("fc1_bias", "fc2_bias"):  # which would hide the products
        getattr(average, name).data.zero_()
    expected = in_high_precision(average, x)
    with torch.no_grad(), te.autocast(recipe="current"):
        without_history = error(average(x), expected)
    assert error(EVALUATIONS[way](average, default_device)(x), expected) < 1.15 * without_history < 0.1


def test_a_copy_that_trains_in_eval_mode_trusts_its_scales_after_one_step():
    model = linear(CPU)
    te.set_recipe(model, "delayed")
    train(model, steps=[0])
    twin = copy.deepcopy(model).eval()
    steps = [2, 1]  # within the scales, then beyond them
    assert_same(train(twin, steps=steps), train(model, steps=steps))


def test_gradients_of_zero_do_not_stop_the_forward_scales(device):
    model = linear(device, bias=False)
    te.set_recipe(model, "delayed")
    history = train(model, steps=[0])[-1]["_extra_state"][2, 2]
    x, dy = batch(1, model)
    for _ in range(2):
        y = model(x * 8)
        y.backward(dy * 0)
    assert error(y, in_high_precision(model, x * 8)) < 0.05
    assert model.state_dict()["_extra_state"][2, -1] == history


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("bound", [False, True])
def test_a_frozen_module_is_recomputed_with_its_scales_after_a_second_forward(compile, bound):
    model, seen = nn.Sequential(linear(CPU).requires_grad_(False), linear(CPU)), []
    te.set_recipe(model, "delayed" if bound else None)
    frozen = compiled(model[0], CPU) if compile else model[0]

    def both(x):
        seen.append(frozen(x))
        return model[1](seen[-1])

    model.forward = lambda x: checkpoint(both, x, use_reentrant=False)
    scales = []
    for step in range(3):
        outputs = []
        for gain in (4**step, 2 * 4**step):
            with under(None if bound else "delayed"):
                outputs.append(model(batch(0, model)[0].detach() * gain))
        sum(outputs).sum().backward()
        assert_same(seen[-2:], seen[-3:-5:-1])
        scales.append(float(model[0].state_dict()["_extra_state"][0, 1]))
    assert scales[1] == 4 * scales[2] > 0


def test_a_teacher_under_no_grad_inside_a_compiled_step_is_checked():
    student = linear(CPU)
    te.set_recipe(student, "delayed")
    train(student)
    teacher, x = grown(copy.deepcopy(student), 8), batch(0, student)[0]

    def both(x):
        with torch.no_grad():
            target = teacher(x)
        return student(x), target

    assert error(compiled(both, CPU)(x)[1], in_high_precision(teacher, x)) < 0.05


@pytest.mark.parametrize("gain", [0.9, 1.05, 1.1, 2.0**-7, 2.0**-9])
def test_evaluation_keeps_each_scale_that_fits(device, gain):
    model = linear(device, bias=False)
    te.set_recipe(model, "delayed")
    x, dy = batch(0, model)
    model(x).backward(dy)
    te.update_scales(model)
    before, x = te.scaling_state_dict(model), x.detach() * gain
    with torch.no_grad():
        actual = model(x)
    assert_same(te.scaling_state_dict(model), before)
    if not 2.0**-8 < gain < 1.0625:
        before["_extra_state"][0, 1] = 0  # the input's own scale
        te.load_scaling_state_dict(model, before)
    assert_same(actual, model(x))


@pytest.mark.parametrize("compile", [False, True])
def test_calibrated_scales_hold_until_the_weights_change(compile):
    model, recipe = linear(CPU, bias=False), te.recipe.DelayedScaling()
    x = batch(0, model)[0].detach()
    call = compiled(model, CPU) if compile else model
    with torch.no_grad():
        with te.autocast(enabled=False, calibrating=True, recipe=recipe):
            model(x)
        te.update_scales(model)
        limit = x.abs().max()
        with under(recipe):
            assert_same(call(x * 4), call((x * 4).clamp(-limit, limit)))
            model.weight.mul_(8)
            assert error(call(x * 4), in_high_precision(model, x * 4)) < 0.05


def test_a_calibration_that_was_never_applied_is_not_trusted():
    model = linear(CPU, bias=False)
    te.set_recipe(model, "delayed")
    train(model)
    x = batch(0, grown(model, 8))[0]
    with torch.no_grad():
        with te.autocast(enabled=False, calibrating=True):
            expected = model(x)
        assert error(model(x), expected) < 0.05


def test_functional_weights_at_a_reused_address_are_cast_again(default_device):
    model, x = linear(default_device, bias=False), torch.randn(8, WIDTH, device=default_device)
    te.set_recipe(model, "current")
    memory = torch.empty(WIDTH, WIDTH, device=default_device)
    for _ in range(3):
        memory.normal_()
        weights = {"weight": torch.from_dlpack(memory)}  # a new tensor with version 0, at the same address
        cached = torch.func.functional_call(model, weights, (x, False))
        del weights
        twin = copy.deepcopy(model)
        assert_same(cached, torch.func.functional_call(twin, {"weight": memory}, (x,)))


def test_a_changed_pruning_mask_is_seen_by_the_weight_cache():
    from torch.nn.utils import prune

    model, x = linear(CPU, bias=False), torch.randn(8, WIDTH)
    te.set_recipe(prune.identity(model, "weight"), "current")
    model(x, True)
    model.weight_mask.zero_()
    assert not model(x, False).any()
