"""`gather_sum` and its weights' gradient against float64, and fused with a cast against the two steps apart."""

import math

import torch
from hypothesis import strategies as st
from torch import Tensor

from te_norms.quantization.outputs import Request
from te_norms.routing.dispatch import gather_dot, gather_sum
from te_norms.runtime.checks import FLOAT_DTYPES
from te_norms.testing.float64 import FP32_SLACK, Bounded, as_double
from te_norms.testing.properties.casting import ALIGNED, RAGGED, TILE_GEOMETRIES, Delayed, assert_outputs
from te_norms.testing.properties.stages import BF16, SETUPS, linear_plan
from te_norms.testing.runner import Geometry, Trial, cases_of

_LIMIT = 32.0  # a weighted sum of 35 rows stays finite in fp16
_NO_ROWS = (-1, -1, -2, -(2**31), 2**31 - 1)


def _arguments(
    trial: Trial, k: int, dtype: torch.dtype, weights_dtype: torch.dtype | None, geometry: Geometry
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Some slots name no row, and their weights are NaN. So is the memory on both sides of `x`."""
    *leading, width = trial.shape(geometry._replace(most_rows=70))
    tokens, rows = math.prod(leading), trial.draw("rows", st.integers(1, 40))
    x = trial.tensor("x", (rows, width), dtype, _LIMIT)
    dice = torch.Generator().manual_seed(trial.draw("index seed", st.integers(0, 2**16)))
    choices = torch.tensor([*range(rows), rows, *_NO_ROWS], dtype=torch.int32, device="cpu")
    index = choices[torch.randint(len(choices), (tokens, k), generator=dice, device="cpu")]
    index[:, k - trial.draw("unused slots", st.integers(0, k - 1)) :] = -1
    weights = None
    if weights_dtype is not None:
        values = torch.randn(tokens, k, generator=dice, device="cpu", dtype=torch.float32).to(weights_dtype)
        values[(index < 0) | (index >= rows)] = math.nan
        weights = trial.memory.place(values, trial.device, name="weights")
    return x, trial.memory.place(index, trial.device, name="index"), weights


def _sum_of(terms: Tensor, dim: int) -> Bounded:
    return Bounded(terms.sum(dim), FP32_SLACK * terms.abs().sum(dim))


def gather_matches_float64(
    trial: Trial, k: int, dtype: torch.dtype, weights_dtype: torch.dtype | None, geometry: Geometry
) -> None:
    x, index, weights = _arguments(trial, k, dtype, weights_dtype, geometry)
    y = gather_sum(Request(dtype, dense=True), x, index, weights).dense
    assert y.shape == (len(index), x.shape[1]), f"y has shape {tuple(y.shape)}"
    sources = index.cpu().long()
    named = (sources >= 0) & (sources < len(x))
    rows = as_double(x)[sources * named] * named[..., None]
    _sum_of(rows if weights is None else rows * as_double(weights).nan_to_num(0)[..., None], 1).check(y, dtype, "y")
    if weights is not None:
        dy = trial.tensor("dy", y.shape, dtype, _LIMIT)
        _sum_of(rows * as_double(dy)[:, None], 2).check(
            gather_dot(x, index, dy), torch.float32, "the weights' gradient"
        )


def gather_stage_equals_oracle(trial: Trial, setup: str, k: int, geometry: Geometry) -> None:
    request, arguments = linear_plan(setup).gradient, _arguments(trial, k, BF16, torch.float32, geometry)
    values = gather_sum(Request(request.dtype, dense=True), *arguments).dense
    assert_outputs(gather_sum(request, *arguments), values, request, Delayed())


CASES = [
    *cases_of(
        gather_matches_float64,
        4,
        16,
        k=(1, 3, 8, 35),
        dtype=FLOAT_DTYPES,
        weights_dtype=(None, torch.float32, BF16, torch.float16),
        geometry=TILE_GEOMETRIES,
    ),
    *cases_of(
        gather_stage_equals_oracle,
        1,
        6,
        setup=[setup for setup in SETUPS if not setup.startswith("delayed")],  # `gather_sum` takes no given scale
        k=(1, 3),
        geometry=(RAGGED, RAGGED, ALIGNED),
    ),
]
