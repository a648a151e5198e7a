"""What the tools that look into a whole model share: a way into each module's call, and plain-text tables."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import nn

from te_norms.modules.base import FP8Module

Run = Callable[..., Any]


@contextlib.contextmanager
def wrapped_runs(model: nn.Module, wrap: Callable[[str, FP8Module], Run]) -> Iterator[None]:
    """Replaces each module's `_run` by `wrap(name, module)`. Unlike a hook, this does not change what is fused."""
    modules = {name: module for name, module in model.named_modules() if isinstance(module, FP8Module)}
    if any("_run" in vars(module) for module in modules.values()):
        raise RuntimeError("this model is already being monitored")
    with contextlib.ExitStack() as stack:
        for name, module in modules.items():
            vars(module)["_run"] = wrap(name, module)
            stack.callback(vars(module).pop, "_run")
        yield


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
