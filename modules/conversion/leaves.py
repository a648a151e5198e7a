"""What a linear layer and a norm become."""

from typing import Any

import torch
from torch import Tensor, nn

from te_norms.modules.base import FP8Module, compute_dtype, is_under_autocast
from te_norms.modules.block.adapter import Adapter
from te_norms.modules.block.layer import Layer
from te_norms.modules.block.tensors import Inputs
from te_norms.modules.conversion.fallback import (
    flags_hold,
    held,
    is_ordinary,
    is_ordinary_weight,
    warn_of_unusual_tensor,
)
from te_norms.modules.conversion.families import LINEARS, NORMS, RMS_NORM, NormStyle, qualified_name
from te_norms.modules.conversion.ownership import runs_plainly
from te_norms.modules.conversion.swap import Swapped, described_class
from te_norms.modules.recipe_holder import HOLDERS
from te_norms.norms.functional import NormCall, layer_norm, normalize, rms_norm
from te_norms.norms.stage import check_norm_arguments, sum_dtype_of
from te_norms.quantization.order import Order, attached_to
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import check_eps, check_input
from te_norms.runtime.internals import has_kernel_for
from te_norms.runtime.options import at_trace_time
from te_norms.runtime.released import upgraded_module


class ConvertedGemms(Swapped, FP8Module):
    """The base of the mixins that multiply in FP8."""

    _name_prefix = "FP8"
    # Or `set_model_state_dict` would demand an `_extra_state` of a model inside DDP or `torch.compile`.
    get_extra_state = nn.Module.get_extra_state

    def _release(self) -> None:
        self._scaling.release()
        HOLDERS.discard(self)
        vars(self).pop("_scale_owner", None)
        self._decode_weights()  # only our modules can save and move them

    def _saves_scaling_state(self) -> bool:
        return False  # a checkpoint must load where te_norms is absent


class ConvertedLinear(ConvertedGemms):
    weight: Tensor
    bias: Tensor | None

    def _adopt(self, *details: Any) -> None:
        self._transposed = LINEARS[qualified_name(described_class(self))]
        self._start(1)

    def _plain_layer(self) -> Layer | None:
        """Its weight, as (outputs, inputs), and its bias; `None` unless a block can stand for a call of this module."""
        weight = held(self, "weight")
        if not (is_ordinary_weight(weight) and runs_plainly(self)):
            return None
        return Layer(weight.T if self._transposed else weight, held(self, "bias"))

    def _ready_input(self, x: Tensor) -> QuantizedTensor | None:
        if torch.compiler.is_compiling():
            return None
        return attached_to(x, lambda: self._input_order(x.device, self.weight.requires_grad))

    def _adapted(self, x: Tensor, adapters: tuple[Adapter, ...], quantized: QuantizedTensor | None = None) -> Tensor:
        weight = self.weight.T if self._transposed else self.weight
        layer = Layer(weight, self.bias).with_adapters(adapters)
        return self._run(Inputs(x, (layer,)), quantized=self._ready_input(x) if quantized is None else quantized).output

    def forward(self, input: Tensor | QuantizedTensor) -> Tensor:
        if isinstance(input, QuantizedTensor):
            return self._adapted(input._anchor, (), input)
        if is_ordinary(input) and is_ordinary_weight(self.weight):
            return self._adapted(input, ())
        warn_of_unusual_tensor()
        return self._original.forward(self, input)


@at_trace_time
def _autocast_widens(centered: bool, device_type: str) -> bool:
    """Whether `torch.autocast` runs torch's own norm in fp32 there. That depends on the version."""
    key = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU", "mps": "AutocastMPS"}.get(device_type)
    name = "aten::layer_norm" if centered else "aten::rms_norm"
    return key is not None and has_kernel_for(name, key)


class ConvertedNorm(Swapped):
    _style: NormStyle

    def _adopt(self, *details: Any) -> None:
        (self._style,) = details
        self._from_torch = qualified_name(described_class(self)) in NORMS
        check_eps(self._eps())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgraded_module(state))

    def __setattr__(self, name: str, value: Any) -> None:
        if "_style" in self.__dict__ and name == self._style.eps and not (value is None and self._style == RMS_NORM):
            check_eps(value)
        super().__setattr__(name, value)

    def _eps(self) -> float:
        eps: Any = self._style.eps
        eps = getattr(self, eps) if isinstance(eps, str) else eps
        return torch.finfo(torch.float32).eps if eps is None and self._style == RMS_NORM else eps

    def _tensors(self) -> tuple[Any, Any]:
        """The weight and the bias; either may be `None`."""
        style = self._style
        weight = None if style.weight is None else held(self, style.weight)
        return weight, getattr(self, style.bias) if style.centered and style.bias is not None else None

    def _out_dtype(self, dtype: torch.dtype, x: Tensor, weight: Tensor | None) -> torch.dtype:
        """The dtype that the original gives for an input like `x`, of `dtype`."""
        if self._style.casting_mode == "llama":
            return dtype if weight is None or weight.dtype == dtype else torch.float32
        calls_torch = self._from_torch or self._style.widens
        widens = calls_torch and is_under_autocast(x) and _autocast_widens(self._style.centered, x.device.type)
        return torch.float32 if widens else dtype

    def forward(self, x: Tensor) -> Tensor:
        style, (weight, bias) = self._style, self._tensors()
        if not flags_hold(self, style.flags):
            return self._original.forward(self, x)
        if not (is_ordinary(x) and is_ordinary(weight)):
            warn_of_unusual_tensor()
            return self._original.forward(self, x)
        options: dict[str, Any] = {
            "normalized_shape": self.normalized_shape if self._from_torch else None,
            "weight_offset": style.weight_offset,
            "casting_mode": style.casting_mode,
            "out_dtype": self._out_dtype(x.dtype, x, weight),
        }
        if style.centered:
            return layer_norm(x, weight, bias, self._eps(), **options)
        return rms_norm(x, weight, self._eps(), **options)

    def can_fuse(self) -> bool:
        return is_ordinary(self._tensors()[0]) and flags_hold(self, self._style.flags)

    def fused(self, stream: Tensor, branch: Tensor | None, order: Order, dense: bool) -> tuple[Any, Tensor]:
        """The norm of `stream + branch` for linear layers, and that sum. `dense` says that others read it too."""
        weight, bias = self._tensors()
        mixed = branch is not None and branch.dtype != stream.dtype
        dtype = self._out_dtype(torch.float32 if mixed else stream.dtype, stream, weight)
        if not dense and compute_dtype(stream) != stream.dtype:
            dtype = compute_dtype(stream)  # torch.autocast would round it on its way into the GEMM
        style, sum_dtype = self._style, sum_dtype_of(stream, branch)
        check_input(stream)
        check_norm_arguments(stream, branch, weight, bias)
        call = NormCall(
            style.centered, float(self._eps()), style.weight_offset, style.casting_mode, sum_dtype or stream.dtype,
            dtype, sum_dtype, keep_dense=dense and order.spec is not None, return_residual=True,
        )  # fmt: skip
        results = normalize(stream, branch, weight, bias, call, order)
        return order.deliver(results, dense), results[-1]
