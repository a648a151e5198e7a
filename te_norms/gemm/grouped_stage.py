"""The linear stage for a layer of experts: `stage.py`'s plan, with a weight for each group of rows."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from te_norms.gemm.flops import count_product
from te_norms.gemm.grouped import fp8_matmul_by_depth, fp8_matmul_by_rows, fp8_matmul_by_rows_with_peaks
from te_norms.gemm.grouped_plain import matmul_by_depth, matmul_by_rows
from te_norms.gemm.routes import Product
from te_norms.gemm.stage import LinearPlan
from te_norms.quantization.cast import cast_groups, cast_stack
from te_norms.quantization.groups import SLAB, Groups
from te_norms.quantization.outputs import Matrix, Outputs, Request
from te_norms.quantization.peaks import WithPeaks
from te_norms.quantization.slots import Slot
from te_norms.quantization.spec import TENSOR


class Grouping(NamedTuple):
    experts: int
    transposed: bool = False  # each weight is stored as (inputs, outputs)

    def sizes(self, weight_shape: Sequence[int]) -> tuple[int, int]:
        """One expert's outputs and inputs. Their matrices may be stacked, or one above the other."""
        height, width = math.prod(weight_shape[:-1]) // self.experts, weight_shape[-1]
        return (width, height) if self.transposed else (height, width)


def in_slabs(plan: LinearPlan) -> LinearPlan:
    def padded(request: Request | None) -> Request | None:
        return request if request is None or request.spec is None else request._replace(pad=SLAB)

    names = "input", "weight", "gradient", "input_rebuild", "weight_rebuild"
    return plan._replace(**{name: padded(getattr(plan, name)) for name in names})  # type: ignore[arg-type]


def weights_from(grouping: Grouping, request: Request, cast: Callable[[Request], Outputs]) -> Outputs:
    """`cast` takes the weights as they are stored. Transposed ones need no copy: their FP8 directions trade places."""
    if not grouping.transposed or request.spec is None:
        return cast(request)
    out = cast(request._replace(rowwise=request.columnwise, columnwise=request.rowwise))
    shares_scale = request.spec.block == TENSOR and out.scale_inv_t is None
    return Outputs(
        None, out.data_t, out.columnwise_scale_inv, out.data, None if shares_scale else out.scale_inv, out.scale
    )


def cast_weights(grouping: Grouping, request: Request, parts: tuple[Tensor, ...], scale: Tensor | None) -> Outputs:
    return weights_from(grouping, request, lambda own: cast_stack(own, parts, grouping.experts, scale))


def prepare(request: Request, groups: Groups, tensor: Tensor, slot: Slot) -> Outputs:
    """`stage.prepare` for rows, which are gathered if `groups` says so."""
    if request.spec is not None or groups.slots is not None:
        return cast_groups(request, groups, tensor, *slot)
    sums = None
    if request.sum_dtype is not None or slot.amax is not None:
        sums = cast_groups(request._replace(dense=False), groups, tensor, None, slot.amax).column_sums
    return Outputs(tensor.to(request.dtype), column_sums=sums)


def _fp8_product(
    product: Product, groups: Groups, a: Outputs, b: Matrix, bias: Tensor | None, peaks: bool, rows: int, cols: int
) -> WithPeaks:
    if peaks:
        return fp8_matmul_by_rows_with_peaks(product, groups, Matrix(a.data, a.scale_inv), b, bias, rows, cols)
    return WithPeaks(fp8_matmul_by_rows(product, groups, a.data, a.scale_inv, *b, bias, rows, cols))


def forward_product(
    plan: LinearPlan,
    grouping: Grouping,
    groups: Groups,
    x: Outputs,
    weight: Outputs,
    bias: Tensor | None,
    *sizes: int,
    peaks: bool = False,
) -> WithPeaks:
    """Each of the three products takes the rows of all groups, and one expert's outputs and inputs."""
    rows, outputs, inputs = sizes
    count_product(rows, outputs, inputs)
    if plan.fprop is None:
        return WithPeaks(matmul_by_rows(not grouping.transposed, groups, x.dense, weight.dense, bias, rows, outputs))
    return _fp8_product(plan.fprop, groups, x, Matrix(weight.data, weight.scale_inv), bias, peaks, rows, outputs)


def input_gradient(
    plan: LinearPlan,
    grouping: Grouping,
    groups: Groups,
    gradient: Outputs,
    weight: Matrix,
    *sizes: int,
    peaks: bool = False,
) -> WithPeaks:
    rows, outputs, inputs = sizes
    count_product(rows, inputs, outputs)
    if plan.dgrad is None:
        return WithPeaks(matmul_by_rows(grouping.transposed, groups, gradient.dense, weight.data, None, rows, inputs))
    return _fp8_product(plan.dgrad, groups, gradient, weight, None, peaks, rows, inputs)


def weight_gradient(
    plan: LinearPlan, grouping: Grouping, groups: Groups, gradient: Matrix, x: Matrix, *sizes: int
) -> Tensor:
    """Stacked, with each matrix as its weight is stored."""
    (rows, outputs, inputs), product, dtype = sizes, plan.wgrad, plan.needs.weight
    assert dtype is not None
    count_product(outputs, inputs, rows)
    left, right, shape = (x, gradient, (inputs, outputs)) if grouping.transposed else (gradient, x, (outputs, inputs))
    if product is None:
        return matmul_by_depth(dtype, groups, left.data, right.data)
    product = product._replace(a=product.b, b=product.a) if grouping.transposed else product
    return fp8_matmul_by_depth(product, groups, *left, *right, *shape)
