"""`MultiheadAttention`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from te_norms.modules import parameters
from te_norms.modules.attention.arguments import Call
from te_norms.modules.attention.dot_product import (
    UNSUPPORTED_IN_CALLS,
    DotProductAttention,
    WithoutContextParallelism,
    given_or,
    group_count,
    refuse_cache,
)
from te_norms.modules.attention.masks import band_of, check_softcap, mask_type_named
from te_norms.modules.attention.problem import Problem
from te_norms.modules.attention.projection import QK_NORMS, Stream, Transform, angles_for, project
from te_norms.modules.attention.sequences import Extent
from te_norms.modules.block.tensors import Results
from te_norms.modules.linear import LayerNormLinear, Linear
from te_norms.modules.parallel.arguments import Shardable
from te_norms.modules.parameters import Device, InitMethod
from te_norms.runtime.checks import check_choice, check_input, check_size, refuse_unless_default
from te_norms.runtime.dtensor import is_dtensor
from te_norms.runtime.internals import is_unobserved

_OVERLAPS = ("ub_overlap_ag", "ub_overlap_rs", "ub_overlap_rs_dgrad", "ub_bulk_dgrad", "ub_bulk_wgrad")
_UNSUPPORTED: dict[str, object] = dict.fromkeys(_OVERLAPS, False)


def child_name(name: str | None, child: str) -> str | None:
    return None if name is None else f"{name}.{child}"


class ShardedByChildren(WithoutContextParallelism):
    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Gives the group to a module that was built with `tp_size` alone."""
        for module in self.modules():
            if isinstance(module, Shardable):
                module.set_tensor_parallel_group(tp_group)


class MultiheadAttention(ShardedByChildren):
    """The QKV projection, `DotProductAttention` and the output projection. The arguments are Transformer Engine's.

    Args:
        input_layernorm: the first projection is a `LayerNormLinear`.
        attention_type: under `"cross"`, the keys and the values come from `encoder_output`.
        fuse_qkv_params: one `weight` and one `bias`, rather than `query_weight`, `key_weight` and so on.
        qkv_weight_interleaved: the rows of that one weight run group by group: its queries, its key, its value.
        qk_norm_type: `"RMSNorm"`, `"LayerNorm"` or `"L2Normalization"`, over each head; after the rotation by default.
        set_parallel_mode: shards the heads over `tp_group`.
    """

    key_value: Any

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        tp_group: Any = None,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        *,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: Device = None,
        qkv_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        softmax_type: str = "vanilla",
        **unsupported: object,
    ) -> None:
        super().__init__()
        refuse_unless_default("MultiheadAttention", unsupported, _UNSUPPORTED)
        parameters.check_warm_up_hint("seq_length", seq_length)
        parameters.check_warm_up_hint("micro_batch_size", micro_batch_size)
        check_size("hidden_size", hidden_size)
        check_choice("qk_norm_type", qk_norm_type, (None, *QK_NORMS))
        check_softcap(softcap)
        band_of(mask_type_named(attn_mask_type), window_size, bottom_right_diagonal)
        if fuse_wgrad_accumulation and not fuse_qkv_params:
            raise ValueError("fuse_wgrad_accumulation=True needs fuse_qkv_params=True")
        groups = group_count(num_attention_heads, num_gqa_groups)
        width = kv_channels or hidden_size // num_attention_heads
        self.hidden_size, self.num_attention_heads, self.num_gqa_groups = hidden_size, num_attention_heads, groups
        self.hidden_size_per_attention_head, self.qkv_format, self.name = width, qkv_format, name
        self.attn_mask_type, self.window_size, self.softcap = attn_mask_type, window_size, softcap
        self.bottom_right_diagonal, self.attention_type = bottom_right_diagonal, attention_type
        self.input_layernorm, self.return_bias = input_layernorm, return_bias
        self.return_layernorm_output = return_layernorm_output
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.rotary_pos_interleaved, self.qk_norm_before_rope = rotary_pos_interleaved, qk_norm_before_rope

        parallel = {"tp_group": tp_group, "tp_size": tp_size, "sequence_parallel": sequence_parallel}
        parallel["get_rng_state_tracker"] = get_rng_state_tracker
        core = DotProductAttention(
            num_attention_heads, width, groups, attention_dropout, qkv_format, layer_number=layer_number,
            attention_type=attention_type, softmax_type=softmax_type, name=child_name(name, "core_attention"),
            device=device, **parallel,
        )  # fmt: skip
        if core.tp_size > 1 and not set_parallel_mode:
            raise ValueError(f"{core.tp_size} tensor-parallel ranks need set_parallel_mode=True")
        self.layer_number, self.params_dtype = core.layer_number, params_dtype or torch.get_default_dtype()
        self.hidden_size_q, self.hidden_size_kv = num_attention_heads * width, groups * width
        self._count_own_heads(core)

        where = {"device": device, "params_dtype": params_dtype}
        common = {"bias": bias, "fuse_wgrad_accumulation": fuse_wgrad_accumulation, **parallel, **where}
        column = {"init_method": init_method, "parallel_mode": "column" if set_parallel_mode else None, **common}
        norm = {"normalization": normalization, "zero_centered_gamma": zero_centered_gamma}
        norm |= {"eps": layernorm_epsilon, "return_layernorm_output": return_layernorm_output}

        def add_projection(child: str, parts: dict[str, int], split: bool = not fuse_qkv_params) -> None:
            cls, options = (LayerNormLinear, norm | column) if child.startswith("layernorm") else (Linear, column)
            options = options | {"parameters_split": parts if split else None, "name": child_name(name, child)}
            self.add_module(child, cls(hidden_size, sum(parts.values()), **options))

        self._add_qk_norms(qk_norm_type, qk_norm_eps, where)
        query, key_value = {"query": self.hidden_size_q}, dict.fromkeys(("key", "value"), self.hidden_size_kv)
        if attention_type == "self":
            add_projection(self._first_name(), query | key_value)
        else:
            add_projection(self._first_name(), query, input_layernorm and not fuse_qkv_params)
            add_projection("key_value", key_value)
        self.core_attention = core
        self.proj = Linear(
            query["query"], hidden_size, init_method=output_layer_init_method, return_bias=return_bias,
            parallel_mode="row" if set_parallel_mode else None, name=child_name(name, "proj"), **common,
        )  # fmt: skip

    def _add_qk_norms(self, kind: str | None, eps: float, where: dict[str, Any]) -> None:
        for name in ("q_norm", "k_norm"):
            if kind is None or kind == "L2Normalization":
                setattr(self, name, kind and QK_NORMS[kind](eps=eps))
            else:
                setattr(self, name, QK_NORMS[kind](self.hidden_size_per_attention_head, eps, **where))

    def _first_name(self) -> str:
        """Of the projection that reads the hidden states."""
        if self.attention_type == "self":
            return "layernorm_qkv" if self.input_layernorm else "qkv"
        return "layernorm_query" if self.input_layernorm else "query_layer"

    def _count_own_heads(self, core: Shardable) -> None:
        self.tp_size, self.sequence_parallel = core.tp_size, core.sequence_parallel
        self.num_attention_heads_per_partition = self.num_attention_heads // core.tp_size
        self.num_gqa_groups_per_partition = self.num_gqa_groups // core.tp_size

    def _tokens(self, name: str, x: Tensor) -> tuple[int, ...]:
        """The shape of all the tokens that the projections give, of which `x` may have a share."""
        if not is_dtensor(x):
            check_input(x, name)
        if x.dim() != len(self.qkv_format) - 1 or x.shape[-1] != self.hidden_size:
            wanted = f"({', '.join(self.qkv_format[:-2])}, {self.hidden_size})"
            raise ValueError(f"{name} must be {wanted} under the format {self.qkv_format!r}, got {tuple(x.shape)}")
        parallel, tokens = self.core_attention._parallel, tuple(x.shape[:-1])
        if parallel is None or parallel.sequence_dim is None or is_dtensor(x):
            return tokens
        return parallel.sharding.gathered(tokens)

    def _transform(self, angles: tuple[Tensor | None, Tensor | None], norms: tuple[Any, Any]) -> Transform:
        parallel = self.core_attention._parallel
        options = bool(self.qk_norm_before_rope), bool(self.rotary_pos_interleaved), self.qkv_format == "sbhd"
        return Transform(norms, angles, *options, None if parallel is None else parallel.sharding)

    def _extent(self, tokens: tuple[int, ...], device: torch.device) -> Extent:
        batch_first = (1, *tokens) if self.qkv_format == "thd" else tokens[:: -1 if self.qkv_format == "sbhd" else 1]
        return Extent((*batch_first, self.num_attention_heads_per_partition), device)

    def _prepare(self, x: Tensor, encoder_output: Any, rotary: Any, call: Call) -> tuple[Problem, Any, Any]:
        """Checks a call before its projections run. Returns it, and the angles of the queries and of the keys."""
        is_self = self.attention_type == "self"
        if is_self != (encoder_output is None):
            raise ValueError(f"{self.attention_type}-attention {'takes no' if is_self else 'needs an'} encoder_output")
        tokens, device, layout = self._tokens("hidden_states", x), x.device, self.qkv_format
        key_tokens = tokens if is_self else self._tokens("encoder_output", encoder_output)
        query, key = self._extent(tokens, device), self._extent(key_tokens, device)
        if query.shape[0] != key.shape[0]:
            raise ValueError(f"hidden_states has a batch of {query.shape[0]}, and encoder_output of {key.shape[0]}")
        problem = self.core_attention._problem(call, layout, query, key)
        if rotary is None:
            return problem, None, None
        freqs, key_freqs = rotary if isinstance(rotary, (tuple, list)) else (rotary, rotary)
        angles = angles_for(freqs, layout, tokens, device, problem.queries)
        if is_self and key_freqs is freqs:
            return problem, angles, angles
        return problem, angles, angles_for(key_freqs, layout, key_tokens, device, problem.keys)

    def _project(self, stream: Stream, encoder_output: Tensor | None, angles: Any, key_angles: Any) -> Results:
        queries, keys = self.num_attention_heads_per_partition, self.num_gqa_groups_per_partition
        layout = self.hidden_size_per_attention_head, keys if self.qkv_weight_interleaved else 1
        first, returns_norm = getattr(self, self._first_name()), self.input_layernorm and self.return_layernorm_output
        if encoder_output is None:
            transform = self._transform((angles, key_angles), (self.q_norm, self.k_norm))
            return project(first, stream, (queries, keys, keys, *layout), transform, returns_norm)
        transform = self._transform((key_angles,) * 2, (self.k_norm,) * 2)
        memory = Stream(encoder_output, stream.is_first_microbatch)
        key_value = project(self.key_value, memory, (0, keys, keys, *layout), transform, False)
        transform = self._transform((angles,) * 2, (self.q_norm,) * 2)
        results = project(first, stream, (queries, 0, 0, layout[0], 1), transform, returns_norm)
        return Results(*results[:3], key_value.key, key_value.value)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | Sequence[Tensor] | None = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: Any = None,
        rotary_pos_emb: Tensor | Sequence[Tensor] | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
        *,
        softcap: float | None = None,
        residual: Tensor | None = None,
        return_residual: bool = False,
        **unsupported: object,
    ) -> Any:
        """Returns the output; then the bias, the norm's output and the residual stream, each if it was asked for.

        `rotary_pos_emb` is the angles, or a pair of them for the queries and the keys. `residual` and `return_residual`
        are those of `LayerNormLinear`.
        """
        refuse_unless_default("MultiheadAttention", unsupported, UNSUPPORTED_IN_CALLS)
        if (residual is not None or return_residual) and not self.input_layernorm:
            raise ValueError("residual and return_residual need input_layernorm=True")
        refuse_cache("MultiheadAttention", inference_params)
        call = Call(
            attention_mask, self.qkv_format, cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded,
            max_seqlen_q, max_seqlen_kv, given_or(attn_mask_type, self.attn_mask_type),
            given_or(window_size, self.window_size), given_or(bottom_right_diagonal, self.bottom_right_diagonal),
            given_or(softcap, self.softcap), checkpoint_core_attention, core_attention_bias_type, core_attention_bias,
            alibi_slopes, pad_between_seqs,
        )  # fmt: skip
        problem, *angles = self._prepare(hidden_states, encoder_output, rotary_pos_emb, call)
        stream = Stream(hidden_states, is_first_microbatch, residual, return_residual)
        heads = self._project(stream, encoder_output, *angles)
        core, layers = self.core_attention, (heads.output, heads.key, heads.value)
        if type(core) is DotProductAttention and is_unobserved(core):
            tensors = core._heads(layers, self.qkv_format)
            context = core._solve(problem, tensors, self.qkv_format, checkpoint_core_attention)
        else:
            context = core(*layers, **dict(zip(Call._fields, call, strict=True)))
        out = self.proj(context, is_first_microbatch=is_first_microbatch)
        returned = (out if self.return_bias else (out,)) + tuple([x for x in heads[1:3] if x is not None])
        return returned if len(returned) > 1 else out
