"""The weight cache, `main_grad`, delayed weight gradients, mixed precision and loss scaling."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import te_norms as te
from tests.support.training import RECIPES, WIDTH, Block, assert_same, batch, linear, snapshot, train, twins
from tests.tools.test_recompute import MODES


def microbatches(model, flag, steps, call=None):
    outputs = []
    for step in steps:
        x, dy = batch(step, model)
        outputs.append((model if call is None else call)(x, flag(step)))
        outputs[-1].backward(dy)
    return snapshot(model, *outputs)


CHANGES = {
    "optimizer": lambda model: torch.optim.AdamW(model.parameters(), lr=0.01, fused=True).step(),
    "load": lambda model: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}),
    "in place": lambda model: [p.detach().mul_(2) for p in model.parameters()],
    "dtype": lambda model: model.bfloat16().float(),
    "recipe": lambda model: te.set_recipe(model, "current"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_cache_is_never_stale(default_device, change):
    model, twin = twins(Block(default_device), "rowwise")
    assert_same(microbatches(model, lambda step: step == 0, range(5)), microbatches(twin, lambda _: None, range(5)))
    change(model), change(twin)
    assert_same(microbatches(model, lambda _: False, range(2)), microbatches(twin, lambda _: None, range(2)))


@pytest.mark.parametrize("recipe", RECIPES)
def test_later_microbatches_reuse_the_first_ones_weights(default_device, recipe):
    model = linear(default_device)
    te.set_recipe(model, recipe)
    x = batch(0, model)[0]
    first = model(x, True)
    model.weight.data.zero_()  # which nothing can see
    assert_same(model(x, False), first)
    assert not model(x, True).any()


@pytest.mark.filterwarnings("ignore::te_norms.SlowPathWarning")
@pytest.mark.parametrize("mode", MODES)
def test_the_cache_under_recompute(default_device, mode):
    model, twin = twins(Block(default_device), "current")
    actual = microbatches(model, lambda step: step == 1, range(3), lambda *a: checkpoint(model, *a, **MODES[mode]))
    assert_same(actual, microbatches(twin, lambda _: None, range(3)))


def weights_of(model):
    return {name: p for name, p in model.named_parameters() if p.dim() == 2}


def with_options(model, **options):
    twin = te.LayerNormMLP(WIDTH, WIDTH, device=model.fc1_weight.device, **options)
    twin.load_state_dict(model.state_dict())
    return twin


@pytest.mark.parametrize("recipe", [None, "current", "mxfp8"])
@pytest.mark.parametrize("delayed", [False, True])
def test_main_grad_is_overwritten_and_then_accumulated(default_device, recipe, delayed):
    twin = te.LayerNormMLP(WIDTH, WIDTH, device=default_device)
    model = with_options(twin, fuse_wgrad_accumulation=True, delay_wgrad_compute=delayed)
    for weight in weights_of(model).values():
        weight.main_grad = torch.full_like(weight, torch.nan)
    with te.autocast(enabled=recipe is not None, recipe=recipe):
        microbatches(model, lambda step: step == 0, range(3)), microbatches(twin, lambda _: None, range(3))
    for _ in range(3 * delayed):
        model.backward_dw()
    assert all(weight.grad is None for weight in weights_of(model).values())
    actual = {name: getattr(p, "main_grad", p.grad) for name, p in model.named_parameters()}
    assert_same(actual, {name: p.grad for name, p in twin.named_parameters()})


def test_megatrons_flag_and_placeholder_gradient():
    model = linear("cpu", fuse_wgrad_accumulation=True)
    x, dy = batch(0, model)
    with pytest.raises(RuntimeError, match="main_grad"):
        model(x)
    weight = model.weight
    weight.main_grad, weight.grad_added_to_main_grad, weight.zero_out_wgrad = torch.zeros(WIDTH, WIDTH), False, True
    model(x).backward(dy)
    assert weight.grad_added_to_main_grad and not weight.grad.any()
    torch.testing.assert_close(weight.main_grad, dy.T @ x)
    with pytest.raises(Exception, match="grad_added_to_main_grad"):
        torch.compile(model, fullgraph=True, backend="aot_eager")(x)


@pytest.mark.parametrize("recipe", [None, "delayed", "blockwise"])
def test_weight_gradients_wait_for_backward_dw(default_device, recipe):
    twin = te.LayerNormMLP(WIDTH, WIDTH, device=default_device)
    model = with_options(twin, delay_wgrad_compute=True)
    te.set_recipe(model, recipe), te.set_recipe(twin, recipe)
    microbatches(model, lambda _: None, range(2))
    assert model.fc1_weight.grad is None and model.fc2_weight.grad is None
    model.backward_dw(), model.backward_dw()
    microbatches(twin, lambda _: None, range(2))
    assert_same(snapshot(model), snapshot(twin))


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_torch_autocast_keeps_fp32_gradients(default_device, recipe):
    model, twin = twins(Block(default_device), recipe)
    (actual,) = train(model, torch.autocast(default_device.type, torch.bfloat16)(model), steps=[0])
    (expected,) = train(twin, steps=[0])
    with torch.autocast(default_device.type, torch.bfloat16):
        assert model.mlp(batch(0, model)[0]).dtype == torch.bfloat16
    for name in (name for name in expected if name.endswith("weight.grad")):
        assert actual[name].dtype == torch.float32
        # Rounding to bf16 moves some values to the next FP8 code, so this is FP8's own noise.
        assert (actual[name] - expected[name]).norm() < (0.15 if recipe else 0.02) * expected[name].norm()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_loss_scaler_skips_an_overflow_and_later_steps_are_unharmed(default_device, recipe):
    model = Block(default_device)
    te.set_recipe(model, recipe)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-3), torch.amp.GradScaler(default_device.type, 1024.0)
    moved = []
    for step, spike in enumerate((1.0, torch.inf, 1.0, 1.0)):
        before = model.first.weight.detach().clone()
        x, dy = batch(step, model)
        dy[3, 5] *= spike
        scaler.scale((model(x) * dy).mean()).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        moved.append(not torch.equal(before, model.first.weight))
    assert moved == [True, False, True, True] and scaler.get_scale() == 512.0
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
