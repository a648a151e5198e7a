"""A layer whose weight is several parameters, one above the other. They are cast side by side, with no copy first."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_norms.gemm.stage import prepare
from te_norms.quantization.cast import cast_joined
from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.slots import Slot
from te_norms.runtime.checks import check_companion, check_float_tensor
from te_norms.runtime.device import capturing
from te_norms.runtime.internals import dispatch_mode_count, function_transform_active
from te_norms.runtime.ops import graph_entry
from te_norms.runtime.steps import from_torch

_SHARED: dict[Any, Tensor] = {}  # a stand-in that takes no gradient serves all weights of its kind


def _joined_kind(parts: Sequence[Tensor]) -> tuple[tuple[int, ...], torch.dtype]:
    dtype = functools.reduce(torch.promote_types, [part.dtype for part in parts])
    return (sum([part.shape[0] for part in parts]), *parts[0].shape[1:]), dtype


def _without_values(parts: Sequence[Tensor]) -> Tensor:
    shape, dtype = _joined_kind(parts)
    return torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=parts[0].device)


def _takes_gradient(parts: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any([part.requires_grad for part in parts])


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.sizes = [part.shape[0] for part in parts]
        return _without_values(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None,) * len(ctx.sizes) if gradient is None else gradient.split_with_sizes(ctx.sizes)


@graph_entry
def _checked_stand_in(parts: tuple[Tensor, ...]) -> Tensor:
    first = parts[0]
    check_float_tensor("a part of the weight", first)
    for part in parts if parts[1:] else ():
        check_companion("a part of the weight", part, (*part.shape[:1], first.shape[-1]), first)
    return _Join.apply(*parts) if _takes_gradient(parts) else _without_values(parts)


def stand_in_for(parts: tuple[Tensor, ...]) -> Tensor:
    """A tensor that has the joined weight's shape and takes its gradient, but holds no values."""
    if torch.compiler.is_compiling() or dispatch_mode_count() or _takes_gradient(parts):
        return _checked_stand_in(parts)
    kinds = tuple([(type(part), part.shape, part.dtype, part.device) for part in parts])
    if (stand_in := _SHARED.get(kinds)) is None:
        with torch.inference_mode(False), torch.no_grad():
            stand_in = _checked_stand_in(parts)
        if not (capturing(stand_in.device) or function_transform_active()):
            _SHARED[kinds] = stand_in
    return stand_in


def prepare_parts(request: Request, parts: Sequence[Tensor], slot: Slot) -> Outputs:
    """`prepare` for the weight that `parts` make up."""
    if len(parts) == 1:
        return prepare(request, parts[0], slot)
    if request.spec is not None and len(parts) <= 3 and all(part.dtype == parts[0].dtype for part in parts):
        return cast_joined(request, parts[0], parts[1], parts[2] if len(parts) == 3 else None, *slot)
    return prepare(request, from_torch(*_joined_kind(parts), torch.cat, tuple(parts)), slot)
