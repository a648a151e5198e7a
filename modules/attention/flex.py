"""Softcap, ALiBi and sinks through FlexAttention, which never holds all the scores."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from te_norms.modules.attention.problem import Problem
from te_norms.modules.attention.sequences import Bounds
from te_norms.runtime.internals import dynamo_config

_WIDTHS = range(16, 257)
_MOST_VARIANTS = 128


def can_run(problem: Problem, query: Tensor, value: Tensor) -> bool:
    fits = query.shape[-1] in _WIDTHS and value.shape[-1] in _WIDTHS
    return query.is_cuda and fits and problem.dropout == 0 and not problem.has_dense_operand


def _flex(
    tensors: list[Tensor], bounds: Bounds, scale: float, softcap: Tensor | None, slopes: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Masks and the cap are tensors, so that other values of them compile nothing."""
    query, key, value = (tensor.transpose(1, 2) for tensor in tensors)
    coordinate, first, last, diagonal = bounds

    def is_visible(batch: Tensor, _head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (first[batch, i] <= coordinate[batch, j]) & (coordinate[batch, j] <= last[batch, i])

    def changed(score: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        if slopes is not None:
            score = score - slopes[batch, head] * (diagonal[batch, i] - coordinate[batch, j]).abs()
        return score

    blocks = create_block_mask(is_visible, query.shape[0], None, query.shape[2], key.shape[2], device=query.device)
    out, aux = flex_attention(query, key, value, changed, blocks, scale, True, return_aux=AuxRequest(lse=True))
    assert aux.lse is not None
    return out.transpose(1, 2), aux.lse.transpose(1, 2)


@functools.cache
def _compiled() -> Callable[..., tuple[Tensor, Tensor]]:
    """All layers share it, and past the limit it would hold all the scores after all."""
    return dynamo_config(recompile_limit=_MOST_VARIANTS)(torch.compile(_flex))


def attend(problem: Problem, bounds: Bounds, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    batch = query.shape[0]
    bounds = Bounds(*[each.int().expand(batch, -1).contiguous() for each in bounds])
    softcap = query.new_full((), problem.softcap, dtype=torch.float32) if problem.softcap != 0 else None
    slopes = None if problem.slopes is None else problem.slopes.expand(batch, -1).contiguous()
    run = _flex if torch.compiler.is_compiling() else _compiled()
    out, log_sums = run([query, key, value], bounds, problem.scale, softcap, slopes)
    if problem.sinks is None:
        return out
    return (out * torch.sigmoid(log_sums - problem.sinks.float())[..., None]).to(out.dtype)
