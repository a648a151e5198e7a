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
# In multiply-adds: about 0.1 ms and 7 us. A call to cuBLASLt costs several times the host time of one to our kernel.
_BRIEF, _TINY = 2**36, 2**32


def suits_own_kernel(problem: Problem, device: Capabilities) -> bool:
    if not (device.kernels and _launch().DIRECT) or problem.blocks not in _hopper().SCALINGS:
        return False
    rows, cols, depth = problem[:3]
    work = rows * cols * depth
    # It has one tile shape, which must keep most multiprocessors busy.
    covered = round_up(_hopper().tile_count(problem), device.multiprocessors) * _hopper().ROWS * _hopper().COLS
    if rows * cols < covered * (0.5 if work <= _TINY else 0.85):
        return False
    if max(rows, cols) * depth >= 2**37:  # scales have 32-bit indices
        return False
    return work <= _BRIEF or not (problem.blocks[0] == TENSOR or problem.fast_accumulation)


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
