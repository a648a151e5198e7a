"""`Quantize`."""

from typing import Any

import torch
from torch import Tensor

from te_norms.gemm.stage import decoded, operand_specs, rounding_request
from te_norms.modules.base import FP8Module
from te_norms.modules.recipe_holder import output_order
from te_norms.modules.state_dict import drop_empty_extra_state
from te_norms.quantization.autocast import Settings
from te_norms.quantization.cast import cast
from te_norms.quantization.order import Order, quantize_to
from te_norms.quantization.scheme import Scheme
from te_norms.quantization.spec import Spec
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import check_input
from te_norms.runtime.device import capabilities
from te_norms.runtime.ops import graph_entry
from te_norms.runtime.transforms import refuse_unusual_backward


class _RoundGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, spec: Spec) -> Tensor:
        ctx.spec = spec
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_unusual_backward(grad)
        request = rounding_request(ctx.spec, grad.dtype)
        return decoded(request, cast(request, grad, None, None)).view(grad.shape), None


@graph_entry
def _round_gradient(x: Tensor, scheme: Scheme) -> Tensor:
    return _RoundGradient.apply(x, operand_specs(scheme, capabilities(x.device))[2])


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

    def _weight_names(self) -> tuple[tuple[str, ...], ...]:
        return ()

    def _order(self, device: torch.device) -> Order | None:
        scheme = self._scheme()
        return output_order(scheme, device) if scheme is not None and self.quantize_forward else None

    def forward(self, input: Tensor | QuantizedTensor) -> Any:
        x = input._anchor if isinstance(input, QuantizedTensor) else input
        check_input(x)
        scheme = self._scheme()
        if scheme is not None and self.quantize_backward and scheme.backward_override is None:
            x = _round_gradient(x, scheme)
        if isinstance(input, QuantizedTensor):
            return QuantizedTensor(input._spec, x, input._parts, input._has_dense)
        order = self._order(x.device)
        return x if order is None else quantize_to(order, x, x.dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        drop_empty_extra_state(state_dict, prefix, unused_slots=2)  # its twin has a history for each direction
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"forward={self.quantize_forward}, backward={self.quantize_backward}"
