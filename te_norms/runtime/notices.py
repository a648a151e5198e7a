"""Warnings from code that Dynamo traces. Each is given once, and breaks no graph."""

import functools
import warnings

from te_norms.runtime.options import at_trace_time
from te_norms.runtime.slow_paths import warn_once

_warn_once = functools.cache(warnings.warn)


@at_trace_time
def warn_of_slow_path(message: str) -> None:
    warn_once(message)


@at_trace_time
def warn_of_argument(message: str) -> None:
    """For one that Transformer Engine ignores or corrects, so that programs written for it pass it."""
    _warn_once(message)
