"""The linear stage: what a layer's three GEMMs ask of their operands' producers, and the GEMMs themselves.

High precision is the case with no spec: the operands are then dense, and the products plain.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from te_norms.gemm.matmul import fp8_matmul
from te_norms.gemm.routes import Product, folded, padding_for, plan_product, route_for
from te_norms.quantization.cast import cast, recast
from te_norms.quantization.delayed import Slot
from te_norms.quantization.outputs import Outputs, Request, Requested
from te_norms.quantization.scheme import Scheme
from te_norms.quantization.spec import TENSOR, Spec
from te_norms.runtime.device import Capabilities
from te_norms.runtime.shapes import as_matrix

Saved = tuple[Requested, Requested]  # an operand of a backward GEMM, and its scales


class Needs(NamedTuple):
    """Which gradients a layer computes; those of its parameters by their dtypes."""

    input: bool
    weight: torch.dtype | None
    bias: torch.dtype | None


class LinearPlan(NamedTuple):
    dtype: torch.dtype
    needs: Needs
    input: Request
    weight: Request
    gradient: Request
    input_replay: Request | None  # backward makes the transposed copy itself, rather than have it saved
    weight_replay: Request | None
    fprop: Product | None
    dgrad: Product | None
    wgrad: Product | None


def operand_specs(scheme: Scheme, device: Capabilities) -> tuple[Spec, Spec, Spec]:
    """The formats in which the input, the weight and the gradient reach the GEMMs of `device`."""
    x, weight, gradient = (spec.on(device) for spec in scheme[:3])
    route = route_for(x, weight, device, scheme.exact)
    if route == "mx":
        return x._replace(swizzled=True), weight._replace(swizzled=True), gradient._replace(swizzled=True)
    if route == "folded" and x.rule == "ceil":
        # Rounding straight onto the folded grid gives a nearest neighbour of the MXFP8 value, as folding it would,
        # and saves a pass. Under the floor rule blocks clip, so they are cast first and folded by the GEMM.
        return folded(x), folded(weight), folded(gradient)
    return x, weight, gradient


def _requests(
    spec: Spec | None, dtype: torch.dtype, unset: bool, transposed: bool, replayed: bool
) -> tuple[Request, Request | None]:
    """An operand's request in forward, and in backward if its transposed copy is made there."""
    if spec is None:
        return Request(dtype, True), Request(dtype, True) if transposed and replayed else None
    request = Request(
        dtype, False, spec, True, transposed and not replayed, padding_for(spec), scale_may_be_unset=unset
    )
    if not (transposed and replayed):
        return request, None
    replay = request._replace(rowwise=False, columnwise=True, scale_may_be_unset=False)
    return request._replace(keep_scale=spec.block == TENSOR), replay


def plan_linear(
    scheme: Scheme | None,
    device: Capabilities,
    dtype: torch.dtype,
    needs: Needs,
    unset: tuple[bool, bool, bool],
    input_dtype: torch.dtype,
    gradient_dtype: torch.dtype,
    replay_input: bool,
    replay_weight: bool,
    input_spec: Spec | None = None,
) -> LinearPlan:
    """`unset` says which delayed scales may lack history. The input and the gradient are rounded to their dtypes before
    they are cast; the weight is cast as it is. `input_spec` is that of an input that is already quantized."""
    needs_weight = needs.weight is not None
    if scheme is None:
        x_request, x_replay = _requests(None, dtype, False, needs_weight, replay_input)
        w_request, w_replay = _requests(None, dtype, False, needs.input, replay_weight)
        gradient = Request(dtype, needs.input or needs_weight, sum_dtype=needs.bias)
        return LinearPlan(dtype, needs, x_request, w_request, gradient, x_replay, w_replay, None, None, None)

    x, weight, grad = operand_specs(scheme, device)
    x = input_spec or x
    x_request, x_replay = _requests(x, input_dtype, unset[0], needs_weight, replay_input)
    w_request, w_replay = _requests(weight, torch.float32, unset[1], needs.input, replay_weight)
    gradient = Request(
        gradient_dtype, False, grad, needs.input, needs_weight, padding_for(grad), needs.bias, False, unset[2]
    )
    fast_fprop, fast_dgrad, fast_wgrad = scheme.fast_accumulation
    fprop = plan_product(x, weight, dtype, device, fast_fprop, scheme.exact)
    dgrad = plan_product(grad, weight, dtype, device, fast_dgrad, scheme.exact) if needs.input else None
    wgrad = plan_product(grad, x, needs.weight, device, fast_wgrad, scheme.exact) if needs.weight else None
    return LinearPlan(dtype, needs, x_request, w_request, gradient, x_replay, w_replay, fprop, dgrad, wgrad)


def prepare(request: Request, tensor: Tensor, slot: Slot) -> Outputs:
    """An operand that no other kernel produces."""
    if request.spec is not None:
        return cast(request, tensor, *slot)
    sums = None
    if request.sum_dtype is not None or slot.amax is not None:
        sums = cast(request._replace(dense=False), tensor, None, slot.amax).column_sums
    return Outputs(tensor if tensor.dtype == request.dtype else tensor.to(request.dtype), column_sums=sums)


def to_save(operand: Outputs, source: Tensor, replay: Request | None) -> Saved:
    return operand.for_backward() if replay is None else (source, operand.scale)


def from_saved(saved: Saved, replay: Request | None) -> Saved:
    if replay is None:
        return saved
    return prepare(replay, saved[0], Slot(saved[1])).for_backward()


def forward_product(plan: LinearPlan, x: Outputs, weight: Outputs, bias: Tensor | None, rows: int, cols: int) -> Tensor:
    if plan.fprop is not None:
        return fp8_matmul(plan.fprop, x.data, x.scale_inv, weight.data, weight.scale_inv, bias, rows, cols)
    return torch.nn.functional.linear(as_matrix(x.dense), weight.dense, None if bias is None else bias.to(plan.dtype))


def input_gradient(plan: LinearPlan, gradient: Outputs, weight: Saved, rows: int, cols: int) -> Tensor:
    matrix, scale_inv = from_saved(weight, plan.weight_replay)
    if plan.dgrad is not None:
        return fp8_matmul(plan.dgrad, gradient.data, gradient.scale_inv, matrix, scale_inv, None, rows, cols)
    return torch.mm(as_matrix(gradient.dense), matrix)


def weight_gradient(plan: LinearPlan, gradient: Saved, x: Saved, rows: int, cols: int) -> Tensor:
    if plan.wgrad is not None:
        return fp8_matmul(plan.wgrad, *gradient, *x, None, rows, cols)
    left, right = as_matrix(gradient[0]).T, as_matrix(x[0])
    if left.is_cuda and plan.needs.weight == torch.float32 != left.dtype and left.numel():
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.mm(left, right).to(plan.needs.weight)


def rounded_through(spec: Spec, matrix: Tensor) -> Tensor:
    """`matrix` after a round trip through FP8."""
    spec = spec._replace(swizzled=False)
    out = cast(Request(matrix.dtype, spec=spec, rowwise=True), matrix, None, None)
    return recast(spec, Request(matrix.dtype, dense=True), out.data, out.scale_inv).dense
