"""Symbolic integers, which let one recording serve every token count.

Arithmetic on a `Size` adds a line to the recording. So does a branch on one: the recording then holds only for sizes
that take the same branch.
"""

import threading
from collections.abc import Callable
from typing import Any


class Unrecordable(Exception):
    """The function did something that a replay could not repeat, such as reading a tensor's values."""


class _Recording(threading.local):
    recorder: Any = None


RECORDING = _Recording()
_IDENTITIES = {"+": 0, "-": 0, "*": 1, "//": 1}


def _operator(symbol: str, reflected: bool = False) -> Callable[["Size", Any], Any]:
    def apply(size: "Size", other: Any) -> Any:
        if not isinstance(other, (int, Size)):
            return NotImplemented
        if type(other) is int and _IDENTITIES.get(symbol) == other and not (reflected and symbol in ("-", "//")):
            return size
        left, right = (other, size) if reflected else (size, other)
        return RECORDING.recorder.evaluate(f"{left!r} {symbol} {right!r}")

    return apply


class Size:
    """A variable of the recording, with the value that it has in the call being recorded."""

    __slots__ = ("name", "value")

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value

    def __repr__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        RECORDING.recorder.require(self.name if self.value else f"not {self.name}")
        return bool(self.value)

    def __index__(self) -> int:
        """Ties the recording to this value."""
        bool(self == self.value)
        return self.value

    def __hash__(self) -> int:
        raise Unrecordable("it keys a cache by a size")

    __add__, __sub__, __mul__, __floordiv__, __mod__ = map(_operator, ("+", "-", "*", "//", "%"))
    __radd__, __rsub__, __rmul__, __rfloordiv__ = (_operator(symbol, True) for symbol in ("+", "-", "*", "//"))
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_operator, ("==", "!=", "<", "<=", ">", ">="))


def derived(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, which must be pure. A recording calls it anew for other sizes, whatever its branches."""
    recorder = RECORDING.recorder
    if recorder is None:
        return function(*arguments)
    return recorder.evaluate(recorder.call_source(function, arguments))
