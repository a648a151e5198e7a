"""`cross_entropy` and `linear_cross_entropy` against float64."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from hypothesis import strategies as st
from torch import Tensor

from te_norms.gemm.stage import operand_specs
from te_norms.losses.functional import REDUCTIONS, cross_entropy
from te_norms.modules.head import plan
from te_norms.modules.head.function import linear_cross_entropy
from te_norms.quantization.recipes import RECIPES, as_recipe
from te_norms.quantization.spec import Spec
from te_norms.runtime.checks import FLOAT_DTYPES
from te_norms.runtime.device import capabilities
from te_norms.runtime.shapes import as_matrix
from te_norms.testing import oracle
from te_norms.testing.float64 import FP32_SLACK, Bounded, LossReference, as_double
from te_norms.testing.properties.casting import ALIGNED, RAGGED, TILE_GEOMETRIES
from te_norms.testing.runner import Geometry, Trial, cases_of

_TERMS = {
    "label_smoothing": st.sampled_from((0.1, 1.0)),
    "softcap": st.sampled_from((30.0, 0.5, 1e4)),
    "z_loss": st.sampled_from((1e-4, 1e-2)),
}
_TERM_MIXES = ((), tuple(_TERMS), *((name,) for name in _TERMS))
_LONG_ROWS = Geometry("ragged", 9001, most_rows=5)  # several steps of the kernels along a row
# Relative to a value, and to the largest that may share its scale: what a cast to E5M2 and one to E4M3 can lose.
_GRADIENT_ROUNDING, _OPERAND_ROUNDING, _FLUSHED = 2.0**-3, 2.0**-4, 2.0**-17
_FP8_SUMS = 2.0**-9  # Hopper's FP8 units keep fewer bits of a sum than fp32 does


@contextlib.contextmanager
def smallest_chunks() -> Iterator[None]:
    """A narrow head then takes 128 tokens in a chunk, and one that is 48 wide takes two chunks in a group."""
    with mock.patch.multiple(plan, CHUNK_BYTES=1, GROUP_TOKENS_PER_COLUMN=4):
        yield


def _target_and_options(trial: Trial, shape: Sequence[int], terms: tuple[str, ...]) -> tuple[Tensor, dict[str, Any]]:
    """Some targets are ignored, but not all. Often many share a class."""
    *leading, classes = shape
    dice = torch.Generator().manual_seed(trial.draw("the targets' seed", st.integers(0, 2**16)))
    choices = min(classes, trial.draw("classes in use", st.sampled_from((classes, 2))))
    target = classes - 1 - torch.randint(choices, (math.prod(leading),), generator=dice, device="cpu")
    ignored = trial.draw("ignore_index", st.sampled_from((-100, classes, 0 if target[0] else -1)))
    target[1:][torch.rand(len(target) - 1, generator=dice, device="cpu") < 0.25] = ignored
    options = {name: trial.draw(name, _TERMS[name]) for name in terms}
    return target.view(leading).to(trial.device), options | {"ignore_index": ignored}


def _loss_gradient(trial: Trial, loss: Tensor) -> Tensor:
    return trial.tensor("dloss", (loss.numel(),), torch.float32, 8.0).view(loss.shape)


def cross_entropy_matches_float64(
    trial: Trial, dtype: torch.dtype, reduction: str, terms: tuple[str, ...], geometry: Geometry
) -> None:
    logits = trial.tensor("logits", trial.shape(geometry), dtype, 2.0**12).requires_grad_()
    target, options = _target_and_options(trial, logits.shape, terms)
    loss = cross_entropy(logits, target, reduction=reduction, **options)
    assert loss.shape == (target.shape if reduction == "none" else ()), f"the loss has shape {tuple(loss.shape)}"
    dloss = _loss_gradient(trial, loss)
    exact = LossReference(as_matrix(logits), target, **options)
    exact.loss(reduction).check(loss, torch.float32, "the loss")
    exact.gradient(reduction, dloss).check(torch.autograd.grad(loss, logits, dloss)[0], dtype, "the logits' gradient")


def _as_cast(matrix: Tensor, spec: Spec) -> Tensor:
    codes, scale_inv = oracle.quantize(matrix.detach(), spec)
    return oracle.decode(codes) * oracle.per_element(oracle.decode(scale_inv), spec.block, *matrix.shape)


def _product(gradient: Bounded, rounded: Tensor, operand: Tensor, in_fp8: bool) -> Bounded:
    """`rounded` is 0 for a target's term, which must meet the operand as it is, and otherwise 1."""
    size, reach = operand.abs(), gradient.exact.abs() + gradient.slack
    slack = (gradient.slack + FP32_SLACK * reach) @ size
    if in_fp8:
        slack += (reach * rounded) @ ((_OPERAND_ROUNDING + _FP8_SUMS) * size + _FLUSHED * size.max())
    return Bounded(gradient.exact @ operand, slack)


def linear_cross_entropy_matches_float64(
    trial: Trial, recipe: str | None, dtype: torch.dtype, reduction: str, terms: tuple[str, ...], geometry: Geometry
) -> None:
    """In FP8 the reference's logits come from the cast input and weight, and its gradients from those as they are."""
    *leading, classes = trial.shape(geometry)
    width, in_fp8 = 48 if geometry.width == "aligned" else 40, recipe is not None
    x = trial.tensor("x", (*leading, width), dtype, 4.0).requires_grad_()
    weight = trial.tensor("weight", (classes, width), dtype, 0.5).requires_grad_()
    bias = trial.tensor("bias", (classes,), dtype, 4.0).requires_grad_()
    target, options = _target_and_options(trial, (*leading, classes), terms)
    with smallest_chunks():
        loss = linear_cross_entropy(x, weight, target, bias=bias, recipe=recipe, reduction=reduction, **options)
        dloss = _loss_gradient(trial, loss)
        dx, dweight, dbias = torch.autograd.grad(loss, (x, weight, bias), dloss)

    left, right = exact_x, exact_weight = as_double(as_matrix(x)), as_double(weight)
    if recipe is not None:
        specs = operand_specs(as_recipe(recipe)._scheme, capabilities(trial.device))
        left, right = _as_cast(as_matrix(x), specs[0]), _as_cast(weight, specs[1])
    info, sizes = torch.finfo(dtype), left.abs() @ right.abs().T + as_double(bias).abs()
    logit_slack = (sizes + info.tiny) * (info.eps + FP32_SLACK + _FP8_SUMS * in_fp8)
    exact = LossReference(left @ right.T + as_double(bias), target, logit_slack, **options)
    exact.loss(reduction).check(loss, torch.float32, "the loss")

    gradient, rounded = exact.gradient(reduction, dloss), (~exact.is_target).double()
    reach = gradient.exact.abs() + gradient.slack
    lost = reach * (_GRADIENT_ROUNDING + 2.0**-7 if in_fp8 else info.eps / 2)  # in FP8 the product is rounded too
    if in_fp8 or dtype == torch.float16:
        lost += _FLUSHED * reach.max() * in_fp8 + 2.0**-24 * as_double(dloss).abs().max()
    gradient = Bounded(gradient.exact, gradient.slack + lost * rounded + reach * 2.0**-7 * in_fp8)
    transposed = Bounded(gradient.exact.T, gradient.slack.T)
    _product(gradient, rounded, exact_weight, in_fp8).check(dx, dtype, "the input's gradient")
    _product(transposed, rounded.T, exact_x, in_fp8).check(dweight, dtype, "the weight's gradient")
    _product(transposed, rounded.T, torch.ones_like(exact_x[:, :1]), False).check(dbias, dtype, "the bias's gradient")


def _with_rows(geometries: Sequence[Geometry], most: int) -> list[Geometry]:
    return [geometry._replace(most_rows=most) for geometry in geometries]


_COMMON: dict[str, Any] = {"dtype": FLOAT_DTYPES, "reduction": REDUCTIONS, "terms": _TERM_MIXES}
_FEW_ROWS, _MANY_ROWS = _with_rows(TILE_GEOMETRIES, 32), _with_rows((RAGGED, ALIGNED), 400)
CASES = [
    *cases_of(cross_entropy_matches_float64, 3, 18, geometry=(*_FEW_ROWS, _LONG_ROWS), **_COMMON),
    *cases_of(linear_cross_entropy_matches_float64, 1, 8, "plain", recipe=(None,), geometry=_FEW_ROWS, **_COMMON),
    *cases_of(linear_cross_entropy_matches_float64, 1, 10, "fp8", recipe=tuple(RECIPES), geometry=_FEW_ROWS, **_COMMON),
    *cases_of(
        linear_cross_entropy_matches_float64, 0, 6, "chunks", recipe=(None, *RECIPES), geometry=_MANY_ROWS, **_COMMON
    ),
]
