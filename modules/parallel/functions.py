"""The differentiable collectives around a block."""

from typing import Any

import torch
from torch import Tensor

from te_norms.modules.parallel import collectives
from te_norms.modules.parallel.sharding import Sharding
from te_norms.runtime.ops import graph_entry


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, sharding: Sharding) -> Tensor:
        ctx.sharding = sharding
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return collectives.all_reduce(grad.to(torch.float32, copy=True), ctx.sharding).to(grad.dtype), None


class _SumOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, bias: Tensor | None, sharding: Sharding) -> Tensor:
        ctx.sharding, ctx.bias_dtype = sharding, None if bias is None else bias.dtype
        if sharding.sequence_dim is None:
            out = collectives.all_reduce(partial, sharding)
        else:
            out = collectives.reduce_scatter(partial, sharding.token_dim, sharding)
        if out is partial:
            ctx.mark_dirty(partial)
        return out if bias is None else out.add_(bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None, None]:
        if ctx.sharding.sequence_dim is not None:
            # The GEMMs need it in both directions, and two FP8 copies would weigh as much as this one.
            dy = collectives.all_gather(dy, ctx.sharding.token_dim, ctx.sharding)
        if not ctx.needs_input_grad[1]:
            return dy, None, None
        return dy, dy.reshape(-1, dy.shape[-1]).sum(0, dtype=torch.float32).to(ctx.bias_dtype), None


class _GatherTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sharding: Any) -> Tensor:
        ctx.sharding = sharding
        return collectives.all_gather(x, sharding.sequence_dim, sharding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return collectives.reduce_scatter(grad, ctx.sharding.sequence_dim, ctx.sharding), None


class _PairHalves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, sharding: Sharding) -> Tensor:
        ctx.sharding = sharding
        return collectives.pair_halves(shard, sharding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return collectives.unpair_halves(grad, ctx.sharding), None


@graph_entry
def with_summed_gradient(parameter: Tensor, sharding: Sharding) -> Tensor:
    """A replicated parameter that each rank applies to its own tokens."""
    return _SumGradient.apply(parameter, sharding)


@graph_entry
def sum_outputs(partial: Tensor, bias: Tensor | None, sharding: Sharding) -> Tensor:
    """The sum of the ranks' fresh row-parallel products, and one `bias`; with a sequence, for this rank's tokens."""
    return _SumOutputs.apply(partial, bias, sharding)


@graph_entry
def gather_tokens(x: Tensor, sharding: Sharding) -> Tensor:
    """Every rank's tokens, for a column-parallel consumer: the ranks' gradients are summed."""
    return _GatherTokens.apply(x, sharding)


@graph_entry
def with_paired_halves(shard: Tensor, sharding: Sharding) -> Tensor:
    return _PairHalves.apply(shard, sharding)
