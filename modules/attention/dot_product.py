"""`DotProductAttention`."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from te_norms.modules import parameters
from te_norms.modules.attention import arguments, routes
from te_norms.modules.attention.arguments import Call
from te_norms.modules.attention.masks import band_of, check_probability, check_softcap, mask_type_named
from te_norms.modules.attention.problem import Problem
from te_norms.modules.attention.sequences import Extent
from te_norms.modules.base import compute_dtype, is_under_autocast
from te_norms.modules.parallel.arguments import Shardable
from te_norms.modules.parallel.boundary import local
from te_norms.modules.parallel.sharding import share_of
from te_norms.modules.parameters import Device
from te_norms.modules.tools.recompute import checkpoint
from te_norms.rope.angles import FORMATS
from te_norms.runtime.checks import check_choice, check_device, check_size, refuse_unless_default

SOFTMAX_TYPES = ("vanilla", "off-by-one", "learnable")
# Arguments that are accepted at their default only.
_UNSUPPORTED: dict[str, object] = {
    "cp_group": None,
    "cp_global_ranks": None,
    "cp_stream": None,
    "cp_comm_type": "p2p",
    "return_max_logit": False,
}
UNSUPPORTED_IN_CALLS: dict[str, object] = {"thd_attention_policies": None, "thd_attention_policy_dispatch": "auto"}
_UNSUPPORTED_IN_OWN_CALLS = UNSUPPORTED_IN_CALLS | {
    "fp8_output": False,
    "bf16_backward": False,
    "num_splits": 1,
    "score_mod": None,
    "score_mod_bprop": None,
    "score_mod_tensors": None,
    "score_mod_bprop_tensors": None,
}


def given_or(value: Any, default: Any) -> Any:
    return default if value is None else value


def refuse_cache(owner: str, inference_params: Any) -> None:
    if inference_params is not None:
        raise NotImplementedError(f"{owner} does not support inference_params: it keeps no cache of keys and values")


def group_count(num_attention_heads: int, num_gqa_groups: int | None) -> int:
    groups = given_or(num_gqa_groups, num_attention_heads)
    check_size("num_attention_heads", num_attention_heads)
    check_size("num_gqa_groups", groups)
    if num_attention_heads % groups:
        raise ValueError(f"num_attention_heads={num_attention_heads} is no multiple of num_gqa_groups={groups}")
    return groups


class WithoutContextParallelism(nn.Module):
    def set_context_parallel_group(self, cp_group: Any, *_args: Any, **_kwargs: Any) -> None:
        if cp_group is not None:
            raise NotImplementedError(f"{type(self).__name__} does not support context parallelism")


class DotProductAttention(Shardable, WithoutContextParallelism):
    """`softmax(q k^T * scale) v` in high precision, under any recipe. The arguments are Transformer Engine's.

    Args:
        kv_channels: the width of a head, or a pair: that of the queries and keys, and that of the values.
        qkv_format: `"sbhd"`, `"bshd"`, or `"thd"` for packed sequences.
        attn_mask_type: `"no_mask"`, `"causal"`, `"causal_bottom_right"`, those with `"padding"`, or `"arbitrary"`.
        window_size: how many keys a query sees to its left and to its right; -1 for all.
        softcap: limits the scaled scores to `softcap * tanh(score / softcap)`, unless it is 0.
        softmax_type: `"off-by-one"` adds a score of 0 to each softmax, and `"learnable"` adds `softmax_offset`.
        get_rng_state_tracker: without `sequence_parallel`, dropout runs inside that tracker's `fork()`.
    """

    softmax_offset: Tensor | None

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | Sequence[int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        *,
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        name: str | None = None,
        device: Device = None,
        **unsupported: object,
    ) -> None:
        super().__init__()
        refuse_unless_default("DotProductAttention", unsupported, _UNSUPPORTED)
        key_width, value_width = kv_channels if isinstance(kv_channels, Sequence) else (kv_channels, kv_channels)
        check_size("kv_channels", key_width)
        check_size("kv_channels", value_width)
        check_size("layer_number", given_or(layer_number, 1))
        check_probability("attention_dropout", attention_dropout)
        check_softcap(softcap)
        if softmax_scale is not None and not 0 < softmax_scale < math.inf:
            raise ValueError(f"softmax_scale must be positive and finite, got {softmax_scale}")
        check_choice("qkv_format", qkv_format, FORMATS)
        check_choice("attention_type", attention_type, ("self", "cross"))
        check_choice("softmax_type", softmax_type, SOFTMAX_TYPES)
        band_of(mask_type_named(attn_mask_type), window_size, bottom_right_diagonal)
        self.num_attention_heads = num_attention_heads
        self.num_gqa_groups = group_count(num_attention_heads, num_gqa_groups)
        self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v = key_width, value_width
        self.attention_dropout, self.qkv_format, self.attention_type = attention_dropout, qkv_format, attention_type
        self.attn_mask_type, self.window_size = mask_type_named(attn_mask_type), window_size
        self.bottom_right_diagonal, self.softcap, self.softmax_type = bottom_right_diagonal, softcap, softmax_type
        self.softmax_scale = given_or(softmax_scale, key_width**-0.5)
        self.get_rng_state_tracker, self.layer_number, self.name = get_rng_state_tracker, layer_number or 1, name
        self._configure_parallelism(True, False, tp_group, tp_size, sequence_parallel)
        share_of("num_gqa_groups", self.num_gqa_groups, self.tp_size)

        if softmax_type == "learnable":
            heads = num_attention_heads // self.tp_size
            parameters.add_parameter(self, "softmax_offset", (heads,), parameters.factory(device, torch.float32))
        else:
            self.register_parameter("softmax_offset", None)
        self.reset_parameters(parameters.on_meta(self))

    def reset_parameters(self, defer_init: bool = False) -> None:
        if not defer_init and self.softmax_offset is not None:
            parameters.materialize(self)
            nn.init.zeros_(self.softmax_offset)
            if self._stores_shards:
                vars(self.softmax_offset).update(tensor_model_parallel=True, partition_dim=0, partition_stride=1)

    def _slopes(self, given: Tensor | None, is_packed: bool, query: Extent) -> Tensor:
        if given is not None:
            return arguments.checked_slopes(given, is_packed, query)
        if self._parallel is not None and not self._parallel.has_group:
            raise RuntimeError("ALiBi's slopes depend on the rank: call set_tensor_parallel_group")
        rank = 0 if self._parallel is None else self._parallel.sharding.rank
        return arguments.standard_slopes(self.num_attention_heads, query.device).view(self.tp_size, 1, -1)[rank]

    def _sinks(self, query: Extent) -> Tensor | None:
        if self.softmax_offset is None:
            return None if self.softmax_type == "vanilla" else torch.zeros(query.shape[2], device=query.device)
        check_device("softmax_offset", self.softmax_offset, query.device)
        return local(self.softmax_offset)

    def _problem(self, call: Call, qkv_format: str, query: Extent, key: Extent) -> Problem:
        softcap, is_packed = given_or(call.softcap, self.softcap), qkv_format == "thd"
        check_softcap(softcap)
        mask_type = mask_type_named(given_or(call.attn_mask_type, self.attn_mask_type))
        diagonal = given_or(call.bottom_right_diagonal, self.bottom_right_diagonal)
        band = band_of(mask_type, given_or(call.window_size, self.window_size), diagonal)
        hidden = arguments.arbitrary_mask(mask_type, call.attention_mask, query, key)
        bias, bias_type = arguments.checked_bias(call, is_packed, query, key), call.core_attention_bias_type
        slopes = self._slopes(call.alibi_slopes, is_packed, query) if bias_type == "alibi" else None
        is_self = self.attention_type == "self"
        sequences = arguments.sequences_of(call, mask_type, band, is_packed, is_self, query, key)
        options = band, self.softmax_scale, self.attention_dropout if self.training else 0.0, softcap
        return Problem(*options, *sequences, hidden, bias, bias_type == "pre_scale_bias", slopes, self._sinks(query))

    def _attend(self, problem: Problem, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        random: Any = contextlib.nullcontext()
        if problem.dropout > 0 and self.get_rng_state_tracker is not None and not self.sequence_parallel:
            random = self.get_rng_state_tracker().fork()
        exact = (
            torch.autocast(query.device.type, enabled=False) if is_under_autocast(query) else contextlib.nullcontext()
        )
        with random, exact:
            return routes.attend(problem, query, key, value)

    def _heads(self, layers: tuple[Any, ...], qkv_format: str) -> list[Tensor]:
        queries, groups = self.num_attention_heads // self.tp_size, self.num_gqa_groups // self.tp_size
        key_width, value_width = self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v
        tensors = [
            arguments.batch_first("query_layer", layers[0], qkv_format, (queries, key_width)),
            arguments.batch_first("key_layer", layers[1], qkv_format, (groups, key_width)),
            arguments.batch_first("value_layer", layers[2], qkv_format, (groups, value_width)),
        ]
        if is_under_autocast(tensors[0]):
            tensors = [tensor.to(compute_dtype(tensors[0])) for tensor in tensors]
        arguments.check_together(*tensors)
        return tensors

    def _solve(self, problem: Problem, tensors: list[Tensor], qkv_format: str, recompute: bool) -> Tensor:
        if recompute:
            attend, tracker = functools.partial(self._attend, problem), self.get_rng_state_tracker
            out = checkpoint(attend, *tensors, use_reentrant=False, get_rng_state_tracker=tracker)
        else:
            out = self._attend(problem, *tensors)
        out = out.squeeze(0) if qkv_format == "thd" else out.transpose(0, 1) if qkv_format == "sbhd" else out
        return out.flatten(-2).contiguous()

    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Tensor | Sequence[Tensor] | None = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: Any = None,
        pad_between_seqs: bool | None = None,
        *,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        **unsupported: object,
    ) -> Tensor:
        """Returns the heads side by side. In `attention_mask`, `True` is hidden.

        Padding gives zeros, under either value of `fast_zero_fill`. An option left at `None` is the module's.
        """
        refuse_unless_default("DotProductAttention", unsupported, _UNSUPPORTED_IN_OWN_CALLS)
        refuse_cache("DotProductAttention", inference_params)
        call = Call(
            attention_mask, qkv_format, cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded,
            max_seqlen_q, max_seqlen_kv, attn_mask_type, window_size, bottom_right_diagonal, softcap,
            checkpoint_core_attention, core_attention_bias_type, core_attention_bias, alibi_slopes, pad_between_seqs,
        )  # fmt: skip
        layout = given_or(qkv_format, self.qkv_format)
        check_choice("qkv_format", layout, FORMATS)
        layers = arguments.unpacked((query_layer, key_layer, value_layer), qkv_layer, kv_layer, qkv_interleave_dim)
        tensors = self._heads(layers, layout)
        query, key = [Extent(tuple(tensor.shape[:3]), tensor.device) for tensor in tensors[:2]]
        return self._solve(self._problem(call, layout, query, key), tensors, layout, checkpoint_core_attention)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # Transformer Engine saves scales for FP8 attention, whether or not that ran.
        for key in [key for key in state_dict if key.startswith(prefix) and key.endswith("_extra_state")]:
            del state_dict[key]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        heads = f"num_attention_heads={self.num_attention_heads}, num_gqa_groups={self.num_gqa_groups}"
        return f"{heads}, kv_channels={self.hidden_size_per_attention_head_k}, qkv_format={self.qkv_format!r}"
