"""Argument checks. They run before any launch, and each error names both sides."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from te_norms.runtime.dtensor import is_dtensor
from te_norms.runtime.internals import assert_on_device

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Row and column indices are 32-bit, with room for padding; offsets are 64-bit.
MAX_WIDTH = 2**30
MAX_ROWS = 2**30
MAX_ELEMENTS = 2**38


def check_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, got {dtype}")


def check_float_tensor(name: str, x: Tensor) -> None:
    if type(x) not in _PLAIN_TYPES:
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if is_dtensor(x):
            raise TypeError(
                f"{name} is a DTensor, which only the norms and modules under a te_norms.parallel style take"
            )
    if x.is_nested:
        raise TypeError(f"{name} is a nested tensor: pass its packed `values()`")
    if x.dtype not in FLOAT_DTYPES:
        check_dtype(name, x.dtype)


def check_input(x: Tensor, name: str = "input") -> None:
    check_float_tensor(name, x)
    shape = x.shape
    if not shape or shape[-1] == 0:
        raise ValueError(f"{name} needs a last dimension of size 1 or more, got shape {tuple(shape)}")
    elements = x.numel()
    if shape[-1] > MAX_WIDTH or elements > MAX_ELEMENTS or elements > MAX_ROWS * shape[-1]:
        raise ValueError(
            f"{name} of shape {tuple(shape)} is over the limits: {MAX_WIDTH} columns, {MAX_ROWS} rows, "
            f"{MAX_ELEMENTS} elements"
        )


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the input is on {device}")


def check_same_device(name: str, tensor: Tensor, x: Tensor) -> None:
    check_device(name, tensor, x.device)


def check_companion(name: str, tensor: Tensor | None, shape: Sequence[int], x: Tensor) -> None:
    """Checks an optional tensor that goes with the input `x`."""
    if tensor is None:
        return
    check_float_tensor(name, tensor)
    if tensor.shape != shape:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but an input of shape {tuple(x.shape)} needs {tuple(shape)}"
        )
    check_same_device(name, tensor, x)


def check_saved(name: str, tensor: Tensor | None, shape: Sequence[int], device: torch.device) -> None:
    """Autograd does not notice when a saved parameter is given other data, as `module.to` does."""
    if tensor is not None and (tensor.device != device or tuple(tensor.shape) != tuple(shape)):
        change = f"moved from {device} to {tensor.device}" if tensor.device != device else "changed its shape"
        raise ValueError(f"{name} has {change} between the forward and its backward")


def check_on_device(condition: Tensor, message: str) -> None:
    """For values that the host would have to wait for. On a GPU, a failure stops it before the next kernel."""
    assert_on_device(condition, message)


def check_eps(eps: float) -> None:
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, got {eps}")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_size(name: str, size: int) -> None:
    if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
        raise ValueError(f"{name} must be a positive integer, got {size!r}")


def refuse_unless_default(owner: str, given: dict[str, object], defaults: dict[str, object]) -> None:
    """For Transformer Engine arguments that have no counterpart here. A function in `defaults` checks a value."""
    for name, value in given.items():
        if name not in defaults:
            raise TypeError(f"{owner} got an unexpected keyword argument {name!r}")
        if callable(check := defaults[name]):
            check(name, value)
        elif value != defaults[name]:
            raise NotImplementedError(f"{owner} does not support {name}={value!r}; leave it at {defaults[name]!r}")
