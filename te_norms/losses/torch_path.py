"""The loss in plain PyTorch, step for step as the kernels compute it."""

import torch
from torch import Tensor

from te_norms.losses.types import IGNORED, Group, Loss, RowStatistics
from te_norms.quantization.outputs import allocate, write_outputs
from te_norms.quantization.spec import TENSOR
from te_norms.runtime.shapes import as_matrix, ceil_div


def _capped(loss: Loss, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The logits under their cap, and its slope."""
    values = as_matrix(logits).float().contiguous()
    if loss.softcap is None:
        return values, values.new_ones(()).expand_as(values)
    unit = torch.tanh(values / loss.softcap)
    return unit * loss.softcap, 1 - unit * unit


def _softmax_factor(loss: Loss, peak: Tensor, log_sum: Tensor) -> Tensor | float:
    return 1 + 2 * loss.z_loss * (peak + log_sum) if loss.z_loss else 1.0


def _target_index(labels: Tensor) -> Tensor:
    return labels.clamp_min(0).long()[:, None]


def statistics(loss: Loss, logits: Tensor, labels: Tensor) -> RowStatistics:
    (values, slopes), smoothing = _capped(loss, logits), loss.label_smoothing
    peak = values.amax(1)
    log_sum = (values - peak[:, None]).exp_().sum(1).log()
    target, cap_slope = (each.gather(1, _target_index(labels))[:, 0] for each in (values, slopes))
    losses = surprise = log_sum - (target - peak)
    if smoothing:
        losses = (1 - smoothing) * losses + smoothing * (log_sum - (values.mean(1) - peak))
    if loss.z_loss:
        losses = losses + loss.z_loss * (peak + log_sum).square()
    wanted = 1 - smoothing + smoothing / values.shape[1]
    slope = ((-surprise).exp() * _softmax_factor(loss, peak, log_sum) - wanted) * cap_slope
    return RowStatistics(losses.masked_fill(labels == IGNORED, 0), peak, log_sum, slope)


def gradient(
    loss: Loss,
    logits: Tensor,
    labels: Tensor,
    weights: Tensor,
    peak: Tensor,
    log_sum: Tensor,
    target_slope: Tensor | None,
) -> Tensor:
    values, slopes = _capped(loss, logits)
    grad = (values - peak[:, None]).sub_(log_sum[:, None]).exp_()
    grad.mul_((weights * _softmax_factor(loss, peak, log_sum))[:, None])
    grad.sub_(weights[:, None] * (loss.label_smoothing / values.shape[1])).mul_(slopes)
    index = _target_index(labels)
    at_target = torch.zeros_like(weights) if target_slope is None else weights * target_slope
    return grad.scatter_(1, index, torch.where(labels[:, None] == IGNORED, grad.gather(1, index), at_target[:, None]))


def write_into_group(values: Tensor, group: Group, scale: Tensor | None) -> None:
    spec, whole, first = group.request.spec, group.out, group.first_row
    if spec is None:
        return
    part = allocate(group.request, values.shape, values.device)
    write_outputs(values, group.request, part, scale, None)
    rows = part.data_t.shape[1]
    whole.data_t[:, first : first + rows].copy_(part.data_t)
    if spec.block == TENSOR:
        whole.scale_inv.copy_(part.scale_inv)
    elif spec.swizzled:  # each 128 columns have a run of scales, with 4 for each row
        runs = len(part.data_t) // 128
        whole.scale_inv_t.view(runs, -1)[:, 4 * first : 4 * (first + rows)].copy_(part.scale_inv_t.view(runs, -1))
    else:
        start, count = first // spec.block[1], ceil_div(rows, spec.block[1])
        whole.scale_inv_t[:, start : start + count].copy_(part.scale_inv_t[:, :count])


def add_by_label(total: Tensor, labels: Tensor, factors: Tensor, x: Tensor) -> None:
    index = labels.clamp_min(0).long()
    terms = (x.float() * factors[:, None]).masked_fill_(labels[:, None] == IGNORED, 0)
    sums = torch.zeros(total.shape, dtype=torch.float32, device=total.device)
    # Each of the two is deterministic on its device alone.
    total += sums.index_put_((index,), terms, accumulate=True) if x.is_cuda else sums.index_add_(0, index, terms)
