"""Grouped products in high precision: torch's grouped GEMM where it keeps the counts on the device, else a loop."""

import torch
import torch.nn.functional as F
from torch import Tensor

from te_norms.gemm.grouped import warn_of_loop
from te_norms.quantization.groups import Groups, spans
from te_norms.runtime.device import capabilities, holds_data
from te_norms.runtime.internals import autocast_disabled
from te_norms.runtime.ops import op
from te_norms.runtime.shapes import aligned, as_matrix
from te_norms.runtime.steps import from_torch

_MOST_GROUPS = 1023  # of torch's kernel


def _suits_torch(groups: Groups, out_dtype: torch.dtype, *operands: Tensor) -> bool:
    device = operands[0].device
    if device.type != "cuda" or capabilities(device).target not in ("sm_90", "sm_100"):
        warn_of_loop(device, "torch has no grouped GEMM for this GPU")
    elif (
        out_dtype != torch.bfloat16
        or len(groups.bounds) > _MOST_GROUPS
        or any(size % 8 for each in operands for size in each.shape[1:])
    ):
        warn_of_loop(device, f"torch's grouped GEMM takes only bf16, sizes that 8 divides, and {_MOST_GROUPS} groups")
    else:
        return True
    return False


def _ends(groups: Groups) -> Tensor:
    return groups.bounds[:, 0] + groups.bounds[:, 1]


def _with_bias_as_input(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """torch's kernel takes no bias, and adding one afterwards would round twice. Eight inputs keep rows aligned."""
    extra = F.pad(bias[:, :, None], (0, 7))
    return F.pad(x, (0, 8), value=1.0).contiguous(), torch.cat((weight.mT, extra), 2).contiguous().mT


def _by_rows(transposes: bool, groups: Groups, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    x, weight = as_matrix(x), aligned(weight).view(len(groups.bounds), -1, weight.shape[-1])
    weight, bias = weight.mT if transposes else weight, None if bias is None else bias.to(x.dtype)
    with autocast_disabled():
        if len(x) and _suits_torch(groups, x.dtype, x, weight):
            x, weight = (aligned(x), weight) if bias is None else _with_bias_as_input(x, weight, bias)
            return F.grouped_mm(x, weight, offs=_ends(groups))
        out = x.new_zeros(len(x), weight.shape[2])
        for group, rows, _ in spans(groups) if len(x) else ():
            out[rows] = F.linear(x[rows], weight[group].T, None if bias is None else bias[group])
        return out


def _by_depth(dtype: torch.dtype, groups: Groups, a: Tensor, b: Tensor) -> Tensor:
    a, b = as_matrix(a), as_matrix(b)
    with autocast_disabled():
        if len(a) and _suits_torch(groups, a.dtype, a, b):
            return F.grouped_mm(aligned(a).T, aligned(b), offs=_ends(groups)).to(dtype)
        out = a.new_zeros(len(groups.bounds), a.shape[1], b.shape[1], dtype=dtype)
        for group, rows, _ in spans(groups) if len(a) else ():
            out[group] = a[rows].T @ b[rows]
        return out


@op
def matmul_by_rows(
    transposes: bool, groups: Groups, x: Tensor, weight: Tensor, bias: Tensor | None, rows: int, cols: int
) -> Tensor:
    """Each group's rows of `x` times its matrix of `weight`, or that one's transpose, plus its bias."""
    if not holds_data(x):
        return x.new_empty((rows, cols))
    return from_torch((rows, cols), x.dtype, _by_rows, transposes, groups, x, weight, bias)


@op
def matmul_by_depth(dtype: torch.dtype, groups: Groups, a: Tensor, b: Tensor) -> Tensor:
    """For each group, `a.T @ b` over its rows."""
    shape = groups.bounds.shape[0], a.shape[-1], b.shape[-1]
    return (
        from_torch(shape, dtype, _by_depth, dtype, groups, a, b) if holds_data(a) else a.new_empty(shape, dtype=dtype)
    )
