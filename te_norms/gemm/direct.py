"""FP8 GEMMs on Hopper, without `torch._scaled_mm`: our own kernel where it wins, and otherwise cuBLASLt's."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_norms.gemm import cublas, hopper
from te_norms.gemm.problem import Problem, Variant
from te_norms.quantization.peaks import UNKNOWN_BITS, peaks_shape
from te_norms.runtime.device import capabilities, made_current
from te_norms.runtime.driver import Function, fill_halves
from te_norms.runtime.replay import is_rehearsal
from te_norms.runtime.shapes import round_up
from te_norms.runtime.sizes import derived
from te_norms.runtime.steps import call_on_stream, scratch

# In multiply-adds: about 0.1 ms and 7 us. A call to cuBLASLt costs several times the host time of one to our kernel.
_BRIEF, _TINY = 2**36, 2**32
PEAKS_DEPTH = 4096  # about here, a forward loses as much by leaving cuBLASLt as it gains from the peaks
_QUICK_DEPTH = 4096  # one tile this deep takes about the host time that a call to cuBLASLt adds


def suits_own_kernel(problem: Problem, multiprocessors: int) -> bool:
    rows, cols, depth, variant = problem[:4]
    work = rows * cols * depth
    if work <= _TINY and depth <= _QUICK_DEPTH and cols >= hopper.COLS:
        return True
    # It has one tile shape, which must keep most multiprocessors busy.
    covered = round_up(hopper.tile_count(problem), multiprocessors) * hopper.ROWS * hopper.COLS
    if rows * cols < covered * (0.5 if work <= _TINY else 0.6 if variant.peaks else 0.85):
        return False
    if max(rows, cols) * depth >= 2**37:  # scales have 32-bit indices
        return False
    return work <= _BRIEF or variant.peaks or variant.ending is not None or not variant.fast_accumulation


class _WithUnknownPeaks:
    """cuBLASLt, where peaks were asked for. It finds none, so they all say nothing."""

    counter_bytes = 0

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self._gemm, self._peaks = cublas.Gemm(problem, device), math.prod(peaks_shape(problem.rows, problem.cols))
        self.workspace_bytes = self._gemm.workspace_bytes

    def launch(self, stream: int, *addresses: int) -> None:
        self._gemm.launch(stream, *addresses[:8])
        fill_halves(stream, addresses[-1], UNKNOWN_BITS, self._peaks)


@functools.lru_cache(maxsize=8192)
def gemm_for(problem: Problem, kernel: Function | None, device: torch.device) -> Any:
    multiprocessors = capabilities(device).multiprocessors
    is_ours_alone = problem.variant.low_rank or problem.variant.ending is not None
    with made_current(device):
        if kernel is not None and (is_ours_alone or suits_own_kernel(problem, multiprocessors)):
            return hopper.Gemm(problem, kernel, multiprocessors, problem.rows * problem.cols * problem.depth > _BRIEF)
        return (_WithUnknownPeaks if problem.variant.peaks else cublas.Gemm)(problem, device)


def has_kernel_for(variant: Variant, device: torch.device) -> bool:
    return hopper.kernel_for(variant, device) is not None or is_rehearsal()  # a recording goes on while it compiles


def matmul(
    problem: Problem,
    out: Tensor,
    operands: Sequence[Tensor | None],
    factors: Sequence[Tensor] = (),
    peaks: Tensor | None = None,
) -> None:
    """`operands` are `a`, its scales, `b`, its scales and the bias. Only our kernel takes low-rank `factors`.

    That kernel is compiled even if these sizes do not take it, since the next token count may.
    """
    kernel = hopper.kernel_for(problem.variant, out.device) if factors or 2 * problem.cols >= hopper.COLS else None
    extras = (*(factors or (None, None)), peaks) if factors or peaks is not None else ()
    launch(problem, kernel, operands, out, extras)


def launch(
    problem: Problem, kernel: Function | None, operands: Sequence[Any], out: Tensor | None, extras: Sequence[Any]
) -> None:
    """`extras` are the tensors from `left` on in `hopper.Gemm.launch`."""
    device = operands[0].device
    gemm = derived(gemm_for, problem, kernel, device)
    workspace = scratch(derived(getattr, gemm, "workspace_bytes"), device)
    counter = scratch(derived(getattr, gemm, "counter_bytes"), device, zeroed=True)
    tensors = *operands, out, workspace, counter, *(extras and (None, *extras))
    call_on_stream(
        derived(getattr, gemm, "launch"), device, *[0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    )
