"""Bad arguments. They lie on the CPU, where wrong values are errors too."""

import pytest
import torch

import te_norms as te
from te_norms.routing import functional as moe
from te_norms.routing import maps
from te_norms.testing.memory import GuardedMemory
from tests.routing.helpers import ours, routing, with_gradients
from tests.support.ops import E4M3, launches

X, PROBS, ROWS = torch.zeros(3, 4), torch.zeros(3, 2), torch.zeros(4, 4)
MASK = torch.tensor([[1, 1], [0, 1], [1, 0]], dtype=torch.int32)
MASK_MAP = torch.tensor([[2, 0, 1, 0, 2], [3, -1, 1, 0, 1], [1, -1, 0, 1, 1]], dtype=torch.int32)
INDEX_MAP = torch.tensor([-1, 2, 1, 0, -1, 3], dtype=torch.int32)
PAIR = torch.tensor([1, 0])


def _sort(sizes, order):
    return moe.moe_sort_chunks_by_index(X, torch.tensor(sizes).long(), torch.tensor(order).long())


REFUSALS = {
    "map_type must be one of": lambda: moe.moe_permute(X, MASK, 4, map_type="dense"),
    "inp must be float32": lambda: moe.moe_permute(X.long(), MASK, 4),
    r"inp must have the shape \(rows, width\), got \(1, 3, 4\)": lambda: moe.moe_permute(X[None], MASK, 4),
    "inp is a QuantizedTensor": lambda: moe.moe_permute(te.QuantizedTensor.from_data(X.to(E4M3), X[0, :1]), MASK, 4),
    r"shape \(4, experts\), got \(3, 2\)": lambda: moe.moe_permute(ROWS, MASK, 4),
    "routing_map must hold integers, got torch.bool": lambda: moe.moe_permute(X, MASK.bool(), 4, map_type="index"),
    "routing_map is on meta, but the input is on cpu": lambda: moe.moe_permute(X, MASK.to("meta"), 4),
    "at least one column": lambda: moe.moe_permute(X, MASK[:, :0], 0),
    "must be an integer, got None": lambda: moe.moe_permute(X, MASK, None),
    "6 slots, got 7": lambda: moe.moe_permute(X, MASK, 7, map_type="index"),
    "6 slots, got -2": lambda: moe.moe_permute(X, MASK, -2),
    "num_out_tokens is 3, which is not": lambda: moe.moe_permute(X, MASK, 3),
    "num_out_tokens is 5, which is not": lambda: moe.moe_permute_with_probs(X, PROBS, MASK, 5),
    "more than 0 and 1": lambda: moe.moe_permute(X, MASK * 2, 4),
    "negative expert index": lambda: moe.moe_permute(X, MASK - 1, 6, map_type="index"),
    r"probs must have the shape \(3, 2\), got \(3, 4\)": lambda: moe.moe_permute_with_probs(X, X, MASK, 4),
    r"is \[1, 0\], but routing_map has \[2, 2\]": lambda: moe.moe_permute_and_pad_with_probs(X, PROBS, MASK, PAIR, 4),
    "align_size must be a positive": lambda: moe.moe_permute_and_pad_with_probs(X, PROBS, MASK, PAIR, 0),
    "outside the input's 3": lambda: moe.moe_unpermute(X, MASK_MAP),
    "outside the input's 4": lambda: moe.moe_unpermute(ROWS, INDEX_MAP - 1, map_type="index"),
    "row_id_map of a mask must have": lambda: moe.moe_unpermute(ROWS, INDEX_MAP),
    "row_id_map of an index map must have": lambda: moe.moe_unpermute(ROWS, MASK_MAP, map_type="index"),
    "does not come from moe_permute": lambda: moe.moe_unpermute(ROWS, MASK),
    r"merging_probs must have the shape \(3, 2\)": lambda: moe.moe_unpermute(ROWS, MASK_MAP, X),
    "6 slots, which are not 4 for each of 3": lambda: moe.moe_unpermute(ROWS, INDEX_MAP, X, map_type="index"),
    r"restore_shape is \(4, 4\), but the result has shape \(3, 4\)": lambda: moe.moe_unpermute(
        ROWS, MASK_MAP, restore_shape=ROWS.shape
    ),
    "pass only one of them": lambda: moe.moe_unpermute(ROWS, MASK_MAP, PROBS, probs=PROBS),
    "pad_offsets needs map_type='mask'": lambda: moe.moe_unpermute(ROWS, INDEX_MAP, map_type="index", pad_offsets=PAIR),
    "must sum to 3 rows": lambda: _sort([1, 1], [1, 0]),
    "with none negative": lambda: _sort([4, -1], [1, 0]),
    "each chunk once": lambda: _sort([1, 2], [1, 1]),
    "split_sizes is empty": lambda: _sort([], []),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(kernel_device, message):
    with launches() as names, pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        REFUSALS[message]()
    assert not names


def test_no_second_derivative():
    x, *rest = routing("mask", "cpu")
    for result in ours("mask", x, *rest):
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(result.sum(), x, create_graph=True)


def test_wrong_values_stay_in_bounds_until_a_gpu_reports_them(device, monkeypatch):
    """All around the input is NaN, which a stray read would show."""
    monkeypatch.setattr(maps, "_require", lambda *_: None)
    for kind, shift, extra in (("mask", 0, -3), ("with_probs", 0, 3), ("index", -2, 0)):
        x, probs, table, rows = routing(kind, device)
        with GuardedMemory() as memory:
            x = memory.place(x, device).requires_grad_()
            results = with_gradients(ours, kind, x, probs, table + shift, rows + extra)
            chunks = moe.moe_sort_chunks_by_index(x, table.new_tensor([40, -7]), table.new_tensor([5, -1]))
        assert all(result.isfinite().all() for result in (*results, chunks))
