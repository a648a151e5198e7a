"""Gives an existing model fused FP8 training, in place."""

from te_norms.modules.conversion.api import convert, revert

__all__ = ["convert", "revert"]
