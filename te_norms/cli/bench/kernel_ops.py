"""Each library's way to run the ops of the kernel table. A builder binds one set of buffers, and returns the call."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import te_norms
from te_norms.activations.dispatch import activation_backward
from te_norms.activations.types import activation_named
from te_norms.cli.bench.plan import DTYPE, EPS, Call, compiled
from te_norms.norms.dispatch import norm_backward
from te_norms.norms.types import GradientDtypes, NormOptions
from te_norms.quantization.formats import E4M3, E5M2
from te_norms.quantization.outputs import Request
from te_norms.quantization.spec import Spec
from te_norms.runtime.device import capabilities


class Op(NamedTuple):
    kind: str  # "norm", "add_norm", "norm_backward", "cast", "swiglu" or "swiglu_backward"
    element_bytes: int  # the fewest that it must move for each element of its shape
    recipe: str | None = None
    centered: bool = False


class Buffers(NamedTuple):
    """A gated `x` has twice the width of the others. `other` is the residual, or the residual's gradient."""

    x: Tensor
    other: Any
    dy: Any
    weight: Tensor
    bias: Tensor


def _scale_and_amax(like: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ones(1, device=like.device), torch.zeros(1, device=like.device)


def _quantizer(library: Any, op: Op, like: Tensor) -> Any:
    """te_norms and Transformer Engine build their quantizers alike."""
    dtype = library.DType.kFloat8E5M2 if op.kind == "swiglu_backward" else library.DType.kFloat8E4M3
    usage = {"rowwise": True, "columnwise": op.kind in ("cast", "swiglu_backward")}
    match op.recipe:
        case "delayed":
            return library.Float8Quantizer(*_scale_and_amax(like), dtype, **usage)
        case "current":
            return library.Float8CurrentScalingQuantizer(dtype, like.device, **usage)
        case "blockwise":
            return library.Float8BlockQuantizer(dtype, block_scaling_dim=1, **usage)
        case "mxfp8":
            return library.MXFP8Quantizer(dtype, **usage)
        case "rowwise":
            return library.Float8RowwiseQuantizer(dtype, **usage)
    return None


def _statistics(x: Tensor, centered: bool) -> tuple[Any, Tensor]:
    values = x.float()
    mean = values.mean(-1) if centered else None
    values = values if mean is None else values - mean[:, None]
    return mean, torch.rsqrt(values.square().mean(-1) + EPS)


def ours(op: Op, buffers: Buffers) -> Call:
    x, other, dy, weight, bias = buffers
    quantizer = _quantizer(te_norms, op, x)
    match op.kind:
        case "norm" | "add_norm" if op.centered:
            return partial(te_norms.layer_norm, x, weight, bias, EPS, residual=other, quantizer=quantizer)
        case "norm" | "add_norm":
            return partial(te_norms.rms_norm, x, weight, EPS, residual=other, quantizer=quantizer)
        case "norm_backward":
            wanted = GradientDtypes(DTYPE, None, DTYPE, DTYPE if op.centered else None)
            statistics = _statistics(x, op.centered)
            return partial(norm_backward, NormOptions(op.centered, EPS), wanted, dy, x, *statistics, weight, other)
        case "cast":
            return partial(quantizer, x)
        case "swiglu":
            return partial(te_norms.activation, x, "swiglu", quantizer=quantizer)
    device = capabilities(x.device)
    gradient = Request(DTYPE, spec=Spec(E5M2).on(device), rowwise=True, columnwise=True)
    rebuild = Request(DTYPE, spec=Spec(E4M3).on(device), columnwise=True)
    scale, amax = _scale_and_amax(x)
    swiglu = activation_named("swiglu")
    return partial(activation_backward, swiglu, gradient, rebuild, dy, x, None, None, scale, scale, amax)


def transformer_engine(op: Op, buffers: Buffers) -> Call:
    """Where Transformer Engine fuses less, this runs the sequence of kernels that its modules do."""
    import transformer_engine.pytorch as te
    import transformer_engine_torch as tex
    from transformer_engine.pytorch.constants import TE_DType

    x, other, dy, weight, bias = buffers
    quantizer = _quantizer(te, op, x)
    match op.kind:
        case "norm" | "add_norm":
            norm, parameters = (tex.layernorm_fwd, (weight, bias)) if op.centered else (tex.rmsnorm_fwd, (weight,))

            def forward() -> Any:
                summed = x if other is None else x + other
                return norm(summed, *parameters, EPS, None, quantizer, TE_DType[DTYPE], 0, False), summed

            return forward
        case "norm_backward":
            mean, rstd = _statistics(x, op.centered)
            if op.centered:
                return lambda: _added(tex.layernorm_bwd(dy, x, mean, rstd, weight, 0, False), other)
            return partial(tex.rmsnorm_bwd_add, dy, x, other, rstd, weight, 0, False)
        case "cast":
            return partial(tex.quantize, x, quantizer)
        case "swiglu":
            return partial(tex.swiglu, x, quantizer)
    saved = tex.swiglu(x, _quantizer(te, op._replace(kind="swiglu"), x))
    return lambda: (
        tex.quantize(tex.dswiglu(dy, x, None), quantizer),
        tex.fp8_transpose(saved._data, saved._fp8_dtype, out=None),
    )


def _added(gradients: Any, other: Tensor) -> tuple[Tensor, ...]:
    return gradients[0].add_(other), *gradients[1:]


def liger(op: Op, buffers: Buffers) -> Call:
    """Liger has no FP8 output, so it runs only the norms' backward."""
    from liger_kernel.ops.fused_add_rms_norm import fused_add_rms_norm_backward, fused_add_rms_norm_forward
    from liger_kernel.ops.layer_norm import layer_norm_backward

    x, other, dy, weight, bias = buffers
    if op.centered:
        mean, rstd = _statistics(x, True)
        return lambda: _added(layer_norm_backward(dy, x, weight, bias, mean, rstd), other)
    _, summed, rstd, *launch, mode = fused_add_rms_norm_forward(x, torch.zeros_like(x), weight, EPS, 0.0, "llama")
    return partial(fused_add_rms_norm_backward, dy, other, summed, weight, rstd, 0.0, mode, *launch, False)


def _saturated(values: Tensor, dtype: torch.dtype = E4M3) -> Tensor:
    limit = torch.finfo(dtype).max
    return values.clamp(-limit, limit).to(dtype)


def _cast(values: Tensor, recipe: str | None, scale: Tensor, dtype: torch.dtype = E4M3) -> tuple[Tensor, Tensor]:
    """The FP8 data, with the amax for delayed scaling and otherwise the inverse scales."""
    values = values.to(DTYPE).float()
    if recipe == "delayed":
        return _saturated(values * scale, dtype), values.abs().amax()
    block = {"current": values.numel(), "rowwise": values.shape[1], "blockwise": 128, "mxfp8": 32}[str(recipe)]
    blocks = (values if recipe == "current" else F.pad(values, (0, -values.shape[1] % block))).view(-1, block)
    scale_inv = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-12) / torch.finfo(dtype).max
    if recipe in ("blockwise", "mxfp8"):
        scale_inv = scale_inv.log2().ceil().exp2()
    return _saturated(blocks / scale_inv, dtype).view(values.shape[0], -1), scale_inv


def formula(op: Op, buffers: Buffers, scale: Tensor, mean: Any, rstd: Any) -> tuple[Any, ...]:
    """The op in plain PyTorch."""
    x, other, dy, weight, bias = buffers
    if op.kind in ("norm", "add_norm"):
        summed = x if other is None else x + other
        mean, rstd = _statistics(summed, op.centered)
        y = (summed.float() - mean[:, None] if op.centered else summed.float()) * rstd[:, None] * weight
        return *_cast(y + bias if op.centered else y, op.recipe, scale), mean, rstd, None if other is None else summed
    if op.kind == "norm_backward":
        normed = (x.float() - mean[:, None] if op.centered else x.float()) * rstd[:, None]
        scaled = dy.float() * weight
        dx = scaled - normed * (scaled * normed).mean(-1, keepdim=True)
        dx = dx - scaled.mean(-1, keepdim=True) if op.centered else dx
        dbias = dy.float().sum(0).to(DTYPE) if op.centered else None
        return (dx * rstd[:, None] + other).to(DTYPE), (dy * normed).sum(0).to(DTYPE), dbias
    if op.kind == "cast":
        data, amax = _cast(x.float(), op.recipe, scale)
        return data, data.T.contiguous(), amax
    gate, up = x.float().chunk(2, -1)
    if op.kind == "swiglu":
        return _cast(F.silu(gate) * up, op.recipe, scale)
    sigmoid = gate.sigmoid()
    dx = torch.cat((dy * up * sigmoid * (1 + gate * (1 - sigmoid)), dy * gate * sigmoid), -1)
    data, amax = _cast(dx, op.recipe, scale, E5M2)
    return data, data.T.contiguous(), _cast(gate * sigmoid * up, op.recipe, scale)[0].T.contiguous(), amax


def torch_compile(op: Op, buffers: Buffers) -> Call:
    statistics = _statistics(buffers.x, op.centered) if op.kind == "norm_backward" else (None, None)
    return partial(compiled(formula), op, buffers, _scale_and_amax(buffers.x)[0], *statistics)
