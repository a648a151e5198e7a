"""`LayerNorm` and `RMSNorm`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from te_norms.modules import parameters
from te_norms.modules.base import compute_dtype
from te_norms.modules.parameters import Device
from te_norms.modules.state_dict import drop_empty_extra_state
from te_norms.norms.functional import layer_norm, rms_norm
from te_norms.quantization.quantizers import Quantizer
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import check_choice, check_eps, check_size


def _one_of(**given: Any) -> Any:
    """The value of an argument that has two names."""
    values = [value for value in given.values() if value is not None]
    if len(values) > 1:
        raise RuntimeError(f"give only one of {' and '.join(given)}")
    return values[0] if values else None


def _backward_margin(sm_margin: int | Mapping[str, int]) -> int:
    """Only the backward kernel stays resident; forward programs are short-lived, and so give way by themselves."""
    margins = sm_margin if isinstance(sm_margin, Mapping) else {"backward": sm_margin}
    for phase, margin in margins.items():
        check_choice("a key of sm_margin", phase, ("forward", "backward", "inference"))
        if not isinstance(margin, int) or margin < 0:
            raise ValueError(f"sm_margin must be an integer, 0 or more, got {margin!r}")
    return margins.get("backward", 0)


class _Norm(nn.Module):
    _centered: ClassVar[bool]
    weight: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None = None,
        eps: float = 1e-5,
        *,
        zero_centered_gamma: bool = False,
        elementwise_affine: bool = True,
        bias: bool | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        params_dtype: torch.dtype | None = None,
        hidden_size: int | None = None,
        sequence_parallel: bool | None = None,
        sm_margin: int | Mapping[str, int] = 0,
    ) -> None:
        super().__init__()
        shape = _one_of(normalized_shape=normalized_shape, hidden_size=hidden_size)
        self.normalized_shape = tuple(shape) if isinstance(shape, Sequence) else () if shape is None else (shape,)
        if not self.normalized_shape:
            raise RuntimeError("give normalized_shape, with one dimension or more")
        for size in self.normalized_shape:
            check_size("each size of normalized_shape", size)
        check_eps(eps)
        if zero_centered_gamma and not elementwise_affine:
            raise ValueError("zero_centered_gamma=True needs a weight, and elementwise_affine=False has none")
        if bias and not self._centered:
            raise ValueError("RMSNorm has no bias")
        self.eps, self.zero_centered_gamma, self.elementwise_affine = eps, zero_centered_gamma, elementwise_affine
        self.sequence_parallel, self._sm_margin = sequence_parallel, _backward_margin(sm_margin)

        where = parameters.factory(device, _one_of(dtype=dtype, params_dtype=params_dtype))
        for name, wanted in (("weight", True), ("bias", self._centered and bias is not False)):
            if wanted and elementwise_affine:
                parameters.add_parameter(self, name, self.normalized_shape, where)
            else:
                self.register_parameter(name, None)
        self._mark_parameters()
        self.reset_parameters(parameters.on_meta(self))

    @property
    def sm_margin(self) -> int:
        return self._sm_margin

    @sm_margin.setter
    def sm_margin(self, sm_margin: int | Mapping[str, int]) -> None:
        self._sm_margin = _backward_margin(sm_margin)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "sequence_parallel":
            self._mark_parameters()

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Also gives memory to parameters that were built on the meta device. `defer_init=True` does nothing."""
        if defer_init:
            return
        parameters.materialize(self)
        parameters.reset_norm(self.weight, self.bias, self.zero_centered_gamma)
        self._mark_parameters()

    def _mark_parameters(self) -> None:
        if self.sequence_parallel is not None:
            for parameter in self.parameters():
                parameter.sequence_parallel = self.sequence_parallel  # type: ignore[attr-defined]

    def forward(
        self,
        input: Tensor | QuantizedTensor,
        *,
        residual: Tensor | None = None,
        return_residual: bool = False,
        quantizer: Quantizer | None = None,
    ) -> Any:
        """Returns `y`, or `(y, h)` with `h = input + residual`. `y` has `torch.autocast`'s dtype, else the input's."""
        x = input.dequantize() if isinstance(input, QuantizedTensor) else input
        if not isinstance(x, Tensor):
            raise TypeError(f"input must be a tensor, got {type(x).__name__}")
        norm: Any = layer_norm if self._centered else rms_norm
        affine = (self.weight, self.bias) if self._centered else (self.weight,)
        return norm(
            x,
            *affine,
            self.eps,
            normalized_shape=self.normalized_shape,
            residual=residual,
            return_residual=return_residual,
            weight_offset=1.0 if self.zero_centered_gamma else 0.0,
            quantizer=quantizer,
            out_dtype=compute_dtype(x),
            sm_margin=self._sm_margin,
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        drop_empty_extra_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, zero_centered_gamma={self.zero_centered_gamma}"


class LayerNorm(_Norm):
    """`te_norms.layer_norm` with its parameters.

    Args:
        zero_centered_gamma: multiplies by `1 + weight`, which starts at zero.
        elementwise_affine, bias: `False` leaves out both parameters, or the bias.
        sequence_parallel: sets an attribute of that name on the parameters, for Megatron's gradient reduction.
        sm_margin: multiprocessors that the backward kernel leaves free, or Transformer Engine's dict of margins.
    """

    _centered = True


class RMSNorm(_Norm):
    """`te_norms.rms_norm` with its weight. The arguments are those of `LayerNorm`, which alone has a bias."""

    _centered = False
