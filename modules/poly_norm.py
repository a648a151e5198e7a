"""`PolyNorm`."""

from typing import Any

import torch
from torch import Tensor, nn

from te_norms.modules import parameters
from te_norms.modules.base import compute_dtype
from te_norms.modules.parameters import Device
from te_norms.norms.poly.functional import poly_norm
from te_norms.quantization.quantizers import Quantizer
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import check_eps


class PolyNorm(nn.Module):
    """`te_norms.poly_norm` with Liger's parameters: three weights that start at 1/3, and a bias that starts at 1."""

    weight: Tensor
    bias: Tensor

    def __init__(self, eps: float = 1e-6, *, device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        check_eps(eps)
        self.eps = eps
        where = parameters.factory(device, dtype)
        parameters.add_parameter(self, "weight", (3,), where)
        parameters.add_parameter(self, "bias", (), where)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 1 / 3)
        nn.init.ones_(self.bias)

    def forward(self, input: Tensor | QuantizedTensor, *, quantizer: Quantizer | None = None) -> Any:
        """The result has `torch.autocast`'s dtype, else the input's."""
        x = input.dequantize() if isinstance(input, QuantizedTensor) else input
        dtype = compute_dtype(x) if isinstance(x, Tensor) else None
        return poly_norm(x, self.weight, self.bias, self.eps, quantizer=quantizer, out_dtype=dtype)

    def extra_repr(self) -> str:
        return f"eps={self.eps}"
