"""`rms_norm` and `layer_norm` against float64, and fused with a cast against the two steps apart."""

from typing import Any, NamedTuple

import torch
from hypothesis import strategies as st
from torch import Tensor

import te_norms as te
from te_norms.norms.dispatch import norm_rebuild
from te_norms.norms.types import NormOptions
from te_norms.quantization.outputs import Request
from te_norms.runtime.checks import FLOAT_DTYPES
from te_norms.testing.compare import assert_identical
from te_norms.testing.float64 import FP32_SLACK, INPUT_LIMIT, PARAMETER_LIMIT, Bounded, NormReference, as_double
from te_norms.testing.properties.casting import Cast, encoder
from te_norms.testing.properties.quantizers import FORMATS, Scaling
from te_norms.testing.runner import Geometry, Trial, cases_of
from te_norms.testing.strategies import SCALINGS, USAGES

EPSILONS = st.sampled_from((1e-5, 1e-6, 0.1))
# A row kernel is compiled for each width: one lane, part of a chunk, and several chunks.
ROW_GEOMETRIES = (
    Geometry("ragged", 72),
    Geometry("ragged", 769, most_rows=40),
    Geometry("aligned", 256, most_rows=48),
    Geometry("ragged", 2880, most_rows=10),
    Geometry("aligned", 128, shifted=True),
    Geometry(1, 200),
    Geometry("ragged", 1),
)
_TOO_WIDE_FOR_REGISTERS = Geometry("ragged", 16400, most_rows=9)
_FEW_GEOMETRIES = (Geometry("ragged", 200), Geometry("aligned", 128), Geometry("ragged", 1040, most_rows=8))


class Stream(NamedTuple):
    """The residual stream's options."""

    added: bool = False
    returned: bool = False
    residual_in_fp32: bool = False
    sum_in_fp32: bool = False


STREAMS = (
    Stream(),
    Stream(added=True),
    Stream(returned=True),
    Stream(added=True, residual_in_fp32=True),
    Stream(added=True, sum_in_fp32=True),
    Stream(returned=True, sum_in_fp32=True),
)


class NormCall:
    """The drawn arguments of one call. `affine` names the parameters that it has."""

    def __init__(
        self,
        trial: Trial,
        centered: bool,
        affine: str,
        stream: Stream,
        dtype: torch.dtype,
        parameter_dtype: torch.dtype,
        geometry: Geometry,
        finite: bool = True,
    ) -> None:
        shape = trial.shape(geometry)
        self.centered, self.has_stream = centered, stream.added or stream.returned
        self.x = trial.tensor("x", shape, dtype, INPUT_LIMIT, finite)
        self.residual = self.weight = self.bias = None
        if stream.added:
            self.residual = trial.tensor(
                "residual", shape, torch.float32 if stream.residual_in_fp32 else dtype, INPUT_LIMIT
            )
        if "weight" in affine:
            self.weight = trial.tensor("weight", shape[-1:], parameter_dtype, PARAMETER_LIMIT)
        if "bias" in affine and centered:
            self.bias = trial.tensor("bias", shape[-1:], parameter_dtype, PARAMETER_LIMIT)
        self.eps, self.offset = trial.draw("eps", EPSILONS), float("offset" in affine)
        self.sum_dtype = torch.float32 if stream.residual_in_fp32 or stream.sum_in_fp32 else dtype
        self._keywords = {
            "return_residual": stream.returned,
            "residual_dtype": torch.float32 if stream.sum_in_fp32 else None,
            "weight_offset": self.offset,
        }

    def run(self, row_shape: tuple[int, ...] = (), **keywords: Any) -> tuple[Any, Tensor | None, Tensor, Tensor | None]:
        """`(y, mean, rstd, h)`. A `row_shape` splits the last dimension into several normalised ones."""
        x, residual, weight, bias = (
            tensor.unflatten(-1, row_shape) if row_shape and tensor is not None else tensor for tensor in self.inputs()
        )
        keywords |= self._keywords | {"residual": residual, "normalized_shape": row_shape or None, "return_stats": True}
        assert x is not None
        if self.centered:
            y, mean, rstd, *h = te.layer_norm(x, weight, bias, self.eps, **keywords)
        else:
            mean, (y, rstd, *h) = None, te.rms_norm(x, weight, self.eps, **keywords)
        assert (y.shape, rstd.shape, len(h)) == (x.shape, self.x.shape[:-1], self.has_stream)
        if row_shape:
            y, h = y.flatten(-len(row_shape)), [each.flatten(-len(row_shape)) for each in h]
        return y, mean, rstd, h[0] if h else None

    def inputs(self) -> tuple[Tensor | None, ...]:
        return self.x, self.residual, self.weight, self.bias

    def summed(self) -> Tensor:
        total = self.x.detach().cpu().float()
        return (total if self.residual is None else total + self.residual.detach().cpu().float()).to(self.sum_dtype)

    def gain(self) -> Tensor | None:
        return None if self.weight is None else self.weight.detach().cpu().float() + self.offset


def stated_rounding(call: NormCall, mean: Tensor | None, rstd: Tensor, casting_mode: str) -> Bounded:
    """The output from the op's own statistics, rounded to the input's dtype wherever `casting_mode` says."""

    def rounded(values: Tensor, *modes: str) -> Tensor:
        return values.to(call.x.dtype).float() if casting_mode in modes else values

    deviation = call.summed().float() - (0.0 if mean is None else mean.cpu()[..., None])
    y = rounded(rounded(deviation, "none") * rounded(rstd.cpu()[..., None], "none"), "llama", "none")
    if (gain := call.gain()) is not None:
        y = rounded(y * rounded(gain, "none"), "none")
    bias = torch.zeros(()) if call.bias is None else as_double(call.bias)
    return Bounded(y.double() + bias, FP32_SLACK * (y.double().abs() + bias.abs()))


def norm_matches_float64(
    trial: Trial,
    centered: bool,
    affine: str,
    stream: Stream,
    casting_mode: str,
    dtype: torch.dtype,
    fp32: str,
    frozen: str,
    geometry: Geometry,
) -> None:
    """`fp32` names what is in fp32 whatever the input's dtype, and `frozen` what needs no gradient."""
    call = NormCall(trial, centered, affine, stream, dtype, torch.float32 if "parameters" in fp32 else dtype, geometry)
    inputs = dict(zip(("x", "residual", "weight", "bias"), call.inputs(), strict=True))
    leaves = {name: t.requires_grad_() for name, t in inputs.items() if t is not None and name not in frozen.split()}
    width, out_dtype = call.x.shape[-1], torch.float32 if "output" in fp32 else dtype
    row_shape = trial.draw("row shape", st.sampled_from(((), (2, width // 2)))) if width % 32 == 0 else ()
    sm_margin = trial.draw("sm_margin", st.sampled_from((0, 1000, 3)))
    y, mean, rstd, h = call.run(row_shape, casting_mode=casting_mode, out_dtype=out_dtype, sm_margin=sm_margin)

    summed = call.summed()
    exact = NormReference(summed.reshape(-1, width), call.gain(), call.bias, call.eps, centered)
    if h is not None:
        assert_identical(h, summed, name="the residual stream")
    if mean is not None:
        exact.mean.check(mean, torch.float32, "mean")
    exact.rstd.check(rstd, torch.float32, "rstd")
    stated_rounding(call, mean, rstd, casting_mode).check(y, out_dtype, f"y, rounded as {casting_mode!r} states")
    if casting_mode in ("fp32", "gemma"):
        exact.y.check(y, out_dtype, "y")
    if leaves:
        _check_gradients(trial, exact, leaves, y, h if h is not None and h.requires_grad else None)


def _check_gradients(
    trial: Trial, exact: NormReference, leaves: dict[str, Tensor], y: Tensor, h: Tensor | None
) -> None:
    dy = trial.tensor("dy", y.shape, y.dtype, PARAMETER_LIMIT)
    if h is None:
        grads, dh = torch.autograd.grad(y, list(leaves.values()), dy), None
    else:
        dh = trial.tensor("dh", h.shape, h.dtype, PARAMETER_LIMIT)
        grads = torch.autograd.grad((y, h), list(leaves.values()), (dy, dh))
    dx, dweight, dbias = exact.gradients(dy, dh)
    for (name, leaf), grad in zip(leaves.items(), grads, strict=True):
        {"weight": dweight, "bias": dbias}.get(name, dx).check(grad, leaf.dtype, f"the gradient of {name}")


def norm_fusion_changes_no_byte(
    trial: Trial,
    centered: bool,
    stream: Stream,
    scaling: Scaling,
    fp8: torch.dtype,
    usage: tuple[bool, bool],
    dtype: torch.dtype,
    fp32_output: bool,
    keep: bool,
    geometry: Geometry,
    software: bool,
) -> None:
    call = NormCall(trial, centered, "weight bias", stream, dtype, dtype, geometry, finite=False)
    cast, out_dtype = Cast(trial, scaling, fp8, usage), torch.float32 if fp32_output else dtype
    with encoder(trial.device, software):
        fused, mean, rstd, h = call.run(quantizer=cast.quantizer, out_dtype=out_dtype, keep_high_precision=keep)
    plain, plain_mean, plain_rstd, plain_h = call.run(out_dtype=out_dtype)
    if plain_h is not None:
        assert_identical(h, plain_h, name="the residual stream")
    if not (_same_bits(mean, plain_mean) and _same_bits(rstd, plain_rstd)):
        plain = _from_own_statistics(call, mean, rstd, out_dtype)
    cast.check(fused, plain)
    if keep:
        assert_identical(fused.high_precision, plain, name="high_precision")


def _same_bits(a: Tensor | None, b: Tensor | None) -> bool:
    return a is None or b is None or torch.equal(a.view(torch.int32), b.view(torch.int32))


def _from_own_statistics(call: NormCall, mean: Tensor | None, rstd: Tensor, out_dtype: torch.dtype) -> Tensor:
    """Two kernels may sum a row in different orders. The statistics must then still be right, and explain each byte."""
    summed = call.summed().reshape(-1, call.x.shape[-1])
    mean, rstd = None if mean is None else mean.reshape(-1), rstd.reshape(-1)
    finite = summed.isfinite().all(1)
    exact = NormReference(summed[finite], None, None, call.eps, call.centered)
    exact.rstd.check(rstd.cpu()[finite], torch.float32, "rstd")
    if mean is not None:
        exact.mean.check(mean.cpu()[finite], torch.float32, "mean")
    options, request = NormOptions(call.centered, call.eps, call.offset), Request(out_dtype, dense=True)
    rebuilt = norm_rebuild(options, request, summed.to(rstd.device), mean, rstd, call.weight, call.bias, None)
    return rebuilt.dense.view(call.x.shape)


_FLOAT64_OPTIONS: dict[str, Any] = {
    "centered": (False, True),
    "affine": ("weight bias", "weight offset bias", "weight", "weight offset", "bias", ""),
    "stream": STREAMS,
    "casting_mode": ("fp32", "llama", "none", "gemma"),
    "dtype": (torch.bfloat16, *FLOAT_DTYPES),
    "fp32": ("", "parameters", "", "output", "parameters output"),
    "frozen": ("", "", "", "x", "weight", "residual bias", "x residual", "weight bias"),
}
_FUSION_OPTIONS: dict[str, Any] = {
    "centered": (False, True),
    "stream": STREAMS[:2],
    "scaling": SCALINGS,
    "fp8": FORMATS,
    "usage": (USAGES[0], *USAGES),
    "dtype": (torch.bfloat16, torch.bfloat16, *FLOAT_DTYPES),
    "fp32_output": (False, False, True),
    "keep": (False, False, True),
    "software": (False, False, False, True),
}
_WIDE: dict[str, Any] = {"label": "wide", "geometry": (_TOO_WIDE_FOR_REGISTERS,)}
CASES = [
    *cases_of(norm_matches_float64, 14, 28, geometry=ROW_GEOMETRIES, **_FLOAT64_OPTIONS),
    *cases_of(
        norm_fusion_changes_no_byte, 6, 22, geometry=(*_FEW_GEOMETRIES * 2, ROW_GEOMETRIES[4]), **_FUSION_OPTIONS
    ),
    # Wide rows take the interpreter seconds each, so the quick profile leaves them out.
    *cases_of(norm_matches_float64, 0, 4, **_WIDE, **_FLOAT64_OPTIONS),
    *cases_of(norm_fusion_changes_no_byte, 0, 2, **_WIDE, **_FUSION_OPTIONS),
]
