"""The loss stage. It works on labels: a vector of int32, each of them a column of the logits or `IGNORED`."""

import torch
from torch import Tensor

from te_norms.losses import torch_path
from te_norms.losses.types import IGNORED, NO_GROUP, Group, Loss, RowStatistics
from te_norms.quantization.outputs import Outputs, Request, allocate, write_outputs
from te_norms.runtime.device import holds_data, runs_kernels
from te_norms.runtime.internals import assert_on_device
from te_norms.runtime.ops import lazy_module, op
from te_norms.runtime.steps import empty

_kernels = lazy_module("te_norms.losses.kernels")
_head_kernels = lazy_module("te_norms.losses.head_kernels")


@op
def checked_labels(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    """A target out of range is an error. A GPU raises it later, and until then its row is ignored."""
    if not holds_data(target):
        return target.new_empty(target.numel(), dtype=torch.int32)
    flat = target.reshape(-1).long()
    counts, in_range = flat != ignore_index, flat == flat.clamp(0, classes - 1)
    wrong = counts & ~in_range
    if target.is_cuda:
        assert_on_device(~wrong.any(), "te_norms: a target is out of bounds, and is not ignore_index")
    elif wrong.any():
        raise IndexError(
            f"target {flat[wrong][0]} is out of bounds for {classes} classes, and ignore_index is {ignore_index}"
        )
    return torch.where(counts & in_range, flat, IGNORED).int()


@op
def logit_statistics(loss: Loss, logits: Tensor, labels: Tensor) -> RowStatistics:
    if holds_data(logits) and not runs_kernels(logits):
        return torch_path.statistics(loss, logits, labels)
    out = RowStatistics(*(empty(labels.shape, torch.float32, logits.device) for _ in RowStatistics._fields))
    if holds_data(logits):
        _kernels().statistics(loss, logits, labels, out)
    return out


def write_logit_gradient(
    loss: Loss,
    request: Request,
    logits: Tensor,
    vectors: tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None],
    out: Outputs,
    group: Group = NO_GROUP,
    scale: Tensor | None = None,
) -> None:
    """Fills `out`, which may be the logits themselves, and these rows of `group`.

    `vectors` are those of `logit_gradient`. Without the last, each target's term is left out as a zero.
    A scale that spans more than a tile must be given.
    """
    if runs_kernels(logits):
        _kernels().gradient(loss, request, logits, vectors, out, group, scale)
    elif holds_data(logits):
        values = torch_path.gradient(loss, logits, *vectors)
        write_outputs(values, request, out, scale, None)
        torch_path.write_into_group(values, group, scale)


@op
def logit_gradient(
    loss: Loss, logits: Tensor, labels: Tensor, weights: Tensor, peak: Tensor, log_sum: Tensor, target_slope: Tensor
) -> Tensor:
    """`weights` are the gradients of the rows' losses, with 0 for an ignored row."""
    request = Request(logits.dtype, dense=True)
    out = allocate(request, logits.shape, logits.device)
    write_logit_gradient(loss, request, logits, (labels, weights, peak, log_sum, target_slope), out)
    return out.dense


def add_by_label(total: Tensor, labels: Tensor, factors: Tensor, x: Tensor) -> None:
    """Adds `factors[i] * x[i]` to row `labels[i]` of the packed `total`: in fp32, in a fixed order, rounding once."""
    (_head_kernels() if runs_kernels(x) else torch_path).add_by_label(total, labels, factors, x)


@op
def scaled_by(dtype: torch.dtype, x: Tensor, factor: Tensor) -> Tensor:
    """`x` times an fp32 scalar, rounded once. torch would round the scalar, or hold the product in fp32."""
    request = Request(dtype, dense=True)
    out = allocate(request, x.shape, x.device)
    if runs_kernels(x):
        _head_kernels().scale(request, x, factor, out)
    elif holds_data(x):
        write_outputs(x.float() * factor, request, out, None, None)
    return out.dense
