"""Changes a module's class in place, so that its parameters, its hooks and every reference to it stay as they are."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn

from te_norms.modules.conversion.fallback import falls_back_for_transform
from te_norms.modules.conversion.families import REGISTERED

SWAPPED_FORWARDS: set[Callable[..., Any]] = set()


class Swapped(nn.Module):
    """The base of the mixins that are put in front of a module's own class."""

    _name_prefix: ClassVar[str] = "Fused"
    _mixin: ClassVar[type["Swapped"]]
    _original: ClassVar[type[nn.Module]]
    _added: tuple[str, ...]  # the attributes that the swap gave the module

    def _adopt(self, *details: Any) -> None:
        """Takes the place of a constructor."""

    def _release(self) -> None:
        """Undoes whatever `_adopt` did besides setting attributes."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle cannot find a generated class by its name.
        return _blank, (self._mixin, self._original), self.__getstate__()

    def __prepare_scriptable__(self) -> nn.Module:
        raise NotImplementedError("torch.jit.script cannot compile a converted model: call te_norms.revert on it first")


def _forward_of_one(mixin: Any, original: Any, keyword: str) -> Callable[..., Any]:
    """Version 1 took the mixin's keyword, so that works too."""
    converted = mixin.forward
    _, released_keyword = inspect.signature(converted).parameters

    def forward(self: Any, x: Any = None, **others: Any) -> Any:
        if x is None:
            if released_keyword not in others:
                return original.forward(self, **others)  # raises its own TypeError, as does the next call
            x = others.pop(released_keyword)
        if isinstance(others, dict) and others:  # torch.fx passes a proxy
            return original.forward(self, x, **others)
        # A wrapper may still hold this function once the module is reverted.
        if not isinstance(self, mixin) or falls_back_for_transform(x):
            return original.forward(self, x)
        return converted(self, x)

    # Python and torch.fx read the keyword from the code.
    forward.__code__ = forward.__code__.replace(co_varnames=("self", keyword, "others"))
    return forward


def _forward_of_several(mixin: Any, original: Any, names: tuple[str, ...]) -> Callable[..., Any]:
    converted = mixin.forward

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *[kwargs[name] for name in names[len(args) :] if name in kwargs]]
        fits = len(given) == len(names) == len(args) + len(kwargs)
        if not fits or not isinstance(self, mixin) or falls_back_for_transform(given[0]):
            return original.forward(self, *args, **kwargs)
        return converted(self, *given)

    return forward


def _swapped_forward(mixin: Any, original: Any) -> Callable[..., Any]:
    """The mixin's forward, behind the original's signature."""
    signature = inspect.signature(original.forward)
    names = tuple(signature.parameters)[1:]
    if len(inspect.signature(mixin.forward).parameters) == 2:
        forward = _forward_of_one(mixin, original, names[0])
    else:
        forward = _forward_of_several(mixin, original, names)
    forward.__code__ = forward.__code__.replace()  # Dynamo counts recompiles for each code object
    forward.__qualname__, forward.__doc__ = original.forward.__qualname__, original.forward.__doc__
    # Not `__wrapped__`: accelerate's `unwrap_model` would follow that, and install the original.
    forward.__signature__ = signature  # type: ignore[attr-defined]
    SWAPPED_FORWARDS.add(forward)
    return forward


@functools.cache
def _swapped_class(mixin: Any, original: type) -> Any:
    members: dict[str, Any] = {"_mixin": mixin, "_original": original}
    if "forward" in vars(mixin):
        members |= {"forward": _swapped_forward(mixin, original), "__module__": mixin.__module__}
    else:
        members["__module__"] = original.__module__  # torch.fx cannot trace torch's own forward, and knows it by this
    # The name keeps the original's, since transformers finds norms by theirs.
    return type(mixin._name_prefix + original.__name__, (mixin, original), members)


def _blank(mixin: type, original: type) -> Swapped:
    return object.__new__(_swapped_class(mixin, original))


def swap(module: Any, mixin: type, *details: Any) -> None:
    before = set(vars(module))
    module.__class__ = _swapped_class(mixin, module.__class__)
    module._adopt(*details)
    module._added = tuple(set(vars(module)) - before)


def can_unswap(module: Any) -> bool:
    """False once another library has built on the swapped class."""
    return type(module) is _swapped_class(module._mixin, module._original)


def unswap(module: Any) -> None:
    module._release()
    for name in (*module._added, "_added"):
        delattr(module, name)
    object.__setattr__(module, "__class__", module._original)


def original_class(module: nn.Module) -> type[nn.Module]:
    return module._original if isinstance(module, Swapped) else type(module)


def unsharded_class(module: nn.Module) -> type[nn.Module]:
    """FSDP puts a subclass with no forward of its own in front of a module that it shards."""
    cls = type(module)
    cls = cls.__bases__[-1] if cls.__name__.startswith("FSDP") and len(cls.__bases__) == 2 else cls
    return cls._original if issubclass(cls, Swapped) else cls


def described_class(module: nn.Module) -> type[nn.Module]:
    """The class whose forward says what `module` computes."""
    cls = unsharded_class(module)
    return REGISTERED.get(cls, cls)
