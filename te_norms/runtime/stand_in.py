"""What a function gets in place of tensors while it is recorded: layouts with symbolic sizes, and no values."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from te_norms.runtime.sizes import RECORDING, Unrecordable, derived


def packed_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _is_packed(shape: Sequence[int], strides: Sequence[int]) -> bool:
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def _stride_of_copy(shape: Sequence[int], strides: Sequence[int], dim: int) -> int:
    return torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride(dim)


@dataclasses.dataclass(eq=False)
class Storage:
    """One variable of the replay: a tensor that was passed in, allocated, or returned by torch."""

    name: str
    origin: str  # "input", "empty", "zeros" or "torch"
    misalignment: int = 0
    tensor: Any = None  # the stand-in for the variable itself; any other is a view of it
    steps: list[int] = dataclasses.field(default_factory=list)  # those that use it
    needs_tensor: bool = False  # if not, its address is enough, and it can lie in a pool
    pool: "tuple[Storage, Any] | None" = None  # the storage that it lies in, and how many bytes into that

    def root(self) -> "tuple[Storage, Any]":
        return self.pool or (self, 0)


@dataclasses.dataclass
class Address:
    storage: Storage
    offset: Any

    def __mod__(self, alignment: int) -> Any:
        """Right only if `alignment` divides 16, since no more is known of an address."""
        return (self.storage.misalignment + self.offset) % alignment


@dataclasses.dataclass(eq=False)
class StandIn:
    """Has the part of a tensor's interface that the stages use. Anything else ends the recording."""

    storage: Storage
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    offset: Any = 0  # in bytes
    is_meta = False

    def __getattr__(self, name: str) -> NoReturn:
        raise Unrecordable(f"it uses Tensor.{name}")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Unrecordable("it reads a tensor's values")

    __bool__ = __float__ = __index__ = __getitem__ = _refuse

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise Unrecordable(f"it calls {function.__name__} on a tensor")

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def nbytes(self) -> Any:
        return self.numel() * self.dtype.itemsize

    @property
    def T(self) -> "StandIn":
        return dataclasses.replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    @property
    def mT(self) -> "StandIn":
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides))
        return dataclasses.replace(self, shape=shape, strides=strides)

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> Any:
        return math.prod(self.shape)

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def data_ptr(self) -> Address:
        return Address(self.storage, self.offset)

    def is_contiguous(self) -> bool:
        return bool(derived(_is_packed, self.shape, self.strides))

    def view(self, dtype: torch.dtype) -> "StandIn":
        assert dtype.itemsize == self.dtype.itemsize
        return dataclasses.replace(self, dtype=dtype)

    def contiguous(self) -> "StandIn":
        if self.is_contiguous():
            return self
        return RECORDING.recorder.add_torch_call(Tensor.contiguous, (self,), self.shape, self.dtype)

    def to(self, dtype: torch.dtype) -> "StandIn":
        if dtype == self.dtype:
            return self
        strides = tuple(derived(_stride_of_copy, self.shape, self.strides, dim) for dim in range(self.dim()))
        return RECORDING.recorder.add_torch_call(Tensor.to, (self, dtype), self.shape, dtype, strides)


def view_of(base: Any, dtype: torch.dtype, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """A tensor that starts `offset` bytes into `base`.

    Autograd forbids in-place changes to a view made inside a Function, so this one is not marked as a view.
    """
    if isinstance(base, StandIn):
        return StandIn(base.storage, shape, strides, dtype, base.device, base.offset + offset)
    base = base if base.dtype == dtype else base.view(dtype)
    return base.as_strided(shape, strides, base.storage_offset() + offset // dtype.itemsize).detach()
