"""Whose forward a module runs. Libraries replace one by setting an attribute, which hides that of the class."""

import inspect
from types import MethodType
from typing import Any

import torch
from torch import nn

from te_norms.modules.conversion.swap import SWAPPED_FORWARDS, Swapped, original_class
from te_norms.runtime.internals import is_unobserved
from te_norms.runtime.options import at_trace_time
from te_norms.runtime.slow_paths import warn_once

HOOKED_FORWARD = "_old_forward"  # what accelerate's hook calls
WRAPPED_FORWARDS = (HOOKED_FORWARD, "_original_forward")  # and what its mixed precision wraps


def is_swapped_forward(forward: Any) -> bool:
    return isinstance(forward, MethodType) and forward.__func__ in SWAPPED_FORWARDS


def has_leftover_forward(module: nn.Module) -> bool:
    """Whether its `forward` attribute is only its own method, as accelerate and transformers leave after unwrapping."""
    forward = module.__dict__.get("forward")
    if not isinstance(forward, MethodType) or forward.__self__ is not module:
        return False
    # FSDP's subclass may have a forward of its own. On a swapped module, the original's would be a replacement.
    classes = (type(module),) if isinstance(module, Swapped) else type(module).__mro__
    return any([forward.__func__ is getattr(cls, "forward", None) for cls in classes]) or is_swapped_forward(forward)


def drop_leftover_forward(module: nn.Module) -> None:
    if has_leftover_forward(module):
        del module.__dict__["forward"]


@at_trace_time
def _warn_of_leftover_forward() -> None:
    warn_once(
        "a removed wrapper, such as accelerate's hook, left a `forward` attribute on a module, so that step is "
        "compiled unfused; run the model once before compiling it"
    )


def runs_plainly(module: Any) -> bool:
    """A wrapper that has come and gone must not end the fusion."""
    if is_unobserved(module):
        return True
    if not has_leftover_forward(module):
        return False
    if torch.compiler.is_compiling():  # a graph must not change its modules
        _warn_of_leftover_forward()
        return False
    drop_leftover_forward(module)
    return is_unobserved(module)


def forward_owner(module: nn.Module) -> str | None:
    """The package that has replaced the forward of `module`, or of its class, if one has."""
    cls, attributes = original_class(module), vars(module)
    wraps_ours = isinstance(module, Swapped) and any(is_swapped_forward(attributes.get(n)) for n in WRAPPED_FORWARDS)
    if "forward" in attributes and not wraps_ours and not has_leftover_forward(module):
        if any(name in attributes for name in WRAPPED_FORWARDS):
            return "accelerate"  # its wrappers take on the name of what they wrap
        forward = getattr(attributes["forward"], "func", attributes["forward"])
    else:
        forward = inspect.unwrap(cls.forward)
        if getattr(forward, "__module__", None) in [base.__module__ for base in cls.__mro__]:
            return None
    return str(getattr(forward, "__module__", "other code")).partition(".")[0]


def _decorators(cls: type[nn.Module]) -> list[Any]:
    found, forward = [], cls.forward
    while hasattr(forward, "__wrapped__"):
        found.append(forward)
        forward = forward.__wrapped__
    return found


def has_foreign_decorator(cls: type[nn.Module]) -> bool:
    """Whether the forward of `cls` has a wrapper that is not from transformers or its `kernels`. It may do anything."""
    homes = [getattr(wrapper, "__globals__", {}).get("__name__", "") for wrapper in _decorators(cls)]
    return not all(home.startswith(("transformers.", "kernels.")) for home in homes)


def renamed_keywords(cls: type[nn.Module]) -> list[str]:
    """The old names that transformers' decorators take for the forward's arguments."""
    captured = [inspect.getclosurevars(wrapper).nonlocals for wrapper in _decorators(cls)]
    return [names["old_name"] for names in captured if "old_name" in names]
