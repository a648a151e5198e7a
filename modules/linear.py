"""`Linear` and `LayerNormLinear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from te_norms.modules import parameters
from te_norms.modules.base import FP8Module, compute_dtype
from te_norms.modules.block.adapter import Adapter
from te_norms.modules.block.layer import Layer
from te_norms.modules.block.plan import Structure
from te_norms.modules.block.tensors import Inputs
from te_norms.modules.norm_led import NormLed
from te_norms.modules.parallel.boundary import local
from te_norms.modules.parallel.sharding import share_of
from te_norms.modules.parameters import Device, InitMethod, Split
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import check_choice, check_size, refuse_unless_default


class _OneLayer(FP8Module):
    """A single GEMM whose weight and bias may be split into named parts."""

    init_method: InitMethod | None
    rng_tracker_name: str | None
    return_bias: bool
    parallel_mode: str | None = None

    def _set_parallel_mode(self, mode: str | None, tp_group: Any, tp_size: int, sequence_parallel: bool) -> None:
        check_choice("parallel_mode", mode, (None, "column", "row"))
        self.parallel_mode = mode
        self._configure_parallelism(mode == "column", mode == "row", tp_group, tp_size, sequence_parallel)

    def _add_layer(
        self, in_features: int, out_features: int, bias: bool, parameters_split: Split, where: dict[str, Any]
    ) -> None:
        check_size("out_features", out_features)
        parts = parameters.split_sizes(parameters_split, out_features)
        if self.parallel_mode == "column":
            out_features = share_of("out_features", out_features, self.tp_size)
            parts = {name: share_of(f"the size of {name}weight", size, self.tp_size) for name, size in parts.items()}
        elif self.parallel_mode == "row":
            in_features = share_of("in_features", in_features, self.tp_size)
        self.in_features, self.out_features, self.use_bias = in_features, out_features, bias
        self.weight_names = [prefix + "weight" for prefix in parts]
        self.bias_names = [prefix + "bias" for prefix in parts]
        for name, size in zip(self.weight_names, parts.values(), strict=True):
            parameters.add_weight(self, name, (size, in_features), where)
        for name, size in zip(self.bias_names, parts.values(), strict=True):
            parameters.add_bias(self, name, size, bias, where)

    def _start_layer(self, fuse_wgrad_accumulation: bool, delay_wgrad_compute: bool) -> None:
        if fuse_wgrad_accumulation and len(self.weight_names) > 1:
            raise NotImplementedError("fuse_wgrad_accumulation=True cannot be combined with parameters_split")
        self._start(1, fuse_wgrad_accumulation, delay_wgrad_compute)
        self.reset_parameters(parameters.on_meta(self))

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Also gives memory to parameters that were built on the meta device. `defer_init=True` does nothing."""
        if defer_init:
            return
        parameters.materialize(self)
        dim = 1 if self.parallel_mode == "row" else 0
        for weight, bias in zip(self.weight_names, self.bias_names, strict=True):
            layer = getattr(self, weight), getattr(self, bias)
            self._reset_layer(*layer, self.init_method, dim, rng_tracker_name=self.rng_tracker_name)

    def _layer(self) -> tuple[Layer, Tensor | None]:
        """The layer as the block runs it, and its bias, which `return_bias` leaves out of that."""
        if len(self.weight_names) == 1:
            weights = (getattr(self, self.weight_names[0]),)
            bias = getattr(self, self.bias_names[0]) if self.use_bias else None
        else:
            weights = tuple([local(getattr(self, name)) for name in self.weight_names])
            bias = torch.cat([local(getattr(self, name)) for name in self.bias_names]) if self.use_bias else None
        return Layer.joined(weights, None if self.return_bias else bias), bias

    def _weight_names(self) -> tuple[tuple[str, ...], ...]:
        return (tuple(self.weight_names),)

    def extra_repr(self) -> str:
        name = "" if self.name is None else f", name={self.name!r}"
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.use_bias}{name}"


class Linear(_OneLayer):
    """`x @ weight.T + bias`, with all three GEMMs in FP8 under a recipe. The arguments are Transformer Engine's.

    Args:
        init_method: fills a weight in place; the default is normal with a standard deviation of 0.023.
        return_bias: returns `(x @ weight.T, bias)`, for the caller to add.
        parameters_split: names for equal parts of `out_features`, or a dict of sizes; each gets `<name>_weight`
            and `<name>_bias`.
        fuse_wgrad_accumulation: adds the weight's gradient to `weight.main_grad`.
        delay_wgrad_compute: leaves the weight's gradient until `backward_dw()`.
        save_original_input: saves the input and casts it again in backward, rather than save an FP8 copy.
        parallel_mode: `"column"` shards `out_features` over `tp_group`, and `"row"` shards `in_features`.
        tp_size: stands in for `tp_group` until `set_tensor_parallel_group`.
        sequence_parallel: a column-parallel input, or a row-parallel output, is sharded along dimension 0.
    """

    _structure_fields = ("save_original_input",)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        init_method: InitMethod | None = None,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parameters_split: Split = None,
        device: Device = None,
        fuse_wgrad_accumulation: bool = False,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        parallel_mode: str | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        name: str | None = None,
        **unsupported: object,
    ) -> None:
        super().__init__()
        refuse_unless_default("Linear", unsupported, parameters.UNSUPPORTED)
        check_size("in_features", in_features)
        self.init_method, self.return_bias, self.name = init_method, return_bias, name
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self.save_original_input = save_original_input
        self._set_parallel_mode(parallel_mode, tp_group, tp_size, sequence_parallel)
        self._add_layer(in_features, out_features, bias, parameters_split, parameters.factory(device, params_dtype))
        self._start_layer(fuse_wgrad_accumulation, delay_wgrad_compute)

    def _describe(self) -> Structure:
        return Structure(save_original_input=self.save_original_input)

    def forward(
        self,
        inp: Tensor | QuantizedTensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
        *,
        _adapters: tuple[Adapter, ...] = (),
    ) -> Any:
        """A `QuantizedTensor` goes into the GEMM as it is.

        `is_first_microbatch=True` keeps the FP8 weight, and `False` reuses it. Under a recipe, `fp8_output` returns a
        `QuantizedTensor`, and `fp8_grad` rounds the input's gradient to the recipe's gradient format.
        """
        x, quantized = (inp._anchor, inp) if isinstance(inp, QuantizedTensor) else (inp, None)
        layer, bias = self._layer()
        layer = layer.with_adapters(_adapters)
        out = self._run(
            Inputs(x, (layer,)), is_first_microbatch, quantized=quantized, fp8_output=fp8_output, fp8_grad=fp8_grad
        ).output
        return (out, self._returned_bias(bias, compute_dtype(x))) if self.return_bias else out


class LayerNormLinear(NormLed, _OneLayer):
    """A norm and a `Linear`, with the residual add and the FP8 cast inside the norm's kernel.

    Args:
        normalization: `"LayerNorm"` or `"RMSNorm"`.
        zero_centered_gamma: multiplies by `1 + layer_norm_weight`, which starts at zero.
        return_layernorm_output: also returns the norm's output, in high precision.
        return_layernorm_output_gathered: with a sharded sequence, that output has every rank's tokens.

    The other arguments are those of `Linear`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        *,
        bias: bool = True,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        init_method: InitMethod | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        params_dtype: torch.dtype | None = None,
        parameters_split: Split = None,
        device: Device = None,
        fuse_wgrad_accumulation: bool = False,
        delay_wgrad_compute: bool = False,
        parallel_mode: str | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        return_layernorm_output_gathered: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        name: str | None = None,
        **unsupported: object,
    ) -> None:
        super().__init__()
        refuse_unless_default("LayerNormLinear", unsupported, parameters.UNSUPPORTED)
        check_size("in_features", in_features)
        self.init_method, self.return_bias, self.name = init_method, return_bias, name
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, None
        if parallel_mode == "row":
            raise NotImplementedError('LayerNormLinear has no parallel_mode="row": its norm needs whole rows')
        self._set_parallel_mode(parallel_mode, tp_group, tp_size, sequence_parallel)
        where = parameters.factory(device, params_dtype)
        norm = eps, normalization, zero_centered_gamma, return_layernorm_output
        self._add_norm(in_features, *norm, where, return_layernorm_output_gathered)
        self._add_layer(in_features, out_features, bias, parameters_split, where)
        self._start_layer(fuse_wgrad_accumulation, delay_wgrad_compute)

    def reset_parameters(self, defer_init: bool = False) -> None:
        super().reset_parameters(defer_init)
        if not defer_init:
            self.reset_layer_norm_parameters()

    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
        *,
        residual: Tensor | None = None,
        return_residual: bool = False,
        _adapters: tuple[Adapter, ...] = (),
    ) -> Any:
        """Returns the output; then the bias, the norm's output and `h = inp + residual`, each if it was asked for.

        `return_residual=True` returns `h = inp` without a `residual`, so that the gradient of a skip connection is
        added inside the norm's backward kernel.
        """
        layer, bias = self._layer()
        inputs = self._inputs(inp, (layer.with_adapters(_adapters),), residual)
        results = self._run(
            inputs, is_first_microbatch, return_input=return_residual, fp8_output=fp8_output, fp8_grad=fp8_grad
        )
        returned = self._in_order(results, bias)
        if self.return_bias and bias is None:  # empty, where the other modules give None, as in Transformer Engine
            return returned[0], torch.empty(0, dtype=returned[0].dtype, device=layer.weight.device), *returned[2:]
        return returned
