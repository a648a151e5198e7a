"""The loss of a transformers causal language model, and its head fused with that loss.

The model's own forward still runs, and so adds its auxiliary losses. For a fused head, it gets `PendingLogits`.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from te_norms.losses.functional import cross_entropy
from te_norms.modules.conversion.bound import REPLICATE, BoundForward
from te_norms.modules.conversion.fallback import falls_back_for_transform, is_ordinary, is_ordinary_weight
from te_norms.modules.conversion.leaves import ConvertedLinear
from te_norms.modules.conversion.ownership import WRAPPED_FORWARDS, drop_leftover_forward, forward_owner, runs_plainly
from te_norms.modules.conversion.pending import PendingLogits, without_pending
from te_norms.modules.conversion.swap import original_class, unsharded_class
from te_norms.runtime.notices import warn_of_slow_path

_LOSS = "_loss_function"  # what the setter of transformers' `loss_function` sets
_STOCK_ARGUMENTS = ["logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels", "kwargs"]


def _losses() -> Any:
    return sys.modules["transformers.loss.loss_utils"]


class CausalLoss:
    """Set as a model's `loss_function`, in place of transformers' `ForCausalLMLoss`."""

    def __init__(self, stock: Callable[..., Tensor], head: str | None, labels_position: int) -> None:
        self.stock, self.head, self.labels_position = stock, head, labels_position  # `head` names the fused child

    def __call__(
        self,
        logits: Any,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if isinstance(logits, PendingLogits) and not logits.fits(vocab_size):
            logits = logits.computed()
        pending = isinstance(logits, PendingLogits)
        x = logits.hidden if pending else logits
        if not pending and (falls_back_for_transform(x) or not is_ordinary(x) or x.shape[-1] != vocab_size):
            return self.stock(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
        if shift_labels is None:
            shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
        if shift_labels.numel() != x.shape[:-1].numel():
            raise ValueError(f"there are {shift_labels.numel()} labels for {x.shape[:-1].numel()} rows of logits")
        target = shift_labels.reshape(x.shape[:-1]).to(x.device)
        reduction = "mean" if num_items_in_batch is None else "sum"
        if pending:
            loss = logits.loss(target, ignore_index, reduction)
        else:
            loss = cross_entropy(logits, target, ignore_index=ignore_index, reduction=reduction)
        if num_items_in_batch is None:
            return loss
        return loss / (
            num_items_in_batch.to(loss.device) if torch.is_tensor(num_items_in_batch) else num_items_in_batch
        )


class _DeferringHead(nn.Module):
    """Takes the head's place for one forward."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self._modules["head"] = head

    def __getattr__(self, name: str) -> Any:
        head = self._modules["head"]
        return head if name == "head" else getattr(head, name)

    def forward(self, hidden: Tensor) -> Any:
        return PendingLogits(self.head, hidden)


def _is_plain_linear(head: Any) -> bool:
    return type(head) is nn.Linear or (isinstance(head, ConvertedLinear) and original_class(head) is nn.Linear)


def _forward(model: Any, *args: Any, **kwargs: Any) -> Any:
    stock, loss = type(model).forward, getattr(model, _LOSS, None)
    if not isinstance(loss, CausalLoss):
        if loss is not None:
            warn_of_slow_path("the model's loss_function was replaced, so its head is not fused")
        return stock(model, *args, **kwargs)
    labels = args[loss.labels_position] if len(args) > loss.labels_position else kwargs.get("labels")
    if loss.head is None or labels is None or not model.training or falls_back_for_transform(labels):
        return stock(model, *args, **kwargs)
    head = model._modules[loss.head]
    if not (_is_plain_linear(head) and runs_plainly(head) and is_ordinary_weight(head.weight)):
        warn_of_slow_path("the output head is wrapped, hooked or sharded on its own, so it is not fused with the loss")
        return stock(model, *args, **kwargs)
    model._modules[loss.head] = _DeferringHead(head)
    try:
        return without_pending(stock(model, *args, **kwargs))
    finally:
        model._modules[loss.head] = head


@functools.cache
def _unbound_forward(cls: Any) -> Callable[..., Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _forward(self, *args, **kwargs)

    forward.__signature__ = inspect.signature(cls.forward)  # type: ignore[attr-defined]
    return forward


def _unbound_forward_of(model: nn.Module) -> Callable[..., Any]:
    cls: Any = unsharded_class(model)
    return _unbound_forward(cls)


class ModelForward(BoundForward):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _forward(self.layer, *args, **kwargs)

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate wraps this, and binds it to the model again when it unwraps."""
        return _unbound_forward_of(self.layer)


def _is_model_forward(model: nn.Module, forward: Any) -> bool:
    return getattr(forward, "__func__", None) is _unbound_forward_of(model)


def _has_model_forward(model: nn.Module) -> bool:
    return any(_is_model_forward(model, vars(model).get(name)) for name in ("forward", *WRAPPED_FORWARDS))


def has_causal_loss(model: nn.Module) -> bool:
    return isinstance(vars(model).get(_LOSS), CausalLoss)


def is_language_model(module: Any) -> bool:
    """Whether it is a model of transformers with an output head of its own, and a forward that takes labels."""
    if not isinstance(getattr(type(module), "loss_function", None), property):
        return False
    takes_labels = "labels" in inspect.signature(type(module).forward).parameters
    return takes_labels and isinstance(module.get_output_embeddings(), nn.Module)


def loss_obstacle(model: Any) -> str | None:
    """Why the model's loss cannot be replaced."""
    if "loss_function" not in inspect.unwrap(type(model).forward).__code__.co_names:
        return "its forward computes the loss by itself"
    stock = _losses().ForCausalLMLoss
    # The getter would log a warning for a model with no `loss_type`.
    loss = vars(model).get(_LOSS) or _losses().LOSS_MAPPING.get(getattr(model, "loss_type", None), stock)
    known = list(inspect.signature(stock).parameters) == _STOCK_ARGUMENTS and stock.__module__ == _losses().__name__
    return None if known and (loss is stock or has_causal_loss(model)) else "it has another loss function"


def head_name(model: Any) -> str | None:
    head = model.get_output_embeddings()
    return next((name for name, child in model.named_children() if child is head), None)


def head_obstacle(model: Any) -> str | None:
    """Why the model's head cannot be fused with its loss."""
    if not _has_model_forward(model) and (owner := forward_owner(model)):
        return f"{owner} owns the model's forward"
    head = model.get_output_embeddings()
    if head_name(model) is None or not _is_plain_linear(head) or forward_owner(head):
        return "its head is wrapped, or is no plain linear layer"
    return None


def set_loss(model: Any, fuse_head: bool) -> None:
    position = list(inspect.signature(type(model).forward).parameters).index("labels") - 1
    vars(model)[_LOSS] = CausalLoss(_losses().ForCausalLMLoss, head_name(model) if fuse_head else None, position)
    if not fuse_head:
        _drop_model_forward(model)
    elif not _has_model_forward(model):
        drop_leftover_forward(model)
        model.forward = ModelForward(model)


def _drop_model_forward(model: Any) -> None:
    """Inside a wrapper it stays, and runs the model's own forward."""
    if _is_model_forward(model, vars(model).get("forward")):
        del model.forward
        vars(model).pop(REPLICATE, None)


def restore_loss(model: nn.Module) -> None:
    if has_causal_loss(model):
        del vars(model)[_LOSS]
    if "forward" in vars(model) and is_language_model(model):
        _drop_model_forward(model)
