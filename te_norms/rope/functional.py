"""`apply_rotary_pos_emb`, and the heads stage by itself."""

from typing import Any

import torch
from torch import Tensor

from te_norms.quantization.outputs import Request
from te_norms.quantization.slots import Slot
from te_norms.rope import torch_path
from te_norms.rope.angles import FORMATS, check_indices, token_angles
from te_norms.rope.dispatch import heads_forward
from te_norms.rope.stage import check_heads, head_gradients
from te_norms.rope.types import HeadGradients, Heads, HeadTensors, SplitHeads
from te_norms.runtime.checks import check_choice, check_input, check_on_device, refuse_unless_default
from te_norms.runtime.notices import warn_of_argument, warn_of_slow_path
from te_norms.runtime.ops import graph_entry
from te_norms.runtime.replay import is_rehearsal, replayed
from te_norms.runtime.transforms import refuse_unusual_backward

_NO_CONTEXT_PARALLELISM: dict[str, object] = {"cp_size": 1, "cp_rank": 0}


def _heads_backward(heads: Heads, request: Request, dtypes: Any, grads: Any, saved: Any) -> HeadGradients:
    return head_gradients(heads, request, dtypes, grads, saved[0], HeadTensors(*saved[1:]), Slot())


def _heads_forward(heads: Heads, request: Request, dtypes: Any, tensors: tuple[Any, ...]) -> SplitHeads:
    out = heads_forward(heads, *tensors)
    if is_rehearsal() and (request.dense or any(dtypes)):
        _heads_backward(heads, request, dtypes, out, (tensors[0] if heads.norm else None, *tensors[1:]))
    return out


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Heads, x: Tensor, *tensors: Any) -> tuple[Any, ...]:
        needed = ctx.needs_input_grad
        dtypes = tuple(tensor.dtype if needs else None for tensor, needs in zip(tensors, needed[2:6], strict=False))
        ctx.options = heads, Request(x.dtype, needed[1]), dtypes
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if heads.norm else None, *tensors)
        return tuple(replayed(_heads_forward, ctx.options, x.device, (x, *tensors)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        some = next((grad for grad in grads if grad is not None), None)
        refuse_unusual_backward(some)
        if some is None:
            return (None,) * 8
        out = replayed(_heads_backward, ctx.options, some.device, grads, ctx.saved_tensors)
        return None, out.joined.dense, *out[1:], None, None


@graph_entry
def split_heads(heads: Heads, x: Tensor, tensors: HeadTensors) -> tuple[Any, ...]:
    """The fields of `SplitHeads`, for a projection that no block has made. The tables get no gradient."""
    check_input(x)
    check_heads(heads, tensors, x.shape[-1], x)
    return _Split.apply(heads, x, *tensors)


def rotate(t: Tensor, angles: Tensor, interleaved: bool, sequence_first: bool) -> Tensor:
    """For `t` of (tokens..., heads, width), and the `angles` that `token_angles` gave."""
    count, width = t.shape[-2:]
    heads = Heads(count, 0, 0, width, 1, angles.shape[1], interleaved, sequence_first)
    tensors = HeadTensors(None, None, None, None, angles.cos(), angles.sin())
    if not angles.requires_grad:
        return split_heads(heads, t.flatten(-2), tensors)[0]
    check_heads(heads, tensors, count * width, t)
    warn_of_slow_path("rotary angles that require a gradient are applied by plain PyTorch ops")
    return torch_path.rotated(heads, t.flatten(0, -3).float(), tensors.cos, tensors.sin).view(t.shape).to(t.dtype)


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """Rotates the first lanes of each head of `t` by the angles `freqs`, of (positions, 1, 1, lanes), in fp32.

    Args:
        tensor_format: `"sbhd"`, `"bshd"`, or `"thd"` for sequences that are packed as `cu_seqlens` says.
        start_positions: the position of each sequence's first token.
        interleaved: neighbouring lanes turn together, rather than the two halves.
        fused: both values run the same kernel.
    """
    refuse_unless_default("apply_rotary_pos_emb", {"cp_size": cp_size, "cp_rank": cp_rank}, _NO_CONTEXT_PARALLELISM)
    check_choice("tensor_format", tensor_format, FORMATS)
    check_input(t, "t")
    if t.dim() != len(tensor_format) or t.shape[-2] == 0:
        raise ValueError(f"t must have the dimensions {tensor_format!r}, and some heads, got shape {tuple(t.shape)}")
    if tensor_format == "thd":
        check_indices("cu_seqlens", cu_seqlens, t.device)
        assert cu_seqlens is not None
        fits = (cu_seqlens.diff() >= 0).all() & (cu_seqlens[0] == 0) & (cu_seqlens[-1] <= len(t))
        check_on_device(fits, "cu_seqlens must rise from 0, within the tokens")
    elif cu_seqlens is not None:
        warn_of_argument(f"cu_seqlens is not read under tensor_format={tensor_format!r}")
        cu_seqlens = None
    angles = token_angles(freqs, tensor_format, t.shape[:-2], t.device, cu_seqlens, start_positions)
    return rotate(t, angles, bool(interleaved), tensor_format == "sbhd")
