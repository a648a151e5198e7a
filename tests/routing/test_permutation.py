"""The permutations against plain PyTorch, on ordinary and on hard inputs."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from te_norms.quantization.outputs import Request
from te_norms.routing import functional as moe
from te_norms.routing.dispatch import gather_dot, gather_sum
from te_norms.runtime.replay import replayed
from te_norms.testing.memory import GuardedMemory, Layout
from tests.routing.helpers import KINDS, assert_right, ours, plain, routing, with_gradients
from tests.support.ops import launches, leaf
from tests.support.training import assert_same

BF16 = torch.bfloat16


@pytest.mark.parametrize(("kind", "dtype"), [*zip(KINDS, (BF16, torch.float16, torch.float32), strict=True)])
@pytest.mark.parametrize(("tokens", "width", "experts", "k"), [(7, 131, 11, 3), (1, 1, 2, 1), (0, 16, 4, 2)])
def test_results_and_gradients(device, kind, dtype, tokens, width, experts, k):
    with GuardedMemory():
        assert_right(kind, *routing(kind, device, tokens, width, experts, k, dtype))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", [Layout(gap=3, offset=1), Layout(step=2), Layout(transposed=True)])
def test_any_layout(default_device, kind, layout):
    *tensors, rows = routing(kind, default_device)
    with GuardedMemory() as memory:
        x, probs, table = (memory.place(tensor, default_device, layout) for tensor in tensors)
        assert_right(kind, x.requires_grad_(), probs.requires_grad_(), table, rows)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [BF16, torch.float64])
def test_dtypes_of_probs_and_maps_under_autocast(default_device, kind, dtype):
    x, probs, table, rows = routing(kind, default_device)
    with torch.autocast(default_device.type, BF16):
        assert_right(kind, x, probs.to(dtype), table.long() if kind == "index" else table.bool(), torch.tensor(rows))


def test_uneven_routing(device):
    """Tokens with no expert or with all of them, an expert chosen twice, and dropped rows."""
    x, probs, mask, _ = routing("mask", device, experts=12)
    mask[0], mask[1] = 0, 1
    assert_right("mask", x, probs, mask, int(mask.sum()))
    assert_right("mask", x, probs, mask * 0, 0)
    assert_right("with_probs", x, probs, mask * 0, 0)
    x, probs, indices, rows = routing("index", device)
    indices[2] = 1
    assert_right("index", x, probs, indices, rows - 5)


@pytest.mark.parametrize(("kind", "count"), [("mask", -1), ("with_probs", -1), ("index", -1), ("index", 0)])
def test_an_inferred_count(default_device, kind, count):
    *tensors, rows = routing(kind, default_device)
    assert_same(ours(kind, *tensors, count), ours(kind, *tensors, rows))


def test_the_maps_have_transformer_engines_layout(default_device):
    x = torch.tensor([[1.0], [2.0], [3.0]], device=default_device)
    indices = torch.tensor([[2, 0], [1, 2], [0, 1]], dtype=torch.int32, device=default_device)
    permuted, row_id_map = moe.moe_permute(x, indices, 5, 100, "index")
    assert (permuted.flatten().tolist(), row_id_map.tolist()) == ([1, 3, 2, 3, 1], [4, 2, 1, 0, -1, 3])
    assert moe.moe_unpermute(permuted, row_id_map, map_type="index").flatten().tolist() == [1, 2, 3, 1, 0, 3]
    assert moe.moe_unpermute(permuted, row_id_map, None, (3, 1), "index").flatten().tolist() == [2, 2, 6]
    permuted, row_id_map = moe.moe_permute(x, indices.new_tensor([[1, 1], [0, 1], [1, 0]]), 4)
    assert row_id_map.tolist() == [[2, 0, 1, 0, 2], [3, -1, 1, 0, 1], [1, -1, 0, 1, 1]]
    with pytest.warns(UserWarning, match="probs is deprecated"):
        assert moe.moe_unpermute(permuted, row_id_map, probs=x.expand(3, 2)).flatten().tolist() == [2, 4, 9]


@pytest.mark.parametrize("kind", ["mask", "index"])
def test_non_finite_values_stay_in_their_token(device, kind):
    x, probs, table, rows = routing(kind, device)
    with torch.no_grad():
        x[0, 3] = torch.nan
        if kind == "mask":
            probs[table == 0] = torch.inf
    _, y, dx, dprobs = with_gradients(ours, kind, x, probs, table, rows)
    assert (~y.isfinite()).nonzero().tolist() == [[0, 3]] and dx.isfinite().all()
    assert (~dprobs.isfinite()).nonzero()[:, 0].tolist() == [0, 0]


def test_frozen_inputs_cost_nothing_and_a_sum_has_a_gradient(kernel_device):
    x, probs, mask, rows = routing("mask", kernel_device)
    expected = torch.autograd.grad(plain("mask", x, probs, mask, rows)[1].sum(), (x, probs))
    for wanted, tensors, kernels, saved in (
        (0, (x, probs.detach()), ["gather_sum"] * 2, [False, True, True]),
        (1, (x.detach(), probs), ["gather_dot"], [True, True, False]),
    ):
        y = ours("mask", *tensors, mask, rows)[1]
        assert [tensor is not None for tensor in y.grad_fn.saved_tensors] == saved
        with launches() as names:
            torch.testing.assert_close(torch.autograd.grad(y.sum(), tensors[wanted])[0], expected[wanted])
        assert names == kernels


def test_the_callers_gradient_is_unchanged_and_results_may_be_changed(default_device):
    x, probs, mask, rows = routing("mask", default_device)
    dy = torch.ones_like(x)
    ours("mask", x, probs, mask, rows)[1].add_(x).backward(dy)
    assert_same(dy, torch.ones_like(x))
    torch.testing.assert_close(x.grad, 1 + (probs * mask).sum(1, keepdim=True).expand_as(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute(default_device, reentrant):
    x, probs, *rest = routing("mask", default_device)
    expected = torch.autograd.grad(ours("mask", x, probs, *rest)[1].square().sum(), (x, probs))
    checkpoint(ours, "mask", x, probs, *rest, use_reentrant=reentrant)[1].square().sum().backward()
    assert_same((x.grad, probs.grad), expected)


def test_padding(device):
    x, probs, mask, rows = routing("mask", device)
    counts = mask.sum(0).cpu()

    def padded(_kind, x, probs, mask, _rows):
        permuted, row_probs, row_id_map, offsets, sizes = moe.moe_permute_and_pad_with_probs(x, probs, mask, counts, 4)
        assert sizes.tolist() == [(count + 3) // 4 * 4 for count in counts.tolist()]
        real = torch.cat([torch.arange(size) < count for size, count in zip(sizes.tolist(), counts, strict=True)])
        assert not real.all() and not permuted[~real].any() and not row_probs[~real].any()
        early = moe.moe_unpermute(permuted * row_probs[:, None], row_id_map, pad_offsets=offsets)
        return permuted[real], (early + moe.moe_unpermute(permuted, row_id_map, probs, pad_offsets=offsets)) / 2

    with GuardedMemory():
        assert_right("mask", x, probs, mask, rows, function=padded)
    assert moe.moe_permute_and_pad_with_probs(x, probs, mask, counts, 1)[3] is None


@pytest.mark.parametrize(("sizes", "order"), [([3, 0, 1, 5, 0], [4, 3, 1, 0, 2]), ([0, 0], [1, 0]), ([], [])])
def test_sorting_chunks(device, sizes, order):
    x, probs = leaf(sum(sizes), 5, device=device), leaf(sum(sizes), device=device)
    tables = [torch.tensor(values, dtype=torch.long, device=device) for values in (sizes, order)]

    def by_splitting(_, *tensors):
        return [torch.cat([tensor[:0], *(tensor.split(sizes)[i] for i in order)]) for tensor in tensors]

    actual = with_gradients(lambda _, *both: moe.moe_sort_chunks_by_index_with_probs(*both, *tables), None, x, probs)
    assert_same(actual, with_gradients(by_splitting, None, x, probs))
    assert_same(moe.moe_sort_chunks_by_index(x, *tables), actual[0])


def _both_gathers(tensors):
    x, index, weights = tensors
    y = gather_sum(Request(x.dtype, dense=True), x, index, weights).dense
    return y, gather_dot(x, index, y)


def test_replays_serve_other_sizes(kernel_device):
    for rows, tokens, k, width in [(5, 3, 2, 7), (9, 4, 2, 7), (3, 3, 3, 7), (2, 1, 2, 600), (0, 3, 2, 7)]:
        x, weights = (torch.randint(-3, 4, shape).float() for shape in ((rows, width), (tokens, k)))
        index = torch.randint(-1, rows + 1, (tokens, k), dtype=torch.int32)
        named = torch.cat((x, torch.zeros(1, width)))[index]
        y = (named * weights[..., None]).sum(1)
        actual = replayed(_both_gathers, (), kernel_device, tuple(t.to(kernel_device) for t in (x, index, weights)))
        assert_same([t.cpu() for t in actual], [y, (named * y[:, None]).sum(2)])
