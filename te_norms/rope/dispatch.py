"""The heads stage. The projection has any rank and any strides."""

from typing import Any

import torch
from torch import Tensor

from te_norms.quantization.outputs import Request, allocate, write_outputs
from te_norms.rope import torch_path
from te_norms.rope.types import HeadGradients, Heads, HeadTensors, SplitHeads
from te_norms.runtime.device import holds_data, runs_kernels
from te_norms.runtime.ops import lazy_module, replayable_op
from te_norms.runtime.shapes import round_up
from te_norms.runtime.stand_in import view_of
from te_norms.runtime.steps import empty

_kernels = lazy_module("te_norms.rope.launchers")


def _first_tokens(padded: Tensor, length: int) -> Tensor:
    return view_of(padded, padded.dtype, 0, (padded.shape[0], length, *padded.shape[2:]), padded.stride())


@replayable_op
def heads_forward(
    heads: Heads,
    x: Tensor,
    query_weight: Tensor | None,
    query_bias: Tensor | None,
    key_weight: Tensor | None,
    key_bias: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
) -> SplitHeads:
    """The projection `x` as attention reads it: token by token, with its queries and keys normalised and rotated."""
    tensors = HeadTensors(query_weight, query_bias, key_weight, key_bias, cos, sin)
    tokens = x.shape[:-1] if heads.length_step == 1 else (x.shape[0], round_up(x.shape[1], heads.length_step))
    out = whole = SplitHeads(*[empty((*tokens, n, heads.width), x.dtype, x.device) if n else None for n in heads[:3]])
    if heads.length_step != 1:
        out = SplitHeads(*[None if each is None else _first_tokens(each, x.shape[1]) for each in whole])
    if runs_kernels(x):
        _kernels().forward(heads, x, tensors, whole)
    elif holds_data(x):
        for padded, target, values in zip(whole, out, torch_path.forward(heads, x, tensors), strict=True):
            if padded is not target:
                padded.zero_()
            if target is not None:
                target.copy_(values.view(target.shape))
    return out


@replayable_op
def heads_backward(
    heads: Heads,
    request: Request,
    dtypes: tuple[torch.dtype | None, ...],
    dquery: Tensor | None,
    dkey: Tensor | None,
    dvalue: Tensor | None,
    x: Tensor | None,
    query_weight: Tensor | None,
    key_weight: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    scale: Tensor | None,
    amax: Tensor | None,
) -> HeadGradients:
    """The projection's gradient as `request` asks for it, and those parameters' gradients that `dtypes` names.

    Each kind of head that there is has a gradient, all of one dtype. `x` is given if there is a norm.
    """
    grads, tensors = (dquery, dkey, dvalue), HeadTensors(query_weight, None, key_weight, None, cos, sin)
    some: Any = next(grad for grad in grads if grad is not None)
    shape, device = (*some.shape[:-2], heads.total * heads.width), some.device
    sums = [None if dtype is None else empty((heads.width,), dtype, device) for dtype in dtypes]
    out = HeadGradients(allocate(request, shape, device), *sums)
    if runs_kernels(some):
        _kernels().backward(heads, request, grads, x, tensors, shape, out, scale, amax)
    elif holds_data(some):
        joined, of_parameters = torch_path.backward(heads, grads, x, tensors)
        write_outputs(joined, request, out.joined, scale, amax)
        for target, values in zip(sums, of_parameters, strict=True):
            if target is not None and values is not None:
                target.copy_(values)
    return out
