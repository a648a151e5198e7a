"""`QuantizedTensor`: FP8 data with its scales, and a way back for its gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from te_norms.quantization.cast import recast
from te_norms.quantization.outputs import Outputs, Request, Requested
from te_norms.quantization.spec import Spec
from te_norms.runtime.checks import check_dtype
from te_norms.runtime.internals import register_container
from te_norms.runtime.ops import graph_entry
from te_norms.runtime.options import decode, encode
from te_norms.runtime.released import upgraded
from te_norms.runtime.shapes import reshaped

Parts = tuple[Requested, Requested, Requested, Requested]  # data, scale_inv, data_t, scale_inv_t


def anchor_and_parts(out: Outputs, shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> tuple[Any, ...]:
    """What a Function returns for `out`: the tensor that receives the gradient, then the four `Parts`.

    Autograd would cast the gradient of an FP8 tensor to FP8, so without a dense result a zero-stride one stands in.
    """
    anchor = like.new_empty((), dtype=dtype).expand(shape) if out.dense is None else out.dense
    return anchor, out.data, out.scale_inv, out.data_t, out.scale_inv_t


def mark_constant(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.mark_non_differentiable(*[tensor for tensor in tensors if tensor is not None])


class _Dequantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, spec: Spec, parts: Parts, dtype: torch.dtype) -> Tensor:
        data, scale_inv, data_t, scale_inv_t = parts
        request = Request(dtype, dense=True)
        if data is not None:
            values = recast(spec, request, data, scale_inv).dense
        else:
            values = recast(spec, request, data_t, scale_inv if scale_inv_t is None else scale_inv_t).dense.T
        return reshaped(values.contiguous(), anchor.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None


@graph_entry
def _dequantize(anchor: Tensor, spec: Spec, parts: Parts, dtype: torch.dtype) -> Tensor:
    return _Dequantize.apply(anchor, spec, parts, dtype)


class QuantizedTensor:
    """A tensor in FP8, as quantizers and fused ops return it. Gradients pass through it in high precision.

    `data` has the tensor's shape. `data_t` is its transposed matrix, quantized along its own rows. Either is `None`
    if the quantizer left it out. `dtype` is the high-precision dtype that the data stands for.
    """

    def __init__(self, spec: Spec, anchor: Tensor, parts: Parts, has_dense: bool = False) -> None:
        self._spec, self._anchor, self._parts, self._has_dense = spec, anchor, parts, has_dense

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgraded(state))

    @property
    def shape(self) -> torch.Size:
        return self._anchor.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._anchor.dtype

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    @property
    def requires_grad(self) -> bool:
        return self._anchor.requires_grad

    @property
    def data(self) -> Tensor | None:
        data = self._parts[0]
        return None if data is None else data.view(self._anchor.shape)

    @property
    def data_t(self) -> Tensor | None:
        return self._parts[2]

    @property
    def scale_inv(self) -> Tensor | None:
        """One factor for each block of `data`: fp32, or `float8_e8m0fnu` for MXFP8."""
        return None if self._parts[0] is None else self._typed(self._parts[1])

    @property
    def scale_inv_t(self) -> Tensor | None:
        _, scale_inv, data_t, scale_inv_t = self._parts
        return None if data_t is None else self._typed(scale_inv if scale_inv_t is None else scale_inv_t)

    @property
    def high_precision(self) -> Tensor | None:
        """The values before the cast, if the op was called with `keep_high_precision=True`."""
        return self._anchor if self._has_dense else None

    @staticmethod
    def _typed(scales: Tensor | None) -> Tensor | None:
        return scales.view(torch.float8_e8m0fnu) if scales is not None and scales.dtype == torch.uint8 else scales

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values that the FP8 data stands for. The gradient passes straight through the rounding."""
        dtype = dtype or self.dtype
        check_dtype("dtype", dtype)
        return _dequantize(self._anchor, self._spec, self._parts, dtype)

    def detach(self) -> "QuantizedTensor":
        return QuantizedTensor(self._spec, self._anchor.detach(), self._parts, self._has_dense)

    def __repr__(self) -> str:
        spec = self._spec
        return f"QuantizedTensor({tuple(self.shape)}, dtype={self.dtype}, fp8_dtype={spec.dtype}, block={spec.block})"


# The spec goes as text, because `torch.export` saves a container's context as JSON.
register_container(
    QuantizedTensor,
    lambda q: ([q._anchor, q._parts], (encode(q._spec), q._has_dense)),
    lambda children, context: QuantizedTensor(decode(context[0]), *children, context[1]),  # type: ignore[call-arg]
    serialized_type_name="te_norms.QuantizedTensor",
)
