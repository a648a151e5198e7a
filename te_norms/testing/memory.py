"""A guard-band allocator: it shows writes outside a buffer, reads of unwritten memory, and changed inputs."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from te_norms.runtime import steps
from te_norms.runtime.internals import list_device_constructors
from te_norms.runtime.replay import without_replays

BAND_BYTES = 4096
DIRT = 0xFF  # NaN in fp32, bf16, fp16, E8M0 and the OCP FP8 formats
_FACTORIES = {
    torch: ("empty", "empty_like", "empty_strided", "zeros", "zeros_like", "ones", "ones_like", "full", "full_like"),
    Tensor: ("new_empty", "new_zeros", "new_ones", "new_full"),
}
_empty, _full = torch.empty, torch.full


class Layout(NamedTuple):
    """How a tensor lies in memory. Sizes are in elements."""

    gap: int = 0  # after each row
    step: int = 1  # between neighbours in a row
    offset: int = 0  # of the first element, from an aligned address
    transposed: bool = False  # the first dimension is the densest

    def strides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        strides, stride = [], self.step
        for index, size in enumerate(shape if self.transposed else reversed(shape)):
            strides.append(stride)
            stride = stride * size + (self.gap if index == 0 else 0)
        return tuple(strides if self.transposed else reversed(strides))


PACKED = Layout()


class _Buffer(NamedTuple):
    name: str
    raw: Tensor
    snapshot: Tensor | None  # of an input


class GuardedMemory:
    """A context in which torch's factory functions put guard bands around each tensor, and `empty` holds 0xFF.

    Leaving it raises an AssertionError if a band, or an input made by `place`, has changed. It patches `torch`
    itself, so that autograd's threads are covered too.
    """

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []
        self._patches = contextlib.ExitStack()
        self._active = False

    def __enter__(self) -> "GuardedMemory":
        list_device_constructors()  # `with torch.device(...)` lists the factories once, and must list the real ones
        self._active = True
        self._patches.enter_context(without_replays())
        for owner, names in _FACTORIES.items():
            for name in names:
                guarded = self._guarding(getattr(owner, name), "empty" not in name)
                self._patches.enter_context(mock.patch.object(owner, name, guarded))
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._patches.close()
        self._active = False  # a module that was imported meanwhile may have kept a patched factory
        if error_type is None:
            self.verify()

    def place(
        self, values: Tensor, device: torch.device | str, layout: Layout = PACKED, name: str = "an input"
    ) -> Tensor:
        """A copy of `values` that must not change. What lies between its elements reads as NaN."""
        tensor, raw = _allocate(values, layout.strides(tuple(values.shape)), layout.offset, device)
        tensor.copy_(values.detach())
        self._buffers.append(_Buffer(name, raw, raw.clone()))
        return tensor

    def verify(self) -> None:
        for name, raw, snapshot in self._buffers:
            if snapshot is not None:
                if not torch.equal(raw, snapshot):
                    raise AssertionError(f"{name} was changed, in {int((raw != snapshot).sum())} bytes")
            elif int((bands := torch.cat((raw[:BAND_BYTES], raw[-BAND_BYTES:]))).min()) != DIRT:
                before, after = (bands != DIRT).view(2, -1).sum(1).tolist()
                raise AssertionError(f"a write went outside {name}: {before} bytes before it, and {after} after it")

    def _guarding(self, factory: Callable[..., Tensor], filled: bool) -> Callable[..., Tensor]:
        def guarded(*args: Any, **kwargs: Any) -> Tensor:
            plain = factory(*args, **kwargs)
            if not self._active or torch.compiler.is_compiling():
                return plain
            ordinary = type(plain) is Tensor and plain.layout == torch.strided and not plain.is_meta
            if not ordinary or plain.numel() == 0 or kwargs.get("out") is not None or kwargs.get("pin_memory"):
                return plain
            tensor, raw = _allocate(plain, plain.stride(), 0, plain.device)
            caller = sys._getframe(1)
            if caller.f_globals is vars(steps) and caller.f_back is not None:  # name the stage that asked
                caller = caller.f_back
            name = f"the {plain.dtype} {tuple(plain.shape)} from {caller.f_code.co_filename}:{caller.f_lineno}"
            self._buffers.append(_Buffer(name, raw, None))
            return (tensor.copy_(plain.detach()) if filled else tensor).requires_grad_(plain.requires_grad)

        return guarded


def _allocate(like: Tensor, strides: tuple[int, ...], offset: int, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """A dirty tensor, and the bytes of its storage with both bands."""
    last = sum((size - 1) * stride for size, stride in zip(like.shape, strides, strict=True)) if like.numel() else -1
    item = like.element_size()
    raw = _full(((offset + last + 1) * item + 2 * BAND_BYTES,), DIRT, dtype=torch.uint8, device=device)
    tensor = _empty(0, dtype=like.dtype, device=device)
    return tensor.set_(raw.untyped_storage(), BAND_BYTES // item + offset, like.shape, strides), raw
