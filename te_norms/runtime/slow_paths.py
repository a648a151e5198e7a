"""The warning that work is taking a slower route."""

import functools
import warnings


class SlowPathWarning(UserWarning):
    """Work is taking a slower route than the one asked for."""


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, SlowPathWarning, stacklevel=2)


def summary(error: BaseException) -> str:
    """One line that names an error's first cause."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
