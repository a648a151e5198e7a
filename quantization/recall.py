"""Where a forward stands towards autograd, and what it ran with, for when a checkpoint runs it again."""

import dataclasses
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from types import FunctionType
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
from te_norms.runtime.stack import enclosing_nodes, is_running

_Value = TypeVar("_Value")
NO_CHECKPOINT = (None, True)


class _Thread(threading.local):
    """Numbers each thread once and for all, whereas `threading.get_ident` passes on those of threads that ended."""

    _numbers = itertools.count()

    def __init__(self) -> None:
        self.number = next(self._numbers)


_THREAD = _Thread()


def in_backward() -> bool:
    return backward_id() != NO_BACKWARD


def in_function_forward() -> bool:
    """Whether an autograd Function that may get a backward, such as a reentrant checkpoint, is running its forward."""
    if forward_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    nodes = list(enclosing_nodes())
    return not nodes or any(node.next_functions for node in nodes)  # under `no_grad` a node has no edges


def may_see_backward() -> bool:
    """Whether gradients are on, or off only because a reentrant checkpoint is running its first forward."""
    return torch.is_grad_enabled() or in_function_forward()


def checkpoint_region() -> tuple[Any, bool]:
    """Changes on entering a checkpoint: one kind sets saved-tensor hooks, and the other is an autograd Function."""
    return saved_tensor_hooks(True), forward_grad_enabled()


def checkpoint_hook() -> FunctionType | None:
    """What unpacks saved tensors, if this is the forward or the recompute of a checkpoint that is not reentrant."""
    hooks = saved_tensor_hooks(True)
    return hooks[1] if hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint" else None


def _is_reentrant_checkpoint(node: Any) -> bool:
    """Whether `node` reruns a forward itself, rather than through the hooks that unpack its saved tensors."""
    return checkpoint_hook() is None or "Checkpoint" in node.name()


@dataclasses.dataclass
class _Span(Generic[_Value]):
    """A run of forwards with the same value, between two of autograd's sequence numbers. Each thread counts its own."""

    value: _Value
    thread: int
    first: int
    last: int


@dataclasses.dataclass
class _Recompute(Generic[_Value]):
    """Only its backward pass holds it, as a final callback. So it goes with that pass, even if that raises."""

    value: _Value
    backward: int
    finished: bool = False

    def __call__(self) -> None:
        self.finished = True


def _no_recompute() -> None:
    return None


class ForwardMemory(Generic[_Value]):
    """A value for each recent forward, found again from the autograd node that asks for the recompute."""

    def __init__(self) -> None:
        self._spans: deque[_Span[_Value]] = deque(maxlen=1024)
        self._recomputes: dict[int, Callable[[], _Recompute[_Value] | None]] = {}  # weak references, by thread
        # The thread of each checkpoint that is still alive, by its hook or its node.
        self._threads: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ForwardMemory, ()

    def record(self, value: _Value) -> None:
        now, spans, thread = next_node_number(), self._spans, _THREAD.number
        last = spans[-1] if spans else None
        if last is not None and last.value == value and last.thread == thread and not now < last.last:
            last.last = now
        else:
            spans.append(_Span(value, thread, now, now))
        if not forward_grad_enabled():
            self._threads.update(dict.fromkeys(enclosing_nodes(), thread))
        if hook := checkpoint_hook():
            self._threads[hook] = thread

    def _open_recompute(self) -> _Recompute[_Value] | None:
        recompute = self._recomputes.get(threading.get_ident(), _no_recompute)()
        return None if recompute is None or recompute.finished else recompute

    def recall(self, default: _Value) -> _Value:
        """The value of the forward that this backward is running again."""
        outer = self._open_recompute()
        if outer is not None and outer.backward != backward_id():
            return outer.value  # a checkpoint inside a recompute, whose nodes no record covers
        return self.recomputing_with(self._search() if self._spans else default)

    def recomputing_with(self, value: _Value) -> _Value:
        recompute = self._open_recompute()
        if recompute is None:
            recompute = _Recompute(value, backward_id())
            call_after_backward(recompute)
            self._recomputes[threading.get_ident()] = weakref.ref(recompute)
        elif recompute.backward == backward_id():
            recompute.value = value
        return value

    def _thread_of_forward(self) -> int:
        node = current_node()
        for checkpoint, thread in dict(self._threads).items():
            if checkpoint is node or (isinstance(checkpoint, FunctionType) and is_running(checkpoint)):
                return thread
        return _THREAD.number  # a backward on the CPU runs in its caller's, which mostly ran the forward too

    def _search(self) -> _Value:
        spans = every = list(self._spans)
        if any(span.thread != every[0].thread for span in every):
            thread = self._thread_of_forward()
            spans = [span for span in every if span.thread == thread] or every
        node = current_node() if any(span.value != spans[-1].value for span in spans) else None
        if node is None:
            return spans[-1].value
        number = number_of_node(node)
        if len(every) == self._spans.maxlen and number < min(span.first for span in spans):
            raise RuntimeError(f"cannot recompute a forward whose recipe has since changed {len(every)} times or more")
        # A saved tensor's node is made after the forward that it reruns; a reentrant checkpoint's node, before.
        if _is_reentrant_checkpoint(node):
            later = [span for span in spans if span.last > number]
            return min(later, key=lambda span: span.first - number, default=spans[-1]).value
        earlier = [span for span in reversed(spans) if span.first <= number]
        return min(earlier, key=lambda span: max(number - span.last, 0), default=spans[0]).value
