"""`activation` against float64, and fused with a cast against the two steps apart."""

from typing import Any

import torch
from torch import Tensor

import te_norms as te
from te_norms.activations.types import ACTIVATIONS
from te_norms.runtime.checks import FLOAT_DTYPES
from te_norms.runtime.shapes import as_matrix
from te_norms.testing.compare import assert_identical, rounding_error
from te_norms.testing.float64 import Bounded, activation_reference, column_sums
from te_norms.testing.properties.casting import ALIGNED, RAGGED, TILE_GEOMETRIES, Cast
from te_norms.testing.properties.quantizers import FORMATS, Scaling
from te_norms.testing.runner import Geometry, Trial, cases_of
from te_norms.testing.strategies import SCALINGS, USAGES

_CLAMPS = {"limit": 0.75, "alpha": 1.25, "glu_linear_offset": -0.5}
_NAMES = (*((name, {}) for name in ACTIVATIONS), ("clamped_swiglu", _CLAMPS))


def _arguments(
    trial: Trial, name: str, apart: bool, biased: bool, dtype: torch.dtype, geometry: Geometry, finite: bool
) -> dict[str, Tensor]:
    """A gated activation gets its halves `apart`, or side by side."""
    *leading, width = trial.shape(geometry)
    gated = ACTIVATIONS[name].gated
    limit = 16.0 if dtype == torch.float16 else 2.0**10  # a gated square and its gradient stay finite
    full = 2 * width if gated else width
    tensors = {"x": trial.tensor("x", (*leading, width if apart else full), dtype, limit, finite)}
    if gated and apart:
        tensors["up"] = trial.tensor("up", (*leading, width), dtype, limit)
    if biased:
        tensors["bias"] = trial.tensor("bias", (full,), dtype, 4.0)
    return tensors


def activation_matches_float64(
    trial: Trial,
    activation: tuple[str, dict[str, float]],
    apart: bool,
    biased: bool,
    dtype: torch.dtype,
    fp32_output: bool,
    geometry: Geometry,
) -> None:
    name, parameters = activation
    tensors: dict[str, Any] = _arguments(trial, name, apart, biased, dtype, geometry, True)
    leaves = [tensor.requires_grad_() for tensor in tensors.values()]
    out_dtype = torch.float32 if fp32_output else dtype
    y = te.activation(name=name, activation_params=parameters, out_dtype=out_dtype, **tensors)
    dy = trial.tensor("dy", y.shape, out_dtype, 8.0)
    grads = torch.autograd.grad(y, leaves, dy)

    halves = len(leaves) - biased
    joined = as_matrix(torch.cat(leaves[:halves], -1).detach().cpu().float())
    exact_y, exact_dx = activation_reference(
        name, joined + leaves[-1].detach().cpu().float() if biased else joined, dy, **parameters
    )
    assert y.shape[:-1] == leaves[0].shape[:-1], f"y has shape {tuple(y.shape)}"
    exact_y.check(y, out_dtype, "y")
    exact_dx.check(torch.cat(grads[:halves], -1), dtype, "the input's gradient")
    if biased:  # it sums the input's gradient after that is rounded
        sums, terms = column_sums(exact_dx.exact), exact_dx.slack + rounding_error(exact_dx.exact.abs(), dtype)
        Bounded(sums.exact, sums.slack + terms.sum(0)).check(grads[-1], dtype, "the gradient of bias")


def activation_fusion_changes_no_byte(
    trial: Trial,
    name: str,
    biased: bool,
    scaling: Scaling,
    fp8: torch.dtype,
    usage: tuple[bool, bool],
    dtype: torch.dtype,
    keep: bool,
    geometry: Geometry,
) -> None:
    tensors: dict[str, Any] = _arguments(trial, name, False, biased, dtype, geometry, False)
    cast = Cast(trial, scaling, fp8, usage)
    fused = te.activation(name=name, quantizer=cast.quantizer, keep_high_precision=keep, **tensors)
    plain = te.activation(name=name, **tensors)
    cast.check(fused, plain)
    if keep:
        assert_identical(fused.high_precision, plain, name="high_precision")


CASES = [
    *cases_of(
        activation_matches_float64,
        len(_NAMES),
        2 * len(_NAMES),
        activation=_NAMES,
        apart=(False, False, True),
        biased=(False, True),
        dtype=FLOAT_DTYPES,
        fp32_output=(False, False, True),
        geometry=TILE_GEOMETRIES,
    ),
    *cases_of(
        activation_fusion_changes_no_byte,
        6,
        22,
        name=tuple(ACTIVATIONS),
        biased=(False, True),
        scaling=SCALINGS,
        fp8=FORMATS,
        usage=(USAGES[0], *USAGES),
        dtype=(torch.bfloat16, *FLOAT_DTYPES),
        keep=(False, False, True),
        geometry=(RAGGED, RAGGED, ALIGNED),
    ),
]
