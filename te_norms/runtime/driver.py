"""Loads and launches compiled kernels through the CUDA driver, whose interface no Triton release can change."""

import ctypes
import functools
import re
import struct
import threading
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

import torch

# The `struct` code of that kind of parameter: an address, then `tensor_map`'s bytes. The others are "Q", "q", "i", "f".
TENSOR_MAP = "Q120s"
_ALIGNMENT, _MAX_PARAMETERS = 128, 128
_ANY_ADDRESSES = 0x7F0000000000, 0x123456789A10

# The values of cuda.h.
_LAUNCH_CONFIG = "I28sQ16x"  # CUlaunchConfig: programs; its other sizes, which are fixed; stream; no attributes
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


def fill_halves(stream: int, address: int, bits: int, count: int) -> None:
    """Sets `count` 16-bit words."""
    _call("cuMemsetD16Async", c_uint64(address), c_uint16(bits), c_size_t(count), c_void_p(stream))


@functools.cache
def _driver_version() -> int:
    version = c_int()
    _call("cuDriverGetVersion", byref(version))
    return version.value


def _encode_map(
    dtype: torch.dtype, shape: Sequence[int], stride: int, box: Sequence[int], swizzle_bytes: int, address: int
) -> Any:
    rank, words = len(shape), (c_uint64 * 16).from_buffer(_aligned_memory(128))
    sizes, strides = (c_uint64 * rank)(*shape[::-1]), (c_uint64 * rank)(*[stride * dtype.itemsize] * rank)
    boxes, steps = (c_uint32 * rank)(*box[::-1]), (c_uint32 * rank)(*[1] * rank)
    geometry = sizes, strides, boxes, steps, 0, _SWIZZLES[swizzle_bytes], _L2_PROMOTION_128, 0
    _call("cuTensorMapEncodeTiled", words, _ELEMENT_TYPES.get(dtype, 0), rank, c_void_p(address), *geometry)
    return words


def tensor_map(dtype: torch.dtype, shape: Sequence[int], stride: int, box: Sequence[int], swizzle_bytes: int) -> bytes:
    """How the bulk copy engine moves boxes of a vector or a matrix. A launch puts the address in front of it.

    Every dimension but the last steps by one row, which is `stride` elements.
    """
    ensure_context()
    words = _encode_map(dtype, shape, stride, box, swizzle_bytes, _ANY_ADDRESSES[0])
    rows = 1 + sum(size - 1 for size in shape[:-1])
    if (
        (rows - 1) * stride + shape[-1]
    ) * dtype.itemsize <= _SMALL_TENSOR_BYTES and _driver_version() <= _LAST_FAULTY_DRIVER:
        words[1] &= ~_FAULTY_BIT
    return bytes(words)[8:]


def check_tensor_maps() -> None:
    """The driver does not promise that a map's first word is its address, and that no other depends on that."""
    first, second = (_encode_map(torch.uint8, (4096, 4096), 4096, (128, 128), 128, at) for at in _ANY_ADDRESSES)
    if (first[0], second[0]) != _ANY_ADDRESSES or first[1:] != second[1:]:
        raise ValueError("this driver's tensor maps do not begin with their address")
