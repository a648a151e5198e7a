"""Keeps `nn.TransformerEncoder` off its inference fast path, which would go around the converted layers."""

from typing import Any

from torch import nn

from te_norms.modules.conversion.swap import Swapped, swap


class OffFastPath(Swapped):
    _switch: tuple[str, Any]  # the attribute that allows the fast path, and its value before

    def _adopt(self, *details: Any) -> None:
        name = "use_nested_tensor" if isinstance(self, nn.TransformerEncoder) else "activation_relu_or_gelu"
        self._switch = name, getattr(self, name, False)
        setattr(self, name, False)

    def _release(self) -> None:
        setattr(self, *self._switch)


def leave_fast_paths(model: nn.Module) -> None:
    for module in model.modules():
        encoder = isinstance(module, (nn.TransformerEncoder, nn.TransformerEncoderLayer))
        if encoder and not isinstance(module, Swapped) and any(isinstance(m, Swapped) for m in module.modules()):
            swap(module, OffFastPath)
