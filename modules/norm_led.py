"""What LayerNormLinear and LayerNormMLP share: the leading norm, and the order of their results."""

from typing import Any, ClassVar

from torch import Tensor

from te_norms.modules import parameters
from te_norms.modules.base import FP8Module
from te_norms.modules.block.layer import Layer
from te_norms.modules.block.plan import Structure
from te_norms.modules.block.tensors import Inputs, Results
from te_norms.norms.types import NormOptions
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.rope.types import HeadTensors
from te_norms.runtime.checks import check_choice, check_eps


class NormLed(FP8Module):
    _structure_fields: ClassVar[tuple[str, ...]] = (
        "eps",
        "normalization",
        "zero_centered_gamma",
        "return_layernorm_output",
    )
    layer_norm_weight: Tensor
    layer_norm_bias: Tensor | None
    return_bias: bool

    def _add_norm(
        self,
        size: int,
        eps: float,
        normalization: str,
        zero_centered_gamma: bool,
        return_output: bool,
        where: dict[str, Any],
        gather_output: bool = False,
    ) -> None:
        if gather_output and not return_output:
            raise ValueError("return_layernorm_output_gathered=True needs return_layernorm_output=True")
        self.return_layernorm_output_gathered = gather_output
        self.eps, self.normalization = eps, normalization
        self.zero_centered_gamma, self.return_layernorm_output = zero_centered_gamma, return_output
        parameters.add_norm_parameters(self, size, normalization, where)

    def _describe(self) -> Structure:
        check_eps(self.eps)
        check_choice("normalization", self.normalization, ("LayerNorm", "RMSNorm"))
        norm = NormOptions(self.normalization == "LayerNorm", float(self.eps), float(self.zero_centered_gamma))
        return Structure(norm, return_norm_output=self.return_layernorm_output)

    def reset_layer_norm_parameters(self) -> None:
        parameters.reset_norm(self.layer_norm_weight, self.layer_norm_bias, self.zero_centered_gamma)

    def _inputs(
        self,
        inp: Tensor | QuantizedTensor,
        layers: tuple[Layer, ...],
        residual: Tensor | None,
        heads: HeadTensors | None = None,
    ) -> Inputs:
        x = inp.dequantize() if isinstance(inp, QuantizedTensor) else inp
        bias = self.layer_norm_bias if self.normalization == "LayerNorm" else None
        return Inputs(x, layers, residual, self.layer_norm_weight, bias, None, heads)

    def _in_order(self, results: Results, bias: Tensor | None) -> Any:
        out, norm_output, stream = results[:3]
        extras = [] if not self.return_bias else [self._returned_bias(bias, out.dtype)]
        if norm_output is not None:
            extras.append(norm_output)
        if stream is not None:
            extras.append(stream)
        return (out, *extras) if extras else out
