"""`Experts`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from te_norms.activations.types import activation_named
from te_norms.gemm.grouped_stage import Grouping
from te_norms.modules import parameters
from te_norms.modules.block.layer import Layer
from te_norms.modules.block.plan import Structure
from te_norms.modules.experts.base import Counts, GroupedModule
from te_norms.modules.parameters import Device, InitMethod
from te_norms.runtime.checks import check_size


class Experts(GroupedModule):
    """The MLPs of a mixture of experts, with the gather, every FP8 cast and the weighted sum fused around their GEMMs.

    `fc1_weight` is `(num_experts, ffn_hidden_size, hidden_size)`, with twice the rows for a gated activation, the
    gate's first. `fc2_weight` is `(num_experts, hidden_size, ffn_hidden_size)`. The init methods fill one expert's
    matrix at a time. The other arguments are those of `LayerNormMLP`.
    """

    _structure_fields = ("activation", "activation_params")
    fc1_weight: Tensor
    fc1_bias: Tensor | None
    fc2_weight: Tensor
    fc2_bias: Tensor | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        ffn_hidden_size: int,
        *,
        activation: str = "swiglu",
        bias: bool = False,
        activation_params: Mapping[str, float] | None = None,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
        fuse_wgrad_accumulation: bool = False,
        delay_wgrad_compute: bool = False,
    ) -> None:
        super().__init__()
        check_size("num_experts", num_experts)
        check_size("hidden_size", hidden_size)
        check_size("ffn_hidden_size", ffn_hidden_size)
        self.num_experts, self.hidden_size, self.ffn_hidden_size = num_experts, hidden_size, ffn_hidden_size
        self.activation, self.activation_params = activation, activation_params and dict(activation_params)
        self.init_method, self.output_layer_init_method = init_method, output_layer_init_method

        fc1_size = ffn_hidden_size * (1 + activation_named(activation, activation_params).gated)
        where = parameters.factory(device, params_dtype)
        for name, shape in (("fc1", (fc1_size, hidden_size)), ("fc2", (hidden_size, ffn_hidden_size))):
            parameters.add_weight(self, f"{name}_weight", (num_experts, *shape), where)
            if bias:
                parameters.add_parameter(self, f"{name}_bias", (num_experts, shape[0]), where)
            else:
                self.register_parameter(f"{name}_bias", None)
        self._start(2, fuse_wgrad_accumulation, delay_wgrad_compute)
        self.reset_parameters(parameters.on_meta(self))

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Also gives memory to parameters that were built on the meta device. `defer_init=True` does nothing."""
        if defer_init:
            return
        parameters.materialize(self)
        parameters.reset_layer(self.fc1_weight, self.fc1_bias, parameters.for_each_expert(self.init_method), None)
        parameters.reset_layer(
            self.fc2_weight, self.fc2_bias, parameters.for_each_expert(self.output_layer_init_method), None
        )

    def _describe(self) -> Structure:
        activation = activation_named(self.activation, self.activation_params)
        return Structure(activation=activation, grouping=Grouping(int(self.num_experts)))

    def _weight_names(self) -> tuple[tuple[str, ...], ...]:
        return ("fc1_weight",), ("fc2_weight",)

    def forward(
        self,
        x: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
        is_first_microbatch: bool | None = None,
        *,
        counts: Counts | None = None,
    ) -> Tensor:
        """For each token of `x`, the sum over its `k` choices of `top_k_weights` times that expert's result.

        An index of `num_experts` skips the choice. Rows that are already sorted by expert take `counts` instead.
        """
        if self.activation_params and not torch.compiler.is_compiling():
            self._refresh_structure()  # its items may have been assigned
        layers = Layer(self.fc1_weight, self.fc1_bias), Layer(self.fc2_weight, self.fc2_bias)
        if counts is None and top_k_index is not None and top_k_weights is not None:
            return self._run_routed(x, top_k_index, top_k_weights, layers, is_first_microbatch)
        if counts is not None and top_k_index is None and top_k_weights is None:
            return self._run_sorted(x, counts, layers, is_first_microbatch)
        raise TypeError("Experts takes either top_k_index and top_k_weights, or counts")

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts}, {self.hidden_size}, {self.ffn_hidden_size}"
        return f"{sizes}, activation={self.activation!r}, bias={self.fc1_bias is not None}"
