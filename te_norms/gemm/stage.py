"""The linear stage: what a layer's three GEMMs ask of their operands' producers, and the GEMMs themselves.

High precision is the case with no spec: the operands are then dense, and the products plain.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from te_norms.gemm.flops import count_product
from te_norms.gemm.matmul import fp8_matmul
from te_norms.gemm.routes import Product, folded, padding_for, plan_product, route_for
from te_norms.quantization.cast import cast, recast
from te_norms.quantization.outputs import Matrix, Outputs, Request
from te_norms.quantization.scheme import Scheme
from te_norms.quantization.slots import GemmSlots, Slot
from te_norms.quantization.spec import TENSOR, Spec
from te_norms.runtime.device import Capabilities
from te_norms.runtime.internals import autocast_disabled
from te_norms.runtime.shapes import as_matrix
from te_norms.runtime.steps import from_torch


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
    input_rebuild: Request | None  # backward makes the transposed copy itself, rather than have it saved
    weight_rebuild: Request | None
    fprop: Product | None
    dgrad: Product | None
    wgrad: Product | None

    def for_backward(self, operand: Outputs) -> Matrix:
        """What a backward GEMM reads of the input or the weight. One in high precision decodes the forward's FP8."""
        if self.dgrad is None and self.wgrad is None and operand.data is not None:
            return Matrix(operand.data, operand.scale_inv)
        return operand.for_backward()


def operand_specs(scheme: Scheme, device: Capabilities) -> tuple[Spec, Spec, Spec]:
    """The formats in which the input, the weight and the gradient reach the GEMMs of `device`."""
    x, weight, gradient = (spec.on(device) for spec in scheme[:3])
    route = route_for(x, weight, device, scheme.exact)
    if route == "mx":
        return x._replace(swizzled=True), weight._replace(swizzled=True), gradient._replace(swizzled=True)
    if route == "folded" and x.rule == "ceil":
        # One cast with the folded scales saves a pass, and is no less accurate than an MXFP8 cast and then a fold.
        # The floor rule clips within each 32 elements, so there the GEMM folds after the cast.
        return folded(x), folded(weight), folded(gradient)
    return x, weight, gradient


def _requests(
    spec: Spec | None, dtype: torch.dtype, unset: bool, transposed: bool, rebuilt: bool
) -> tuple[Request, Request | None]:
    """An operand's request in forward, and in backward if its transposed copy is made there."""
    if spec is None:
        return Request(dtype, True), Request(dtype, True) if transposed and rebuilt else None
    request = Request(dtype, False, spec, True, transposed and not rebuilt, padding_for(spec), scale_may_be_unset=unset)
    if not (transposed and rebuilt):
        return request, None
    rebuild = request._replace(rowwise=False, columnwise=True, scale_may_be_unset=False)
    return request._replace(keep_scale=spec.block == TENSOR), rebuild


def _overridden_requests(
    spec: Spec, dtype: torch.dtype, original: Request | None, needed: bool, rebuilt: bool
) -> tuple[Request, Request | None]:
    """`_requests` for a backward in high precision, which reads the `original` operand, or else the forward's FP8."""
    request = Request(dtype, False, spec, True, False, padding_for(spec))
    if not needed or original is not None:
        return request, original if needed else None
    return (request._replace(keep_scale=spec.block == TENSOR), request) if rebuilt else (request, None)


def plan_linear(
    scheme: Scheme | None,
    device: Capabilities,
    dtype: torch.dtype,
    needs: Needs,
    unset: GemmSlots,
    input_dtype: torch.dtype,
    gradient_dtype: torch.dtype,
    rebuild_input: bool,
    rebuild_weight: bool,
    input_spec: Spec | None = None,
) -> LinearPlan:
    """`unset` says which delayed scales may lack history. The input and the gradient are rounded to their dtypes before
    they are cast; the weight is cast as it is. `input_spec` is that of an input that is already quantized."""
    needs_weight = needs.weight is not None
    dense_gradient = Request(dtype, needs.input or needs_weight, sum_dtype=needs.bias)
    if scheme is None:
        x_request, x_rebuild = _requests(None, dtype, False, needs_weight, rebuild_input)
        w_request, w_rebuild = _requests(None, dtype, False, needs.input, rebuild_weight)
        return LinearPlan(dtype, needs, x_request, w_request, dense_gradient, x_rebuild, w_rebuild, None, None, None)

    x, weight, grad = operand_specs(scheme, device)
    x = input_spec or x
    fast_fprop, fast_dgrad, fast_wgrad = scheme.fast_accumulation
    fprop = plan_product(x, weight, dtype, device, fast_fprop, scheme.exact)
    if scheme.backward_override is not None:
        original = Request(dtype, True) if scheme.backward_override == "high_precision" else None
        x_original = original if input_spec is None else None  # an input that came in FP8 has none
        x_request, x_rebuild = _overridden_requests(x, input_dtype, x_original, needs_weight, rebuild_input)
        w_request, w_rebuild = _overridden_requests(weight, torch.float32, original, needs.input, rebuild_weight)
        return LinearPlan(dtype, needs, x_request, w_request, dense_gradient, x_rebuild, w_rebuild, fprop, None, None)

    x_request, x_rebuild = _requests(x, input_dtype, unset.input, needs_weight, rebuild_input)
    w_request, w_rebuild = _requests(weight, torch.float32, unset.weight, needs.input, rebuild_weight)
    gradient = Request(gradient_dtype, False, grad, needs.input, needs_weight, padding_for(grad), needs.bias)
    gradient = gradient._replace(scale_may_be_unset=unset.gradient, ends_step=True)
    dgrad = plan_product(grad, weight, dtype, device, fast_dgrad, scheme.exact) if needs.input else None
    wgrad = plan_product(grad, x, needs.weight, device, fast_wgrad, scheme.exact) if needs.weight else None
    return LinearPlan(dtype, needs, x_request, w_request, gradient, x_rebuild, w_rebuild, fprop, dgrad, wgrad)


def prepare(request: Request, tensor: Tensor, slot: Slot) -> Outputs:
    """An operand that no other kernel produces."""
    if request.spec is not None:
        return cast(request, tensor, *slot)
    sums = None
    if request.sum_dtype is not None or slot.amax is not None:
        sums = cast(request._replace(dense=False), tensor, None, slot.amax).column_sums
    return Outputs(tensor if tensor.dtype == request.dtype else tensor.to(request.dtype), column_sums=sums)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with autocast_disabled():
        return torch.nn.functional.linear(as_matrix(x), weight, None if bias is None else bias.to(weight.dtype))


def _values(plan: LinearPlan, request: Request, operand: Matrix) -> Tensor:
    """An operand of a backward GEMM in high precision. If it has to be decoded, it keeps its padding."""
    return operand.data if operand.scale_inv is None else decoded(request._replace(dtype=plan.dtype), operand)


def _times_weight(gradient: Tensor, weight: Tensor, inputs: int) -> Tensor:
    with autocast_disabled():
        return torch.mm(as_matrix(gradient), weight[: gradient.shape[-1], :inputs])


def _times_input(gradient: Tensor, x: Tensor, inputs: int, dtype: torch.dtype) -> Tensor:
    left = as_matrix(gradient).T
    right = as_matrix(x)[: left.shape[1], :inputs]
    with autocast_disabled():
        if left.is_cuda and dtype == torch.float32 != left.dtype and left.numel():
            return torch.mm(left, right, out_dtype=torch.float32)
        return torch.mm(left, right).to(dtype)


def forward_product(
    plan: LinearPlan, x: Outputs, weight: Outputs, bias: Tensor | None, tokens: int, outputs: int, inputs: int
) -> Tensor:
    """Each of the three products takes the layer's sizes without their padding."""
    if plan.fprop is None:
        return from_torch((tokens, outputs), plan.dtype, _linear, x.dense, weight.dense, bias)
    count_product(tokens, outputs, inputs)
    return fp8_matmul(plan.fprop, x.data, x.scale_inv, weight.data, weight.scale_inv, bias, tokens, outputs)


def input_gradient(
    plan: LinearPlan, gradient: Outputs, weight: Matrix, tokens: int, outputs: int, inputs: int
) -> Tensor:
    if plan.dgrad is None:
        values = _values(plan, plan.weight, weight)
        return from_torch((tokens, inputs), plan.dtype, _times_weight, gradient.dense, values, inputs)
    count_product(tokens, inputs, outputs)
    return fp8_matmul(plan.dgrad, gradient.data, gradient.scale_inv, *weight, None, tokens, inputs)


def weight_gradient(plan: LinearPlan, gradient: Matrix, x: Matrix, tokens: int, outputs: int, inputs: int) -> Tensor:
    dtype = plan.needs.weight
    assert dtype is not None
    if plan.wgrad is None:
        values = _values(plan, plan.input, x)
        return from_torch((outputs, inputs), dtype, _times_input, gradient.data, values, inputs, dtype)
    count_product(outputs, inputs, tokens)
    return fp8_matmul(plan.wgrad, *gradient, *x, None, outputs, inputs)


def rounding_request(spec: Spec, dtype: torch.dtype) -> Request:
    """Asks for FP8 that is only to be decoded again."""
    return Request(dtype, spec=spec._replace(swizzled=False), rowwise=True)


def decoded(request: Request, out: Outputs | Matrix) -> Tensor:
    """The values in the rowwise FP8 data that answered `request`."""
    assert request.spec is not None
    return recast(request.spec, Request(request.dtype, dense=True), out.data, out.scale_inv).dense
