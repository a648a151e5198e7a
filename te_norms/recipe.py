"""The recipes, under the names of `transformer_engine.common.recipe`."""

from te_norms.quantization.formats import Format
from te_norms.quantization.nvfp4 import NVFP4BlockScaling
from te_norms.quantization.recipes import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowwiseScaling,
    MMParams,
    MXFP8BlockScaling,
    QParams,
    Recipe,
)

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8RowwiseScaling",
    "Format",
    "MMParams",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "QParams",
    "Recipe",
]
