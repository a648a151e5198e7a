"""What happens on either side of a parallel module's block, which sees only local tensors."""

from typing import Any

from torch import Tensor

from te_norms.modules.block.layer import Layer
from te_norms.modules.block.tensors import Inputs, Results
from te_norms.modules.parallel import functions
from te_norms.modules.parallel.sharding import Sharding, share_of
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import check_float_tensor
from te_norms.runtime.dtensor import is_dtensor
from te_norms.runtime.released import upgraded


def local(parameter: Any) -> Any:
    return parameter.to_local() if is_dtensor(parameter) else parameter


class Boundary:
    """For plain tensors, each holding this rank's shard. The styles extend it to DTensors."""

    returns_dtensors = False

    def __init__(self, sharding: Sharding) -> None:
        self.sharding = sharding
        self.size, self.column, self.row = sharding.size, sharding.column, sharding.row
        self.sequence_dim, self.has_group = sharding.sequence_dim, sharding.group is not None
        self.pairs_halves = sharding.pairs_halves

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgraded(state))

    def _local_input(self, x: Any) -> Any:
        return x

    def _result(self, tensor: Tensor, feature_sharded: bool = False) -> Any:
        return tensor

    def _gathered(self, norm_output: Tensor) -> Any:
        return functions.gather_tokens(norm_output, self.sharding)

    def _check(self, x: Tensor) -> None:
        if not self.has_group:
            raise RuntimeError(f"this module has tp_size={self.size} and no group: call set_tensor_parallel_group")
        check_float_tensor("input", x)
        if self.sequence_dim is None:
            return
        if self.sequence_dim >= x.dim() - 1:
            raise ValueError(
                f"the sequence is sharded along dimension {self.sequence_dim}, "
                f"and an input of shape {tuple(x.shape)} has no tokens there"
            )
        if not self.column:
            share_of("the sequence length", x.shape[self.sequence_dim], self.size)

    def _on_own_tokens(self, parameter: Tensor | None) -> Tensor | None:
        if parameter is None or self.sequence_dim is None:
            return parameter
        return functions.with_summed_gradient(parameter, self.sharding)

    def local_inputs(self, inputs: Inputs, quantized: QuantizedTensor | None) -> tuple[Inputs, Any]:
        """This rank's shards of a block's tensors. It communicates only to redistribute a DTensor input."""
        x, residual = self._local_input(inputs.x), self._local_input(inputs.residual)
        self._check(x)
        if quantized is not None and self.column and self.sequence_dim is not None:
            x, quantized = quantized.dequantize(), None  # its scales may be this rank's alone
        layers = [layer.with_tensors(local(layer.weight), local(layer.bias)) for layer in inputs.layers]
        norm = local(inputs.norm_weight), local(inputs.norm_bias)
        return Inputs(x, tuple(layers), residual, *norm, None, inputs.heads), quantized

    def _with_paired_halves(self, layer: Layer) -> Layer:
        weight = functions.with_paired_halves(layer.weight, self.sharding)
        bias = None if layer.bias is None else functions.with_paired_halves(layer.bias, self.sharding)
        return Layer(weight, bias, (), None, (layer.weight,))

    def enter(self, inputs: Inputs) -> tuple[Inputs, Tensor | None]:
        """From checked local inputs to the block's, and a bias to add once the ranks' products are summed."""
        layers, late_bias = list(inputs.layers), None
        if self.pairs_halves:
            layers[0] = self._with_paired_halves(layers[0])
        if self.row:
            late_bias, layers[-1] = layers[-1].bias, layers[-1].with_tensors(layers[-1].weight, None)
        norm = self._on_own_tokens(inputs.norm_weight), self._on_own_tokens(inputs.norm_bias)
        return Inputs(inputs.x, tuple(layers), inputs.residual, *norm, None, inputs.heads), late_bias

    def leave(self, results: Results, late_bias: Tensor | None, gather_norm_output: bool) -> Results:
        out, norm_output, stream, key, value = results
        if self.row:
            out = functions.sum_outputs(out, late_bias, self.sharding)
        if norm_output is not None and gather_norm_output and self.sequence_dim is not None:
            norm_output = self._gathered(norm_output)
        elif norm_output is not None:
            norm_output = self._result(norm_output)
        stream = None if stream is None else self._result(stream)
        return Results(self._result(out, not self.row), norm_output, stream, key, value)

    def returned_bias(self, bias: Tensor) -> Any:
        """For `return_bias=True`: ready to be added to the output."""
        return self._on_own_tokens(local(bias)) if self.row else local(bias)
