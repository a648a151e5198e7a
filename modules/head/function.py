"""`linear_cross_entropy`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_norms.gemm.flops import count_product
from te_norms.losses.dispatch import checked_labels, scaled_by
from te_norms.losses.functional import check_target, counted, row_weights
from te_norms.losses.types import IGNORED, checked_loss
from te_norms.modules.base import compute_dtype
from te_norms.modules.head.plan import Head
from te_norms.modules.head.sweep import Swept, sweep_head
from te_norms.quantization.recipes import Recipe, as_recipe
from te_norms.quantization.scheme import Scheme
from te_norms.runtime.checks import check_companion, check_input, check_same_device, check_saved
from te_norms.runtime.ops import graph_entry
from te_norms.runtime.shapes import as_matrix, with_own_memory
from te_norms.runtime.transforms import refuse_unusual_backward

_NO_GRADIENTS = (None, None, None)


def _swept(head: Head, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, weights: Tensor | None) -> Swept:
    for _ in range(1 + sum(dtype is not None for dtype in head.gradients[:2])):
        count_product(x.shape[0], *weight.shape)
    return sweep_head(head, x, weight, bias, labels, weights)


def _finished(head: Head, factor: Tensor, gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """What a backward returns. `gradients` stay as they are, for any later backward."""
    pairs = zip(head.gradients, gradients, strict=True)
    return *[None if dtype is None else scaled_by(dtype, gradient, factor) for dtype, gradient in pairs], None, None


class _Total(torch.autograd.Function):
    """The sum of the rows' losses. Forward computes its gradients while it has the logits, and backward scales them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, head: Head) -> Tensor:
        losses, *gradients = _swept(head, x, weight, bias, labels, (labels != IGNORED).float())
        ctx.save_for_backward(labels, *gradients)
        ctx.head = head
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        refuse_unusual_backward(dloss)
        labels, unit, *gradients = ctx.saved_tensors
        # A mean of no rows sends inf, and has zeros for gradients.
        factor = torch.where((labels != IGNORED).any(), unit * with_own_memory(dloss), 0.0)
        return _finished(ctx.head, factor, gradients)


class _EachRow(torch.autograd.Function):
    """Each row's loss. The rows' weights are known only in backward, which therefore computes the logits again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, head: Head) -> Tensor:
        ctx.save_for_backward(x, weight, bias, labels)
        ctx.head, ctx.shapes = head, (x.shape, weight.shape, weight.shape[:1])
        return _swept(head._replace(gradients=_NO_GRADIENTS), x, weight, bias, labels, None).losses

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        refuse_unusual_backward(dloss)
        x, weight, bias, labels = ctx.saved_tensors
        for name, tensor, shape in zip(("input", "weight", "bias"), (x, weight, bias), ctx.shapes, strict=True):
            check_saved(f"the {name}", tensor, shape, labels.device)
        _, unit, *gradients = _swept(ctx.head, x, weight, bias, labels, row_weights(labels, dloss))
        return _finished(ctx.head, unit, gradients)


@graph_entry
def _linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    dtype: torch.dtype,
    scheme: Scheme | None,
    ignore_index: int,
    reduction: str,
    terms: tuple[Any, ...],
) -> Tensor:
    training, tensors = torch.is_grad_enabled(), (x, weight, bias)
    gradients = tuple([t.dtype if training and t is not None and t.requires_grad else None for t in tensors])
    head = Head(checked_loss(*terms), dtype, None if scheme is None else tuple(scheme), gradients)
    labels = checked_labels(target, weight.shape[0], ignore_index)
    if reduction == "none":
        return _EachRow.apply(as_matrix(x), weight, bias, labels, head).view(target.shape)
    if any(gradients):
        total = _Total.apply(as_matrix(x), weight, bias, labels, head)
    else:
        total = _swept(head, as_matrix(x), weight, bias, labels, None).losses.sum()
    return total if reduction == "sum" else total / counted(labels)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    recipe: Recipe | str | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`cross_entropy(F.linear(x, weight, bias), target, ...)`, which holds the logits of only some tokens at a time.

    It runs in the dtype of `x` or of `torch.autocast`, and in FP8 only if it is given a `recipe`. It keeps no state:
    under delayed scaling its scales come from the tensors in hand.
    """
    check_input(x)
    check_input(weight, "weight")
    if weight.dim() != 2 or weight.shape[0] == 0 or weight.shape[1] != x.shape[-1]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, but an input of shape {tuple(x.shape)} needs "
            f"(classes, {x.shape[-1]}), with at least one class"
        )
    check_same_device("weight", weight, x)
    check_companion("bias", bias, weight.shape[:1], x)
    check_target(target, x, ignore_index, reduction)
    scheme, terms = None if recipe is None else as_recipe(recipe)._scheme, (label_smoothing, softcap, z_loss)
    return _linear_cross_entropy(x, weight, bias, target, compute_dtype(x), scheme, ignore_index, reduction, terms)
