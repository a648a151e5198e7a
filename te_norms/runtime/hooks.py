"""The hooks that one module has, apart from those that tools such as `FlopCounterMode` put on all."""

from torch import nn

from te_norms.runtime.internals import _CALL_HOOKS


def has_own_hooks(module: nn.Module) -> bool:
    return any([bool(getattr(module, name, None)) for name in _CALL_HOOKS])
