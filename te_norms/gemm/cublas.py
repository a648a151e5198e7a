"""FP8 GEMMs straight from the cuBLASLt that torch has loaded.

`torch._scaled_mm` describes the product and searches for a kernel on every call, which doubles its host time, and
always takes the search's first result.
"""

import ctypes
import functools
import threading
from ctypes import byref, c_float, c_int, c_int8, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import torch

from te_norms.gemm.problem import Problem, Variant
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, ROW, TENSOR
from te_norms.runtime.device import capabilities
from te_norms.runtime.driver import ensure_context
from te_norms.runtime.slow_paths import warn_once

# The values of cublasLt.h.
_DTYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14, torch.float8_e4m3fn: 28, torch.float8_e5m2: 29}
_SCALE_MODES = {TENSOR: 0, ROW: 3, BLOCK_1D: 4, BLOCK_2D: 5}
_COMPUTE_IN_FP32, _EPILOGUE_ADDS_BIAS = 68, 4
_TRANSPOSE_A, _EPILOGUE, _BIAS, _A_SCALE, _B_SCALE, _FAST_ACCUMULATION = 3, 7, 8, 17, 18, 25
_BIAS_DTYPE, _A_SCALE_MODE, _B_SCALE_MODE = 26, 31, 32
_MAX_WORKSPACE, _ALIGNMENTS = 1, (5, 6, 7, 8)
_TILE, _SPLITS = 1, 2

_WORKSPACE_LIMIT = 32 * 2**20
_CANDIDATES = 8
# With fast accumulation and a modest depth, the kernels with tiles of 176x128, 168x128 and 128x160 measure 7% to 25%
# faster on an H100 than the search's first result.
_SHALLOW, _SHALLOW_TILES = 4096, (201, 197, 29)
_ONE, _ZERO = c_float(1.0), c_float(0.0)


class Algorithm(ctypes.Structure):
    _fields_ = (("opaque", c_uint64 * 8), ("workspace", c_size_t), ("state", c_int), ("rest", c_int * 5))

    def setting(self, attribute: int) -> int:
        value = c_uint32()
        _call("MatmulAlgoConfigGetAttribute", byref(self), attribute, byref(value), c_size_t(4), byref(c_size_t()))
        return value.value


@functools.cache
def library() -> Any:
    """None if torch was built without the shared library."""
    name = f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}"
    try:
        loaded = ctypes.CDLL(name)
    except OSError:
        warn_once(f"{name} cannot be loaded, so FP8 GEMMs go through torch._scaled_mm, which is slower")
        return None
    loaded.cublasLtGetStatusString.restype = ctypes.c_char_p
    loaded.cublasLtMatmul.argtypes = [*[c_void_p] * 14, c_size_t, c_void_p]
    loaded.cublasLtMatmulDescSetAttribute.argtypes = [c_void_p, c_int, c_void_p, c_size_t]
    return loaded


def _fail(function: str, status: int) -> None:
    raise RuntimeError(f"cublasLt{function} failed: {library().cublasLtGetStatusString(status).decode()}")


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), "cublasLt" + function)(*arguments):
        _fail(function, status)


class _Descriptor:
    """One of cuBLASLt's objects."""

    def __init__(self, kind: str, *arguments: Any, attributes: dict[int, Any] | None = None) -> None:
        self._as_parameter_, self._destroy = c_void_p(), getattr(library(), f"cublasLt{kind}Destroy")
        _call(kind + "Create", byref(self._as_parameter_), *arguments)
        for attribute, value in (attributes or {}).items():
            _call(kind + "SetAttribute", self, attribute, byref(value), c_size_t(ctypes.sizeof(value)))

    def __del__(self) -> None:
        self._destroy(self._as_parameter_)


@functools.cache
def _handle(device: torch.device) -> c_void_p:
    handle = c_void_p()
    with torch.cuda.device(device):
        _call("Create", byref(handle))
    return handle


def _layout(dtype: torch.dtype, rows: int, cols: int, stride: int = 0) -> _Descriptor:
    return _Descriptor("MatrixLayout", _DTYPES[dtype], c_uint64(cols), c_uint64(rows), c_int64(stride or cols))


class _Operation(threading.local):
    """A variant's descriptor. Each call writes its own addresses into it, so each thread has one."""

    def __init__(self, variant: Variant) -> None:
        ensure_context()
        attributes: dict[int, Any] = {
            _TRANSPOSE_A: c_int(1),
            _A_SCALE_MODE: c_int(_SCALE_MODES[variant.blocks[1]]),
            _B_SCALE_MODE: c_int(_SCALE_MODES[variant.blocks[0]]),
            _FAST_ACCUMULATION: c_int8(variant.fast_accumulation),
        }
        if variant.bias:
            attributes |= {_EPILOGUE: c_int(_EPILOGUE_ADDS_BIAS), _BIAS_DTYPE: c_int(_DTYPES[variant.dtypes[2]])}
        self._descriptor = _Descriptor("MatmulDesc", _COMPUTE_IN_FP32, _DTYPES[torch.float32], attributes=attributes)
        self._addresses = [(attribute, c_void_p()) for attribute in (_B_SCALE, _A_SCALE, _BIAS)[: 2 + variant.bias]]

    def pointing_at(self, *addresses: int) -> c_void_p:
        """The descriptor, given the scales of `a`, those of `b`, and the bias."""
        descriptor = self._descriptor._as_parameter_
        for (attribute, held), address in zip(self._addresses, addresses, strict=False):
            if held.value != address:
                held.value = address
                if status := library().cublasLtMatmulDescSetAttribute(descriptor, attribute, byref(held), 8):
                    _fail("MatmulDescSetAttribute", status)
        return descriptor


_operation = functools.cache(_Operation)


class Gemm:
    """A problem with its kernel. cuBLAS is column-major, so its A is `b` and its B is `a`."""

    counter_bytes = 0

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.problem, (rows, cols, depth, variant, out_stride) = problem, problem[:5]
        a_dtype, b_dtype, out_dtype = variant.dtypes
        self._handle, self._matmul, self._operation = _handle(device), library().cublasLtMatmul, _operation(variant)
        out_layout = _layout(out_dtype, rows, cols, out_stride)
        self._layouts = _layout(b_dtype, cols, depth), _layout(a_dtype, rows, depth), out_layout
        algorithm = self._choose(self._search(), capabilities(device).multiprocessors)
        self.workspace_bytes = algorithm.workspace
        layouts = [layout._as_parameter_ for layout in self._layouts]
        self._fixed = byref(_ONE), byref(_ZERO), *layouts, byref(algorithm)

    def _search(self) -> list[Algorithm]:
        limits = {_MAX_WORKSPACE: c_size_t(_WORKSPACE_LIMIT)} | dict.fromkeys(_ALIGNMENTS, c_uint32(16))
        found, count = (Algorithm * _CANDIDATES)(), c_int()
        operation = self._operation.pointing_at(256, 256, 256)  # stand-ins for any aligned addresses
        query = operation, *self._layouts, self._layouts[2], _Descriptor("MatmulPreference", attributes=limits)
        _call("MatmulAlgoGetHeuristic", self._handle, *query, _CANDIDATES, found, byref(count))
        if not count.value:
            raise RuntimeError(f"cuBLASLt has no kernel for {self.problem}")
        return found[: count.value]

    def _choose(self, found: list[Algorithm], multiprocessors: int) -> Algorithm:
        """Kernels that do not split the depth all give the same bits, so the choice among those changes no result."""
        (rows, cols, depth), fast = self.problem[:3], self.problem.variant.fast_accumulation
        many_waves = rows * cols >= 4 * multiprocessors * 128 * 256
        if fast and depth <= _SHALLOW and many_waves and found[0].setting(_SPLITS) <= 1:
            by_tile = {each.setting(_TILE): each for each in reversed(found) if each.setting(_SPLITS) <= 1}
            return next((by_tile[tile] for tile in _SHALLOW_TILES if tile in by_tile), found[0])
        return found[0]

    def launch(
        self,
        stream: int,
        a: int,
        a_scale: int,
        b: int,
        b_scale: int,
        bias: int,
        out: int,
        workspace: int,
        _counter: int,
    ) -> None:
        one, zero, b_layout, a_layout, out_layout, algorithm = self._fixed
        status = self._matmul(
            self._handle, self._operation.pointing_at(a_scale, b_scale, bias), one, b, b_layout, a, a_layout, zero, out,
            out_layout, out, out_layout, algorithm, workspace if self.workspace_bytes else None, self.workspace_bytes,
            stream,
        )  # fmt: skip
        if status:
            _fail("Matmul", status)
