"""`enable_interpreter`. It patches Triton, so its code is in `runtime`."""

from te_norms.runtime.interpreter import enable_interpreter

__all__ = ["enable_interpreter"]
