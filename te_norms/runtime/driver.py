"""Loads and launches compiled kernels through the CUDA driver, whose interface no Triton release can change."""

import ctypes
import functools
import re
import struct
import threading
from collections.abc import Sequence
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p
from typing import Any

import torch

TENSOR_MAP = "128s"  # the `struct` code of that kind of parameter; the others are "Q", "q", "i" and "f"
_ALIGNMENT, _MAX_PARAMETERS = 128, 128

# The values of cuda.h.
_LAUNCH_CONFIG = "I28sQ16x"  # programs; the other five sizes and the shared bytes; the stream; no attributes
_SHARED_WITHOUT_ASKING, _MAX_DYNAMIC_SHARED, _PREFER_SHARED = 48 * 1024, 8, 1
_ELEMENT_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}  # and 0 for bytes
_SWIZZLES, _L2_PROMOTION_128 = {0: 0, 128: 3}, 2
# Up to this version the driver sets a bit that makes copies from small tensors fault.
_LAST_FAULTY_DRIVER, _SMALL_TENSOR_BYTES, _FAULTY_BIT = 13010, 128 * 1024, 1 << 21


@functools.cache
def library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _fail(function: str, status: int) -> None:
    text = ctypes.c_char_p()
    library().cuGetErrorString(status, byref(text))
    raise RuntimeError(f"CUDA error in {function}: {(text.value or b'unknown error').decode()} ({status})")


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), function)(*arguments):
        _fail(function, status)


def ensure_context() -> None:
    """A thread that has only been given cached memory has no CUDA context yet, and the driver's calls need one."""
    torch.cuda.set_device(torch.cuda.current_device())


def _aligned_memory(size: int) -> Any:
    memory = ctypes.create_string_buffer(size + _ALIGNMENT)
    return (ctypes.c_char * size).from_buffer(memory, -ctypes.addressof(memory) % _ALIGNMENT)


class _LaunchMemory(threading.local):
    """Where one thread writes a launch: its configuration, then a word for each argument and 16 for a tensor map."""

    def __init__(self, map_positions: tuple[int, ...]) -> None:
        ensure_context()
        self.offsets, end = [], struct.calcsize("<" + _LAUNCH_CONFIG)
        for position in range(_MAX_PARAMETERS):
            size = _ALIGNMENT if position in map_positions else 8
            self.offsets.append(end + -end % size)
            end = self.offsets[-1] + size
        memory = _aligned_memory(end)
        self.parts = memory, (c_void_p * _MAX_PARAMETERS)(*[ctypes.addressof(memory) + at for at in self.offsets])


_launch_memory = functools.cache(_LaunchMemory)  # shared by kernels, so that it stays in the processor's cache


class Function:
    """A kernel on the current GPU. `codes` describes its parameters, and `unused` null pointers follow them."""

    __slots__ = ("_handle", "_launch", "_memory", "_pack", "_sizes")

    def __init__(self, cubin: bytes, name: str, threads: int, shared: int, codes: Sequence[str], unused: int) -> None:
        ensure_context()
        self._memory = _launch_memory(tuple(position for position, code in enumerate(codes) if code == TENSOR_MAP))
        layout = "<" + _LAUNCH_CONFIG
        for position, code in enumerate((*codes, *["8x"] * unused)):
            # A narrower integer is the low half of its word.
            layout += "x" * (self._memory.offsets[position] - struct.calcsize(layout)) + ("q" if code in "iQ" else code)
        self._pack = struct.Struct(re.sub("q+", lambda run: f"{len(run[0])}q", layout)).pack_into
        self._sizes = struct.pack("<6I", 1, 1, threads, 1, 1, shared)

        module, self._handle, self._launch = c_void_p(), c_void_p(), library().cuLaunchKernelEx
        _call("cuModuleLoadData", byref(module), cubin)
        _call("cuModuleGetFunction", byref(self._handle), module, name.encode())
        if shared > _SHARED_WITHOUT_ASKING:
            _call("cuFuncSetCacheConfig", self._handle, _PREFER_SHARED)
            _call("cuFuncSetAttribute", self._handle, _MAX_DYNAMIC_SHARED, shared)

    def launch(self, stream: int, programs: int, *values: Any) -> None:
        memory, pointers = self._memory.parts
        self._pack(memory, 0, programs, self._sizes, stream, *values)
        if status := self._launch(memory, self._handle, pointers, None):
            _fail("cuLaunchKernelEx", status)


class _MapMemory(threading.local):
    words: Any = None


_MAP_MEMORY = _MapMemory()


@functools.cache
def _driver_version() -> int:
    version = c_int()
    _call("cuDriverGetVersion", byref(version))
    return version.value


class TensorMap:
    """How the bulk copy engine moves boxes of a packed vector or matrix, wherever in memory that lies."""

    def __init__(self, dtype: torch.dtype, shape: Sequence[int], box: Sequence[int], swizzle_bytes: int) -> None:
        rank, row_bytes = len(shape), shape[-1] * dtype.itemsize
        self._kind = _ELEMENT_TYPES.get(dtype, 0), rank
        sizes, strides = (c_uint64 * rank)(*shape[::-1]), (c_uint64 * 1)(row_bytes)
        boxes, steps = (c_uint32 * rank)(*box[::-1]), (c_uint32 * rank)(*[1] * rank)
        self._geometry = sizes, strides, boxes, steps, 0, _SWIZZLES[swizzle_bytes], _L2_PROMOTION_128, 0
        small = row_bytes * (shape[0] if rank == 2 else 1) <= _SMALL_TENSOR_BYTES
        self._clears_faulty_bit = small and _driver_version() <= _LAST_FAULTY_DRIVER

    def encode(self, address: int) -> bytes:
        """The value of a `TENSOR_MAP` parameter."""
        if (words := _MAP_MEMORY.words) is None:
            ensure_context()
            words = _MAP_MEMORY.words = (c_uint64 * 16).from_buffer(_aligned_memory(128))
        _call("cuTensorMapEncodeTiled", words, *self._kind, c_void_p(address), *self._geometry)
        if self._clears_faulty_bit:
            words[1] &= ~_FAULTY_BIT
        return bytes(words)
