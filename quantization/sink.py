"""The host side of the quantizing store: its pointers, and its compile-time description."""

import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_norms.quantization.formats import E4M3, ENCODINGS
from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.reference import STEP_WITHOUT_GRADIENT
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, WHOLE, Spec
from te_norms.runtime.device import Capabilities
from te_norms.runtime.steps import zeros

PAIRWISE_ROWS = 32


class Sink(NamedTuple):
    """Every pass of an op gets the same pointers."""

    dense: Tensor | None
    dense_stride: int
    data: Tensor | None
    scale_inv: Tensor | None
    data_t: Tensor | None
    scale_inv_t: Tensor | None
    scale: Tensor | None
    given_scale: Tensor | None
    amax: Tensor | None
    measured: Tensor | None  # from the measuring pass: the tensor's amax, or each row's
    measured_t: Tensor | None  # and each column's
    partial_sums: Tensor | None
    progress: Tensor | None = None  # if one launch measures and casts: for each group, its programs that have measured


class Shift(NamedTuple):
    """How far one matrix of a stack lies from the sink's pointers."""

    row: Any
    codes: Any
    scales: Any
    scales_t: Any
    group: Any
    given_scale: Any
    partial_sums: Any
    progress: Any
    awaited: Any  # the count that this must reach


class StoreFormat(NamedTuple):
    """What one pass does, then how it quantizes."""

    dense: bool
    sums: bool
    record: bool  # raise the caller's amax
    rowwise: bool
    columnwise: bool
    measure: bool  # take the amaxes that those two directions need, and cast nothing
    skippable: bool  # a measuring pass that is needed only if the given scale turns out to be unset
    whole_rows: bool  # a program holds entire rows: row scales need no measuring pass, and the amax is recorded last
    interleave: int  # rows that a thread packs together for the transposed copy

    dtype: str
    pad: int
    block_rows: int
    block_cols: int
    rule: str
    epsilon_bits: int
    least_amax_bits: int
    e8m0: bool
    scale_layout: str
    native_cast: bool
    fp8_max: float
    max_exponent: int
    mantissa_bits: int
    bias: int
    fnuz: bool
    max_mantissa: int

    backwards: bool = False  # the last tiles come first, as they do in every measuring pass
    phased: bool = False  # other programs of this launch run the `measuring` format, and a cast waits for its group's
    measuring: Any = None
    pairwise: bool = False  # sums span `PAIRWISE_ROWS`, in an order that another kernel can keep too

    @property
    def casts(self) -> bool:
        return self.rowwise or self.columnwise

    @property
    def idle(self) -> bool:
        return not (self.dense or self.sums or self.record or self.casts)

    def only(self, **jobs: bool) -> "StoreFormat":
        """The same format, doing nothing but `jobs`."""
        nothing = dict.fromkeys(("dense", "sums", "record", "rowwise", "columnwise", "measure", "skippable"), False)
        return self._replace(**(nothing | jobs))  # type: ignore[arg-type]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _float_bits(value: float) -> int:
    return int(struct.unpack("i", struct.pack("f", value))[0])


def _scale_layout(spec: Spec, pad: int) -> str:
    if spec.swizzled:
        return "swizzled"
    if spec.block == BLOCK_1D:
        return "column_major"
    return "padded_rows" if spec.block == BLOCK_2D and pad > 1 else "row_major"


def store_format(request: Request, record: bool, device: Capabilities) -> StoreFormat:
    """The format of a pass that does all that `request` asks."""
    spec = request.spec or Spec(E4M3)
    encoding = ENCODINGS[spec.dtype]
    return StoreFormat(
        dense=request.dense,
        sums=request.sum_dtype is not None,
        record=record,
        rowwise=request.spec is not None and request.rowwise,
        columnwise=request.spec is not None and request.columnwise,
        measure=False,
        skippable=False,
        whole_rows=False,
        interleave=1,
        dtype=dtype_name(request.dtype),
        pad=request.pad,
        block_rows=spec.block[0],
        block_cols=spec.block[1],
        rule=spec.rule,
        epsilon_bits=_float_bits(spec.amax_epsilon),
        least_amax_bits=_float_bits(STEP_WITHOUT_GRADIENT) if record and request.ends_step else 0,
        e8m0=spec.e8m0,
        scale_layout=_scale_layout(spec, request.pad),
        native_cast=device.native_cast and not encoding.fnuz,
        fp8_max=encoding.max,
        max_exponent=encoding.max_exponent,
        mantissa_bits=encoding.mantissa_bits,
        bias=encoding.bias,
        fnuz=encoding.fnuz,
        max_mantissa=_float_bits(encoding.max) & 0x7FFFFF,
    )


def measuring_format(full: StoreFormat, request: Request, has_scale: bool) -> StoreFormat:
    """The pass that must come before `full`; idle if its scales are given, or lie within a tile."""
    if not full.casts or full.block_cols != WHOLE or (has_scale and not request.scale_may_be_unset):
        return full.only()
    return full.only(measure=True, skippable=has_scale, rowwise=full.rowwise, columnwise=full.columnwise)


def _as_bytes(data: Tensor | None) -> Tensor | None:
    return None if data is None else data.view(torch.uint8)


def make_sink(
    full: StoreFormat,
    measures: bool,
    out: Outputs,
    cols: int,
    scale: Tensor | None,
    amax: Tensor | None,
    partial_sums: Tensor | None,
    device: torch.device,
) -> Sink:
    dense, data, scale_inv, data_t, scale_inv_t, scale_out, _ = out
    if not full.native_cast:
        data, data_t = _as_bytes(data), _as_bytes(data_t)
    measured = [
        zeros(each.numel(), device) if measures and each is not None else None for each in (scale_inv, scale_inv_t)
    ]
    stride = cols if dense is None or dense.is_contiguous() else dense.stride(0)
    results = dense, stride, data, scale_inv, data_t, scale_inv_t, scale_out
    return Sink(*results, scale, amax, measured[0], measured[1], partial_sums)
