"""Compiles the Hopper GEMM for one problem, and launches it from addresses."""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from te_norms.gemm import hopper_kernel
from te_norms.gemm.problem import Problem
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, ROW, TENSOR
from te_norms.runtime.device import ensure_context
from te_norms.runtime.launch import Record, launch_settings
from te_norms.runtime.shapes import ceil_div

ROWS, COLS, STEP, HALF = (getattr(hopper_kernel, name).value for name in ("ROWS", "COLS", "STEP", "HALF"))
SCALINGS = {(TENSOR, TENSOR): "tensor", (ROW, ROW): "row", (BLOCK_1D, BLOCK_2D): "block", (BLOCK_1D, BLOCK_1D): "block"}
_REGISTERS = 168  # for each of 384 threads; the kernel then moves most of the copying warps' to the others


class Mode(NamedTuple):
    scaling: str
    fast_accumulation: bool
    bias: bool
    counted: bool


class _Pointer:
    """As much of a tensor as Triton asks for."""

    def __init__(self, address: int, dtype: torch.dtype) -> None:
        self.address, self.dtype = address, dtype

    def data_ptr(self) -> int:
        return self.address


def tile_count(problem: Problem) -> int:
    return ceil_div(problem.rows, ROWS) * ceil_div(problem.cols, COLS)


def _matrix(address: int, dtype: torch.dtype, rows: int, cols: int, block: list[int]) -> TensorDescriptor:
    layout = NVMMASharedLayout(128, dtype.itemsize * 8, 2)
    return TensorDescriptor(_Pointer(address, dtype), [rows, cols], [cols, 1], block, layout)


def _strips(address: int, lines: int, depth: int, block: int) -> TensorDescriptor:
    size = lines * (depth // STEP)
    return TensorDescriptor(_Pointer(address, torch.float32), [size], [1], [block], NVMMASharedLayout(0, 32, 1))


def _descriptors(problem: Problem, a: int, a_scale: int, b: int, b_scale: int, out: int) -> list[Any]:
    rows, cols, depth, (a_dtype, b_dtype, out_dtype), (a_block, b_block), *_ = problem
    staged_bytes = 128 if a_block == BLOCK_1D else 256  # of each row, on its way out: all that the ring leaves
    return [
        _matrix(a, a_dtype, rows, depth, [ROWS, STEP]),
        _matrix(b, b_dtype, cols, depth, [COLS, STEP]),
        _matrix(out, out_dtype, rows, cols, [HALF, staged_bytes // out_dtype.itemsize]),
        _strips(a_scale, rows, depth, ROWS) if a_block == BLOCK_1D else None,
        _strips(b_scale, cols, depth, COLS) if b_block == BLOCK_1D else None,
    ]


def compile_for(problem: Problem, counted: bool) -> Any:
    mode = Mode(SCALINGS[problem.blocks], problem.fast_accumulation, problem.bias, counted)
    pointers = [_Pointer(0, dtype) for dtype in (torch.float32, torch.float32, problem.dtypes[2], torch.int32)]
    arguments = *_descriptors(problem, 0, 0, 0, 0, 0), *pointers, *problem[:3], Record(mode)
    return hopper_kernel.hopper_gemm_kernel.warmup(*arguments, grid=(1,), num_warps=4, maxnreg=_REGISTERS)


class Gemm:
    """With `counted`, programs take their next tile from a counter, so that none waits for one that started late."""

    def __init__(self, problem: Problem, multiprocessors: int, counted: bool) -> None:
        self.problem, self.counted = problem, counted
        self.compiled = compile_for(problem, counted)
        self._programs = min(multiprocessors, tile_count(problem))
        # Triton's wrapper around this would encode each descriptor again on every call.
        self._launch = inspect.getclosurevars(self.compiled.run.launch).nonlocals["launcher"]

    def scratch(self, device: torch.device) -> Tensor | None:
        return torch.zeros(1, dtype=torch.float32, device=device) if self.counted else None  # fp32 fills are merged

    def __call__(self, stream: int, *addresses: int | None) -> None:
        ensure_context()
        self._launch(self._programs, 1, 1, stream, *_arguments(self, *addresses))


@functools.lru_cache(maxsize=8192)  # the allocator hands out the same addresses step after step
def _arguments(
    gemm: Gemm, a: int, a_scale: int, b: int, b_scale: int, bias: int | None, out: int, counter: int | None
) -> tuple[Any, ...]:
    encoded: list[Any] = []
    layouts = iter(gemm.compiled.metadata.tensordesc_meta)
    for descriptor in _descriptors(gemm.problem, a, a_scale, b, b_scale, out):
        encoded += [None] if descriptor is None else make_tensordesc_arg(descriptor, next(layouts))
    return *launch_settings(gemm.compiled), *encoded, a_scale, b_scale, bias, counter, *gemm.problem[:3], None
