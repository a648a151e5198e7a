"""`LayerNormMLP`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from te_norms.activations.types import activation_named
from te_norms.modules import parameters
from te_norms.modules.block.layer import Layer
from te_norms.modules.block.plan import Structure
from te_norms.modules.norm_led import NormLed
from te_norms.modules.parallel.sharding import share_of
from te_norms.modules.parameters import Device, InitMethod
from te_norms.runtime.checks import check_size, refuse_unless_default


class LayerNormMLP(NormLed):
    """`fc2(activation(fc1(norm(x))))`, with every FP8 cast inside the kernel that produces its values.

    Args:
        activation: a name that `te_norms.activation` takes. A gated one doubles the rows of `fc1_weight`.
        activation_params: `limit`, `alpha` and `glu_linear_offset`, for `"clamped_swiglu"`.
        init_method, output_layer_init_method: fill `fc1_weight` and `fc2_weight` in place.
        return_bias: returns `fc2_bias` for the caller to add.
        checkpoint: runs the norm and fc1 again in backward, rather than save fc1's output.
        save_fc1_output_in_fp8: under a recipe, saves it in MXFP8: half the memory, for a little more gradient noise.
        set_parallel_mode: fc1 is column-parallel over `tp_group`, and fc2 row-parallel.

    The other arguments are those of `LayerNormLinear`.
    """

    _structure_fields = (
        *NormLed._structure_fields,
        "activation",
        "activation_params",
        "checkpoint",
        "save_fc1_output_in_fp8",
    )
    fc1_weight: Tensor
    fc1_bias: Tensor
    fc2_weight: Tensor
    fc2_bias: Tensor

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        *,
        bias: bool = True,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
        fuse_wgrad_accumulation: bool = False,
        delay_wgrad_compute: bool = False,
        checkpoint: bool = False,
        save_fc1_output_in_fp8: bool = False,
        set_parallel_mode: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        return_layernorm_output_gathered: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        name: str | None = None,
        **unsupported: object,
    ) -> None:
        super().__init__()
        refuse_unless_default("LayerNormMLP", unsupported, parameters.UNSUPPORTED)
        check_size("hidden_size", hidden_size)
        check_size("ffn_hidden_size", ffn_hidden_size)
        self.hidden_size, self.ffn_hidden_size, self.use_bias = hidden_size, ffn_hidden_size, bias
        self.activation, self.activation_params = activation, activation_params and dict(activation_params)
        self.init_method, self.output_layer_init_method = init_method, output_layer_init_method
        self.checkpoint, self.save_fc1_output_in_fp8 = checkpoint, save_fc1_output_in_fp8
        self.return_bias, self.get_rng_state_tracker, self.name = return_bias, get_rng_state_tracker, name
        self.set_parallel_mode = set_parallel_mode
        self._configure_parallelism(set_parallel_mode, set_parallel_mode, tp_group, tp_size, sequence_parallel)

        self.size_per_partition = share_of("ffn_hidden_size", ffn_hidden_size, self.tp_size)
        fc1_size = self.size_per_partition * (2 if activation_named(activation, activation_params).gated else 1)
        where = parameters.factory(device, params_dtype)
        norm = eps, normalization, zero_centered_gamma, return_layernorm_output
        self._add_norm(hidden_size, *norm, where, return_layernorm_output_gathered)
        parameters.add_weight(self, "fc1_weight", (fc1_size, hidden_size), where)
        parameters.add_bias(self, "fc1_bias", fc1_size, bias, where)
        parameters.add_weight(self, "fc2_weight", (hidden_size, self.size_per_partition), where)
        parameters.add_bias(self, "fc2_bias", hidden_size, bias, where)
        self._start(2, fuse_wgrad_accumulation, delay_wgrad_compute)
        self.reset_parameters(parameters.on_meta(self))

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Also gives memory to parameters that were built on the meta device. `defer_init=True` does nothing."""
        if defer_init:
            return
        parameters.materialize(self)
        self.reset_layer_norm_parameters()
        self._reset_layer(self.fc1_weight, self.fc1_bias, self.init_method, 0, halves=2 if self._gated else 1)
        self._reset_layer(self.fc2_weight, self.fc2_bias, self.output_layer_init_method, 1)

    def _describe(self) -> Structure:
        if self.checkpoint and self.save_fc1_output_in_fp8:
            raise ValueError("checkpoint=True does not save fc1's output, so save_fc1_output_in_fp8=True has no effect")
        return (
            super()
            ._describe()
            ._replace(
                activation=activation_named(self.activation, self.activation_params),
                recompute_hidden=self.checkpoint,
                save_hidden_in_fp8=self.save_fc1_output_in_fp8,
            )
        )

    def _weight_names(self) -> tuple[tuple[str, ...], ...]:
        return ("fc1_weight",), ("fc2_weight",)

    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        *,
        residual: Tensor | None = None,
        return_residual: bool = False,
    ) -> Any:
        """Takes and returns what `LayerNormLinear.forward` does."""
        if self.activation_params and not torch.compiler.is_compiling():
            self._refresh_structure()  # its items may have been assigned
        bias1, bias2 = (self.fc1_bias, self.fc2_bias) if self.use_bias else (None, None)
        layers = Layer(self.fc1_weight, bias1), Layer(self.fc2_weight, None if self.return_bias else bias2)
        inputs = self._inputs(inp, layers, residual)
        return self._in_order(self._run(inputs, is_first_microbatch, return_input=return_residual), bias2)

    def extra_repr(self) -> str:
        name = "" if self.name is None else f", name={self.name!r}"
        sizes = f"hidden_size={self.hidden_size}, ffn_hidden_size={self.ffn_hidden_size}"
        return (
            f"{sizes}, normalization={self.normalization!r}, activation={self.activation!r}, bias={self.use_bias}{name}"
        )
