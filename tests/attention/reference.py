"""Attention in float64, one sequence and one head at a time."""

import math

import torch


def one_sequence(q, k, v, mask_type="no_mask", window=None, bottom_right=None, softcap=0.0, scale=None, **changes):
    """For (length, heads, width). `changes` has `hidden`, `pre`, `post` (heads, queries, keys), `slopes` or `sinks`."""
    left, right = window or (-1, -1)
    if "causal" in mask_type:
        right, bottom_right = 0, mask_type.endswith("bottom_right")
    shift = len(k) - len(q) if bottom_right is not False else 0
    ahead = torch.arange(len(k))[None] - torch.arange(len(q))[:, None] - shift
    outside = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    heads = []
    for head in range(q.shape[1]):
        group = head // (q.shape[1] // k.shape[1])
        of_head = {name: value[head] for name, value in changes.items() if value is not None}
        scores = (q[:, head] @ k[:, group].T + of_head.get("pre", 0)) * (scale or q.shape[-1] ** -0.5)
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        scores = scores + of_head.get("post", 0) - of_head.get("slopes", 0) * ahead.abs()
        weights = scores.masked_fill(outside | of_head.get("hidden", False), -math.inf).exp()
        total = weights.sum(1, keepdim=True) + (of_head["sinks"].exp() if "sinks" in of_head else 0)
        heads.append(weights / torch.where(total > 0, total, 1) @ v[:, group])
    return torch.cat(heads, 1)


def attention(q, k, v, query_rows, key_rows, per_sequence=lambda index: {}, **options):
    """For (tokens, heads, width), with each sequence's tokens listed. Other tokens give zeros."""
    out = q.new_zeros(len(q), q.shape[1] * v.shape[2])
    for index, (queries, keys) in enumerate(zip(query_rows, key_rows, strict=True)):
        result = one_sequence(q[queries], k[keys], v[keys], **options, **per_sequence(index))
        out = out.index_add(0, queries, result)
    return out


def rotated(x, angles, interleaved):
    """`angles` broadcasts to the first lanes of `x`."""
    lanes = angles.shape[-1]
    lane = torch.arange(lanes)
    partner = lane ^ 1 if interleaved else (lane + lanes // 2) % lanes
    sign = torch.where(partner > lane, -1, 1)
    turned = x[..., :lanes] * angles.cos() + sign * x[..., partner] * angles.sin()
    return torch.cat((turned, x[..., lanes:]), -1)


def relative_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-30))
