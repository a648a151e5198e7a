"""A replayed step must equal the step that was never recorded."""

import copy

import pytest
import torch

import te_norms as te
from te_norms.runtime import tape
from te_norms.runtime.device import assume_capabilities, capabilities
from tests.support import RECIPES

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _no_tapes():
    tape.forget_tapes()


def replays():
    return [entry[0] for entry in tape._tapes.values() if isinstance(entry, tuple)]


def train(module, recipe, batches, **options):
    results = []
    for index, (x, residual) in enumerate(batches):
        x = x.detach().requires_grad_()
        first = {"is_first_microbatch": index % 2 == 0} if options.get("microbatches") else {}
        with te.autocast(recipe is not None, recipe=recipe):
            y, h = module(x, residual=x if residual is None else residual, **first)
        results += [y, h, *torch.autograd.grad((y, h), (x, *module.parameters()), (x.detach(), x.detach()))]
    return results + list(module.state_dict().values())


def check_replay(monkeypatch, module, recipe, batches, **options):
    twin = copy.deepcopy(module)
    monkeypatch.setattr(tape, "_CALLS_BEFORE_RECORDING", 0)
    taped = train(module, recipe, batches, **options)
    assert replays() and all(replays())
    tape.forget_tapes()
    monkeypatch.setattr(tape, "_CALLS_BEFORE_RECORDING", len(batches))
    assert all(map(torch.equal, taped, train(twin, recipe, batches, **options)))
    assert not replays()


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_replay_changes_no_bit(kernel_device, monkeypatch, recipe):
    module = te.LayerNormMLP(
        72, 40, activation="swiglu", normalization="RMSNorm", params_dtype=torch.bfloat16, device=kernel_device
    )
    batches = torch.randn(4 if recipe == "delayed" else 2, 2, 3, 7, 72, device=kernel_device, dtype=torch.bfloat16)
    check_replay(monkeypatch, module, recipe, batches)


def test_other_layouts_aliases_and_cached_weights(kernel_device, monkeypatch):
    module = te.LayerNormLinear(32, 32, device=kernel_device)
    a, b, c = torch.randn(3, 33, 32, device=kernel_device)
    shifted = c.flatten()[1:1025].view(32, 32)
    batches = [
        (a[:32], None),
        (b[:32], c[:32]),
        (a[:32].T, b[:32]),
        (shifted, a[:32]),
        (c[1:], a[1:]),
        (b[1:].T, c[1:]),
    ]
    check_replay(monkeypatch, module, "current", batches, microbatches=True)


def run_often(function, *tensors, state=()):
    return [tape.run_taped(function, None, state, None, tensors, CPU) for _ in range(5)][-1]


def test_a_tensor_from_elsewhere_stops_the_tape():
    outside = [torch.ones(3)]
    run_often(lambda x: (x + outside[0],), torch.ones(3))
    outside[0] = torch.zeros(3)
    assert run_often(lambda x: (x + outside[0],), torch.ones(3))[0].tolist() == [1, 1, 1]
    assert replays() == [None]


def test_scratch_is_zeroed_apart_and_state_is_written_on_each_replay():
    total = torch.zeros(1)

    def step(x):
        first, second = torch.zeros(3).add_(x), torch.zeros(3).sub_(x)
        total.add_(1)
        return first, second, x

    x = torch.ones(3)
    first, second, same = run_often(step, x, state=(total,))
    assert (first.tolist(), second.tolist(), total.item()) == ([1, 1, 1], [-1, -1, -1], 5)
    assert same is x and all(replays())


def test_replay_frees_what_it_no_longer_needs():
    def step(x):
        for _ in range(4):
            x = x.neg()
        return (x,)

    run_often(step, torch.ones(1024))
    with torch.profiler.profile(profile_memory=True) as profile:
        tape.run_taped(step, None, (), None, (torch.ones(1024),), CPU)
    changes = [event.self_cpu_memory_usage for event in sorted(profile.events(), key=lambda e: e.time_range.start)]
    assert torch.tensor(changes).cumsum(0).max() <= 3 * 4096  # the input and two results


def test_norms_replay_with_new_tensors(kernel_device):
    def step(x, residual, weight):
        leaves = [tensor.detach().requires_grad_() for tensor in (x, residual, weight[0])]
        quantizer = te.Float8Quantizer(x[0, :1].abs(), torch.zeros(1, device=x.device), te.DType.kFloat8E4M3)
        q, h = te.rms_norm(leaves[0], leaves[2], residual=leaves[1], quantizer=quantizer, keep_high_precision=True)
        grads = torch.autograd.grad((q.high_precision, h), leaves, (x, residual))
        return q.data.view(torch.uint8), q.data_t.view(torch.uint8), q.scale_inv, quantizer.amax, h, *grads

    for _ in range(4):
        tensors = torch.randn(3, 16, 32, device=kernel_device)
        taped = step(*tensors)
    assert len(replays()) == 2 and all(replays())
    tape.forget_tapes()
    assert all(map(torch.equal, taped, step(*tensors)))


def test_emulated_products_stay_out_of_torch_autocast(kernel_device):
    layer, x = te.Linear(32, 32, device=kernel_device), torch.randn(16, 32, device=kernel_device)
    without_fp8_units = capabilities(kernel_device)._replace(fp8_gemm=False, target="emulating")
    with assume_capabilities(without_fp8_units), torch.autocast(kernel_device.type, torch.float16), te.autocast():
        results = [layer(x) for _ in range(4)]
    assert all(replays()) and torch.equal(results[0], results[-1])
