"""The low-level norm entry points of ROCm's and NVIDIA's Transformer Engine, with their arguments and results.

Like the originals they record nothing for autograd. `mu` and `rsigma` are fp32, with one element for each row.

`otype` is a `DType`, a torch dtype, or `None` for the input's. A `Float8Quantizer` casts straight from fp32, as in the
originals; other quantizers round to `otype` first. A given `ln_out` is filled by a copy, so `None` is faster.
"""

from typing import Any

import torch
from torch import Tensor

from te_norms.norms.dispatch import norm_backward
from te_norms.norms.functional import layer_norm, rms_norm
from te_norms.norms.stage import check_sm_margin
from te_norms.norms.types import GradientDtypes, NormGradients, NormOptions
from te_norms.quantization.formats import TORCH_DTYPES, DType
from te_norms.quantization.quantizers import Float8Quantizer, Quantizer, order_for
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import check_choice, check_companion, check_dtype, check_float_tensor, check_input
from te_norms.runtime.shapes import row_count

__all__ = [
    "rmsnorm_bwd_add",
    "te_layernorm_bwd_triton",
    "te_layernorm_fwd_triton",
    "te_norm_fwd_triton",
    "te_rmsnorm_bwd_triton",
    "te_rmsnorm_fwd_triton",
]

_Output = Tensor | QuantizedTensor
_OutputType = DType | torch.dtype | None


def _output_dtype(otype: _OutputType, x: Tensor) -> torch.dtype:
    dtype = x.dtype if otype is None else otype if isinstance(otype, torch.dtype) else TORCH_DTYPES[DType(int(otype))]
    check_dtype("otype", dtype)
    return dtype


def _check_destination(ln_out: _Output, quantizer: Quantizer | None, x: Tensor, dtype: torch.dtype) -> None:
    if isinstance(ln_out, QuantizedTensor) != (quantizer is not None):
        raise TypeError("ln_out must be a QuantizedTensor if there is a quantizer, and a plain tensor if not")
    check_companion("ln_out", ln_out._anchor if isinstance(ln_out, QuantizedTensor) else ln_out, x.shape, x)
    if ln_out.dtype != dtype:
        raise TypeError(f"ln_out is {ln_out.dtype}, but otype is {dtype}")
    if isinstance(ln_out, QuantizedTensor):
        held = (ln_out._spec, ln_out.data is not None, ln_out.data_t is not None)
        if held != order_for(quantizer, x)[:3] or ln_out._has_dense:
            raise ValueError(f"ln_out is {ln_out}, which does not have the format and usages of {quantizer}")


def _fill(ln_out: Any, out: Any) -> _Output:
    pairs = zip(ln_out._parts, out._parts, strict=True) if isinstance(out, QuantizedTensor) else [(ln_out, out)]
    for target, source in pairs:
        if target is not None:
            target.copy_(source)
    return ln_out


@torch.no_grad()
def te_norm_fwd_triton(
    kernel: str,
    input_tensor: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    ln_out: _Output | None,
    quantizer: Quantizer | None,
    otype: _OutputType,
    sm_margin: int | None,
    zero_centered_gamma: bool,
    autotune: bool = True,
) -> tuple[_Output, Tensor | None, Tensor]:
    """`(out, mu, rsigma)` for the `kernel` `"rms"`, whose `mu` is `None`, or `"layer"`.

    The result is copied into `ln_out` if that is given. Launch shapes come from tuned tables, so that
    `autotune=True` costs no time and `False` no speed.
    """
    check_choice("kernel", kernel, ("rms", "layer"))
    check_input(input_tensor)
    if kernel == "rms" and bias is not None:
        raise ValueError("the 'rms' kernel has no bias")
    dtype = _output_dtype(otype, input_tensor)
    if ln_out is not None:
        _check_destination(ln_out, quantizer, input_tensor, dtype)
    from_fp32 = isinstance(quantizer, Float8Quantizer)  # the originals cast these without rounding to `otype` first
    keywords: dict[str, Any] = {
        "normalized_shape": input_tensor.shape[-1],
        "weight_offset": float(zero_centered_gamma),
        "quantizer": quantizer,
        "out_dtype": torch.float32 if from_fp32 else dtype,
        "return_stats": True,
        "sm_margin": sm_margin or 0,
    }
    if kernel == "rms":
        mu, (out, rsigma) = None, rms_norm(input_tensor, weight, eps, **keywords)
    else:
        out, mu, rsigma = layer_norm(input_tensor, weight, bias, eps, **keywords)
    if from_fp32:
        out = QuantizedTensor(out._spec, input_tensor.new_empty((), dtype=dtype).expand(out.shape), out._parts)
    return out if ln_out is None else _fill(ln_out, out), None if mu is None else mu.view(-1), rsigma.view(-1)


def te_rmsnorm_fwd_triton(
    input: Tensor,
    weight: Tensor,
    eps: float,
    ln_out: _Output | None,
    quantizer: Quantizer | None,
    otype: _OutputType,
    sm_margin: int | None,
    zero_centered_gamma: bool,
    autotune: bool = True,
) -> tuple[_Output, Tensor | None, Tensor]:
    """`(out, None, rsigma)`."""
    rest = (eps, ln_out, quantizer, otype, sm_margin, zero_centered_gamma, autotune)
    return te_norm_fwd_triton("rms", input, weight, None, *rest)


def te_layernorm_fwd_triton(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    ln_out: _Output | None,
    quantizer: Quantizer | None,
    otype: _OutputType,
    sm_margin: int | None,
    zero_centered_gamma: bool,
    autotune: bool = True,
) -> tuple[_Output, Tensor | None, Tensor]:
    """`(out, mu, rsigma)`."""
    rest = (eps, ln_out, quantizer, otype, sm_margin, zero_centered_gamma, autotune)
    return te_norm_fwd_triton("layer", input, weight, bias, *rest)


@torch.no_grad()
def _backward(
    x: Tensor, given: dict[str, Tensor], gamma: Tensor, sm_margin: int | None, zero_centered_gamma: bool
) -> NormGradients:
    """`given` has `dz` and `rsigma`, and may have `mu` and `add`."""
    check_input(x, "x")
    check_sm_margin(sm_margin or 0)
    shapes = {"dz": x.shape, "add": x.shape, "gamma": x.shape[-1:]}
    for name, tensor in (*given.items(), ("gamma", gamma)):
        check_float_tensor(name, tensor)
        check_companion(name, tensor, shapes.get(name, (row_count(x),)), x)
        if name not in shapes and tensor.dtype != torch.float32:
            raise TypeError(f"{name} must be float32, got {tensor.dtype}")
    mu = given.get("mu")
    options = NormOptions(mu is not None, 0.0, float(zero_centered_gamma))  # `rsigma` already holds eps
    dtypes = GradientDtypes(x.dtype, None, gamma.dtype, None if mu is None else gamma.dtype, sm_margin or 0)
    return norm_backward(options, dtypes, given["dz"], x, mu, given["rsigma"], gamma, given.get("add"))


def te_rmsnorm_bwd_triton(
    dz: Tensor, x: Tensor, rsigma: Tensor, gamma: Tensor, sm_margin: int | None, zero_centered_gamma: bool
) -> tuple[Any, Any]:
    """`(dx, dgamma)`."""
    grads = _backward(x, {"dz": dz, "rsigma": rsigma}, gamma, sm_margin, zero_centered_gamma)
    return grads.input, grads.weight


def te_layernorm_bwd_triton(
    dz: Tensor, x: Tensor, mu: Tensor, rsigma: Tensor, gamma: Tensor, sm_margin: int | None, zero_centered_gamma: bool
) -> tuple[Any, Any, Any]:
    """`(dx, dgamma, dbeta)`."""
    grads = _backward(x, {"dz": dz, "mu": mu, "rsigma": rsigma}, gamma, sm_margin, zero_centered_gamma)
    return grads.input, grads.weight, grads.bias


def rmsnorm_bwd_add(
    dz: Tensor, x: Tensor, add: Tensor, rsigma: Tensor, gamma: Tensor, sm_margin: int | None, zero_centered_gamma: bool
) -> tuple[Any, Any]:
    """`(dx + add, dgamma)`, with the sum rounded once."""
    grads = _backward(x, {"dz": dz, "add": add, "rsigma": rsigma}, gamma, sm_margin, zero_centered_gamma)
    return grads.input, grads.weight
