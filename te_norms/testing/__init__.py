"""Hypothesis strategies, FP8 comparisons, guarded memory, and checks for your own kernels. Needs the `test` extra."""

from te_norms.testing.checks import check_norm, check_quantize
from te_norms.testing.compare import assert_codes_match, assert_quantized_match, code_distance
from te_norms.testing.interpreter import enable_interpreter
from te_norms.testing.memory import GuardedMemory, Layout
from te_norms.testing.strategies import dtypes, layouts, quantizers, recipes, samples, shapes, sizes, tensors
from te_norms.testing.values import Sample

__all__ = [
    "GuardedMemory",
    "Layout",
    "Sample",
    "assert_codes_match",
    "assert_quantized_match",
    "check_norm",
    "check_quantize",
    "code_distance",
    "dtypes",
    "enable_interpreter",
    "layouts",
    "quantizers",
    "recipes",
    "samples",
    "shapes",
    "sizes",
    "tensors",
]
