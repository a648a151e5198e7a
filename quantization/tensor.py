"""`QuantizedTensor`: FP8 data with its scales, and a way back for its gradient."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from te_norms.quantization import indexing, tensor_format
from te_norms.quantization import parts as layout
from te_norms.quantization.anchor import anchor_for, dequantized, new_anchor
from te_norms.quantization.outputs import Matrix, Outputs
from te_norms.quantization.parts import PUBLIC_BLOCKS, Block, Parts, directions, joined, matrix_shape, plain_spec
from te_norms.quantization.spec import TENSOR, Spec
from te_norms.runtime.checks import check_companion, check_dtype, check_input
from te_norms.runtime.internals import register_container
from te_norms.runtime.options import decode, encode
from te_norms.runtime.released import upgraded


def anchor_and_parts(out: Outputs, shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> tuple[Any, ...]:
    """What a Function returns for `out`: the tensor that receives the gradient, then the four `Parts`."""
    anchor = like.new_empty((), dtype=dtype).expand(shape) if out.dense is None else out.dense
    return anchor, out.data, out.scale_inv, out.data_t, out.scale_inv_t


def mark_constant(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.mark_non_differentiable(*[tensor for tensor in tensors if tensor is not None])


class QuantizedTensor:
    """A tensor in FP8, as quantizers and fused ops return it. Gradients pass through it in high precision.

    `data` has the tensor's shape. `data_t` is its transposed matrix, quantized along its own rows. Either is `None`
    if the quantizer left it out. `dtype` is the high-precision dtype that the data stands for. No method rounds again.
    """

    __iter__ = None  # Python would loop over `__getitem__`, and end quietly at an index that it refuses

    def __init__(self, spec: Spec, anchor: Tensor, parts: Parts, has_dense: bool = False) -> None:
        self._spec, self._anchor, self._parts, self._has_dense = spec, anchor, parts, has_dense

    @classmethod
    def from_data(
        cls,
        data: Tensor,
        scale_inv: Tensor,
        *,
        block: Block = "tensor",
        dtype: torch.dtype | None = None,
        data_t: Tensor | None = None,
        scale_inv_t: Tensor | None = None,
        swizzled: bool = False,
        source: Tensor | None = None,
    ) -> "QuantizedTensor":
        """From FP8 `data`, which it shares if that is packed, and scales as the attributes of these names hold them.

        Args:
            block: what shares a scale: `"tensor"`, `"row"`, `(1, 128)`, `(128, 128)`, or `(1, 32)` for MXFP8.
            dtype: what the data stands for; by default that of `source`, else torch's default.
            swizzled: the MXFP8 scales are laid out as `swizzle_scales` gives them.
            source: the tensor that the data was cast from, which gets its gradient.
        """
        spec = layout.spec_for(data, block)
        if swizzled and not spec.e8m0:
            raise ValueError(f"only MXFP8 scales can be swizzled, got block={block!r}")
        if scale_inv_t is not None and (data_t is None or spec.block == TENSOR):
            raise ValueError("scale_inv_t needs data_t, and a block other than 'tensor', whose scale serves both")
        check_companion("source", source, data.shape, data)
        dtype = dtype or (torch.get_default_dtype() if source is None else source.dtype)
        check_dtype("dtype", dtype)
        anchor = new_anchor(data.shape, dtype, data.device)
        check_input(anchor, "data")
        rowwise = Matrix(layout.packed_codes(data).view(matrix_shape(data.shape)), scale_inv)
        columnwise = None if data_t is None else Matrix(data_t, scale_inv if spec.block == TENSOR else scale_inv_t)
        given = Spec(spec.dtype, spec.block, swizzled=swizzled)
        parts = layout.checked_parts(given, rowwise, columnwise, data.shape, data.device)
        return cls(spec, anchor if source is None else anchor_for(source, dtype, data.device), parts)

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Packed tensors for `torch.save` or safetensors, without `high_precision`."""
        return tensor_format.pack(self._spec, self._parts, self.shape, self.dtype, prefix)

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Tensor], prefix: str = "") -> "QuantizedTensor":
        spec, parts, shape, dtype = tensor_format.unpack(state_dict, prefix)
        return cls(spec, new_anchor(shape, dtype, parts[0 if parts[2] is None else 2].device), parts)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It may come from any file that `weights_only=True` admits, and kernels trust its shapes."""
        vars(self).update(upgraded(state))
        layout.spec_for(self._parts[0 if self._parts[2] is None else 2], self.block)
        self._spec, both = plain_spec(self._spec), self._plain()
        self._parts = layout.checked_parts(self._spec, *both, self.shape, self.device)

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
    def block(self) -> Block:
        return PUBLIC_BLOCKS[self._spec.block]

    @property
    def anchor(self) -> Tensor:
        """Stands for this tensor among the arguments of an autograd Function. Its values mean nothing."""
        return self._anchor

    @property
    def data(self) -> Tensor | None:
        data = self._parts[0]
        return None if data is None else layout.cropped(data, *matrix_shape(self.shape)).view(self.shape)

    @property
    def data_t(self) -> Tensor | None:
        data_t = self._parts[2]
        return None if data_t is None else layout.cropped(data_t, *matrix_shape(self.shape)[::-1])

    @property
    def scale_inv(self) -> Tensor | None:
        """One factor for each block of `data`: fp32, or `float8_e8m0fnu` for MXFP8."""
        return self._typed_scales(self._plain()[0])

    @property
    def scale_inv_t(self) -> Tensor | None:
        return self._typed_scales(self._plain()[1])

    @property
    def high_precision(self) -> Tensor | None:
        """The values before the cast, if the op was called with `keep_high_precision=True`."""
        return self._anchor if self._has_dense else None

    def _plain(self) -> tuple[Matrix | None, Matrix | None]:
        return layout.plain_directions(self._spec, self._parts, self.shape)

    def _typed_scales(self, matrix: Matrix | None) -> Tensor | None:
        return matrix and (matrix.scale_inv.view(torch.float8_e8m0fnu) if self._spec.e8m0 else matrix.scale_inv)

    @property
    def T(self) -> "QuantizedTensor":
        """The transposed matrix, as the backward GEMMs read it. Leading dimensions count as one, as in `data_t`.

        Without `data_t` it copies the bytes under a whole-tensor or 128x128 scale, and raises under the others.
        """
        spec, shape, (rowwise, columnwise) = self._spec, matrix_shape(self.shape), directions(self._parts)
        if rowwise is not None and columnwise is None:
            columnwise = layout.transposed(spec, rowwise, *shape)
        return QuantizedTensor(spec, self._anchor.reshape(shape).T, joined(spec, columnwise, rowwise), self._has_dense)

    def without_transpose(self) -> "QuantizedTensor":
        """With `data` alone, which is all that `scaled_matmul` reads, and so all that need be saved for it."""
        rowwise, _ = directions(self._parts)
        if rowwise is None:
            raise ValueError("this QuantizedTensor has no rowwise data, so nothing would be left")
        return QuantizedTensor(self._spec, self._anchor, joined(self._spec, rowwise, None), self._has_dense)

    def __getitem__(self, index: Any) -> "QuantizedTensor":
        """Any index of the leading dimensions, and a slice of the last. `data_t` is kept if its blocks allow it.

        Along a side on which a block has 32 or 128 elements, it must take one run that starts at a block's edge.
        """
        spec, device, (rowwise, columnwise) = plain_spec(self._spec), self.device, self._plain()
        leading, last = indexing.split_index(index, len(self.shape))
        anchor = self._anchor[(*leading, last)]
        rows = indexing.positions(self.shape[:-1], leading, device)
        cols = indexing.positions(self.shape[-1:], (last,), device)
        kept = rowwise and indexing.chosen(spec, rowwise, rows, cols)
        kept_t = columnwise and indexing.chosen(spec, columnwise, cols, rows)
        if (kept if rowwise else kept_t) is None:
            raise IndexError(
                f"this index cuts across scale blocks of {self.block}: "
                "take a run that starts at the edge of a block, or dequantize first"
            )
        anchor = anchor if self._has_dense else anchor_for(anchor, self.dtype, device)
        return QuantizedTensor(spec, anchor, joined(spec, kept, kept_t), self._has_dense)

    def to(
        self, device: Any = None, dtype: torch.dtype | None = None, *, non_blocking: bool = False
    ) -> "QuantizedTensor":
        """Takes a device, a dtype, both, or a tensor that has both. `dtype` is only what the data stands for."""
        if isinstance(device, (torch.dtype, Tensor)):
            if dtype is not None:
                raise TypeError(f"to() got a dtype twice: from its first argument, and as {dtype}")
            device, dtype = (device.device, device.dtype) if isinstance(device, Tensor) else (None, device)
        dtype = dtype or self.dtype
        check_dtype("dtype", dtype)
        device = self.device if device is None else torch.empty(0, device=device).device
        if (device, dtype) == (self.device, self.dtype):
            return self
        parts: Any = tuple([t if t is None else t.to(device, non_blocking=non_blocking) for t in self._parts])
        if self._has_dense:
            return QuantizedTensor(self._spec, self._anchor.to(device, dtype, non_blocking), parts, True)
        return QuantizedTensor(self._spec, anchor_for(self._anchor, dtype, device), parts)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values that the FP8 data stands for. The gradient passes straight through the rounding."""
        dtype = dtype or self.dtype
        check_dtype("dtype", dtype)
        return dequantized(self._anchor, self._spec, self._parts, dtype)

    def backward(
        self, gradient: "Tensor | QuantizedTensor | None" = None, retain_graph: bool | None = None, inputs: Any = None
    ) -> None:
        """As `Tensor.backward`, straight through the rounding."""
        gradient = gradient.dequantize() if isinstance(gradient, QuantizedTensor) else gradient
        self._anchor.backward(gradient, retain_graph, inputs=inputs)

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
torch.serialization.add_safe_globals([QuantizedTensor, Spec])
