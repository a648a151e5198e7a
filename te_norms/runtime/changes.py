"""Tells whether weights may have changed, without reading them."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from te_norms.runtime.internals import version_of


class _Optimizers:
    def __init__(self) -> None:
        self.last_step: object = []
        register_optimizer_step_post_hook(self._note_step)

    def _note_step(self, *_: Any) -> None:
        self.last_step = []  # a count would make a compiled optimizer recompile on every step


_optimizers = functools.cache(_Optimizers)


def last_optimizer_step() -> object:
    """Another object after any optimizer's step. A fused optimizer changes weights without raising their version."""
    return _optimizers().last_step


class Snapshot:
    """Equals a later one unless a tensor has been replaced or visibly changed, or an optimizer has stepped."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._step = last_optimizer_step()
        # An address alone may have been freed and given to another tensor, so the storage must be the same one too.
        self._facts = [
            (weakref.ref(t.untyped_storage()), t.data_ptr(), t.shape, t.stride(), t.is_inference() or version_of(t))
            for t in tensors
        ]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._step is other._step and self._facts == other._facts
