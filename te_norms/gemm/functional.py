"""`scaled_matmul`."""

import torch
from torch import Tensor

from te_norms.gemm.flops import count_product
from te_norms.gemm.matmul import fp8_matmul
from te_norms.gemm.routes import plan_product
from te_norms.quantization.parts import matrix_shape
from te_norms.quantization.spec import Spec
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import check_companion, check_dtype, check_same_device
from te_norms.runtime.device import capabilities
from te_norms.runtime.ops import graph_entry
from te_norms.runtime.shapes import as_matrix, reshaped
from te_norms.runtime.transforms import refuse_transforms

_Operand = tuple[Spec, Tensor, Tensor]  # the data may be padded
_NO_GRADIENT = (
    "scaled_matmul has no gradient: train through te_norms.Linear or an autograd Function, or detach its operands"
)


class _NoGradient(torch.autograd.Function):
    """Fails in backward, where a detached result would silently train nothing."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, out: Tensor, *_sources: Tensor | None) -> Tensor:
        ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, *_grads: Tensor) -> None:
        raise RuntimeError(_NO_GRADIENT)


@graph_entry
def _multiply(
    a: _Operand,
    b: _Operand,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast: bool,
    exact: bool,
    like_a: Tensor,
    like_b: Tensor,
) -> Tensor:
    (rows, depth), cols = matrix_shape(like_a.shape), like_b.shape[0]
    product = plan_product(a[0], b[0], out_dtype, capabilities(a[1].device), fast, exact)
    if fast and product.route not in ("tensor", "row", "folded", "decoded"):
        raise ValueError(f"fast_accumulation is not available for {product.route} scales")
    count_product(rows, cols, depth)
    return fp8_matmul(product, a[1], a[2], b[1], b[2], bias, rows, cols)


def _operand(name: str, q: QuantizedTensor) -> _Operand:
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"{name} must be a QuantizedTensor, got {type(q).__name__}")
    data, scale_inv, _, _ = q._parts
    if data is None or scale_inv is None:
        raise ValueError(f"{name} has no rowwise data: quantize it with rowwise=True")
    return q._spec, as_matrix(data), scale_inv


def scaled_matmul(
    a: QuantizedTensor,
    b: QuantizedTensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accumulation: bool = False,
    exact: bool = False,
) -> Tensor:
    """`a @ b.T + bias` for `a` of shape (..., K) and `b` of shape (N, K), in `a.dtype` by default. Not differentiable.

    `fast_accumulation` lets Hopper sum in less than fp32. `exact` decodes MXFP8 operands where they would be folded.
    """
    left, right = _operand("a", a), _operand("b", b)
    refuse_transforms((a._anchor, b._anchor, bias))
    if len(b.shape) != 2 or a.shape[-1] != b.shape[-1]:
        raise ValueError(f"a @ b.T needs shapes (..., K) and (N, K), got {tuple(a.shape)} and {tuple(b.shape)}")
    check_same_device("b", right[1], left[1])
    check_companion("bias", bias, (b.shape[0],), left[1])
    out_dtype = out_dtype or a.dtype
    check_dtype("out_dtype", out_dtype)
    needs_gradient = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (a, b, bias))
    if needs_gradient and torch.compiler.is_compiling():
        raise RuntimeError(_NO_GRADIENT)  # now, since compiling traces the backward too
    constant_bias = None if bias is None else bias.detach()
    out = _multiply(left, right, constant_bias, out_dtype, fast_accumulation, exact, a._anchor, b._anchor)
    if needs_gradient:
        out = _NoGradient.apply(out, a._anchor, b._anchor, bias)
    shape = *a.shape[:-1], b.shape[0]
    return (
        out.view(shape) if needs_gradient else reshaped(out, shape)
    )  # a Function may return it, to be changed in place
