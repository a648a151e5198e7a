"""A backward in two passes, as zero-bubble pipelines run it, does each piece of work once."""

import pytest
import torch
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils.flop_counter import FlopCounterMode

import te_norms as te
from tests.support.training import RECIPES, WIDTH, Block, assert_same, batch, compiled, linear, twins

CPU = torch.device("cpu")
GEMM = 2 * 32 * WIDTH * WIDTH


def accumulating(model):
    for module in model.modules():
        if hasattr(module, "fuse_wgrad_accumulation"):
            module.fuse_wgrad_accumulation = True
            for weight in [getattr(module, name) for names in module._weight_names() for name in names]:
                weight.main_grad = torch.zeros_like(weight)
    return model


def gradients(model, x):
    return [x.grad, *[getattr(p, "main_grad", p.grad) for p in model.parameters()], model.state_dict()]


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def inputs_then_weights(model, x, dy):
    y = model(x)
    (x.grad,) = torch.autograd.grad(y, x, dy, retain_graph=True)
    yield
    for parameter, gradient in zip(model.parameters(), torch.autograd.grad(y, [*model.parameters()], dy), strict=True):
        parameter.grad = gradient


def torchs_pipeline(model, x, dy):
    _, groups = stage_backward_input([model(x)], [dy], [x], model.parameters())
    yield
    stage_backward_weight(model.parameters(), groups)


NEW_TORCH = pytest.mark.skipif(torch.__version__ < "2.13", reason="its pipelines cannot split at an autograd Function")


@pytest.mark.parametrize(
    ("split", "recipe"),
    [
        *((inputs_then_weights, each) for each in (None, *RECIPES)),
        pytest.param(torchs_pipeline, "delayed", marks=NEW_TORCH),
    ],
)
@pytest.mark.parametrize("fused", [False, True])
def test_two_passes_equal_one_backward(default_device, split, recipe, fused):
    model, twin = [accumulating(each) if fused else each for each in twins(Block(default_device), recipe)]
    (x, dy), (whole, _) = batch(0, model), batch(0, model)
    for _ in split(model, x, dy):
        assert all(p.grad is None and not getattr(p, "main_grad", dy * 0).any() for p in model.parameters())
    twin(whole).backward(dy)
    assert_same(gradients(model, x), gradients(twin, whole))


def test_the_kernels_replay_each_part(kernel_device):
    model, twin = twins(Block(kernel_device).mlp, "current")
    (x, dy), (whole, _) = batch(0, model), batch(0, model)
    y = model(x)
    y.backward(dy, retain_graph=True, inputs=[x])
    y.backward(dy, inputs=list(model.parameters()))
    twin(whole).backward(dy)
    assert_same(gradients(model, x), gradients(twin, whole))


@pytest.mark.parametrize("recipe", [None, "current"])
@pytest.mark.parametrize("fused", [False, True])
def test_each_pass_runs_one_gemm(default_device, recipe, fused):
    model = accumulating(linear(default_device)) if fused else linear(default_device)
    te.set_recipe(model, recipe)
    x, dy = batch(0, model)
    y = model(x)
    assert flops(lambda: y.backward(dy, retain_graph=True, inputs=[x])) == GEMM
    assert flops(lambda: y.backward(dy, retain_graph=True, inputs=[model.bias])) == 0
    assert flops(lambda: y.backward(dy, inputs=[model.weight])) == GEMM
    assert (model.weight.grad is None) == fused


def test_a_gradient_of_the_input_alone_leaves_main_grad_alone():
    model = accumulating(linear(CPU))
    x, dy = batch(0, model)
    torch.autograd.grad(model(x), x, dy)
    assert not model.weight.main_grad.any()


def test_two_whole_passes_accumulate_twice():
    model, twin = map(accumulating, twins(linear(CPU)))
    x, dy = batch(0, model)
    y = model(x)
    y.backward(dy, retain_graph=True), y.backward(dy), twin(x).backward(dy)
    assert_same(model.weight.main_grad, 2 * twin.weight.main_grad)


def delaying_and_plain():
    pair = [
        torch.nn.Sequential(linear(CPU, **options), te.LayerNormMLP(WIDTH, WIDTH, device=CPU, **options))
        for options in ({"delay_wgrad_compute": True}, {})
    ]
    pair[1].load_state_dict(pair[0].state_dict())
    return pair


def weight_gradients(model):
    return [parameter.grad for parameter in model.parameters() if parameter.ndim == 2]


@pytest.mark.parametrize(("passes", "times"), [("x", 1), ("x weights", 1), ("x weights all", 2), ("all all", 2)])
def test_a_delayed_weight_gradient_comes_once_for_each_whole_backward(passes, times):
    model, twin = delaying_and_plain()
    x, dy = batch(0, model)
    y = model(x)
    for name in passes.split():
        y.backward(dy, retain_graph=True, inputs={"x": [x], "weights": list(model.parameters()), "all": None}[name])
    for layer in [*model] * 3:
        layer.backward_dw()
    twin(x).backward(dy * times)
    assert_same(weight_gradients(model), weight_gradients(twin))


def test_a_failed_backward_leaves_no_delayed_weight_gradient():
    model, twin = delaying_and_plain()
    (failing, _), (x, dy) = batch(1, model), batch(0, model)
    failing.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError) as kept:  # its traceback stays alive, as in a notebook
        model(failing).backward(dy)
    model(x).backward(dy), twin(x).backward(dy)
    for layer in model:
        layer.backward_dw()
    assert_same(weight_gradients(model), weight_gradients(twin))
    assert kept.tb is not None


def test_a_compiled_backward_into_main_grad_refuses_to_be_split():
    model = accumulating(linear(CPU))
    x, dy = batch(0, model)
    with pytest.raises(NotImplementedError, match="cannot be split"):
        compiled(model, CPU)(x).backward(dy, retain_graph=True, inputs=[x])
    assert not model.weight.main_grad.any()


@pytest.mark.parametrize("recipe", RECIPES)
def test_flops_are_those_of_high_precision(default_device, recipe):
    model, x = te.LayerNormMLP(40, 72, device=default_device), torch.randn(7, 40, device=default_device)

    def step():
        model(x).sum().backward()

    assert flops(step) == 6 * 2 * 7 * 40 * 72
    te.set_recipe(model, recipe)
    assert flops(step) == 6 * 2 * 7 * 40 * 72


def test_flops_of_a_converted_model_and_of_scaled_matmul(default_device):
    model = torch.nn.Sequential(torch.nn.Linear(48, 80), torch.nn.Linear(80, 32)).to(default_device)
    x = torch.randn(7, 48, device=default_device)
    stock = flops(lambda: model(x).sum().backward())
    te.convert(model)
    assert flops(lambda: model(x).sum().backward()) == stock
    q = te.Float8CurrentScalingQuantizer(torch.float8_e4m3fn)(x)
    assert flops(lambda: te.scaled_matmul(q, q)) == 2 * 7 * 7 * 48
