"""Where a forward stands towards autograd, and what it ran with, for when a checkpoint runs it again."""

import dataclasses
from collections import deque
from typing import Any, Generic, TypeVar

import torch

from te_norms.runtime.internals import (
    NO_BACKWARD,
    backward_id,
    call_after_backward,
    current_node,
    forward_grad_enabled,
    next_node_number,
    number_of_node,
    saved_tensor_hooks,
)

_Value = TypeVar("_Value")
NO_CHECKPOINT = (None, True)


def in_backward() -> bool:
    return backward_id() != NO_BACKWARD


def may_see_backward() -> bool:
    """Whether gradients are on, or off only because a reentrant checkpoint is running its first forward."""
    return torch.is_grad_enabled() or not (forward_grad_enabled() or torch.is_inference_mode_enabled())


def checkpoint_region() -> tuple[Any, bool]:
    """Changes on entering a checkpoint: one kind sets saved-tensor hooks, and the other is an autograd Function."""
    return saved_tensor_hooks(True), forward_grad_enabled()


def _is_reentrant_checkpoint(node: Any) -> bool:
    """Whether `node` reruns a forward itself, rather than through the hooks that unpack its saved tensors."""
    hooks = checkpoint_region()[0]
    return not hooks or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint" or "Checkpoint" in node.name()


@dataclasses.dataclass
class _Span(Generic[_Value]):
    """A run of forwards with the same value, between two of autograd's sequence numbers."""

    value: _Value
    first: int
    last: int


class ForwardMemory(Generic[_Value]):
    """A value for each recent forward, found again from the autograd node that asks for the recompute."""

    def __init__(self) -> None:
        self._spans: deque[_Span[_Value]] = deque(maxlen=1024)
        self._recomputing: tuple[int, _Value] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ForwardMemory, ()

    def record(self, value: _Value) -> None:
        now, spans = next_node_number(), self._spans
        self._recomputing = None
        if spans and spans[-1].value == value:
            spans[-1].last = now
        else:
            spans.append(_Span(value, now, now))

    def recall(self, default: _Value) -> _Value:
        """The value of the forward that this backward is running again."""
        if self._recomputing is not None and self._recomputing[0] != backward_id():
            return self._recomputing[1]  # a checkpoint inside a recompute, whose nodes no record covers
        return self.recomputing_with(self._search() if self._spans else default)

    def recomputing_with(self, value: _Value) -> _Value:
        if self._recomputing is None:
            call_after_backward(self._finish)
        if self._recomputing is None or self._recomputing[0] == backward_id():
            self._recomputing = backward_id(), value
        return value

    def _finish(self) -> None:
        self._recomputing = None

    def _search(self) -> _Value:
        spans = self._spans
        node = current_node() if len(spans) > 1 else None
        if node is None:
            return spans[-1].value
        number = number_of_node(node)
        if len(spans) == spans.maxlen and number < spans[0].first:
            raise RuntimeError(f"cannot recompute a forward whose recipe has since changed {len(spans)} times or more")
        # A saved tensor's node is made after the forward that it reruns; a reentrant checkpoint's node, before.
        if _is_reentrant_checkpoint(node):
            return next((span for span in spans if span.last > number), spans[-1]).value
        return next((span for span in reversed(spans) if span.first <= number), spans[0]).value
