"""FP8 GEMMs on Hopper, without `torch._scaled_mm`: our own kernel where it wins, and otherwise cuBLASLt's."""

import functools
from typing import Any

import torch
from torch import Tensor

from te_norms.gemm import cublas
from te_norms.gemm.problem import Problem
from te_norms.quantization.spec import TENSOR
from te_norms.runtime.device import Capabilities, capabilities
from te_norms.runtime.ops import lazy_module
from te_norms.runtime.recorder import call_with_addresses
from te_norms.runtime.shapes import round_up

_hopper, _launch = lazy_module("te_norms.gemm.hopper"), lazy_module("te_norms.runtime.launch")
_BRIEF = 2**36  # multiply-adds, about 0.1 ms: a GEMM this short is not much longer than its launch
_LEAST_USE = 0.85  # of the multiprocessors' time, by the one tile shape of our kernel


def suits_own_kernel(problem: Problem, device: Capabilities) -> bool:
    if not (device.kernels and _launch().DIRECT) or problem.blocks not in _hopper().SCALINGS:
        return False
    rows, cols, depth = problem[:3]
    covered = round_up(_hopper().tile_count(problem), device.multiprocessors) * _hopper().ROWS * _hopper().COLS
    if rows * cols < _LEAST_USE * covered or max(rows, cols) * depth >= 2**37:  # scales have 32-bit indices
        return False
    return rows * cols * depth <= _BRIEF or not (problem.blocks[0] == TENSOR or problem.fast_accumulation)


@functools.lru_cache(maxsize=4096)
def gemm_for(problem: Problem, device: torch.device, able: Capabilities) -> Any:
    if suits_own_kernel(problem, able):
        return _hopper().Gemm(problem, able.multiprocessors, problem.rows * problem.cols * problem.depth > _BRIEF)
    return cublas.Gemm(problem, device)


def matmul(problem: Problem, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None) -> Tensor:
    device = a.device
    if device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return matmul(problem, a, a_scale, b, b_scale, bias)
    gemm = gemm_for(problem, device, capabilities(device))
    out = torch.empty(problem.rows, problem.cols, dtype=problem.dtypes[2], device=device)
    call_with_addresses(gemm, device, a, a_scale, b, b_scale, bias, out, gemm.scratch(device))
    return out
