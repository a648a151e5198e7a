"""Compares what a cast gave with the values that it was given."""

import dataclasses
import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from te_norms.quantization import reference
from te_norms.quantization.formats import ENCODINGS
from te_norms.quantization.groups import Groups, spans
from te_norms.quantization.outputs import Matrix, Outputs, Request
from te_norms.quantization.spec import ROW, TENSOR, Spec
from te_norms.quantization.stacks import matrix_of_group, rows_of_group
from te_norms.runtime.shapes import as_matrix

_ROUNDING_SLACK = 1 + 2.0**-20  # an exact scale can put the amax itself a last bit above the limit


@dataclasses.dataclass(eq=False)
class Tally:
    amax: Tensor
    counts: Tensor  # clipped, flushed
    elements: int

    def plus(self, other: "Tally") -> "Tally":
        device = self.amax.device
        amax = torch.maximum(self.amax, other.amax.to(device))
        return Tally(amax, self.counts + other.counts.to(device), self.elements + other.elements)


def _direction(out: Outputs, transposed: bool) -> Matrix:
    return Matrix(out.data_t, out.columnwise_scale_inv) if transposed else Matrix(out.data, out.scale_inv)


def _measure(values: Tensor, cast: Matrix, spec: Spec, transposed: bool) -> Tally:
    values, (data, scale_inv) = values.float().T if transposed else values.float(), cast
    rows, cols = values.shape
    if spec.swizzled:
        scale_inv = reference.unswizzle(scale_inv)
    elif spec.block == ROW:
        scale_inv = scale_inv[:rows]  # the rest is padding
    limit = reference.dequantize(torch.full_like(values, ENCODINGS[spec.dtype].max), scale_inv, spec.block)
    clipped = values.abs() > limit * _ROUNDING_SLACK
    flushed = (values != 0) & (data[:rows, :cols].float() == 0)
    return Tally(reference.block_amax(values, TENSOR), torch.stack((clipped.sum(), flushed.sum())), values.numel())


def _total(tallies: Iterable[Tally], like: Tensor) -> Tally:
    nothing = Tally(like.new_zeros(1, dtype=torch.float32), like.new_zeros(2, dtype=torch.int64), 0)
    return functools.reduce(Tally.plus, tallies, nothing)


def of_matrix(values: Tensor, out: Outputs, spec: Spec) -> Tally:
    transposed = out.data is None
    return _measure(as_matrix(values), _direction(out, transposed), spec, transposed)


def of_groups(values: Tensor, out: Outputs, spec: Spec, groups: Groups) -> Tally:
    """Of sorted rows. Those in no group, and the slabs that none uses, hold garbage."""
    transposed = out.data is None
    stack = _direction(out, transposed)
    casts = ((values[span.rows], rows_of_group(spec, stack, span, transposed)) for span in spans(groups))
    return _total((_measure(*cast, spec, transposed) for cast in casts), values)


def of_weights(parts: list[Tensor], out: Outputs, request: Request, transposed: bool) -> Tally:
    """Of one direction of the experts' weights, which `parts` has one by one or in a single tensor."""
    stack, spec = _direction(out, transposed), request.spec
    assert spec is not None
    matrices = parts if len(parts) > 1 else parts[0].reshape(len(stack.data), -1, parts[0].shape[-1])
    casts = ((matrix.to(request.dtype), matrix_of_group(spec, stack, group)) for group, matrix in enumerate(matrices))
    return _total((_measure(*cast, spec, transposed) for cast in casts), parts[0])
