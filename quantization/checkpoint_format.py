"""Delayed-scaling state in a state dict: one fp32 tensor under `_extra_state`, with a row for each slot.

Version 1 has the columns: version, scale, pending amax, then the history from oldest to newest.
Transformer Engine keeps a pickle under the same key: a uint8 tensor, or up to its release 1.13 an `io.BytesIO`.
"""

import functools
import io
import pickle
from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_norms.quantization.delayed import ScalingState
from te_norms.quantization.slots import GemmSlots, by_gemm, in_slot_order, slot_count

VERSION = 1
# A fusible op nests its state by direction, or in Transformer Engine 1.13 by tensor.
_OP_PARTS = ("input", "param", "grad_output", "forward", "backward")
_MEGATRON_RECIPE = ("megatron.core.extensions.transformer_engine", "TEDelayedScaling")


class SavedState(NamedTuple):
    scale: Tensor
    pending: Tensor
    history: Tensor


def covering(first: SavedState | None, second: SavedState | None) -> SavedState | None:
    """The state of casts that have seen the tensors of both."""
    if first is None or second is None:
        return first or second
    both_set = (first.scale > 0) & (second.scale > 0)
    scale = torch.where(both_set, first.scale.minimum(second.scale), first.scale.maximum(second.scale))
    return SavedState(scale, first.pending.maximum(second.pending), first.history.maximum(second.history))


def pack(state: ScalingState) -> Tensor:
    columns = torch.stack((torch.full_like(state.scale, VERSION), state.scale, state.pending()), 1)
    return torch.cat((columns, state.history), 1)


def _is_blank(saved: Any) -> bool:
    return saved is None or (isinstance(saved, Tensor) and saved.numel() == 0)


def is_empty(saved: Any, unused_slots: int = 0) -> bool:
    """Whether `saved` is one of Transformer Engine's ways to hold no scales, or at most `unused_slots` of them."""
    if _is_blank(saved):
        return True
    if not _is_transformer_engines(saved):
        return False
    try:
        slots = _their_slots(saved)
    except ValueError:
        return False
    return slots is None or slots.scale.numel() <= unused_slots


def unpack(saved: Any, gemms: int, groups: int = 1) -> SavedState | None:
    """Checks and reads ours or Transformer Engine's. `None` means that it holds no scaling state."""
    if _is_blank(saved):
        return None
    state = (
        _from_transformer_engine(saved, gemms, groups)
        if _is_transformer_engines(saved)
        else _from_own_format(saved, gemms)
    )
    if state is not None:
        settled = torch.cat((state.scale, state.history.flatten()))
        if not bool((settled.isfinite() & (settled >= 0)).all()) or bool((state.pending < 0).any()):
            raise ValueError("it holds a negative or non-finite scale or amax")
    return state


def _from_own_format(saved: Any, gemms: int) -> SavedState:
    if not isinstance(saved, Tensor) or saved.dtype != torch.float32 or saved.dim() != 2 or saved.shape[1] < 4:
        found = f"{saved.dtype} of shape {tuple(saved.shape)}" if isinstance(saved, Tensor) else type(saved).__name__
        raise ValueError(f"expected a float32 matrix of 4 columns or more, got {found}")
    versions = set(saved[:, 0].tolist())
    if versions != {VERSION}:
        raise ValueError(f"it has format version {sorted(versions)}, and this release reads version {VERSION}")
    if saved.shape[0] != slot_count(gemms):
        raise ValueError(f"it has {saved.shape[0]} slots, and this module has {slot_count(gemms)}")
    return SavedState(saved[:, 1], saved[:, 2], saved[:, 3:])


class _Inert:
    """Stands in for Transformer Engine's recipe classes, whose contents are not needed."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def _load_saved(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _rebuild_tensor(storage: Any, offset: int, size: Any, stride: Any, *_: Any) -> Tensor:
    flat = torch.empty(0, dtype=storage.dtype, device="cpu").set_(storage._untyped_storage)
    return flat.as_strided(size, stride, offset)  # checks the bounds, where `set_` would grow the storage


class _RestrictedUnpickler(pickle.Unpickler):
    """Builds tensors and plain containers, and calls nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("collections", "OrderedDict"): OrderedDict,
            ("torch._utils", "_rebuild_tensor_v2"): lambda *arguments: _rebuild_tensor(*arguments),
            ("torch.storage", "_load_from_bytes"): lambda data: _load_saved(data),
        }
        if module == "transformer_engine.common.recipe" or (module, name) == _MEGATRON_RECIPE:
            return type(name, (_Inert,), {})  # a class of its own, since a pickle can set attributes on it
        if (module, name) not in allowed:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not allowed")
        return allowed[module, name]


class _TheirSlots(NamedTuple):
    """Transformer Engine's scales, those of forward first, with a column of `history` for each."""

    scale: Tensor
    history: Tensor
    fusible: bool


def _is_transformer_engines(saved: Any) -> bool:
    return isinstance(saved, io.BytesIO) or (
        isinstance(saved, Tensor) and saved.dtype == torch.uint8 and saved.dim() == 1
    )


def _their_fields(saved: Tensor | io.BytesIO) -> dict[str, Any]:
    if isinstance(saved, io.BytesIO):
        fields = _load_saved(saved.getvalue())
    else:
        fields = _RestrictedUnpickler(io.BytesIO(saved.cpu().numpy().tobytes())).load()
    if fields is not None and not isinstance(fields, dict):
        raise TypeError(f"it holds a {type(fields).__name__}")
    return fields or {}


def _their_slots(saved: Tensor | io.BytesIO) -> _TheirSlots | None:
    """`None` for a module that has no scales, never ran in FP8, or ran under a recipe with no state."""
    try:
        fields = _their_fields(saved)
        fusible = any(name in fields for name in _OP_PARTS)
        parts = [fields[name] for name in _OP_PARTS if fields.get(name)] if fusible else [fields]
        held = [(part, way) for way in ("fwd", "bwd") for part in parts if f"scale_{way}" in part]
        if not held:
            if unknown := {name for part in parts for name in part} - {"recipe", "extra_fp8_variables"}:
                raise ValueError(f"it has the unknown fields {', '.join(sorted(unknown))}")
            return None
        scale = torch.cat([part[f"scale_{way}"] for part, way in held])
        history = torch.cat([part[f"amax_history_{way}"] for part, way in held], 1)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ValueError(f"it is not readable as Transformer Engine's scaling state: {error}") from error
    return _TheirSlots(scale.float(), history.float(), fusible)


def _from_transformer_engine(saved: Tensor | io.BytesIO, gemms: int, groups: int) -> SavedState | None:
    """A module with `groups` has one GEMM. Each of its slots covers what those of all groups have seen."""
    slots = _their_slots(saved)
    if slots is None:
        return None
    scale, history, fusible = slots
    # A module has input, weight and output slots for each GEMM, then gradient slots for each one's output and input.
    forward, backward = (2, 1) if fusible else (3, 2)
    gemms *= groups
    needed = (forward + backward) * gemms
    if scale.shape != (needed,) or history.shape[1:] != scale.shape or history.shape[0] == 0:
        raise ValueError(f"it has {scale.numel()} Transformer Engine slots, and this module needs {needed}")
    if bool((scale == 1).all()) and not history.any():  # an op that never ran saves its default recipe's fresh state
        return None

    theirs = [GemmSlots(forward * gemm, forward * gemm + 1, forward * gemms + backward * gemm) for gemm in range(gemms)]
    ours = in_slot_order(theirs)
    history = history[:, ours].T
    pending, past = history[:, 0], history[:, 1:].nan_to_num(0.0, 0.0, 0.0)
    untouched = (scale[ours] == 1) & (past.sum(1) == 0)
    state = SavedState(scale[ours].masked_fill(untouched, 0.0), pending, torch.nn.functional.pad(past, (1, 0)))
    if groups == 1:
        return state
    each: list[SavedState | None] = [SavedState(*(part[[*at]] for part in state)) for at in by_gemm(range(len(ours)))]
    return functools.reduce(covering, each)
