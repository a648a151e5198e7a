"""Finds the transforms and tracers that our kernels cannot run under."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from te_norms.runtime.internals import function_transform_active, in_dual_level, is_batched_gradient


def _has_tangent(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_has_tangent, value))
    return isinstance(value, Tensor) and unpack_dual(value).tangent is not None


def unsupported_transform(tensors: Iterable[Any]) -> str | None:
    """The name of what a call on `tensors` would be under, if there is one. They may lie in tuples."""
    if function_transform_active():
        return "torch.func's transforms (grad, vmap, jvp and the like)"
    if torch.jit.is_tracing():
        return "torch.jit.trace"
    if in_dual_level() and any(map(_has_tangent, tensors)):
        return "forward-mode differentiation"
    return None


def refuse_transforms(tensors: Iterable[Any]) -> None:
    if (transform := unsupported_transform(tensors)) is not None:
        raise NotImplementedError(
            f"te_norms' own modules and ops cannot run under {transform}; "
            "a model converted by te_norms.convert can, in high precision"
        )


def refuse_unusual_backward(gradient: Tensor | None) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("te_norms ops have no second derivative: call backward without create_graph=True")
    if function_transform_active() or (gradient is not None and is_batched_gradient(gradient)):
        raise NotImplementedError("a backward of te_norms cannot be batched: pass its gradients one at a time")
