"""Chooses which of torch's attention kernels runs a `Problem`. A query that sees no key gives zeros on every route."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from te_norms.modules.attention import buckets, flash
from te_norms.modules.attention.problem import Problem
from te_norms.modules.attention.sequences import Bounds, Sequences, bounds_of, real_tokens
from te_norms.runtime.notices import warn_of_slow_path

MOST_DENSE_SCORES = 2**24  # up to this many, compiling FlexAttention would take longer than it saves


def _for_each_query_head(query: Tensor, *others: Tensor) -> list[Tensor]:
    repeats = query.shape[2] // others[0].shape[2]
    return [tensor if repeats == 1 else tensor.repeat_interleave(repeats, 2) for tensor in others]


def _is_empty(query: Tensor, key: Tensor) -> bool:
    """torch's fused kernels do not take that."""
    return query.numel() == 0 or key.numel() == 0


class _GradientInOwnLayout(torch.autograd.Function):
    """torch 2.11 caches cuDNN's backward without the gradient's strides, so other strides later give wrong results."""

    @staticmethod
    def forward(ctx: Any, out: Tensor) -> Tensor:
        ctx.save_for_backward(out)
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (out,) = ctx.saved_tensors
        if not torch.compiler.is_compiling() and gradient.stride() == out.stride():
            return gradient
        return torch.empty_like(out).copy_(gradient)


def _sdpa(problem: Problem, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    # Only the memory-efficient kernel takes fp32 or every mask, and it has no grouped heads.
    if query.is_cuda and (mask is not None or query.dtype == torch.float32 or key.shape[-1] != value.shape[-1]):
        key, value = _for_each_query_head(query, key, value)
    tensors = [query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)]
    extra = buckets.extra_tokens(tensors[0], tensors[1], mask, causal)
    if extra != 0:
        mask, tensors = buckets.padded(extra, mask, *tensors)
    grouped = True if query.shape[2] != key.shape[2] else False  # a symbolic bool is refused
    out = F.scaled_dot_product_attention(
        tensors[0], tensors[1], tensors[2], mask, problem.dropout, causal, scale=problem.scale, enable_gqa=grouped
    )
    out = _GradientInOwnLayout.apply(out) if out.is_cuda and out.requires_grad else out
    return out.transpose(1, 2)[:, : query.shape[1]] if extra != 0 else out.transpose(1, 2)


def _added_scores(problem: Problem, bounds: Bounds) -> Tensor | None:
    """What is added after the scale and the softcap."""
    if problem.slopes is not None:
        distance = (bounds.diagonal[:, None, :, None] - bounds.key[:, None, None, :]).abs()
        return -problem.slopes[:, :, None, None] * distance
    return None if problem.bias_before_scale else problem.bias


def _explicit(
    problem: Problem, query: Tensor, key: Tensor, value: Tensor, visible: Tensor, added: Tensor | None
) -> Tensor:
    key, value = _for_each_query_head(query, key, value)
    scores = torch.einsum("bihd,bjhd->bhij", query.float(), key.float())
    if problem.bias is not None and problem.bias_before_scale:
        scores = scores + problem.bias
    scores = scores * problem.scale
    if problem.softcap != 0:
        scores = problem.softcap * torch.tanh(scores / problem.softcap)
    scores = (scores if added is None else scores + added).masked_fill(~visible, -math.inf)
    if problem.sinks is not None:
        scores = torch.cat((scores, problem.sinks.float()[:, None, None].expand(*scores.shape[:3], 1)), -1)
    weights = F.dropout(scores.softmax(-1)[..., : key.shape[1]], problem.dropout)
    return torch.einsum("bhij,bjhd->bihd", weights.to(value.dtype), value)


def _dense(problem: Problem, bounds: Bounds, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    coordinate = bounds.key[:, None, None, :]
    visible = (bounds.first[:, None, :, None] <= coordinate) & (coordinate <= bounds.last[:, None, :, None])
    if problem.hidden is not None:
        visible = visible & ~problem.hidden
    if problem.bias is not None:
        visible = visible & (problem.bias != -math.inf)
    blind = ~visible.any(-1, keepdim=True)
    visible = visible | blind  # a softmax over nothing would be NaN
    if problem.bias is not None:
        problem = problem._replace(bias=problem.bias.nan_to_num(math.nan, math.inf, 0.0))
    added = _added_scores(problem, bounds)
    if problem.softcap != 0 or problem.sinks is not None or _is_empty(query, key):
        out = _explicit(problem, query, key, value, visible, added)
    else:
        if problem.bias is not None and problem.bias_before_scale:
            added = problem.bias * problem.scale
        mask = visible if added is None else torch.where(visible, added.to(query.dtype), -math.inf)
        out = _sdpa(problem, query, key, value, mask, False)
    return out.masked_fill(blind.transpose(1, 2), 0)


def _aligned(x: Tensor) -> Tensor:
    """The fused kernels load 16 bytes at a time. In a graph, the compiler sees to that."""
    if not x.is_cuda or torch.compiler.is_compiling() or x.shape[-1] % 8:
        return x
    fits = x.stride(-1) == 1 and not any(step % 8 for step in (x.storage_offset(), *x.stride()[:-1]))
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _without_padding(x: Tensor, sequences: Sequences | None) -> Tensor:
    """Padding may hold anything, and a weight of 0 does not hide a NaN."""
    return x if sequences is None else x.masked_fill(~real_tokens(sequences, x)[..., None, None], 0)


def attend(problem: Problem, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Takes and returns (batch, length, heads, width)."""
    band, query, key, value = problem.band, _aligned(query), _aligned(key), _aligned(value)
    has_plain_mask = band.is_whole or (band.is_causal and (problem.same_sequences or not band.bottom_right))
    if not problem.changes_scores and not _is_empty(query, key):
        if problem.queries is None and has_plain_mask:
            return _sdpa(problem, query, key, value, None, True if band.is_causal else False)
        if flash.can_run(problem, query, value):
            return flash.attend(problem, query, key, value)

    bounds = bounds_of(band, problem.queries, problem.keys, query, key)
    query = _without_padding(query, problem.queries)
    key, value = _without_padding(key, problem.keys), _without_padding(value, problem.keys)
    if query.is_cuda and math.prod(query.shape[:3]) * key.shape[1] > MOST_DENSE_SCORES:
        from te_norms.modules.attention import flex  # which imports Dynamo

        if flex.can_run(problem, query, value):
            return flex.attend(problem, bounds, query, key, value)
        if problem.softcap != 0 or problem.sinks is not None or not problem.has_dense_operand:
            warn_of_slow_path(
                "attention holds a value for every pair of tokens, as no fused kernel of torch has this mix of "
                "options; without dropout, a bias or an arbitrary mask, and with heads 16 to 256 wide, one has"
            )
    return _dense(problem, bounds, query, key, value)
