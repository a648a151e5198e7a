"""The adapter stage against float64 autograd, with the masks that its dropout draws."""

import pytest
import torch

from te_norms.adapters import dispatch, torch_path
from te_norms.adapters.types import Pair, Placement
from te_norms.modules.block import adapter
from te_norms.modules.block.adapter import AdapterPlan, SavedAdapters
from te_norms.testing.memory import GuardedMemory
from tests.support.ops import LAYOUTS, TOLERANCE, assert_near, doubles, laid_out
from tests.support.training import assert_same

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CASES = {
    # tokens, inputs; each adapter's rank, first row and rows; the dtypes of the input and of the factors
    "q, k and v": (37, 272, [(16, 0, 128), (16, 128, 32), (16, 160, 32)], BF16, FP32),
    "odd": (7, 37, [(1, 3, 21), (5, 3, 21)], FP16, FP16),
    "chunks": (33, 70, [(72, 0, 40), (8, 48, 16)], FP32, FP32),
}


def masks_for(places, seed, shape):
    ones = torch.ones(shape, dtype=torch.float64, device="cpu" if seed is None else seed.device)
    return [torch_path.dropped(ones, seed, number, place) for number, place in enumerate(places)]


def through_the_stage(places, pairs, seed, x, dy):
    """What the adapters add to the result and to the input's gradient, and their own gradients."""
    plan = AdapterPlan(places, tuple(Pair(down.dtype, up.dtype) for down, up in pairs))
    forward = adapter.forward_term(plan, None, pairs, seed, x, dy.shape[-1])
    saved = SavedAdapters(pairs, seed, x, forward.left)
    backward = adapter.backward_term(plan, None, saved, dy, True)
    if seed is None:
        dx = backward.left.double() @ backward.right.double().T
    else:
        dx = adapter.plus_dropped(plan, saved, x.new_zeros(x.shape), backward.left)
    gradients = adapter.gradients(plan, None, saved, x, backward.left, dy)
    return forward.left.double() @ forward.right.double().T, dx, *sum(gradients, ())


def in_float64(places, pairs, seed, x, dy):
    x, *factors = doubles(x, *sum(pairs, ()))
    y = torch.zeros_like(dy, dtype=torch.float64)
    for place, mask, down, up in zip(
        places, masks_for(places, seed, x.shape), factors[::2], factors[1::2], strict=True
    ):
        term = (x * mask.to(x.device) / (1 - place.dropout)) @ down.T @ up.T * place.scaling
        y[:, place.first_row : place.first_row + len(up)] += term
    return y, *torch.autograd.grad(y, (x, *factors), dy.double())


def problem(tokens, inputs, adapters, dtype, factor_dtype, dropout, device):
    def drawn(*shape, dtype):
        return torch.randn(shape).to(device, dtype)

    pairs = tuple(Pair(drawn(r, inputs, dtype=factor_dtype), drawn(n, r, dtype=factor_dtype)) for r, _, n in adapters)
    places = tuple(Placement(0.3 + number, each[1], dropout) for number, each in enumerate(adapters))
    seed = torch.tensor([2**30 - 1], dtype=torch.int32, device=device) if dropout else None
    outputs = max(first + rows for _, first, rows in adapters) + 16
    return places, pairs, seed, drawn(tokens, inputs, dtype=dtype), drawn(tokens, outputs, dtype=dtype)


def check(arguments):
    results = through_the_stage(*arguments)
    for actual, expected in zip(results, in_float64(*arguments), strict=True):
        assert_near(actual, expected, 2 * TOLERANCE[arguments[-1].dtype])
    return results


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("case", CASES)
def test_against_float64_within_its_buffers(case, dropout, device):
    arguments = problem(*CASES[case], dropout, device)
    with GuardedMemory():
        check(arguments)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_any_layout_gives_the_same(layout, kernel_device):
    places, pairs, seed, x, dy = problem(5, 32, [(8, 0, 16)], BF16, BF16, 0.5, kernel_device)
    moved = tuple(Pair(*[laid_out(factor, layout)[0] for factor in pair]) for pair in pairs)
    results = through_the_stage(places, moved, seed, laid_out(x, layout)[0], laid_out(dy, layout)[0])
    assert_same(results, through_the_stage(places, pairs, seed, x, dy))


def test_an_empty_batch_gives_zero_gradients(device):
    *_, down, up = through_the_stage(*problem(0, 32, [(8, 0, 16)], BF16, FP32, 0.5, device))
    assert (down.shape, up.shape) == ((8, 32), (16, 8)) and not down.any() and not up.any()


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.0, 0.05])
def test_a_large_layer_repeats_bit_for_bit(dropout, kernel_device):
    arguments = problem(
        5743, 4096, [(16, 0, 4096), (16, 4096, 1024), (16, 5120, 1024)], BF16, FP32, dropout, kernel_device
    )
    first = check(arguments)
    for _ in range(5):
        assert_same(through_the_stage(*arguments), first)


@pytest.mark.gpu
def test_rows_beyond_32_bit_offsets(kernel_device):
    places, pairs, seed, x, dy = problem(3, 128, [(8, 0, 112)], BF16, BF16, 0.5, kernel_device)
    memory = torch.empty(2**31 + 256, dtype=BF16, device=kernel_device)
    far = [memory.as_strided((3, 128), (2**30, 1), start).copy_(each) for start, each in ((0, x), (128, dy))]
    assert_same(through_the_stage(places, pairs, seed, *far), through_the_stage(places, pairs, seed, x, dy))


def test_masks_have_their_rate_and_are_independent():
    place, seeds = Placement(1.0, 0, 0.25), torch.tensor([[0], [1000]], dtype=torch.int32)
    (first, second), (other_seed, _) = (masks_for([place] * 2, seed, (512, 512)) for seed in seeds)
    assert float(first.mean()) == pytest.approx(0.75, abs=0.004)
    for lines in (first.mean(0), first.mean(1)):
        assert float(lines.std()) == pytest.approx((0.25 * 0.75 / 512) ** 0.5, rel=0.15)
    for neighbour in (second, other_seed, first.roll(1, 0), first.roll(1, 1), first.roll(2, 1), first.T):
        assert abs(float(torch.corrcoef(torch.stack((first.flatten(), neighbour.flatten())))[0, 1])) < 0.01


def test_dropping_everything_adds_nothing(device):
    places, pairs, seed, x, _ = problem(4, 16, [(8, 0, 16)], FP32, FP32, 1.0, device)
    assert not dispatch.adapter_forward(places, x, *zip(*pairs, strict=True), seed, 16).left.any()
