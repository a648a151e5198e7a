"""A replayed step must equal the step that was never recorded, at any token count."""

import contextlib
import copy
import itertools
import operator
import threading

import pytest
import torch
import torch.utils.checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st

import te_norms as te
from te_norms.gemm import cublas
from te_norms.runtime import pools, replay
from te_norms.runtime.device import assume_capabilities, capabilities, target_capabilities
from te_norms.runtime.layouts import describe
from te_norms.runtime.recorder import Recorder
from te_norms.runtime.replay import replayed, without_replays
from te_norms.runtime.slow_paths import warn_once
from te_norms.runtime.steps import empty, from_torch, run_in_torch, zeros
from tests.gemm.test_matmul import pretending
from tests.support import RECIPES

CPU, BF16 = torch.device("cpu"), torch.bfloat16
OUTSIDE = torch.zeros(1)


@pytest.fixture(autouse=True)
def recorded(monkeypatch):
    """The name of each function that is recorded."""
    names, record = [], replay._record

    def counting(function, *arguments):
        names.append(function.__name__)
        return record(function, *arguments)

    replay.forget_recordings()
    monkeypatch.setattr(replay, "_record", counting)
    return names


@pytest.fixture(autouse=True)
def _torch_results_are_as_declared(monkeypatch):
    add_torch_call = Recorder.add_torch_call

    def checked(function, shape, dtype, strides, *arguments):
        result = function(*arguments)
        assert (result.shape, result.dtype, result.data_ptr() % 16) == (shape, dtype, 0), function
        assert result.stride() == strides if strides else result.is_contiguous(), function
        return result

    def add_checked_call(recorder, function, arguments, shape, dtype, strides=None):
        declared = function, tuple(shape), dtype, strides
        return add_torch_call(recorder, checked, (*declared, *arguments), shape, dtype, strides)

    monkeypatch.setattr(Recorder, "add_torch_call", add_checked_call)
    yield
    replay.forget_recordings()


@pytest.fixture
def gpu(kernel_device):
    """A device that launches from addresses, so that tensors are pooled: the GPU, or a simulated one."""
    from tests.support.simulated_gpu import simulated_hopper

    with simulated_hopper() if kernel_device.type == "cpu" else contextlib.nullcontext():
        yield kernel_device


@pytest.fixture
def cpu():
    """For functions that launch no kernel."""
    with assume_capabilities(capabilities(CPU)._replace(kernels=True)):
        yield CPU


def train(module, recipe, batches, microbatches=False):
    results = []
    for index, (x, residual) in enumerate(batches):
        x = x.detach().requires_grad_()
        with te.autocast(recipe is not None, recipe=recipe):
            y, h = module(x, index % 2 == 0 if microbatches else None, residual=x if residual is None else residual)
        results += [y, h, *torch.autograd.grad((y, h), (x, *module.parameters()), (y.detach(), x.detach()))]
    return results + list(module.state_dict().values())


def check_replay(module, recipe, batches, **options):
    twin = copy.deepcopy(module)
    with without_replays():
        expected = train(twin, recipe, batches, **options)
    assert all(map(torch.equal, train(module, recipe, batches, **options), expected))


def batches_of(device, width, *shapes):
    return [torch.randn(2, *shape, width, device=device, dtype=BF16) for shape in shapes]


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_replay_changes_no_bit(kernel_device, recorded, recipe):
    module = te.LayerNormMLP(
        72, 40, activation="swiglu", normalization="RMSNorm", params_dtype=BF16, device=kernel_device
    )
    check_replay(module, recipe, batches_of(kernel_device, 72, (3, 7), (2, 5), (3, 6)))
    assert {"_forward", "_backward"} == set(recorded)


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_pooled_replay_changes_no_bit(gpu, recipe):
    module = te.LayerNormMLP(128, 128, params_dtype=BF16, device=gpu)
    check_replay(module, recipe, batches_of(gpu, 128, (1, 21), (2, 72), (1, 1)))


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("delayed", {"checkpoint": True}),
        ("current", {"save_fc1_output_in_fp8": True, "params_dtype": torch.float32}),
        (None, {"params_dtype": torch.float32}),
        (te.recipe.MXFP8BlockScaling(scale_rounding="floor"), {}),
        (te.recipe.MXFP8BlockScaling(route="exact"), {}),
    ],
    ids=["recompute", "saved in FP8", "converted weights", "folded", "decoded"],
)
def test_the_rarer_steps_are_replayed_too(gpu, recipe, options):
    module = te.LayerNormMLP(32, 40, device=gpu, **{"params_dtype": BF16} | options)
    check_replay(module, recipe, batches_of(gpu, 32, (5,), (9,)))


@pytest.mark.parametrize(("target", "recipe"), [("sm_100", "mxfp8"), ("sm_89", "rowwise"), ("sm_90", "blockwise")])
def test_the_routes_through_torch_are_replayed(kernel_device, monkeypatch, recorded, target, recipe):
    with contextlib.ExitStack() as stack:
        if kernel_device.type == "cuda":
            monkeypatch.setattr(cublas, "library", lambda: None)
        else:
            stack.enter_context(pretending(target, monkeypatch))
            stack.enter_context(assume_capabilities(target_capabilities(target)))
        module = te.LayerNormLinear(32, 40, params_dtype=BF16, device=kernel_device)
        check_replay(module, recipe, batches_of(kernel_device, 32, (5,), (9,)))
    assert recorded == ["_forward", "_backward"]


def test_a_weight_is_joined_again_from_parts_of_two_dtypes(gpu):
    module = te.LayerNormLinear(32, 32, parameters_split=("query", "key"), device=gpu)
    module.query_weight.data = module.query_weight.data.to(BF16)
    module._is_fsdp_managed_module = True
    check_replay(module, "current", batches_of(gpu, 32, (5,)))


def test_other_layouts_aliases_and_cached_weights(gpu):
    module = te.LayerNormLinear(32, 32, device=gpu)
    a, b, c = torch.randn(3, 33, 32, device=gpu)
    shifted, spaced = c.flatten()[1:1025].view(32, 32), torch.randn(2, 4, 8, 48, device=gpu)[..., :32]
    batches = [(a[:32], None), (b[:32], c[:32]), (a[:32].T, b[:32]), (shifted, a[:32]), (c[1:], a[1:])]
    check_replay(module, "current", [*batches, spaced, spaced[:, :, :7], spaced[:, :1, :7]], microbatches=True)


@pytest.mark.parametrize("recipe", ["current", "delayed"])
def test_layers_and_token_counts_share_a_few_recordings(gpu, recorded, recipe):
    model = torch.nn.Sequential(*[te.Linear(16, 16, params_dtype=BF16, device=gpu) for _ in range(3)])
    te.set_recipe(model, recipe)

    def step(tokens):
        model(torch.randn(2, tokens, 16, device=gpu, dtype=BF16, requires_grad=True)).square().sum().backward()
        if gpu.type == "cuda":
            torch.cuda.synchronize()  # so that the host learns at once which scales are set

    for tokens in (8, 8, 8, 3):  # with padding and without
        step(tokens)
    assert len(recorded) <= 8
    recorded.clear()
    for tokens in (5, 16, 11, 24, 2):
        step(tokens)
    assert recorded == []


def test_a_full_cache_keeps_the_recordings_in_use(cpu, recorded):
    def negate(_option, tensors):
        return from_torch(tensors[0].shape, tensors[0].dtype, torch.neg, tensors[0])

    for length in range(1, 2 * replay._replay_for.cache_parameters()["maxsize"], 2):
        for tokens in (length, length + 1):
            assert replayed(negate, (0,), cpu, (torch.ones(tokens),))[-1] == -1
    assert recorded == ["negate"]


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.item(),
        lambda x: x.tolist()[0],
        lambda x: float(x),
        lambda x: 2.0 if x else 0.0,
        lambda x: torch.sum(x).item(),
        lambda _: OUTSIDE.item(),
        lambda _: torch.full((1,), 2.0).data_ptr() * 0 + OUTSIDE.sum().item(),
    ],
)
def test_a_host_read_ends_the_recording(cpu, read):
    def filled(tensors):
        return from_torch((1,), torch.float32, torch.full, (1,), read(tensors[0]))

    warn_once.cache_clear()
    with pytest.warns(te.SlowPathWarning, match="filled .* cannot be replayed"):
        assert replayed(filled, (), cpu, (OUTSIDE.fill_(2.0),)).item() == 2
    assert replayed(filled, (), cpu, (OUTSIDE.zero_(),)).item() == 0


def test_a_branch_on_a_size_gets_a_recording_for_each_side(cpu, recorded):
    def halved_if_even(tensors):
        count = tensors[0].shape[0]
        count = count if count % 2 else count // 2
        return from_torch((count,), torch.float32, torch.ones, count)

    lengths = [len(replayed(halved_if_even, (), cpu, (torch.ones(count),))) for count in range(1, 9)]
    assert lengths == [1, 1, 3, 2, 5, 3, 7, 4] and len(recorded) == 2


def test_a_default_device_does_not_stop_replays(gpu, recorded):
    module, x = te.LayerNormLinear(32, 32, device=gpu), torch.randn(16, 32, device=gpu)
    with without_replays(), te.autocast():
        expected = module(x)
    with torch.device(gpu if gpu.type == "cpu" else "cpu"), te.autocast():
        assert torch.equal(module(x), expected) and torch.equal(module(x), expected)
    assert recorded == ["_forward"]


def test_zeros_are_apart_and_fresh_on_each_replay(cpu):
    def step(tensors):
        first, second = zeros(3, cpu), zeros(3, cpu)
        run_in_torch(torch.Tensor.add_, first, tensors[0])
        run_in_torch(torch.Tensor.sub_, second, tensors[0])
        return first, second, tensors[0]

    x = torch.ones(3)
    for _ in range(2):
        first, second, same = replayed(step, (), cpu, (x,))
        assert (first.tolist(), second.tolist()) == ([1, 1, 1], [-1, -1, -1]) and same is x


def test_a_slab_hands_out_each_zero_once():
    taken = [pools.zeroed_bytes(4096, CPU, stream, False) for stream in (0, 1) * 40]
    other_thread = threading.Thread(target=lambda: taken.append(pools.zeroed_bytes(4096, CPU, 0, False)))
    other_thread.start()
    other_thread.join()
    for slab, address in taken:
        part = slab[address - slab.data_ptr() :][:4096]
        assert len(part) == 4096 and not part.any()
        part.fill_(1)


def test_replay_frees_what_it_no_longer_needs(cpu):
    def step(tensors):
        (x,) = tensors
        for _ in range(4):
            x, source = empty(x.shape, x.dtype, cpu), x
            run_in_torch(torch.Tensor.copy_, x, source)
        return x

    replayed(step, (), cpu, (torch.ones(1024),))
    with torch.profiler.profile(profile_memory=True) as profile:
        replayed(step, (), cpu, (torch.ones(1024),))
    changes = [event.self_cpu_memory_usage for event in sorted(profile.events(), key=lambda e: e.time_range.start)]
    assert torch.tensor(changes).cumsum(0).max() <= 3 * 4096  # the input and two results


def test_norms_and_activations_replay_with_new_tensors(gpu, recorded):
    def step(x, residual, weight):
        leaves = [tensor.detach().requires_grad_() for tensor in (x, residual, weight[0])]
        quantizer = te.Float8Quantizer(x[0, :1].abs(), torch.zeros(1, device=x.device), te.DType.kFloat8E4M3)
        q, h = te.rms_norm(leaves[0], leaves[2], residual=leaves[1], quantizer=quantizer, keep_high_precision=True)
        y = te.activation(q.high_precision, "gelu", bias=leaves[2])
        grads = torch.autograd.grad((y, h), leaves, (x, residual))
        return q.data.view(torch.uint8), q.data_t.view(torch.uint8), q.scale_inv, quantizer.amax, y, h, *grads

    for tokens in (16, 1, 21):
        tensors = torch.randn(3, tokens, 32, device=gpu)
        with without_replays():
            expected = step(*tensors)
        assert all(map(torch.equal, step(*tensors), expected))
    assert len(recorded) == 4


def test_emulated_products_stay_out_of_torch_autocast(kernel_device):
    layer, x = te.Linear(32, 32, device=kernel_device), torch.randn(16, 32, device=kernel_device)
    without_fp8_units = capabilities(kernel_device)._replace(fp8_gemm=False, target="emulating")
    with assume_capabilities(without_fp8_units), torch.autocast(kernel_device.type, torch.float16), te.autocast():
        with without_replays():
            expected = layer(x)
        assert torch.equal(layer(x), expected)


def test_each_forward_keeps_its_own_saved_pool(gpu):
    module = te.LayerNormMLP(32, 48, device=gpu)
    batches = [torch.randn(tokens, 32, device=gpu) for tokens in (16, 16, 7)]

    def gradients():
        with te.autocast():
            outputs = [module(x) for x in batches]
        count = len(outputs[0].grad_fn.saved_tensors)
        twice = [torch.autograd.grad(y, module.parameters(), x, True) for x, y in zip(batches, outputs, strict=True)]
        twice += [torch.autograd.grad(outputs[-1], module.parameters(), batches[-1])]
        return count, [gradient for step in twice for gradient in step]

    with without_replays():
        separate, expected = gradients()
    pooled, actual = gradients()
    assert all(map(torch.equal, actual, expected)) and pooled < separate


def test_a_replayed_forward_can_have_a_backward_that_is_not(gpu):
    module, x = te.LayerNormMLP(32, 48, device=gpu), torch.randn(7, 32, device=gpu)
    with te.autocast():
        y = module(x)
    expected = torch.autograd.grad(y, module.parameters(), x, True)
    with without_replays():
        assert all(map(torch.equal, torch.autograd.grad(y, module.parameters(), x), expected))


def test_a_replayed_recompute_matches_a_forward_that_was_not(gpu):
    module = te.LayerNormLinear(32, 32, device=gpu)
    te.set_recipe(module, "current")
    x = torch.randn(16, 32, device=gpu, requires_grad=True)
    (expected,) = torch.autograd.grad(module(x), x, x)
    with without_replays():
        y = torch.utils.checkpoint.checkpoint(module, x, use_reentrant=False)
    assert torch.equal(torch.autograd.grad(y, x, x)[0], expected)


@pytest.mark.parametrize(("leading", "outputs"), [((3, 7), 32), ((7,), 32), ((1,), 10)])
def test_a_replayed_result_can_be_changed_in_place(gpu, leading, outputs):
    layer, x = te.Linear(32, outputs, device=gpu), torch.randn(*leading, 32, device=gpu, requires_grad=True)
    with te.autocast():
        (expected,) = torch.autograd.grad((layer(x) * 2).sum(), x)
        assert torch.equal(torch.autograd.grad(layer(x).mul_(2).sum(), x)[0], expected)


def test_a_parameter_that_leaves_the_device_before_backward_is_an_error(gpu):
    module, x = te.LayerNormLinear(32, 32, device=gpu), torch.randn(16, 32, device=gpu)
    with te.autocast():
        module(x).sum().backward()
        y = module(x)
    for saved, tensor in zip(y.grad_fn._raw_saved_tensors, y.grad_fn.saved_tensors, strict=True):
        if tensor is module.layer_norm_weight:
            saved.register_hooks(lambda tensor: tensor.to("meta"), lambda tensor: tensor)
    with pytest.raises(ValueError, match=r"moved from .* to meta"):
        y.sum().backward()


A, B = torch.ones(2, 4, 8).unbind()


@pytest.mark.parametrize(
    "others",
    [
        (A, None, B[:3]),
        (A, None, B.double()),
        (A, None, B.T.contiguous().T),
        (A, None, B.to("meta")),
        (A, None, B.flatten()),
        (A, None, torch.ones(33)[1:].view(4, 8)),
        (A, None, B.to_sparse()),
        (A, None, None),
        (A, None, 1.0),
        (A, B, None),
        (A, (None, B)),
        (A, None, B, B),
    ],
)
def test_any_other_layout_is_described_otherwise(others):
    layouts = describe((A, None, B)).layouts
    assert layouts is describe((B, None, torch.nn.Parameter(B))).layouts is not describe(others).layouts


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


def test_a_hook_may_move_the_saved_pool_into_a_larger_buffer(gpu):
    module, x = te.LayerNormLinear(32, 32, device=gpu), torch.randn(16, 32, device=gpu)

    def gradient(shift):
        with te.autocast():
            y = module(x.requires_grad_())
        for saved, tensor in zip(y.grad_fn._raw_saved_tensors, y.grad_fn.saved_tensors, strict=True):
            moved = tensor.new_zeros(shift + tensor.numel())[shift:].view_as(tensor).copy_(tensor.detach())
            saved.register_hooks(lambda _, moved=moved: moved, lambda tensor: tensor)
        return torch.autograd.grad(y, x, x.detach())[0]

    expected = gradient(0)
    assert all(torch.equal(gradient(shift), expected) for shift in (256, 1024))


@given(st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 8), st.integers(1, 4)), min_size=1, max_size=12))
@settings(max_examples=200)
def test_a_pool_shares_bytes_only_between_tensors_that_never_coexist(members):
    sizes, lives = [member[0] for member in members], [range(start, start + length) for _, start, length in members]
    *offsets, total = pools.offsets_in_pool(sizes, lives, 256)
    for step in range(12):
        live = [(at, at + size) for at, size, life in zip(offsets, sizes, lives, strict=True) if size and step in life]
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise([*sorted(live), (total, None)]))
    assert all(offset % 256 == 0 for offset in offsets) and max(map(operator.add, offsets, sizes)) <= total
    assert pools.offsets_in_pool((512, 300), (range(2), range(2, 4)), 256) == (0, 0, 512)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_input_is_not_described():
    layer, x = te.Linear(32, 32, device="cpu"), torch.randn(4, 32)
    torch.testing.assert_close(layer(x.to_sparse_csr()), layer(x))
