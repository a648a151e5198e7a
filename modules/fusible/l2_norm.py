"""`L2Normalization`."""

from typing import Any

import torch
from torch import Tensor

from te_norms.modules.fusible.basic import Op, dense
from te_norms.modules.parameters import check_warm_up_hint
from te_norms.norms.functional import rms_norm
from te_norms.quantization.quantizers import Quantizer
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import check_eps, check_input
from te_norms.runtime.options import constants


class L2Normalization(Op):
    """`x * rsqrt(sum(x²) + eps)` over the last dimension, in the dtype of `x`. It runs as an RMSNorm."""

    def __init__(
        self, *, eps: float = 1e-6, seq_length: int | None = None, micro_batch_size: int | None = None
    ) -> None:
        super().__init__()
        check_eps(eps)
        check_warm_up_hint("seq_length", seq_length)
        check_warm_up_hint("micro_batch_size", micro_batch_size)
        self.eps = eps

    def _as_rms_norm(self, x: Tensor) -> tuple[Tensor, float]:
        """The weight and the eps that turn RMSNorm's mean into a sum."""
        check_eps(self.eps)
        width, eps = constants((x.shape[-1], self.eps))
        return torch.full((width,), width**-0.5, dtype=torch.float32, device=x.device), eps / width

    def forward(
        self,
        input: Tensor | QuantizedTensor,
        *,
        residual: Tensor | None = None,
        return_residual: bool = False,
        quantizer: Quantizer | None = None,
    ) -> Any:
        x = dense(input)
        check_input(x)
        weight, eps = self._as_rms_norm(x)
        return rms_norm(x, weight, eps, residual=residual, return_residual=return_residual, quantizer=quantizer)

    def extra_repr(self) -> str:
        return f"eps={self.eps}"
