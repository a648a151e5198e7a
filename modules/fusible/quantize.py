"""`Quantize`."""

from typing import Any

import torch
from torch import Tensor

from te_norms.gemm.stage import operand_specs, rounded_through
from te_norms.modules.base import FP8Module, output_spec
from te_norms.modules.producers import scheme_in_force
from te_norms.quantization.autocast import Settings
from te_norms.quantization.quantizers import Quantizer
from te_norms.quantization.spec import Spec
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import check_input
from te_norms.runtime.device import capabilities
from te_norms.runtime.ops import graph_entry, refuse_double_backward
from te_norms.runtime.options import decode
from te_norms.runtime.shapes import as_matrix


class _RoundGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, spec: Spec) -> Tensor:
        ctx.spec = spec
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_double_backward()
        return rounded_through(ctx.spec, as_matrix(grad)).view(grad.shape), None


@graph_entry
def _round_gradient(x: Tensor, scheme_text: str) -> Tensor:
    return _RoundGradient.apply(x, operand_specs(decode(scheme_text), capabilities(x.device))[2])


class _RecipeQuantizer(Quantizer):
    def __init__(self, spec_text: str, columnwise: bool) -> None:
        self._spec_text, self._device_format = spec_text, False
        self.rowwise_usage, self.columnwise_usage = True, columnwise


class Quantize(FP8Module):
    """Under a recipe, casts to its input format (`forward`), and rounds the gradient to its own (`backward`).

    It keeps no amax history: under delayed scaling each scale comes from the tensor itself.
    """

    def __init__(self, forward: bool = True, backward: bool = False) -> None:
        super().__init__()
        self.quantize_forward, self.quantize_backward = forward, backward
        self._start(1)

    def _bind(self, settings: Settings) -> None:
        self._bound = settings

    def _device(self) -> torch.device:
        return torch.device("cpu")

    def _weights(self) -> tuple[Tensor | None, ...]:
        return ()

    def _quantizer(self, device: torch.device) -> Quantizer | None:
        scheme_text = scheme_in_force(self)
        if scheme_text is None or not self.quantize_forward:
            return None
        return _RecipeQuantizer(output_spec(scheme_text, device), torch.is_grad_enabled())

    def forward(self, input: Tensor | QuantizedTensor) -> Any:
        x = input._anchor if isinstance(input, QuantizedTensor) else input
        check_input(x)
        scheme_text = scheme_in_force(self)
        if scheme_text is not None and self.quantize_backward:
            x = _round_gradient(x, scheme_text)
        if isinstance(input, QuantizedTensor):
            return QuantizedTensor(input._spec_text, x, input._parts, input._has_dense)
        quantizer = self._quantizer(x.device)
        return x if quantizer is None else quantizer(x)

    def extra_repr(self) -> str:
        return f"forward={self.quantize_forward}, backward={self.quantize_backward}"
