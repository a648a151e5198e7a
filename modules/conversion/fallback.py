"""When a converted module runs its original forward."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from te_norms.modules.conversion.families import Flags, Path
from te_norms.quantization.weight import FP8Weight
from te_norms.runtime.checks import FLOAT_DTYPES
from te_norms.runtime.internals import in_dual_level
from te_norms.runtime.notices import warn_of_slow_path
from te_norms.runtime.options import at_trace_time
from te_norms.runtime.slow_paths import warn_once
from te_norms.runtime.transforms import unsupported_transform

_PLAIN_TYPES = (Tensor, nn.Parameter)


def is_ordinary(tensor: Any) -> bool:
    """Whether the kernels can read it: not float64, nested, sparse, or a wrapper such as a tensor-parallel DTensor."""
    cls = type(tensor)
    if cls not in _PLAIN_TYPES and (not isinstance(tensor, Tensor) or hasattr(cls, "__tensor_flatten__")):
        return tensor is None
    return tensor.dtype in FLOAT_DTYPES and not tensor.is_nested and tensor.layout == torch.strided


def is_ordinary_weight(weight: Any) -> bool:
    return isinstance(weight, FP8Weight) or is_ordinary(weight)


@at_trace_time
def warn_of_unusual_tensor() -> None:
    warn_once(
        "a converted module met a tensor that is not a plain float32, bfloat16 or float16 one, "
        "so it runs its original forward, without FP8"
    )


@at_trace_time
def _warn_of_transform(transform: str) -> None:
    warn_once(f"under {transform}, a converted module runs its original forward, without FP8")


def falls_back_for_transform(x: Any) -> bool:
    """Whether a call on `x` is under a transform or a tracer that the kernels cannot serve. If so, it warns."""
    transform = "torch.fx's symbolic tracing" if isinstance(x, Proxy) else unsupported_transform(())
    if transform is None:
        if not in_dual_level():
            return False
        # Even with no tangent here: the layer that would read this module's FP8 may have one on its weight.
        transform = "forward-mode differentiation"
    _warn_of_transform(transform)
    return True


def held(module: Any, name: str) -> Any:
    """A parameter. `nn.Module.__getattr__` takes several times as long, and a layer's call would need it often."""
    parameter = module._parameters.get(name)
    return getattr(module, name) if parameter is None and name not in module._parameters else parameter


def value_at(root: Any, path: Path) -> Any:
    for name in path:
        child = root._modules.get(name) if isinstance(root, nn.Module) else None
        root = getattr(root, name, None) if child is None else child
    return root


def flags_hold(module: nn.Module, flags: Flags) -> bool:
    """Whether `module` is still set up as it was when it was probed. If not, it warns."""
    for path, value in flags:
        if value_at(module, path) != value:
            warn_of_slow_path(
                f"`{'.'.join(path)}` of a converted module has changed, so it runs its original forward; convert again"
            )
            return False
    return True
