"""Gives an existing model fused FP8 training, in place."""

from te_norms.modules.conversion.api import convert, revert
from te_norms.modules.conversion.families import register_class

__all__ = ["convert", "register_class", "revert"]
