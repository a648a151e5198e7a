"""Quantizers. Call one on a tensor, or hand it to the op that produces the tensor, which then casts as it stores."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from te_norms.quantization.formats import FNUZ_TWIN, DType, fp8_torch_dtype
from te_norms.quantization.order import NO_CAST, Order, quantize_to
from te_norms.quantization.slots import Slot
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, MX_BLOCK, ROW, TENSOR, Spec
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import check_choice, check_dtype, check_input, check_same_device, refuse_unless_default
from te_norms.runtime.device import capabilities
from te_norms.runtime.options import at_trace_time
from te_norms.runtime.released import upgraded


@at_trace_time
def _computes_in_fnuz(device: torch.device) -> bool:
    return capabilities(device).fnuz


def order_for(quantizer: "Quantizer | Order | None", x: Tensor) -> Order:
    """Checks that `quantizer` can serve an op on `x`. Our own modules pass the ops their order in its place."""
    if quantizer is None:
        return NO_CAST
    if isinstance(quantizer, Order):
        return quantizer
    if not isinstance(quantizer, Quantizer):
        raise TypeError(f"quantizer must be a te_norms quantizer, got {type(quantizer).__name__}")
    spec = quantizer._spec
    if quantizer._device_format and _computes_in_fnuz(x.device):
        spec = Spec(FNUZ_TWIN[spec.dtype], *spec[1:])
    return Order(spec, quantizer.rowwise_usage, quantizer.columnwise_usage, 1, Slot(*quantizer._scale_and_amax(x)))


def scale_rule(power_of_two: bool) -> str:
    return "pow2" if power_of_two else "exact"


def checked_epsilon(amax_epsilon: float) -> float:
    if not 0 <= amax_epsilon < math.inf:
        raise ValueError(f"amax_epsilon must be finite and not negative, got {amax_epsilon}")
    return float(amax_epsilon)


# Transformer Engine's quantizers take these as attributes; here an assignment would change nothing.
_FIXED_AT_CONSTRUCTION = (
    "dtype", "force_pow_2_scales", "amax_epsilon", "block_scaling_dim", "scale_rounding", "optimize_for_gemm",
    "with_amax_reduction", "amax_reduction_group", "with_2d_quantization",
)  # fmt: skip


class Quantizer:
    """The base of all quantizers. `rowwise` asks for `data`, and `columnwise` for `data_t`."""

    def __init__(
        self,
        fp8_dtype: torch.dtype | DType,
        block: tuple[int, int],
        rule: str,
        rowwise: bool,
        columnwise: bool,
        amax_epsilon: float = 0.0,
    ) -> None:
        self._spec = Spec(fp8_torch_dtype(fp8_dtype), block, rule, checked_epsilon(amax_epsilon))
        self._device_format = isinstance(fp8_dtype, DType)
        self.rowwise_usage = self.columnwise_usage = True
        self.set_usage(rowwise=rowwise, columnwise=columnwise)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgraded(state))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED_AT_CONSTRUCTION:
            raise AttributeError(f"a quantizer's {name} cannot be assigned: construct another quantizer")
        object.__setattr__(self, name, value)

    def set_usage(self, *, rowwise: bool | None = None, columnwise: bool | None = None) -> None:
        rowwise = self.rowwise_usage if rowwise is None else bool(rowwise)
        columnwise = self.columnwise_usage if columnwise is None else bool(columnwise)
        if not (rowwise or columnwise):
            raise ValueError("a quantizer needs rowwise or columnwise, got neither")
        self.rowwise_usage, self.columnwise_usage = rowwise, columnwise

    def get_usages(self) -> dict[str, bool]:
        return {"rowwise": self.rowwise_usage, "columnwise": self.columnwise_usage}

    def copy(self) -> "Quantizer":
        """A quantizer with its own usages and the same scale and amax tensors."""
        return copy.copy(self)

    def quantize(self, x: Tensor, *, dtype: torch.dtype | None = None) -> QuantizedTensor:
        """`x` in FP8. `dtype` is the one that the result stands for, by default that of `x`."""
        check_input(x)
        check_dtype("dtype", dtype or x.dtype)
        return quantize_to(order_for(self, x), x, dtype or x.dtype)

    def __call__(self, x: Tensor) -> QuantizedTensor:
        return self.quantize(x)

    def _scale_and_amax(self, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return None, None

    def __repr__(self) -> str:
        spec = self._spec
        usages = f"rowwise={self.rowwise_usage}, columnwise={self.columnwise_usage}"
        return f"{type(self).__name__}({spec.dtype}, block={spec.block}, rule={spec.rule!r}, {usages})"


class Float8Quantizer(Quantizer):
    """Casts with the positive `scale` that it is given, and raises `amax` in place. It never changes `scale`."""

    def __init__(
        self,
        scale: Tensor,
        amax: Tensor,
        fp8_dtype: torch.dtype | DType,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
    ) -> None:
        super().__init__(fp8_dtype, TENSOR, "exact", rowwise, columnwise)
        self.scale, self.amax = scale, amax
        self._scale_and_amax(scale)

    def _scale_and_amax(self, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        for name, tensor in (("scale", self.scale), ("amax", self.amax)):
            if not isinstance(tensor, Tensor) or tensor.dtype != torch.float32 or tensor.numel() != 1:
                found = f"{tensor.dtype} of shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else repr(tensor)
                raise ValueError(f"the quantizer's {name} must be a float32 tensor of one element, got {found}")
            check_same_device(f"the quantizer's {name}", tensor, x)
        return self.scale, self.amax


class Float8CurrentScalingQuantizer(Quantizer):
    """One scale for the whole tensor, from its own amax. With a `device`, it refuses tensors on any other."""

    def __init__(
        self,
        fp8_dtype: torch.dtype | DType,
        device: torch.device | str | None = None,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        force_pow_2_scales: bool = False,
        amax_epsilon: float = 0.0,
        **unsupported: object,
    ) -> None:
        defaults = {"use_existing_amax": False, "with_amax_reduction": False, "amax_reduction_group": None}
        refuse_unless_default("Float8CurrentScalingQuantizer", unsupported, defaults | {"scale": None, "amax": None})
        super().__init__(fp8_dtype, TENSOR, scale_rule(force_pow_2_scales), rowwise, columnwise, amax_epsilon)
        self._device = None if device is None else torch.device(device)

    def _scale_and_amax(self, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        device = self._device
        if device is not None and (device.type != x.device.type or device.index not in (None, x.device.index or 0)):
            raise ValueError(f"the quantizer is for {device}, but the input is on {x.device}")
        return None, None


class Float8RowwiseQuantizer(Quantizer):
    """One scale for each row."""

    def __init__(
        self,
        fp8_dtype: torch.dtype | DType,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        force_pow_2_scales: bool = False,
        amax_epsilon: float = 0.0,
    ) -> None:
        super().__init__(fp8_dtype, ROW, scale_rule(force_pow_2_scales), rowwise, columnwise, amax_epsilon)


def block_of_dimension(name: str, block_scaling_dim: int) -> tuple[int, int]:
    check_choice(name, block_scaling_dim, (1, 2))
    return BLOCK_1D if block_scaling_dim == 1 else BLOCK_2D


class Float8BlockQuantizer(Quantizer):
    """One scale for each 1x128 (`block_scaling_dim=1`) or 128x128 block."""

    def __init__(
        self,
        fp8_dtype: torch.dtype | DType,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        amax_epsilon: float = 0.0,
        force_pow_2_scales: bool = True,
        block_scaling_dim: int = 2,
    ) -> None:
        block = block_of_dimension("block_scaling_dim", block_scaling_dim)
        super().__init__(fp8_dtype, block, scale_rule(force_pow_2_scales), rowwise, columnwise, amax_epsilon)


class MXFP8Quantizer(Quantizer):
    """One E8M0 scale for each 32 elements: rounded up, or by the OCP rule (`"floor"`), which can clip."""

    def __init__(
        self,
        fp8_dtype: torch.dtype | DType,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        scale_rounding: str = "ceil",
        with_2d_quantization: bool = False,
    ) -> None:
        check_choice("scale_rounding", scale_rounding, ("ceil", "floor"))
        given = {"with_2d_quantization": with_2d_quantization}
        refuse_unless_default("MXFP8Quantizer", given, {"with_2d_quantization": False})  # type: ignore[arg-type]
        super().__init__(fp8_dtype, MX_BLOCK, scale_rounding, rowwise, columnwise)
