"""Hypothesis strategies for shapes, strides, dtypes, values, quantizers and recipes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

import te_norms as te
from te_norms.quantization.formats import E4M3, E5M2
from te_norms.quantization.recipes import Recipe
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, MX_BLOCK, ROW, TENSOR, Spec
from te_norms.runtime.checks import FLOAT_DTYPES
from te_norms.testing.memory import GuardedMemory, Layout
from te_norms.testing.values import KINDS, Sample

Strategy = st.SearchStrategy
NON_FINITE = (math.nan, math.inf, -math.inf, -math.nan)
# Each block shape and scale rule that a public quantizer offers. "given" is a whole-tensor scale from the caller.
SCALINGS = (
    (TENSOR, "given"),
    (TENSOR, "exact"),
    (MX_BLOCK, "ceil"),
    (BLOCK_1D, "pow2"),
    (BLOCK_2D, "pow2"),
    (ROW, "exact"),
    (MX_BLOCK, "floor"),
    (TENSOR, "pow2"),
    (BLOCK_1D, "exact"),
    (BLOCK_2D, "exact"),
    (ROW, "pow2"),
)
USAGES = ((True, True), (True, False), (False, True))  # rowwise, columnwise
_RECIPE_FORMATS = st.sampled_from((te.recipe.Format.HYBRID, te.recipe.Format.E4M3))


def dtypes() -> Strategy[torch.dtype]:
    """The high-precision dtypes."""
    return st.sampled_from(FLOAT_DTYPES)


def sizes(most: int = 300) -> Strategy[int]:
    """From 1 to `most`, often beside the edge of a block or tile."""
    edges = [size for edge in (2, 16, 32, 64, 128, 256, 1024) for size in (edge - 1, edge, edge + 1) if size <= most]
    return st.sampled_from(edges) | st.integers(1, most)


@st.composite
def shapes(draw: st.DrawFn, rows: Strategy[int] | None = None, widths: Strategy[int] | None = None) -> tuple[int, ...]:
    """Shapes of rank 1 to 4, whose leading dimensions multiply to one of `rows`."""
    count, leading = draw(sizes(160) if rows is None else rows), []
    for _ in range(draw(st.integers(0, 2))):
        leading.append(draw(st.sampled_from([size for size in (2, 3, 5, 7, 1) if count % size == 0])))
        count //= leading[-1]
    if count != 1 or leading or not draw(st.booleans()):
        leading.append(count)
    return (*leading, draw(sizes() if widths is None else widths))


def layouts() -> Strategy[Layout]:
    """Any strides and storage offset."""
    return st.builds(Layout, st.integers(0, 33), st.integers(1, 2), st.integers(0, 17), st.booleans())


@functools.cache  # building a strategy costs more than drawing from it
def _contents(dtype: torch.dtype, limit: float | None, finite: bool) -> Strategy[tuple[Any, ...]]:
    largest = torch.finfo(dtype).max
    exponents = st.sampled_from((0, 0, -3, 2, -8))
    if limit is None:
        exponents |= st.integers(-int(math.log2(largest)) - 12, int(math.log2(largest)))
    bound = min(limit or largest, largest)
    specials = st.floats(-bound, bound) if finite else st.floats(-bound, bound) | st.sampled_from(NON_FINITE)
    planted = st.lists(st.tuples(st.integers(0, 2**20) | st.just(-1), specials), max_size=2)
    return st.tuples(st.sampled_from(("normal", "normal", *KINDS)), st.integers(0, 2**16), exponents, planted)


@st.composite
def samples(
    draw: st.DrawFn, shape: Sequence[int], dtype: torch.dtype, *, limit: float | None = None, finite: bool = True
) -> Sample:
    """Hostile values: ties, subnormals, outliers, block-scale boundaries, zeros and, unless `finite`, NaN and inf.

    They span the whole range of `dtype`, or reach no further than `limit`.
    """
    kind, seed, exponent, planted = draw(_contents(dtype, limit, finite))
    places = tuple((index % math.prod(shape), value) for index, value in planted if all(shape))
    return Sample(tuple(shape), dtype, kind, seed, exponent, limit, places)


@st.composite
def tensors(
    draw: st.DrawFn, device: torch.device | str = "cpu", *, limit: float | None = None, finite: bool = True
) -> Tensor:
    """Tensors of any of `shapes`, `dtypes` and `layouts`, filled from `samples`."""
    sample = draw(samples(draw(shapes()), draw(dtypes()), limit=limit, finite=finite))
    return GuardedMemory().place(sample.values(), device, draw(layouts()))


def given_scales() -> Strategy[float]:
    """Scales as delayed scaling might hand them over: right for the tensor, or far off."""
    return st.sampled_from((3.0, 1.0, 2.0**-6, 448.0)) | st.floats(2.0**-20, 2.0**20, width=32)


def make_quantizer(
    spec: Spec, usage: tuple[bool, bool], scale: Tensor | None = None, amax: Tensor | None = None
) -> te.Quantizer:
    """The public quantizer for `spec`; with a `scale` and an `amax`, the delayed one."""
    options: dict[str, Any] = {"rowwise": usage[0], "columnwise": usage[1]}
    if scale is not None and amax is not None:
        return te.Float8Quantizer(scale, amax, spec.dtype, **options)
    if spec.block == MX_BLOCK:
        return te.MXFP8Quantizer(spec.dtype, scale_rounding=spec.rule, **options)
    options |= {"force_pow_2_scales": spec.rule == "pow2", "amax_epsilon": spec.amax_epsilon}
    if spec.block in (BLOCK_1D, BLOCK_2D):
        return te.Float8BlockQuantizer(spec.dtype, block_scaling_dim=1 if spec.block == BLOCK_1D else 2, **options)
    return (te.Float8RowwiseQuantizer if spec.block == ROW else te.Float8CurrentScalingQuantizer)(spec.dtype, **options)


@st.composite
def quantizers(
    draw: st.DrawFn, device: torch.device | str = "cpu", formats: Sequence[torch.dtype] = (E4M3, E5M2)
) -> te.Quantizer:
    """Every kind of quantizer, with each of its scale rules and usages."""
    block, rule = draw(st.sampled_from(SCALINGS))
    spec, usage = Spec(draw(st.sampled_from(formats)), block, rule), draw(st.sampled_from(USAGES))
    if rule != "given":
        return make_quantizer(spec, usage)
    scale = torch.full((1,), draw(given_scales()), dtype=torch.float32, device=device)
    return make_quantizer(spec, usage, scale, torch.zeros_like(scale))


def recipes() -> Strategy[Recipe]:
    """All five recipes, with their options."""
    return st.one_of(
        st.builds(te.recipe.Float8CurrentScaling, use_power_2_scales=st.booleans(), fp8_format=_RECIPE_FORMATS),
        delayed_recipes(),
        st.builds(te.recipe.Float8RowwiseScaling, use_power_2_scales=st.booleans(), fp8_format=_RECIPE_FORMATS),
        st.builds(te.recipe.Float8BlockScaling, use_f32_scales=st.booleans(), fp8_format=_RECIPE_FORMATS),
        st.builds(
            te.recipe.MXFP8BlockScaling,
            fp8_format=_RECIPE_FORMATS,
            scale_rounding=st.sampled_from(("ceil", "floor")),
            route=st.sampled_from(("folded", "exact")),
        ),
    )


def delayed_recipes() -> Strategy[te.recipe.DelayedScaling]:
    return st.builds(
        te.recipe.DelayedScaling,
        margin=st.integers(0, 2),
        fp8_format=_RECIPE_FORMATS,
        amax_history_len=st.sampled_from((2, 3, 1, 1030)),
        amax_compute_algo=st.sampled_from(("max", "most_recent")),
    )
