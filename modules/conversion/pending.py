"""Logits that are not computed yet. They note a scale or a softcap, and any other use computes them after all."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from te_norms.modules.conversion.fallback import is_ordinary
from te_norms.modules.conversion.leaves import ConvertedLinear
from te_norms.modules.head.function import linear_cross_entropy
from te_norms.runtime.notices import warn_of_slow_path


def _is_factor(value: Any) -> bool:
    return isinstance(value, (int, float)) and value > 0


def _computed(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_computed(item) for item in value])
    return value.computed() if isinstance(value, PendingLogits) else value


class PendingLogits:
    """`head(hidden) * scale`, or with a `cap`, `cap * tanh(head(hidden) * scale)`."""

    def __init__(
        self, head: Any, hidden: Tensor, scale: float = 1.0, cap: float | None = None, source: Any = None
    ) -> None:
        self.head, self.hidden, self.scale, self.cap = head, hidden, scale, cap
        self.source = source  # the pending logits that these come from, the function, and its other arguments
        self.tensor: Tensor | None = None

    def computed(self) -> Tensor:
        if self.tensor is None and self.source is None:
            warn_of_slow_path("the model uses its logits in a way that a fused head cannot, so its head is not fused")
            self.tensor = self.head(self.hidden)
        elif self.tensor is None:
            logits, function, args = self.source
            self.tensor = function(logits.computed(), *args)
        assert self.tensor is not None
        return self.tensor

    def is_computed(self) -> bool:
        return self.tensor is not None or (self.source is not None and self.source[0].is_computed())

    def _then(self, function: Callable[..., Any], args: tuple[Any, ...], scale: float, cap: float | None) -> Any:
        if self.is_computed():
            return function(self.computed(), *args)
        return PendingLogits(self.head, self.hidden, scale, cap, (self, function, args))

    def _scaled(self, function: Callable[..., Any], other: Any) -> Any:
        if not _is_factor(other):
            return function(self.computed(), _computed(other))
        factor = other if function is operator.mul else 1 / other
        if self.cap is None:
            return self._then(function, (other,), self.scale * factor, None)
        return self._then(function, (other,), self.scale, self.cap * factor)

    def __mul__(self, other: Any) -> Any:
        return self._scaled(operator.mul, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._scaled(operator.truediv, other)

    def tanh(self) -> Any:
        return self._then(torch.tanh, (), self.scale, 1.0) if self.cap is None else self.computed().tanh()

    def _float(self) -> Any:
        return self._then(Tensor.float, (), self.scale, self.cap)  # the loss is computed in fp32 anyway

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tanh and not kwargs:
            return args[0].tanh()
        return func(*_computed(args), **{name: _computed(value) for name, value in (kwargs or {}).items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "float":  # as a method, it would hide the type in this class
            return self._float
        return self.hidden.device if name == "device" else getattr(self.computed(), name)

    def fits(self, vocab_size: int) -> bool:
        return not self.is_computed() and is_ordinary(self.hidden) and self.head.weight.shape[0] == vocab_size

    def loss(self, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
        head, x, bias, recipe = self.head, self.hidden, self.head.bias, None
        scale = self.scale if self.cap is None else self.scale * self.cap
        if not math.isclose(scale, 1.0, rel_tol=1e-12):
            x, bias = x * scale, None if bias is None else bias * scale
        if isinstance(head, ConvertedLinear) and (settings := head._settings()).enabled:
            recipe = settings.recipe
        return linear_cross_entropy(
            x, head.weight, target, bias=bias, recipe=recipe, ignore_index=ignore_index, reduction=reduction,
            softcap=self.cap,
        )  # fmt: skip


def _on_computed(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.computed(), name)(*_computed(args))


for _name in "add radd sub rsub neg pow rtruediv matmul getitem setitem len iter lt le gt ge".split():
    setattr(PendingLogits, f"__{_name}__", _on_computed(f"__{_name}__"))


def _final(value: Any) -> Any:
    if not isinstance(value, PendingLogits):
        return value
    return value.computed() if value.is_computed() else None


def without_pending(output: Any) -> Any:
    """A model's output, with `None` for logits that were never computed."""
    if isinstance(output, tuple):
        return tuple([_final(value) for value in output])
    return type(output)(**{name: _final(value) for name, value in output.items()})
