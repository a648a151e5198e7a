"""`cross_entropy`, and the handling of targets and reductions that every loss shares."""

from typing import Any

import torch
from torch import Tensor

from te_norms.losses.dispatch import checked_labels, logit_gradient, logit_statistics
from te_norms.losses.types import IGNORED, Loss, checked_loss
from te_norms.runtime.checks import check_choice, check_input, check_same_device, check_saved
from te_norms.runtime.dtensor import is_dtensor
from te_norms.runtime.ops import graph_entry
from te_norms.runtime.shapes import with_own_memory
from te_norms.runtime.transforms import refuse_unusual_backward

REDUCTIONS = ("mean", "sum", "none")


def check_target(target: Tensor, x: Tensor, ignore_index: int, reduction: str) -> None:
    """`x` has one row for each target."""
    check_choice("reduction", reduction, REDUCTIONS)
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index must be an integer, got {ignore_index!r}")
    if not isinstance(target, Tensor) or is_dtensor(target):
        raise TypeError(f"target must be a plain tensor, got {type(target).__name__}")
    if target.dtype not in (torch.int64, torch.int32, torch.uint8):
        raise TypeError(f"target must hold class indices as int64, int32 or uint8, got {target.dtype}")
    if target.shape != x.shape[:-1]:
        raise ValueError(
            f"target has shape {tuple(target.shape)}, but an input of shape {tuple(x.shape)} needs "
            f"{tuple(x.shape[:-1])}: one target for each row along the last dimension"
        )
    check_same_device("target", target, x)


def counted(labels: Tensor) -> Tensor:
    return (labels != IGNORED).sum()


def row_weights(labels: Tensor, dloss: Tensor) -> Tensor:
    """The gradients of the rows' losses. An ignored row's may be anything: a mean of no rows gives it inf."""
    return torch.where(labels == IGNORED, 0.0, with_own_memory(dloss).reshape(-1))


class _CrossEntropy(torch.autograd.Function):
    """Returns each row's loss."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, loss: Loss) -> Tensor:
        losses, *statistics = logit_statistics(loss, logits, labels)
        ctx.save_for_backward(logits, labels, *statistics)
        ctx.loss, ctx.shape = loss, logits.shape
        return losses

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        refuse_unusual_backward(dloss)
        logits, labels, *statistics = ctx.saved_tensors
        check_saved("the tensor of logits", logits, ctx.shape, labels.device)
        return logit_gradient(ctx.loss, logits, labels, row_weights(labels, dloss), *statistics), None, None


@graph_entry
def _cross_entropy(logits: Tensor, target: Tensor, ignore_index: int, reduction: str, terms: tuple[Any, ...]) -> Tensor:
    loss = checked_loss(*terms)
    labels = checked_labels(target, logits.shape[-1], ignore_index)
    losses = _CrossEntropy.apply(logits, labels, loss)
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / counted(labels)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """The fp32 cross-entropy of `logits`, whose classes lie along the last dimension, with no fp32 copy of them.

    `softcap` first replaces each logit by `softcap * tanh(logit / softcap)`. `z_loss` adds that multiple of each row's
    squared logsumexp. The other arguments are those of `torch.nn.functional.cross_entropy`.
    """
    check_input(logits, "logits")
    check_target(target, logits, ignore_index, reduction)
    return _cross_entropy(logits, target, ignore_index, reduction, (label_smoothing, softcap, z_loss))
