"""Finds the transforms and tracers that our kernels cannot run under."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from te_norms.runtime.internals import function_transform_active, in_dual_level


def unsupported_transform(tensors: Iterable[Any]) -> str | None:
    """The name of what a call on `tensors` would be under, if there is one."""
    if function_transform_active():
        return "torch.func's transforms (grad, vmap, jvp and the like)"
    if torch.jit.is_tracing():
        return "torch.jit.trace"
    if in_dual_level() and any(isinstance(t, Tensor) and unpack_dual(t).tangent is not None for t in tensors):
        return "forward-mode differentiation"
    return None


def refuse_transforms(tensors: Iterable[Any]) -> None:
    if (transform := unsupported_transform(tensors)) is not None:
        raise NotImplementedError(
            f"te_norms' own modules and ops cannot run under {transform}; "
            "a model converted by te_norms.convert can, in high precision"
        )
