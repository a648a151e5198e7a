"""The `Linear` and `BasicLinear` ops."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from te_norms.activations.functional import activate, check_activation_arguments
from te_norms.activations.types import ACTIVATIONS
from te_norms.modules import parameters
from te_norms.modules.base import FP8Module, compute_dtype
from te_norms.modules.block.layer import Layer
from te_norms.modules.block.plan import Structure
from te_norms.modules.block.tensors import Inputs
from te_norms.modules.fusible.activations import ActivationOp
from te_norms.modules.fusible.basic import Bias
from te_norms.modules.fusible.l2_norm import L2Normalization
from te_norms.modules.parameters import Device
from te_norms.modules.state_dict import KEY
from te_norms.modules.stored_parameters import SCALE_SUFFIX, StoredParameters
from te_norms.norms.types import NormOptions
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import check_eps, check_input, check_size, refuse_unless_default

_UNSUPPORTED: dict[str, object] = {
    "tensor_parallel_mode": None,
    "tensor_parallel_group": None,
    "sequence_parallel": False,
}
_WEIGHT_KEY, _BIAS_KEY, _STATE_KEY = "basic_ops.0.weight", "basic_ops.1.bias", "basic_ops.0." + KEY
_SHORT_KEYS = ("weight", _WEIGHT_KEY), ("weight" + SCALE_SUFFIX, _WEIGHT_KEY + SCALE_SUFFIX), ("bias", _BIAS_KEY)


def _rename(state_dict: dict[str, Any], prefix: str, old: str, new: str) -> None:
    if prefix + old in state_dict and prefix + new not in state_dict:
        state_dict[prefix + new] = state_dict.pop(prefix + old)


def _norm_in_block(norm: Any, x: Tensor) -> tuple[Structure, Tensor | None, Tensor | None]:
    """The structure of a block that starts with the op `norm`, and that norm's weight and bias."""
    if isinstance(norm, L2Normalization):
        weight, eps = norm._as_rms_norm(x)
        return Structure(NormOptions(False, eps, 0.0)), weight, None
    if x.shape[-1:] != norm.normalized_shape:
        raise ValueError(f"the input has shape {tuple(x.shape)}, and the norm is over {norm.normalized_shape}")
    check_eps(norm.eps)
    options = NormOptions(norm._centered, float(norm.eps), float(norm.zero_centered_gamma))
    return Structure(options, sm_margin=norm._sm_margin), norm.weight, norm.bias


class LinearOp(FP8Module):
    """What `Linear` and `BasicLinear` share. A `later_bias` is that of a `Bias` op, which the GEMM then adds."""

    weight: Any
    bias: Any

    def __init__(
        self, in_features: int, out_features: int, rng_state_tracker_function: Callable[[], Any] | None
    ) -> None:
        super().__init__()
        check_size("in_features", in_features)
        check_size("out_features", out_features)
        self.in_features, self.out_features = in_features, out_features
        self.rng_state_tracker_function = rng_state_tracker_function

    @property
    def accumulate_into_main_grad(self) -> bool:
        return self.fuse_wgrad_accumulation

    @accumulate_into_main_grad.setter
    def accumulate_into_main_grad(self, value: bool) -> None:
        self.fuse_wgrad_accumulation = value

    def reset_parameters(self) -> None:
        uniform = functools.partial(nn.init.kaiming_uniform_, a=math.sqrt(5))
        parameters.reset_layer(self.weight, self.bias, uniform, self.rng_state_tracker_function)

    def _layers(self, later_bias: Tensor | None) -> tuple[Layer]:
        return (Layer(self.weight, self.bias if later_bias is None else later_bias),)

    def forward(self, input: Tensor | QuantizedTensor) -> Tensor:
        return self._alone(input, None)

    def _alone(self, input: Tensor | QuantizedTensor, later_bias: Tensor | None) -> Tensor:
        x, quantized = (input._anchor, input) if isinstance(input, QuantizedTensor) else (input, None)
        return self._run(Inputs(x, self._layers(later_bias)), quantized=quantized).output

    def _behind_norm(
        self, norm: Any, x: Tensor, residual: Tensor | None, return_input: bool, later_bias: Tensor | None
    ) -> tuple[Tensor, Any]:
        """The output and the residual stream, as `LayerNormLinear` computes them."""
        check_input(x)
        structure, weight, bias = _norm_in_block(norm, x)
        inputs = Inputs(x, self._layers(later_bias), residual, weight, bias)
        results = self._run(inputs, return_input=return_input, structure=structure)
        return results.output, results.stream

    def _behind_activation(self, op: ActivationOp, x: Tensor, bias: Tensor | None, later_bias: Tensor | None) -> Tensor:
        """The output, with the activation's kernel casting this layer's input."""
        weight, act = self.weight, ACTIVATIONS[op._name]
        order = self._input_order(weight.device, weight.requires_grad)
        if order.spec is None:
            return self._alone(op.forward(x, bias=bias), later_bias)
        check_input(x)
        check_activation_arguments(act.gated, op._name, x, None, bias)
        if x.shape[-1] != weight.shape[1] * (1 + act.gated) or x.device != weight.device:
            raise ValueError(
                f"{op._name!r} of an input of shape {tuple(x.shape)} on {x.device} cannot feed "
                f"a weight of shape {tuple(weight.shape)} on {weight.device}"
            )
        dtype = compute_dtype(x)
        rounding = dtype if order.scaling is None else torch.float32  # as in `LayerNormMLP`
        results = activate(x, None, bias, op._name, tuple(op._arguments().items()), order, dtype, rounding, False)
        return self._alone(order.deliver(results), later_bias)


class BasicLinear(LinearOp):
    """`x @ weight.T`. The arguments are those of `Linear`."""

    bias = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        **unsupported: object,
    ) -> None:
        refuse_unless_default("BasicLinear", unsupported, _UNSUPPORTED | {"userbuffers_options": None})
        super().__init__(in_features, out_features, rng_state_tracker_function)
        parameters.add_weight(self, "weight", (out_features, in_features), parameters.factory(device, dtype))
        self._start(1, accumulate_into_main_grad)
        self.reset_parameters()

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}"


class Linear(LinearOp):
    """`x @ weight.T + bias`, with all three GEMMs in FP8 under a recipe.

    The parameters live in `basic_ops`, so that their paths are the keys of Transformer Engine's checkpoints.
    `accumulate_into_main_grad` adds the weight's gradient to `weight.main_grad`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        **unsupported: object,
    ) -> None:
        refuse_unless_default("Linear", unsupported, _UNSUPPORTED)
        super().__init__(in_features, out_features, rng_state_tracker_function)
        self.use_bias = bias
        where = parameters.factory(device, dtype)
        self.basic_ops: Any = nn.ModuleList([StoredParameters(), *([Bias(out_features, **where)] if bias else [])])
        parameters.add_weight(self.basic_ops[0], "weight", (out_features, in_features), where)
        self._start(1, accumulate_into_main_grad)
        self.reset_parameters()

    @property
    def weight(self) -> Tensor:
        return self.basic_ops._modules["0"].weight

    @property
    def bias(self) -> Tensor | None:
        return self.basic_ops._modules["1"].bias if self.use_bias else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "bias" and not self.use_bias:
            raise ValueError("this Linear was made with bias=False")
        if name in ("weight", "bias"):
            setattr(self.basic_ops[int(name == "bias")], name, value)
        else:
            super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        _rename(destination, prefix, KEY, _STATE_KEY)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for old, new in (*_SHORT_KEYS, (_STATE_KEY, KEY)):
            _rename(state_dict, prefix, old, new)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_features}, {self.out_features}, bias={self.use_bias})"
