"""Under current scaling, a search guided by a GEMM's peaks must find the amax that a measuring pass finds."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import te_norms as te
from te_norms.activations.dispatch import (
    activation_backward,
    activation_forward,
    grouped_activation_backward,
    grouped_activation_forward,
)
from te_norms.activations.searched import (
    can_be_searched,
    searched_backward,
    searched_forward,
    searched_grouped_backward,
)
from te_norms.activations.types import ACTIVATIONS, NO_REBUILD
from te_norms.gemm.grouped import fp8_matmul_by_rows, fp8_matmul_by_rows_with_peaks
from te_norms.gemm.matmul import Operand, fp8_matmul_parts, fp8_matmul_with_peaks
from te_norms.gemm.routes import Product
from te_norms.modules.block import forward
from te_norms.quantization.cast import cast, cast_groups, cast_stack
from te_norms.quantization.formats import E4M3, E5M2
from te_norms.quantization.groups import SLAB, spans, tables_for
from te_norms.quantization.outputs import Matrix, Request
from te_norms.quantization.peaks import SEGMENT, WithPeaks, peaks_of, peaks_shape, unknown_peaks
from te_norms.quantization.spec import Spec
from te_norms.routing.sorting import groups_from_choices
from te_norms.runtime.launch import Launch
from te_norms.runtime.replay import forget_recordings, without_replays
from te_norms.testing.memory import GuardedMemory
from tests.conversion import models

BF16, FP16 = torch.bfloat16, torch.float16
SEARCHABLE = [name for name, act in ACTIVATIONS.items() if can_be_searched(act)]


def with_peaks(matrix):
    """The padding, which no search may read, is as large as can be."""
    peaks = matrix.new_full(peaks_shape(*matrix.shape), torch.inf)
    peaks[:, : len(matrix)] = peaks_of(matrix)
    return WithPeaks(matrix, peaks)


def request_for(dtype):
    return Request(dtype, spec=Spec(E5M2), rowwise=True, pad=16)


def check_search(act, x, dy):
    request = request_for(x.values.dtype)
    with GuardedMemory():
        found = searched_forward(act, request, x), searched_backward(act, request, NO_REBUILD, dy, x, None).input
    measured = (
        activation_forward(act, request, x.values, None, None, None, None),
        activation_backward(act, request, NO_REBUILD, dy.values, x.values, *[None] * 5).input,
    )
    for ours, expected in zip(found, measured, strict=True):
        assert torch.equal(ours.scale_inv, expected.scale_inv)
        assert torch.equal(ours.data.view(torch.uint8), expected.data.view(torch.uint8))


def drawn(act, rows, width, device, dtype=BF16):
    return [torch.randn(rows, cols, device=device).to(dtype) for cols in (width * (1 + act.gated), width)]


@pytest.mark.parametrize("name", ["gelu", "swiglu"])
def test_a_search_changes_no_bit(kernel_device, name):
    act = ACTIVATIONS[name]
    check_search(act, *map(with_peaks, drawn(act, 37, 256, kernel_device)))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "dtype"), [*[(name, BF16) for name in SEARCHABLE], ("swiglu", FP16)], ids=str)
def test_a_search_changes_no_bit_whatever_the_values(name, dtype):
    act = ACTIVATIONS[name]
    for rows, width in ((1, 128), (333, 384), (20001, 2048)):
        x, dy = drawn(act, rows, width, "cuda", dtype)
        for spread in (0.0, 1e-38, 1e-6, 0.05, 1.0, 30.0, 1e19):
            check_search(act, with_peaks(x * spread), with_peaks(dy))
            check_search(act, with_peaks(x), with_peaks(dy * spread))
        check_search(act, with_peaks(-x.abs()), with_peaks(torch.ones_like(dy)))
        check_search(act, WithPeaks(x, unknown_peaks(x)), WithPeaks(dy, unknown_peaks(dy)))
        for value in (torch.nan, torch.inf, -torch.inf, -3e38, -1e4):
            for which, col in ((0, 0), (0, -1), (1, 5)):
                changed = [x.clone(), dy.clone()]
                changed[which][-1, col] = torch.tensor(value).to(dtype)
                check_search(act, *map(with_peaks, changed))


def check_grouped_search(act, groups, x, dy, factors):
    request = request_for(x.values.dtype)._replace(pad=SLAB)
    options = act, request, NO_REBUILD, factors is not None, groups
    with GuardedMemory():
        y = searched_forward(act, request, x, groups, factors)
        grads = searched_grouped_backward(*options, dy, x, factors, None)
    measured_y = grouped_activation_forward(act, request, groups, x.values, factors, None, None)
    measured = grouped_activation_backward(*options, dy.values, x.values, factors, None, None, None)
    for ours, expected in ((y, measured_y), (grads.input, measured.input)):
        for span in spans(groups):
            assert ours.scale_inv[span.group] == expected.scale_inv[span.group]
            assert torch.equal(ours.data[span.slabs].view(torch.uint8), expected.data[span.slabs].view(torch.uint8))
    if factors is not None:
        torch.testing.assert_close(grads.factors, measured.factors, rtol=0, atol=0, equal_nan=True)


def routed(counts, device):
    """Two choices for each token, of which two are skipped. The factors have both signs, and most are far from 1."""
    index = torch.tensor([group for group, count in enumerate(counts) for _ in range(count)] + [len(counts)] * 2)
    index = index[torch.randperm(len(index))].view(-1, 2).to(device)
    return groups_from_choices(index, len(counts)), (torch.randn(index.shape) * 4 ** torch.randn(index.shape)).to(
        device
    )


@pytest.mark.parametrize(("name", "weighted"), [("swiglu", True), ("gelu", False)])
def test_a_search_finds_each_groups_own_amax(kernel_device, name, weighted):
    act, (groups, factors) = ACTIVATIONS[name], routed((131, 0, 1, 20), kernel_device)
    x, dy = drawn(act, factors.numel(), 256, kernel_device)
    x[131:] /= 8
    x[-2:], dy[-2:] = torch.nan, torch.nan  # no GEMM writes the rows of skipped choices
    check_grouped_search(act, groups, with_peaks(x), with_peaks(dy), factors if weighted else None)


@pytest.mark.gpu
def test_a_search_of_groups_changes_no_bit_whatever_the_factors():
    act, (groups, factors) = ACTIVATIONS["swiglu"], routed((9000, 0, 1, 128, 2049, 0, 300), "cuda")
    x, dy = drawn(act, factors.numel(), 768, "cuda")
    for spread in (0.0, 1e-38, 1e-6, 1.0, 1e30):
        check_grouped_search(act, groups, with_peaks(x), with_peaks(dy), factors * spread)
    check_grouped_search(act, groups, WithPeaks(x, unknown_peaks(x)), WithPeaks(dy, unknown_peaks(dy)), factors)
    for value in (torch.nan, torch.inf, -3e38):
        factors.view(-1)[groups.slots[5]] = value
        check_grouped_search(act, groups, with_peaks(x), with_peaks(dy), factors)


@pytest.mark.parametrize("name", SEARCHABLE)
def test_no_value_exceeds_its_bound(kernel_device, name):
    """From an amax that is just too small, the search must still find the true one."""
    from te_norms.activations.search_kernel import search

    act, request = ACTIVATIONS[name], request_for(BF16)
    for values in ([-1.0, -0.75, 0.25], [0.0, 1.0, 1.4140625, 2.40625, 6.0]):
        x, dy = (torch.ones_like(each) for each in drawn(act, 1, SEGMENT, kernel_device))
        x[0, :SEGMENT] = values[0]
        x[0, : len(values)] = torch.tensor(values)
        y = activation_forward(act, Request(BF16, True), x, None, None, None, None).dense
        dx = activation_backward(act, Request(BF16, True), NO_REBUILD, dy, x, *[None] * 5).input.dense
        for result, gradient in ((y, None), (dx, with_peaks(dy))):
            amax = result.abs().max().float().view(1)
            found = torch.nextafter(amax, torch.zeros_like(amax))
            search(act, request.dtype, with_peaks(x), gradient, found)
            assert found == amax


def test_segments_that_the_peaks_rule_out_are_not_read(kernel_device):
    """With peaks that hide a large value, the search misses it."""
    act, (x, _) = ACTIVATIONS["relu"], drawn(ACTIVATIONS["relu"], 16, 256, kernel_device)
    x[:, SEGMENT:] = 0
    source, amax = with_peaks(x), x.max().float()
    x[3, -1] = 100
    assert searched_forward(act, request_for(BF16), source).scale_inv == 1 / (torch.full_like(amax, 57344) / amax)


@pytest.mark.parametrize(("heights", "rank", "dtype"), [((256,), 0, FP16), ((128, 256), 16, BF16)], ids=str)
def test_a_product_has_its_own_peaks(hopper, heights, rank, dtype):
    """With a bias, an infinity and a NaN; of a weight in one part, or in two beside an adapter."""
    rows, cols, request = 300, sum(heights), Request(dtype, spec=Spec(E4M3), rowwise=True, pad=16)
    casts = [cast(request, torch.randn(n, 144, device=hopper, dtype=dtype), None, None) for n in (rows, *heights)]
    a, *parts = [Operand(request.spec, out.data, out.scale_inv) for out in casts]
    a.data.view(torch.uint8)[7, 0] = 0x7F
    bias, *factors = (torch.randn(n, rank or 1, device=hopper, dtype=dtype) for n in (cols, rows, cols))
    bias[130] = -torch.inf
    others = bias[:, 0].contiguous(), tuple(factors) if rank else (), rows, cols
    product = Product(request.spec, request.spec, "tensor", dtype)
    with GuardedMemory():
        values, peaks = fp8_matmul_with_peaks(product, a, parts, *others)
    expected = fp8_matmul_parts(product, *a[1:], *list(zip(*parts, strict=True))[1:], *others)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(values, expected, **exactly)
    torch.testing.assert_close(peaks[:, :rows], with_peaks(expected).peaks[:, :rows], **exactly)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("counts", [(300, 0, 1, 130), (2100, 60)], ids=str)
def test_a_product_of_groups_has_its_own_peaks(hopper, counts, fast):
    rows, request = sum(counts), Request(BF16, spec=Spec(E4M3), rowwise=True, pad=SLAB)
    groups = tables_for(torch.tensor(counts, device=hopper), rows)
    x, weights, bias = (
        torch.randn(shape, device=hopper, dtype=BF16)
        for shape in ((rows, 128), (len(counts), 256, 128), (len(counts), 256))
    )
    casts = cast_groups(request, groups, x, None, None), cast_stack(request, (weights,), len(counts), None)
    a, b = (Matrix(out.data, out.scale_inv) for out in casts)
    product = Product(request.spec, request.spec, "tensor", BF16, fast)
    with GuardedMemory():
        values, peaks = fp8_matmul_by_rows_with_peaks(product, groups, a, b, bias, rows, 256)
    assert torch.equal(values, fp8_matmul_by_rows(product, groups, *a, *b, bias, rows, 256))
    assert torch.equal(peaks[:, :rows], peaks_of(values))


@contextlib.contextmanager
def measuring():
    with mock.patch.object(forward, "_searches", lambda *_: False):
        forget_recordings()
        yield
    forget_recordings()


def step(run, module, x):
    with te.autocast(recipe="current"):
        y = run(x.requires_grad_())
    return y, *torch.autograd.grad(y, (x, *[p for p in module.parameters() if p.requires_grad]), x.detach())


def searches_in(function):
    with mock.patch.object(Launch, "__call__", autospec=True, side_effect=Launch.__call__) as launches:
        with without_replays():
            function()
    return [call.args[0].kernel.fn.__name__ for call in launches.call_args_list].count("amax_search_kernel")


def check_block(module, x, searches, *routing):
    def run():
        return step(lambda x: module(x, *routing), module, x)

    assert searches_in(run) == searches
    with measuring():
        expected = run()
    assert all(map(torch.equal, run(), expected))


def check_experts(experts, tokens, hidden, device):
    index, weights = torch.randint(1, 5, (tokens, 2), device=device), torch.rand(tokens, 2, device=device)
    check_block(experts, torch.randn(tokens, hidden, device=device, dtype=BF16), 2, index, weights)


def test_experts_that_search_train_as_those_that_measure(hopper):
    check_experts(te.Experts(4, 16, 128, params_dtype=BF16, device=hopper), 9, 16, hopper)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"activation": "gelu", "bias": True}], ids=str)
def test_large_experts_search_and_change_no_bit(hopper, options):
    experts = te.Experts(4, 4224, 768, params_dtype=BF16, **options)
    for tokens in (1, 300, 1100, 8195):
        check_experts(experts, tokens, 4224, hopper)


@pytest.mark.parametrize("tokens", [5, 259], ids=["cublas", "own"])
def test_a_block_that_searches_trains_as_one_that_measures(hopper, tokens):
    module = te.LayerNormMLP(16, 128, params_dtype=BF16, device=hopper)
    check_block(module, torch.randn(tokens, 16, device=hopper, dtype=BF16), 2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "searches"),
    [
        ({"activation": "gelu"}, 2),
        ({"activation": "swiglu", "bias": False}, 2),
        ({"activation": "swiglu", "params_dtype": FP16}, 2),
        ({"activation": "gelu", "save_fc1_output_in_fp8": True}, 1),
        ({"activation": "clamped_swiglu"}, 0),
    ],
    ids=str,
)
def test_large_blocks_search_and_change_no_bit(hopper, options, searches):
    module = te.LayerNormMLP(1024, 4096, **{"params_dtype": BF16} | options)
    for tokens in (1, 300, 1100, 8195, 16384):
        check_block(module, torch.randn(tokens, 1024, device=hopper, dtype=module.fc1_weight.dtype), searches)


@pytest.mark.gpu
def test_a_forward_under_a_mode_can_be_recomputed_outside_it(hopper):
    module, x = te.LayerNormMLP(256, 512, params_dtype=BF16), torch.randn(512, 256, device=hopper, dtype=BF16)

    def counted(x, run=module):
        with FlopCounterMode(display=False):
            return run(x)

    expected = step(module, module, x)
    for run in (counted, lambda x: counted(x, lambda x: checkpoint(module, x, use_reentrant=False))):
        assert all(map(torch.equal, step(run, module, x), expected))


@pytest.mark.gpu
def test_a_compiled_block_searches_too(hopper):
    module, x = te.LayerNormMLP(256, 512, params_dtype=BF16), torch.randn(512, 256, device=hopper, dtype=BF16)
    te.set_recipe(module, "current")
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, step(compiled, module, x), step(module, module, x)))
    assert searches_in(lambda: step(compiled, module, x)) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(("dropout", "searches"), [(0.0, 2), (0.5, 1)])
def test_adapters_search_unless_their_dropout_changes_the_gradient_after_its_gemm(hopper, dropout, searches):
    peft = pytest.importorskip("peft")
    model = models.tiny("llama", hopper, BF16, hidden_size=128, intermediate_size=128, num_hidden_layers=1)
    config = peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    te.convert(model, "current")
    te.quantize_weights(model)
    with measuring():
        expected = models.step(model)
    assert searches_in(lambda: models.step(model)) == searches
    assert all(torch.equal(tensor, expected[name]) for name, tensor in models.step(model).items())
