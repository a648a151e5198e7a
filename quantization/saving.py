"""Carries quantized tensors through `ctx.save_for_backward`, under Transformer Engine's names."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_norms.quantization.anchor import new_anchor
from te_norms.quantization.spec import Spec
from te_norms.quantization.tensor import QuantizedTensor

_PARTS = 4


class _Saved(NamedTuple):
    """It holds no tensor, so that saved-tensor hooks and checkpoints see all the memory."""

    spec: Spec
    shape: tuple[int, ...]
    dtype: torch.dtype


def prepare_for_saving(*tensors: Tensor | QuantizedTensor | None) -> tuple[list[Any], list[_Saved | None]]:
    """The arguments for `ctx.save_for_backward`, and the objects to keep as `ctx.tensor_objects`."""
    flat: list[Tensor | None] = []
    objects: list[_Saved | None] = []
    for tensor in tensors:
        if isinstance(tensor, QuantizedTensor):
            flat.extend(tensor._parts)
            objects.append(_Saved(tensor._spec, tuple(tensor.shape), tensor.dtype))
        elif tensor is None or isinstance(tensor, Tensor):
            flat.append(tensor)
            objects.append(None)
        else:
            raise TypeError(f"only tensors, QuantizedTensors and None can be saved, got {type(tensor).__name__}")
    return flat, objects


def _restored(saved: _Saved, parts: Any) -> QuantizedTensor:
    data = parts[2] if parts[0] is None else parts[0]
    if data is None or data.dtype != saved.spec.dtype:
        raise ValueError("the saved tensors are not those that prepare_for_saving gave, in their order")
    return QuantizedTensor(saved.spec, new_anchor(saved.shape, saved.dtype, data.device), tuple(parts))


def restore_from_saved(
    tensors: Sequence[_Saved | None], saved_tensors: Sequence[Tensor | None], return_saved_tensors: bool = False
) -> Any:
    """What `prepare_for_saving` was given, from its objects. Quantized tensors come back detached, in FP8 alone.

    `return_saved_tensors` also returns the saved tensors that are left over.
    """
    needed = sum([1 if saved is None else _PARTS for saved in tensors])
    if len(saved_tensors) < needed:
        raise ValueError(f"these objects need {needed} saved tensors, got {len(saved_tensors)}")
    restored = []
    for saved in tensors:
        restored.append(saved_tensors[0] if saved is None else _restored(saved, saved_tensors[:_PARTS]))
        saved_tensors = saved_tensors[1 if saved is None else _PARTS :]
    return (restored, saved_tensors) if return_saved_tensors else restored


def restore_from_func_ctx(ctx: Any, return_saved_tensors: bool = False) -> Any:
    """`restore_from_saved(ctx.tensor_objects, ctx.saved_tensors)`."""
    return restore_from_saved(ctx.tensor_objects, ctx.saved_tensors, return_saved_tensors)
