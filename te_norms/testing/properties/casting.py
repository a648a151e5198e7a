"""What the properties of every quantizing op share: a cast's options, and the check of its outputs."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import Tensor

import te_norms as te
from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.reference import STEP_WITHOUT_GRADIENT
from te_norms.quantization.spec import BLOCK_2D, MX_BLOCK, Spec
from te_norms.runtime.device import assume_capabilities, capabilities
from te_norms.runtime.shapes import as_matrix
from te_norms.testing import oracle
from te_norms.testing.compare import assert_identical
from te_norms.testing.float64 import column_sums
from te_norms.testing.runner import Geometry, Trial
from te_norms.testing.strategies import given_scales, make_quantizer

ALIGNED, RAGGED = Geometry("aligned", "aligned"), Geometry("ragged", "ragged")
TILE_GEOMETRIES = (
    RAGGED,
    ALIGNED,
    RAGGED,
    Geometry("ragged", "aligned"),
    Geometry("aligned", "aligned", shifted=True),
    Geometry("aligned", "ragged"),
    Geometry(1, "ragged"),
    Geometry("ragged", 1),
)


@contextlib.contextmanager
def encoder(device: torch.device, software: bool) -> Iterator[None]:
    """With `software`, kernels encode FP8 in integer arithmetic, as on GPUs without a correct cast of their own."""
    found = capabilities(device)
    with assume_capabilities(found._replace(native_cast=found.native_cast and not software)):
        yield


class Delayed(NamedTuple):
    """The scale and the amax of one cast, if it has them."""

    scale: Tensor | None = None
    amax: Tensor | None = None
    amax_before: float = 0.0

    @classmethod
    def drawn(cls, trial: Trial, may_be_unset: bool = False) -> "Delayed":
        scale = trial.draw("scale", st.just(0.0) | given_scales() if may_be_unset else given_scales())
        before = trial.draw("amax before", st.sampled_from((0.0, 0.0, 2.0, 2.0**100)))
        placed = trial.memory.place(torch.tensor([scale], dtype=torch.float32), trial.device, name="the given scale")
        return cls(placed, torch.full((1,), before, dtype=torch.float32, device=trial.device), before)

    def check_amax(self, values: Tensor, least: float) -> None:
        if self.amax is not None:
            expected = values.detach().cpu().float().abs().amax().clamp_min(max(self.amax_before, least))
            assert_identical(self.amax, expected.reshape(1), name="amax")


def assert_outputs(out: Outputs, values: Tensor, request: Request, delayed: Delayed, name: str = "") -> None:
    """`out` is what `request` asks of `values`, byte for byte as the oracle has it, padding included."""
    matrix, spec = as_matrix(values.detach().cpu().to(request.dtype)), request.spec
    if request.dense:
        assert_identical(out.dense, matrix.view(values.shape), name=f"{name}dense")
    if request.sum_dtype is not None:
        column_sums(matrix).check(out.column_sums, request.sum_dtype, f"{name}column sums")
    delayed.check_amax(matrix, STEP_WITHOUT_GRADIENT if request.ends_step else 0.0)
    if spec is None:
        return
    matrix = F.pad(matrix, (0, -matrix.shape[1] % request.pad, 0, -matrix.shape[0] % request.pad))
    scale = None if delayed.scale is None else delayed.scale.item() or None
    for wanted, source, suffix, data, scale_inv in (
        (request.rowwise, matrix, "", out.data, out.scale_inv),
        (request.columnwise, matrix.T, "_t", out.data_t, out.columnwise_scale_inv),
    ):
        if not wanted:
            assert data is None, f"{name}data{suffix} was not asked for"
            continue
        expected_data, expected_scale_inv = oracle.quantize(source, spec, scale)
        if spec.block == BLOCK_2D and request.pad > 1:
            expected_scale_inv = F.pad(expected_scale_inv, (0, -expected_scale_inv.shape[1] % 4), value=1.0)
        scale_inv = oracle.unswizzle(scale_inv) if spec.swizzled else scale_inv
        assert_identical(scale_inv, expected_scale_inv, name=f"{name}scale_inv{suffix}")
        assert_identical(data, expected_data, name=f"{name}data{suffix}")


def assert_quantized(result: te.QuantizedTensor, values: Tensor, request: Request, delayed: Delayed) -> None:
    assert (result.shape, result.dtype) == (values.shape, values.dtype), f"got {result} for {values.shape}"
    data = None if result.data is None else as_matrix(result.data)
    assert (result.scale_inv is None, result.scale_inv_t is None) == (data is None, result.data_t is None)
    assert_outputs(Outputs(None, data, result.scale_inv, result.data_t, result.scale_inv_t), values, request, delayed)


class Cast:
    """A public quantizer, and what it must make of a tensor."""

    def __init__(
        self,
        trial: Trial,
        scaling: tuple[tuple[int, int], str],
        fp8: torch.dtype,
        usage: tuple[bool, bool],
        epsilon: float = 0.0,
    ) -> None:
        block, rule = scaling
        self.delayed = Delayed.drawn(trial) if rule == "given" else Delayed()
        self.spec = Spec(fp8, block, rule, 0.0 if block == MX_BLOCK else epsilon)
        self.usage = usage
        self.quantizer = make_quantizer(self.spec, usage, self.delayed.scale, self.delayed.amax)

    def check(self, result: te.QuantizedTensor, values: Tensor) -> None:
        assert_quantized(result, values, Request(values.dtype, False, self.spec, *self.usage), self.delayed)
