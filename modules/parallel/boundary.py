"""What happens on either side of a parallel module's block, which sees only local tensors."""

from typing import Any

from torch import Tensor

from te_norms.modules.parallel import functions
from te_norms.modules.parallel.sharding import Sharding, share_of
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import check_float_tensor
from te_norms.runtime.dtensor import is_dtensor
from te_norms.runtime.options import encode


def local(parameter: Any) -> Any:
    return parameter.to_local() if is_dtensor(parameter) else parameter


class Boundary:
    """For plain tensors, each holding this rank's shard. The styles extend it to DTensors."""

    returns_dtensors = False

    def __init__(self, sharding: Sharding) -> None:
        self.sharding, self.text = sharding, encode(sharding)
        # Copies of its fields, which Dynamo can read.
        self.size, self.column, self.row = sharding.size, sharding.column, sharding.row
        self.sequence_dim, self.has_group = sharding.sequence_dim, sharding.group is not None
        self.pairs_halves = sharding.pairs_halves

    def _local_input(self, x: Any) -> Any:
        return x

    def _result(self, tensor: Tensor, feature_sharded: bool = False) -> Any:
        return tensor

    def _gathered(self, norm_output: Tensor) -> Any:
        return functions.gather_tokens(norm_output, self.text)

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
        return functions.with_summed_gradient(parameter, self.text)

    def local_tensors(self, tensors: tuple[Any, ...], quantized: QuantizedTensor | None) -> tuple[Any, Any]:
        """This rank's shards of a block's tensors. It communicates only to redistribute a DTensor input."""
        x, residual = self._local_input(tensors[0]), self._local_input(tensors[1])
        self._check(x)
        if quantized is not None and self.column and self.sequence_dim is not None:
            x, quantized = quantized.dequantize(), None  # its scales may be this rank's alone
        return (x, residual, *[local(parameter) for parameter in tensors[2:]]), quantized

    def enter(self, tensors: tuple[Any, ...], weight_parts: tuple[Tensor, ...]) -> tuple[Any, Any, Tensor | None]:
        """From checked local tensors to the block's: also its `weight_parts`, and a bias to add after the sum."""
        x, residual, norm_weight, norm_bias, weight1, bias1, weight2, bias2 = tensors
        if self.pairs_halves:
            weight_parts, weight1 = (weight1,), functions.with_paired_halves(weight1, self.text)
            bias1 = None if bias1 is None else functions.with_paired_halves(bias1, self.text)
        late_bias = None
        if self.row and weight2 is None:
            late_bias, bias1 = bias1, None
        elif self.row:
            late_bias, bias2 = bias2, None
        norm = self._on_own_tokens(norm_weight), self._on_own_tokens(norm_bias)
        return (x, residual, *norm, weight1, bias1, weight2, bias2), weight_parts, late_bias

    def leave(
        self, results: tuple[Any, ...], late_bias: Tensor | None, gather_norm_output: bool
    ) -> tuple[Any, Tensor | None, Tensor | None]:
        out, norm_output, stream = results
        if self.row:
            out = functions.sum_outputs(out, late_bias, self.text)
        if norm_output is not None and gather_norm_output and self.sequence_dim is not None:
            norm_output = self._gathered(norm_output)
        elif norm_output is not None:
            norm_output = self._result(norm_output)
        return self._result(out, not self.row), norm_output, None if stream is None else self._result(stream)

    def returned_bias(self, bias: Tensor) -> Any:
        """For `return_bias=True`: ready to be added to the output."""
        return self._on_own_tokens(local(bias)) if self.row else local(bias)
