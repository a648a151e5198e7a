"""The linear stage: what a layer's three GEMMs ask of their operands' producers, and the GEMMs themselves.

High precision is the case with no spec: the operands are then dense, and the products plain.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_norms.gemm.flops import count_product
from te_norms.gemm.matmul import Factors, Operand, fp8_matmul, fp8_matmul_parts, fp8_matmul_with_peaks, plus_product
from te_norms.gemm.routes import Product, folded, padding_for, plan_product, route_for
from te_norms.quantization.cast import cast, recast
from te_norms.quantization.outputs import Matrix, Outputs, Request
from te_norms.quantization.peaks import WithPeaks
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
    down: torch.dtype | None = None  # the factors of an adapter
    up: torch.dtype | None = None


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


def with_adapter(plan: LinearPlan, rebuild_input: bool) -> LinearPlan:
    """An adapter reads the layer's input and its result's gradient in high precision."""

    def dense(request: Request | None) -> Request:
        return Request(plan.dtype, True) if request is None else request._replace(dtype=plan.dtype, dense=True)

    rebuild = plan.input_rebuild and plan.input_rebuild._replace(dtype=plan.dtype)  # it must round as forward did
    rebuild = dense(rebuild) if rebuild_input and plan.needs.down else rebuild
    return plan._replace(input=dense(plan.input), gradient=dense(plan.gradient), input_rebuild=rebuild)


def prepare(request: Request, tensor: Tensor, slot: Slot) -> Outputs:
    """An operand that no other kernel produces."""
    out = Outputs()
    if request.spec is not None or request.sum_dtype is not None or slot.amax is not None:
        out = cast(request._replace(dense=False), tensor, None if request.spec is None else slot.scale, slot.amax)
    if request.spec is not None and not request.dense:
        return out
    return out._replace(dense=tensor if tensor.dtype == request.dtype else tensor.to(request.dtype))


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


def _fp8_product(
    product: Product, a: Outputs, b: Matrix, bias: Any, factors: Factors, peaks: bool, rows: int, cols: int
) -> WithPeaks:
    """`b` may hold a tuple of parts, and one of their scales."""
    parts, scales = (each if isinstance(each, tuple) else (each,) for each in b)
    if peaks:
        left = Operand(product.a, a.data, a.scale_inv)
        right = [Operand(product.b, *part) for part in zip(parts, scales, strict=True)]
        if found := fp8_matmul_with_peaks(product, left, right, bias, factors, rows, cols):
            return found
    if not factors and not isinstance(b.data, tuple):
        return WithPeaks(fp8_matmul(product, a.data, a.scale_inv, *b, bias, rows, cols))
    return WithPeaks(fp8_matmul_parts(product, a.data, a.scale_inv, parts, scales, bias, factors, rows, cols))


def forward_product(
    plan: LinearPlan, x: Outputs, weight: Outputs, bias: Any, *sizes: int, factors: Factors = (), peaks: bool = False
) -> WithPeaks:
    """Each of the three products takes the layer's tokens, outputs and inputs, without their padding.

    `peaks` asks for those, of a 16-bit product under whole-tensor scales. The GEMM may still give none.
    """
    tokens, outputs, inputs = sizes
    if plan.fprop is None:
        out = from_torch((tokens, outputs), plan.dtype, _linear, x.dense, weight.dense, bias)
        return WithPeaks(plus_product(out, factors))
    count_product(tokens, outputs, inputs)
    return _fp8_product(plan.fprop, x, Matrix(weight.data, weight.scale_inv), bias, factors, peaks, tokens, outputs)


def input_gradient(
    plan: LinearPlan, gradient: Outputs, weight: Matrix, *sizes: int, factors: Factors = (), peaks: bool = False
) -> WithPeaks:
    tokens, outputs, inputs = sizes
    if plan.dgrad is None:
        values = _values(plan, plan.weight, weight)
        dx = from_torch((tokens, inputs), plan.dtype, _times_weight, gradient.dense, values, inputs)
        return WithPeaks(plus_product(dx, factors))
    count_product(tokens, inputs, outputs)
    return _fp8_product(plan.dgrad, gradient, weight, None, factors, peaks, tokens, inputs)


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
