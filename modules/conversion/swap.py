"""Changes a module's class in place, so that its parameters, its hooks and every reference to it stay as they are."""

import functools
import inspect
from typing import Any, ClassVar

from torch import nn


class Swapped(nn.Module):
    """The base of the mixins that are put in front of a module's own class."""

    _name_prefix: ClassVar[str] = "Fused"
    _mixin: ClassVar[type["Swapped"]]
    _original: ClassVar[type[nn.Module]]
    _added: tuple[str, ...]  # the attributes that the swap gave the module

    def _adopt(self) -> None:
        """Takes the place of a constructor."""

    def _release(self) -> None:
        """Undoes whatever `_adopt` did besides setting attributes."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle cannot find a generated class by its name.
        return _blank, (self._mixin, self._original), self.__getstate__()


@functools.cache
def _swapped_class(mixin: Any, original: type) -> Any:
    # The name keeps the original's, since transformers finds norms by theirs.
    members = {"_mixin": mixin, "_original": original, "__module__": mixin.__module__}
    return type(mixin._name_prefix + original.__name__, (mixin, original), members)


def _blank(mixin: type, original: type) -> Swapped:
    return object.__new__(_swapped_class(mixin, original))


def swap(module: Any, mixin: type) -> None:
    before = set(vars(module))
    module.__class__ = _swapped_class(mixin, module.__class__)
    module._adopt()
    module._added = tuple(set(vars(module)) - before)


def can_unswap(module: Any) -> bool:
    """False once another library has built on the swapped class or its forward."""
    return type(module) is _swapped_class(module._mixin, module._original) and "_old_forward" not in vars(module)


def unswap(module: Any) -> None:
    module._release()
    for name in (*module._added, "_added"):
        delattr(module, name)
    object.__setattr__(module, "__class__", module._original)


def original_class(module: nn.Module) -> type[nn.Module]:
    return module._original if isinstance(module, Swapped) else type(module)


def forward_owner(module: nn.Module) -> str | None:
    """The package that has replaced the forward of `module`, or of its class, if one has."""
    cls = original_class(module)
    if "forward" in vars(module):
        forward = vars(module)["forward"]
        forward = getattr(forward, "func", forward)
    else:
        forward = inspect.unwrap(cls.forward)
        if getattr(forward, "__module__", None) == cls.__module__:
            return None
    return str(getattr(forward, "__module__", "other code")).partition(".")[0]
