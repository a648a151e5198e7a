"""The ops that need no kernel of their own."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from te_norms.modules import parameters
from te_norms.modules.base import compute_dtype
from te_norms.modules.parameters import Device
from te_norms.modules.state_dict import drop_empty_extra_state
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import check_companion, check_float_tensor, check_input, check_size, refuse_unless_default


def dense(value: Tensor | QuantizedTensor) -> Tensor:
    if not isinstance(value, QuantizedTensor):
        return value
    return value.dequantize() if value.high_precision is None else value.high_precision


class Op(nn.Module):
    """An op with no scaling state."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        drop_empty_extra_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Identity(Op):
    """Passes its input on. Its neighbours fuse across it."""

    def forward(self, input: Any) -> Any:
        return input


class Reshape(Op):
    """`torch.reshape` to a `shape` in which one size may be -1."""

    def __init__(self, shape: Iterable[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)
        if self.shape.count(-1) > 1 or not all(isinstance(n, numbers.Integral) and int(n) >= -1 for n in self.shape):
            raise ValueError(f"shape must hold sizes, of which one may be -1, got {self.shape}")

    def forward(self, input: Tensor | QuantizedTensor) -> Tensor:
        return dense(input).reshape(self.shape)

    def extra_repr(self) -> str:
        return str(self.shape)


class ConstantScale(Op):
    """Multiplies by a number."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        if not isinstance(scale, numbers.Real) or not math.isfinite(scale):
            raise ValueError(f"scale must be a finite number, got {scale!r}")
        self.scale: float = scale

    def forward(self, input: Tensor | QuantizedTensor) -> Tensor:
        x = dense(input)
        check_float_tensor("input", x)
        return x * self.scale

    def extra_repr(self) -> str:
        return str(self.scale)


class Dropout(Op):
    """In training, zeroes each element with probability `p`, and divides the others by `1 - p`."""

    def __init__(self, p: float) -> None:
        super().__init__()
        if not isinstance(p, numbers.Real) or not 0 <= p <= 1:
            raise ValueError(f"p must be a number between 0 and 1, got {p!r}")
        self.dropout_probability: float = p

    def forward(self, input: Tensor | QuantizedTensor) -> Tensor:
        x = dense(input)
        check_float_tensor("input", x)
        return nn.functional.dropout(x.to(compute_dtype(x)), self.dropout_probability) if self.training else x

    def extra_repr(self) -> str:
        return f"p={self.dropout_probability}"


class MakeExtraOutput(Op):
    """Passes its input on, and also returns it from the `Sequential`.

    `in_place=True` allows backward to overwrite the extra output's gradient. It never needs to.
    """

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()
        self.in_place = in_place

    def forward(self, input: Any) -> tuple[Any, Any]:
        return input, input


class AddExtraInput(Op):
    """Adds the `Sequential`'s next extra input. `in_place=True` also stores the sum in it, and is not fused."""

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()
        self.in_place = in_place

    def forward(self, input: Tensor | QuantizedTensor, extra: Tensor) -> Tensor:
        x = dense(input)
        check_input(x)
        check_float_tensor("the extra input", extra)
        check_companion("the extra input", extra, x.shape, x)
        total = x + extra if x.dtype == extra.dtype else x.float() + extra
        if self.in_place:
            extra.detach().copy_(total.detach())
        return total


class Bias(Op):
    """Adds a learned vector that starts at zero."""

    bias: Tensor

    def __init__(
        self, size: int, *, device: Device = None, dtype: torch.dtype | None = None, **unsupported: object
    ) -> None:
        super().__init__()
        refuse_unless_default("Bias", unsupported, {"tensor_parallel": False, "tensor_parallel_group": None})
        check_size("size", size)
        parameters.add_parameter(self, "bias", (size,), parameters.factory(device, dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor | QuantizedTensor) -> Tensor:
        x = dense(input)
        check_input(x)
        check_companion("bias", self.bias, x.shape[-1:], x)
        return (x + self.bias).to(x.dtype)

    def extra_repr(self) -> str:
        return str(self.bias.shape[0])
