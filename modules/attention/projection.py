"""From hidden states to the heads that attention reads.

The projection, the QK-norm and the rotation are one block. A module among them that is wrapped or has hooks is called
instead, so that those take effect.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from te_norms.modules.attention.sequences import Sequences
from te_norms.modules.block.tensors import Inputs, Results
from te_norms.modules.fusible.l2_norm import L2Normalization
from te_norms.modules.linear import LayerNormLinear, Linear
from te_norms.modules.norm import LayerNorm, RMSNorm
from te_norms.modules.parallel.boundary import local
from te_norms.modules.parallel.functions import with_summed_gradient
from te_norms.modules.parallel.sharding import Sharding
from te_norms.rope.angles import token_angles
from te_norms.rope.functional import rotate, split_heads
from te_norms.rope.types import Heads, HeadTensors
from te_norms.runtime.checks import check_eps
from te_norms.runtime.internals import is_unobserved

QK_NORMS: dict[str, Any] = {"L2Normalization": L2Normalization, "RMSNorm": RMSNorm, "LayerNorm": LayerNorm}
Layout = tuple[int, int, int, int, int]  # the first fields of `Heads`


class Stream(NamedTuple):
    """What a projection is called with."""

    x: Tensor
    is_first_microbatch: bool | None
    residual: Tensor | None = None
    return_residual: bool = False


class Transform(NamedTuple):
    """What is done to the queries and to the keys. Each tuple has theirs, in that order."""

    norms: tuple[Any, Any]
    angles: tuple[Tensor | None, Tensor | None]
    norm_first: bool
    interleaved: bool
    sequence_first: bool
    sharding: Sharding | None  # each rank applies the norms to heads of its own


def angles_for(freqs: Tensor, qkv_format: str, tokens: Any, device: torch.device, of: Sequences | None) -> Tensor:
    if of is None or of.starts is None:
        return token_angles(freqs, qkv_format, tokens, device)
    lengths = None if of.valid is None else of.totals.diff()
    return token_angles(freqs, qkv_format, tokens, device, of.starts, lengths=lengths)


def _shared(parameter: Tensor | None, sharding: Sharding | None) -> Tensor | None:
    return parameter if parameter is None or sharding is None else with_summed_gradient(local(parameter), sharding)


def call_replicated(norm: nn.Module, sharding: Sharding | None, *args: Any, **kwargs: Any) -> Any:
    """Calls a module that each rank applies to its own share of a tensor, so that its gradients are summed."""
    if sharding is None:
        return norm(*args, **kwargs)
    shared: Any = {name: _shared(parameter, sharding) for name, parameter in norm.named_parameters()}
    return torch.func.functional_call(norm, shared, args, kwargs)


def _norm_kind(norm: Any) -> tuple[str, float, float, bool, bool] | None:
    """Its name, eps and weight offset, and which parameters it has; `None` if the kernel cannot stand in for it."""
    name = next((name for name, cls in QK_NORMS.items() if type(norm) is cls), None)
    if name is None or not is_unobserved(norm):
        return None
    check_eps(norm.eps)
    if name == "L2Normalization":
        return name, float(norm.eps), 0.0, False, False
    if len(norm.normalized_shape) != 1:
        return None
    return name, float(norm.eps), float(norm.zero_centered_gamma), norm.weight is not None, norm.bias is not None


def _as_stage(transform: Transform, layout: Layout) -> tuple[Heads, HeadTensors] | None:
    """The stage that does all of `transform`, if one can."""
    (query_norm, key_norm), (angles, key_angles) = transform.norms, transform.angles
    if angles is not key_angles or (angles is not None and angles.requires_grad):
        return None
    norm: Any = None, 0.0, 0.0, False, False
    if query_norm is not None or key_norm is not None:
        norm = _norm_kind(query_norm)
        if norm is None or norm != _norm_kind(key_norm):
            return None
    affine = [
        _shared(getattr(module, name), transform.sharding) if present else None
        for module in transform.norms
        for name, present in (("weight", norm[3]), ("bias", norm[4]))
    ]
    rotary, tables = (0, (None, None)) if angles is None else (angles.shape[1], (angles.cos(), angles.sin()))
    options: Any = rotary, transform.interleaved, transform.sequence_first, *norm[:3], transform.norm_first
    return Heads(*layout, *options), HeadTensors(*affine, *tables)


def _transformed(transform: Transform, side: int, x: Tensor) -> Tensor:
    norm, angles = transform.norms[side], transform.angles[side]
    if norm is not None and transform.norm_first:
        x = call_replicated(norm, transform.sharding, x)
    if angles is not None:
        x = rotate(x, angles, transform.interleaved, transform.sequence_first)
    return x if norm is None or transform.norm_first else call_replicated(norm, transform.sharding, x)


def _called(projection: Any, stream: Stream, returns_norm_output: bool) -> Results:
    returns_stream = stream.residual is not None or stream.return_residual
    keywords = {"residual": stream.residual, "return_residual": True} if returns_stream else {}
    out = projection(stream.x, is_first_microbatch=stream.is_first_microbatch, **keywords)
    if not returns_stream and not returns_norm_output:
        return Results(out, None, None)
    return Results(out[0], out[1] if returns_norm_output else None, out[-1] if returns_stream else None)


def _as_block(projection: Any, stream: Stream, heads: Heads, tensors: HeadTensors) -> Results:
    layers = (projection._layer()[0],)
    if type(projection) is Linear:
        return projection._run(Inputs(stream.x, layers, heads=tensors), stream.is_first_microbatch, heads=heads)
    inputs = projection._inputs(stream.x, layers, stream.residual, tensors)
    return projection._run(inputs, stream.is_first_microbatch, return_input=stream.return_residual, heads=heads)


def project(
    projection: nn.Module, stream: Stream, layout: Layout, transform: Transform, returns_norm_output: bool
) -> Results:
    """The result's `output` is the queries."""
    stage = _as_stage(transform, layout)
    heads, tensors = (Heads(*layout), HeadTensors()) if stage is None else stage
    is_plain = type(projection) is Linear or type(projection) is LayerNormLinear
    if heads.queries and heads.keys and is_plain and is_unobserved(projection):
        query, norm_output, summed, key, value = _as_block(projection, stream, heads, tensors)
    else:
        projected, norm_output, summed = _called(projection, stream, returns_norm_output)[:3]
        query, key, value = split_heads(heads, projected, tensors)
    if stage is None:
        query, key = [None if x is None else _transformed(transform, side, x) for side, x in enumerate((query, key))]
    return Results(query, norm_output, summed, key, value)
