"""What autograd does not tell about a call, and the Python stack does."""

import inspect
from collections.abc import Iterator
from types import FrameType, FunctionType
from typing import Any

from torch.autograd.function import FunctionCtx


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def enclosing_nodes() -> Iterator[Any]:
    """Those of the running autograd Functions, innermost first. It misses one that does not name its node `ctx`."""
    for frame in _frames():
        code = frame.f_code
        if (
            code.co_argcount
            and code.co_varnames[0] == "ctx"
            and isinstance(node := frame.f_locals.get("ctx"), FunctionCtx)
        ):
            yield node


def is_running(closure: FunctionType) -> bool:
    """Whether this thread is inside a call of `closure`, and not merely of another with the same code."""
    code, cells = closure.__code__, closure.__closure__ or ()
    return any(
        all(frame.f_locals[name] is cell.cell_contents for name, cell in zip(code.co_freevars, cells, strict=True))
        for frame in _frames()
        if frame.f_code is code
    )
