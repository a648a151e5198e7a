"""What a linear layer and a norm become."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_norms.modules.base import FP8Module, compute_dtype
from te_norms.modules.conversion.families import LINEARS, NORMS, RMS_NORM, qualified_name
from te_norms.modules.conversion.swap import Swapped
from te_norms.modules.producers import Demand, norm_for, scheme_in_force
from te_norms.modules.recipe_holder import HOLDERS
from te_norms.norms.functional import layer_norm, rms_norm
from te_norms.norms.types import NormOptions
from te_norms.quantization.tensor import Parts, QuantizedTensor
from te_norms.runtime.checks import FLOAT_DTYPES, check_eps
from te_norms.runtime.device import warn_once
from te_norms.runtime.options import at_trace_time, encode

OFFER = "_te_norms_offer"


class Offer(NamedTuple):
    """The FP8 copy of a tensor. It rides on that tensor, through wrappers and hooks that know nothing of it."""

    scheme_text: str
    spec_text: str
    parts: Parts
    version: int  # of the tensor; a hook may change it in place


def is_ordinary(tensor: Tensor | None) -> bool:
    """Whether the kernels can read it: not float64, nested, or a wrapper such as a tensor-parallel DTensor."""
    return tensor is None or (
        tensor.dtype in FLOAT_DTYPES and not tensor.is_nested and not hasattr(type(tensor), "__tensor_flatten__")
    )


@at_trace_time
def _warn_of_stock_forward() -> None:
    warn_once(
        "a converted module met a tensor that is not a plain float32, bfloat16 or float16 one, "
        "so it runs its original forward, without FP8"
    )


class ConvertedLinear(Swapped, FP8Module):
    _name_prefix = "FP8"
    weight: Tensor
    bias: Tensor | None

    def _adopt(self) -> None:
        self._transposed = LINEARS[qualified_name(self._original)]
        self._start(1)

    def _release(self) -> None:
        self._scaling.release()
        HOLDERS.discard(self)

    def _weights(self) -> tuple[Tensor | None, ...]:
        return (self.weight,)

    def _saves_scaling_state(self) -> bool:
        return False  # a checkpoint must load where te_norms is absent

    def _offered(self, x: Tensor) -> QuantizedTensor | None:
        offer = None if torch.compiler.is_compiling() else getattr(x, OFFER, None)
        if offer is None or offer.version != x._version or offer.scheme_text != scheme_in_force(self):
            return None
        if offer.parts[2] is None and self.weight.requires_grad and torch.is_grad_enabled():
            return None
        return QuantizedTensor(offer.spec_text, x, offer.parts, True)

    def forward(self, input: Tensor | QuantizedTensor) -> Tensor:
        weight = self.weight
        quantized: QuantizedTensor | None
        if isinstance(input, QuantizedTensor):
            x, quantized = input._anchor, input
        elif is_ordinary(input) and is_ordinary(weight):
            x, quantized = input, self._offered(input)
        else:
            _warn_of_stock_forward()
            return self._original.forward(self, input)
        tensors = (x, None, None, None, weight.T if self._transposed else weight, self.bias, None, None)
        return self._run(tensors, None, False, quantized)[0]


@at_trace_time
def _autocast_widens(centered: bool, device_type: str) -> bool:
    """Whether `torch.autocast` runs torch's own norm in fp32 there. That depends on the version."""
    key = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU", "mps": "AutocastMPS"}.get(device_type)
    name = "aten::layer_norm" if centered else "aten::rms_norm"
    return key is not None and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


class ConvertedNorm(Swapped):
    weight: Tensor | None

    def _adopt(self) -> None:
        name = qualified_name(self._original)
        self._style, self._from_torch = NORMS[name], name.startswith("torch.")
        self._options_text = self._options()

    def _eps(self) -> float:
        eps = getattr(self, self._style.eps)
        return torch.finfo(torch.float32).eps if eps is None and self._style == RMS_NORM else eps

    def _options(self) -> str:
        check_eps(self._eps())
        centered, _, weight_offset, casting_mode = self._style
        return encode(NormOptions(centered, float(self._eps()), weight_offset, casting_mode))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if "_options_text" in self.__dict__ and name == self._style.eps:
            self._options_text = self._options()

    def _out_dtype(self, dtype: torch.dtype, x: Tensor) -> torch.dtype:
        """The dtype that the original gives for an input like `x`, of `dtype`."""
        if self._style.casting_mode == "llama":
            return dtype if self.weight is None or self.weight.dtype == dtype else torch.float32
        autocast = torch._C._is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type)
        widens = autocast and self._from_torch and _autocast_widens(self._style.centered, x.device.type)
        return torch.float32 if widens else dtype

    def forward(self, x: Tensor) -> Tensor:
        style, weight = self._style, self.weight
        if not (is_ordinary(x) and is_ordinary(weight)):
            _warn_of_stock_forward()
            return self._original.forward(self, x)
        options: dict[str, Any] = {
            "normalized_shape": self.normalized_shape if self._from_torch else None,
            "weight_offset": style.weight_offset,
            "casting_mode": style.casting_mode,
            "out_dtype": self._out_dtype(x.dtype, x),
        }
        if style.centered:
            return layer_norm(x, weight, self.bias, self._eps(), **options)  # type: ignore[arg-type]
        return rms_norm(x, weight, self._eps(), **options)

    def fused(self, stream: Tensor, branch: Tensor | None, demand: Demand | None, dense: bool) -> tuple[Any, Tensor]:
        """The norm of `stream + branch` for linear layers, and that sum. `dense` says that others read it too."""
        mixed = branch is not None and branch.dtype != stream.dtype
        dtype = self._out_dtype(torch.float32 if mixed else stream.dtype, stream)
        if not dense and compute_dtype(stream) != stream.dtype:
            dtype = compute_dtype(stream)  # torch.autocast would round it on its way into the GEMM
        bias: Any = self.bias if self._style.centered else None
        return norm_for(demand, self._options_text, stream, branch, self.weight, bias, dtype, dense)
