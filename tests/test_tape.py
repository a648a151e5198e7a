"""A replayed step must equal the step that was never recorded."""

import copy
import ctypes
import itertools

import pytest
import torch
import torch.utils.checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_flatten, tree_unflatten

import te_norms as te
from te_norms.runtime import replay, tape
from te_norms.runtime.device import assume_capabilities, capabilities
from te_norms.runtime.layouts import matcher_for
from te_norms.runtime.recorder import call_with_addresses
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
    return [tape.run_taped(function, None, state, None, tensors, CPU)[0] for _ in range(5)][-1]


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


def at_address(address, like):
    """The memory that a kernel would see."""
    size = sum((count - 1) * stride for count, stride in zip(like.shape, like.stride(), strict=True)) + 1
    memory = (ctypes.c_char * (size * like.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=like.dtype).as_strided(like.shape, like.stride())


@pytest.fixture
def launches_by_address(monkeypatch, kernel_device):
    """Has the interpreter's launches go on a tape as a GPU's do, so that their tensors can be pooled."""
    from te_norms.runtime.launch import Launch

    def record(launch, _recorder, programs, device, arguments):
        leaves, structure = tree_flatten(arguments)
        likes = [
            leaf.to("meta").as_strided(leaf.shape, leaf.stride()) if torch.is_tensor(leaf) else leaf for leaf in leaves
        ]

        def run(_stream, *addresses):
            values = [like if at is None else at_address(at, like) for at, like in zip(addresses, likes, strict=True)]
            launch.run(programs, device, tree_unflatten(values, structure))

        call_with_addresses(run, device, *[leaf if torch.is_tensor(leaf) else None for leaf in leaves])

    def unobserved(*arguments):
        with torch._C.DisableTorchFunction():
            record(*arguments)

    if kernel_device.type == "cpu":
        monkeypatch.setattr(Launch, "_record", unobserved)


@pytest.mark.parametrize("recipe", [None, "current", "blockwise"])
def test_pooled_replay_changes_no_bit(kernel_device, launches_by_address, monkeypatch, recipe):
    module = te.LayerNormMLP(32, 48, params_dtype=torch.bfloat16, device=kernel_device)
    check_replay(monkeypatch, module, recipe, torch.randn(3, 2, 16, 32, device=kernel_device, dtype=torch.bfloat16))


def test_each_forward_keeps_its_own_bundle(kernel_device, launches_by_address):
    module, batches = te.LayerNormMLP(32, 48, device=kernel_device), torch.randn(6, 16, 32, device=kernel_device)

    def gradients():
        with te.autocast():
            outputs = [module(x) for x in batches]
        counts = [len(y.grad_fn.saved_tensors) for y in outputs]
        twice = [torch.autograd.grad(y, module.parameters(), x, True) for x, y in zip(batches, outputs, strict=True)]
        twice += [torch.autograd.grad(outputs[-1], module.parameters(), batches[-1])]
        return counts, [gradient for step in twice for gradient in step]

    counts, taped = gradients()
    with tape.without_tapes():
        assert all(map(torch.equal, taped, gradients()[1]))
    assert counts[-1] < counts[0]


def test_a_recompute_from_a_tape_matches_a_forward_without_one(kernel_device, launches_by_address):
    module = te.LayerNormLinear(32, 32, device=kernel_device)
    te.set_recipe(module, "current")
    x = torch.randn(16, 32, device=kernel_device, requires_grad=True)
    (expected,) = torch.autograd.grad(module(x), x, x)
    for _ in range(3):
        y = torch.utils.checkpoint.checkpoint(module, x, use_reentrant=False)
        assert torch.equal(torch.autograd.grad(y, x, x)[0], expected)


def test_a_tape_is_not_replayed_on_another_alignment():
    memory, seen = torch.arange(16.0), []

    def step(x):
        seen.append(x.storage_offset())
        return (x.neg(),)

    run_often(step, memory[:4])
    seen.clear()
    results = [tape.run_taped(step, None, (), None, (memory[start : start + 4],), CPU)[0][0] for start in (4, 1, 8)]
    assert seen == [1] and [result[0].item() for result in results] == [-4, -1, -8]


A, B = torch.ones(2, 4, 6).unbind()


@pytest.mark.parametrize(
    "others",
    [
        (A, None, A, B[:3]),
        (A, None, A, B.double()),
        (A, None, A, B.T.contiguous().T),
        (A, None, A, B.to("meta")),
        (A, None, A, B.flatten()),
        (A, None, A, torch.nn.Parameter(B)),
        (A, None, A, None),
        (A, None, A, 1.0),
        (A, None, B[:3], B),
        (A, B[:3], A, B),
        (A, None, A),
        (A, None, A, B, B),
    ],
)
def test_a_matcher_refuses_any_other_layout(others):
    matches = matcher_for((A, None, A, B))
    assert matches((B, None, B, A)) and not matches(others)


def test_a_module_that_has_run_still_checks_its_tensors(device):
    module, x = te.LayerNormMLP(32, 48, device=device), torch.randn(4, 32, device=device)
    module(x)
    with pytest.raises(ValueError, match="residual has shape"):
        module(x, residual=x[:2])
    module.activation = "swiglu"
    with pytest.raises(ValueError, match="fc2_weight of shape"):
        module(x)
    module.activation, module.fc1_bias.data = "gelu", module.fc1_bias.data[:40]
    with pytest.raises(ValueError, match="the bias has shape"):
        module(x)


def test_a_hook_may_move_the_bundle_into_a_larger_buffer(kernel_device, launches_by_address):
    module, x = te.LayerNormLinear(32, 32, device=kernel_device), torch.randn(16, 32, device=kernel_device)

    def gradient(shift):
        with te.autocast():
            y = module(x.requires_grad_())
        for saved, tensor in zip(y.grad_fn._raw_saved_tensors, y.grad_fn.saved_tensors, strict=True):
            if tensor is not None:
                moved = tensor.new_zeros(shift + tensor.numel())[shift:].view_as(tensor).copy_(tensor.detach())
                saved.register_hooks(lambda _, moved=moved: moved, lambda tensor: tensor)
        return torch.autograd.grad(y, x, x.detach())[0]

    expected = gradient(0)
    assert all(torch.equal(gradient(256 * step), expected) for step in range(1, 8))


@given(st.lists(st.tuples(st.integers(1, 2000), st.integers(0, 8), st.integers(1, 4)), min_size=1, max_size=12))
@settings(max_examples=200)
def test_a_pool_shares_bytes_only_between_tensors_that_never_coexist(members):
    sizes = {str(index): member[0] for index, member in enumerate(members)}
    lives = {str(index): range(start, start + length) for index, (_, start, length) in enumerate(members)}
    pool = replay._Pool("pool", sizes, lives)
    for step in pool.life:
        spans = sorted((at, at + sizes[name]) for name, at in pool.offsets.items() if step in lives[name])
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise([*spans, (pool.size, None)]))
    assert all(offset % 256 == 0 for offset in pool.offsets.values())
    assert replay._Pool("pool", {"a": 512, "b": 300}, {"a": range(2), "b": range(2, 4)}).size == 512


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_input_gets_no_matcher():
    layer, x = te.Linear(32, 32, device="cpu"), torch.randn(4, 32)
    torch.testing.assert_close(layer(x.to_sparse_csr()), layer(x))
