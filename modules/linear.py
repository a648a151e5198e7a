"""`Linear` and `LayerNormLinear`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from te_norms.modules import parameters
from te_norms.modules.base import FP8Module, compute_dtype
from te_norms.modules.norm_led import NormLed
from te_norms.modules.parameters import Device, InitMethod, Split
from te_norms.modules.plan import Layout
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import check_size, refuse_unless_default


class _OneLayer(FP8Module):
    """A single GEMM whose weight and bias may be split into named parts."""

    init_method: InitMethod | None
    get_rng_state_tracker: Callable[[], Any] | None
    rng_tracker_name: str | None

    def _add_layer(
        self, in_features: int, out_features: int, bias: bool, parameters_split: Split, where: dict[str, Any]
    ) -> None:
        check_size("out_features", out_features)
        self.in_features, self.out_features, self.use_bias = in_features, out_features, bias
        parts = parameters.split_sizes(parameters_split, out_features)
        self.weight_names = [prefix + "weight" for prefix in parts]
        self.bias_names = [prefix + "bias" for prefix in parts]
        for name, size in zip(self.weight_names, parts.values(), strict=True):
            parameters.add_parameter(self, name, (size, in_features), where)
        for name, size in zip(self.bias_names, parts.values(), strict=True):
            parameters.add_bias(self, name, size, bias, where)

    def _start_layer(self, fuse_wgrad_accumulation: bool, delay_wgrad_compute: bool) -> None:
        if fuse_wgrad_accumulation and len(self.weight_names) > 1:
            raise NotImplementedError("fuse_wgrad_accumulation=True cannot be combined with parameters_split")
        self._start(1, fuse_wgrad_accumulation, delay_wgrad_compute)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight, bias in zip(self.weight_names, self.bias_names, strict=True):
            tracker = self.get_rng_state_tracker, self.rng_tracker_name
            parameters.reset_layer(getattr(self, weight), getattr(self, bias), self.init_method, *tracker)

    def _joined(self, names: list[str]) -> Tensor:
        return getattr(self, names[0]) if len(names) == 1 else torch.cat([getattr(self, name) for name in names])

    def _weight_and_bias(self) -> tuple[Tensor, Tensor | None]:
        return self._joined(self.weight_names), self._joined(self.bias_names) if self.use_bias else None

    def _weights(self) -> tuple[Tensor | None, ...]:
        return (self._joined(self.weight_names),)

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
    """

    _layout_fields = ("save_original_input",)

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
        self._add_layer(in_features, out_features, bias, parameters_split, parameters.factory(device, params_dtype))
        self._start_layer(fuse_wgrad_accumulation, delay_wgrad_compute)

    def _layout(self) -> Layout:
        return Layout(save_original_input=self.save_original_input)

    def forward(
        self,
        inp: Tensor | QuantizedTensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> Any:
        """A `QuantizedTensor` goes into the GEMM as it is.

        `is_first_microbatch=True` keeps the FP8 weight, and `False` reuses it. Under a recipe, `fp8_output` returns a
        `QuantizedTensor`, and `fp8_grad` rounds the input's gradient to the recipe's gradient format.
        """
        x, quantized = (inp._anchor, inp) if isinstance(inp, QuantizedTensor) else (inp, None)
        weight, bias = self._weight_and_bias()
        tensors = (x, None, None, None, weight, None if self.return_bias else bias, None, None)
        out, _, _ = self._run(tensors, is_first_microbatch, False, quantized, fp8_output, fp8_grad)
        return (out, None if bias is None else bias.to(compute_dtype(x))) if self.return_bias else out


class LayerNormLinear(NormLed, _OneLayer):
    """A norm and a `Linear`, with the residual add and the FP8 cast inside the norm's kernel.

    Args:
        normalization: `"LayerNorm"` or `"RMSNorm"`.
        zero_centered_gamma: multiplies by `1 + layer_norm_weight`, which starts at zero.
        return_layernorm_output: also returns the norm's output, in high precision.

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
        get_rng_state_tracker: Callable[[], Any] | None = None,
        name: str | None = None,
        **unsupported: object,
    ) -> None:
        super().__init__()
        refuse_unless_default("LayerNormLinear", unsupported, parameters.UNSUPPORTED)
        check_size("in_features", in_features)
        self.init_method, self.return_bias, self.name = init_method, return_bias, name
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, None
        where = parameters.factory(device, params_dtype)
        self._add_norm(in_features, eps, normalization, zero_centered_gamma, return_layernorm_output, where)
        self._add_layer(in_features, out_features, bias, parameters_split, where)
        self._start_layer(fuse_wgrad_accumulation, delay_wgrad_compute)

    def reset_parameters(self) -> None:
        self.reset_layer_norm_parameters()
        super().reset_parameters()

    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
        *,
        residual: Tensor | None = None,
        return_residual: bool = False,
    ) -> Any:
        """Returns the output; then the bias, the norm's output and `h = inp + residual`, each if it was asked for.

        `return_residual=True` returns `h = inp` without a `residual`, so that the gradient of a skip connection is
        added inside the norm's backward kernel.
        """
        weight, bias = self._weight_and_bias()
        norm = self.layer_norm_weight, self.layer_norm_bias
        tensors = (self._dense(inp), residual, *norm, weight, None if self.return_bias else bias, None, None)
        results = self._run(tensors, is_first_microbatch, return_residual, None, fp8_output, fp8_grad)
        if self.return_bias and bias is None:
            bias = weight.new_empty(0)  # where Linear and LayerNormMLP give None, as in Transformer Engine
        return self._in_order(results, bias)
