"""A layer of experts through our functions, and the same in plain PyTorch."""

import torch

from te_norms.routing.functional import moe_permute, moe_permute_with_probs, moe_unpermute
from tests.support.ops import TOLERANCE, assert_near, leaf

KINDS = ("mask", "index", "with_probs")


def routing(kind, device, tokens=9, width=20, experts=5, k=2, dtype=torch.float32):
    """The input, the probabilities, the routing map and the count of rows. The last expert gets no token."""
    indices = torch.rand(tokens, experts - 1).topk(k).indices
    table = indices if kind == "index" else torch.zeros(tokens, experts).scatter_(1, indices, 1)
    x = leaf(tokens, width, device=device, dtype=dtype)
    return x, leaf(*table.shape, device=device), table.int().to(device), tokens * k


def ours(kind, x, probs, table, rows):
    """The rows in expert order, and the tokens merged from them."""
    if kind == "with_probs":
        permuted, row_probs, row_id_map = moe_permute_with_probs(x, probs, table, rows)
        return permuted, moe_unpermute((permuted * row_probs[:, None]).to(x.dtype), row_id_map, restore_shape=x.shape)
    permuted, row_id_map = moe_permute(x, table, rows, map_type=kind)
    return permuted, moe_unpermute(permuted, row_id_map, probs, x.shape, kind)


def plain(kind, x, probs, table, rows):
    if kind == "index":
        entries = [(expert, t, j) for t, chosen in enumerate(table.tolist()) for j, expert in enumerate(chosen)]
    else:
        entries = [(expert, t, expert) for t, expert in table.nonzero().tolist()]
    _, token, slot = torch.tensor(sorted(entries)[:rows], dtype=torch.long, device=x.device).view(-1, 3).T
    return x[token], torch.zeros_like(x).index_add(0, token, x[token] * probs[token, slot, None])


def with_gradients(function, kind, x, probs, *rest):
    results = function(kind, x, probs, *rest)
    # Each element has its own gradient, exact in any dtype.
    dys = [(torch.arange(y.numel(), device=y.device) % 13 - 5).view(y.shape).to(y.dtype) for y in results]
    return *(y.detach() for y in results), *torch.autograd.grad(results, (x, probs), dys)


def assert_right(kind, x, probs, *rest, function=ours):
    actual = with_gradients(function, kind, x, probs, *rest)
    expected = with_gradients(plain, kind, *(t.detach().double().requires_grad_() for t in (x, probs)), *rest)
    assert [t.dtype for t in actual] == [x.dtype] * 3 + [probs.dtype]
    assert torch.equal(actual[0].double(), expected[0])
    for got, want in zip(actual[1:], expected[1:], strict=True):
        assert_near(got, want, 2 * max(TOLERANCE[x.dtype], TOLERANCE.get(probs.dtype, 0)))  # two roundings
