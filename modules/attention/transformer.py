"""`TransformerLayer`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from te_norms.modules.attention.dot_product import UNSUPPORTED_IN_CALLS, given_or, refuse_cache
from te_norms.modules.attention.masks import check_probability, mask_type_named
from te_norms.modules.attention.multihead import MultiheadAttention, ShardedByChildren, child_name
from te_norms.modules.attention.projection import call_replicated
from te_norms.modules.base import compute_dtype, is_under_autocast
from te_norms.modules.mlp import LayerNormMLP
from te_norms.modules.norm import LayerNorm, RMSNorm
from te_norms.modules.parallel.functions import gather_tokens
from te_norms.modules.parallel.sharding import Sharding
from te_norms.modules.parameters import Device, InitMethod
from te_norms.rope.angles import packed_positions
from te_norms.runtime.checks import check_choice, refuse_unless_default
from te_norms.runtime.internals import is_unobserved
from te_norms.runtime.notices import warn_of_argument

# These say how to overlap, and so mean nothing without `ub_tp_comm_overlap`.
_OVERLAP_DETAILS = ("ub_overlap_ag", "ub_overlap_rs", "ub_overlap_rs_dgrad", "ub_bulk_dgrad", "ub_bulk_wgrad")
_UNSUPPORTED: dict[str, object] = {"ub_tp_comm_overlap": False}


class TransformerLayer(ShardedByChildren):
    """Self-attention, then cross-attention in a decoder, then an MLP. The arguments are Transformer Engine's.

    Each residual add that a norm follows happens inside that norm's kernel, as does the skip connection's gradient.

    Args:
        layer_type: `"encoder"`, which is also what a GPT uses, or `"decoder"`, which adds cross-attention.
        output_layernorm: a norm ends the layer, and none comes before self-attention.
        apply_residual_connection_post_layernorm: each skip connection starts after its branch's norm.
        parallel_attention_mlp: the MLP reads the layer's input, as attention does.
        drop_path_rate: the share of sequences for which self-attention's branch, or the MLP's, is dropped.
        attn_input_format: `"sbhd"` takes (length, batch, hidden), `"bshd"` the reverse, `"thd"` packed tokens.

    The others are those of `MultiheadAttention` and `LayerNormMLP`.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: Sequence[int] | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        fuse_wgrad_accumulation: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        *,
        bias: bool = True,
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        normalization: str = "LayerNorm",
        device: Device = None,
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
        **unsupported: object,
    ) -> None:
        super().__init__()
        unsupported = {key: value for key, value in unsupported.items() if key not in _OVERLAP_DETAILS}
        refuse_unless_default("TransformerLayer", unsupported, _UNSUPPORTED)
        check_choice("layer_type", layer_type, ("encoder", "decoder"))
        mask_type_named(enc_dec_attn_mask_type)
        check_probability("hidden_dropout", hidden_dropout)
        check_probability("drop_path_rate", drop_path_rate)
        skips_from_norms = apply_residual_connection_post_layernorm
        if parallel_attention_mlp and (layer_type == "decoder" or skips_from_norms or output_layernorm):
            raise ValueError(
                'parallel_attention_mlp=True cannot be combined with layer_type="decoder", output_layernorm or '
                "apply_residual_connection_post_layernorm"
            )
        self.layer_type, self.layer_number, self.name = layer_type, layer_number, name
        self.hidden_dropout, self.drop_path_rate, self.softcap = hidden_dropout, drop_path_rate, softcap
        self.self_attn_mask_type, self.enc_dec_attn_mask_type = self_attn_mask_type, enc_dec_attn_mask_type
        self.window_size, self.enc_dec_window_size = window_size, enc_dec_window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.enc_dec_bottom_right_diagonal = enc_dec_bottom_right_diagonal
        self.apply_residual_connection_post_layernorm, self.output_layernorm = skips_from_norms, output_layernorm
        self.parallel_attention_mlp, self.attn_input_format = parallel_attention_mlp, attn_input_format

        norm: dict[str, Any] = {"zero_centered_gamma": zero_centered_gamma, "params_dtype": params_dtype}
        norm["device"] = device
        common: dict[str, Any] = dict(
            norm, init_method=init_method, output_layer_init_method=output_layer_init_method, bias=bias,
            normalization=normalization, return_layernorm_output=skips_from_norms, tp_group=tp_group, tp_size=tp_size,
            set_parallel_mode=set_parallel_mode, sequence_parallel=sequence_parallel, seq_length=seq_length,
            get_rng_state_tracker=get_rng_state_tracker, fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            micro_batch_size=micro_batch_size,
        )  # fmt: skip

        def attention(child: str, mask_type: str, window: Sequence[int] | None, **options: Any) -> MultiheadAttention:
            return MultiheadAttention(
                hidden_size, num_attention_heads, kv_channels, attention_dropout, layernorm_epsilon,
                layer_number=layer_number, attn_mask_type=mask_type, window_size=window, softcap=softcap,
                num_gqa_groups=num_gqa_groups, fuse_qkv_params=fuse_qkv_params, qkv_format=attn_input_format,
                qkv_weight_interleaved=qkv_weight_interleaved, rotary_pos_interleaved=rotary_pos_interleaved,
                qk_norm_type=qk_norm_type, qk_norm_eps=qk_norm_eps, qk_norm_before_rope=qk_norm_before_rope,
                softmax_type=softmax_type, name=child_name(name, child), **common, **options,
            )  # fmt: skip

        normed = not output_layernorm
        self.self_attention = attention("self_attention", self_attn_mask_type, window_size, input_layernorm=normed)
        if layer_type == "decoder":
            cross = {"input_layernorm": True, "attention_type": "cross"}
            self.inter_attention = attention("inter_attention", enc_dec_attn_mask_type, enc_dec_window_size, **cross)
        self.layernorm_mlp = LayerNormMLP(
            hidden_size, ffn_hidden_size, layernorm_epsilon, activation=activation, activation_params=activation_params,
            name=child_name(name, "layernorm_mlp"), **common,
        )  # fmt: skip
        self.tp_size, self.sequence_parallel = self.self_attention.tp_size, self.self_attention.sequence_parallel
        self.kv_channels = self.self_attention.hidden_size_per_attention_head
        if output_layernorm:
            self.layernorm = (LayerNorm if normalization == "LayerNorm" else RMSNorm)(
                hidden_size, layernorm_epsilon, **norm
            )

    def _token_sharding(self) -> Sharding | None:
        """Set if each rank has some of the tokens."""
        parallel = getattr(getattr(self.self_attention, "core_attention", None), "_parallel", None)
        return None if parallel is None or parallel.sequence_dim is None else parallel.sharding

    def _check_shards_alike(self) -> None:
        sharding, mlp = self._token_sharding(), self.layernorm_mlp
        if isinstance(mlp, LayerNormMLP) and isinstance(self.self_attention, MultiheadAttention):
            of_mlp = None if mlp._parallel is None else mlp._parallel.sequence_dim
            if of_mlp != (None if sharding is None else sharding.sequence_dim):
                raise ValueError("a layer's attention and its MLP must be sharded with the same sequence_dim")

    def _kept_paths(self, branch: Tensor, starts: Tensor | None) -> Tensor:
        """A factor for each token, which is the same throughout a sequence, on whichever ranks that lies."""
        sharding, sample_dim = self._token_sharding(), self.attn_input_format.find("b")
        shape = [size if dim == sample_dim else 1 for dim, size in enumerate(branch.shape)]
        shape = shape if starts is None else [len(starts) - 1, 1]
        kept = F.dropout(branch.new_ones(shape, dtype=torch.float32), self.drop_path_rate)
        if sharding is not None and sharding.sequence_dim != sample_dim:
            kept = gather_tokens(kept, sharding).narrow(sharding.token_dim, 0, shape[sharding.token_dim])
        if starts is None:
            return kept
        ranks, rank = (1, 0) if sharding is None else (sharding.size, sharding.rank)
        return kept[packed_positions(starts, len(branch) * ranks)[0].view(ranks, -1)[rank]]

    def _dropped(self, branch: Tensor, starts: Tensor | None = None, drops_path: bool = True) -> Tensor:
        if self.training and self.hidden_dropout > 0:
            branch = F.dropout(branch, self.hidden_dropout)
        if self.training and self.drop_path_rate > 0 and drops_path:
            branch = (branch * self._kept_paths(branch, starts)).to(branch.dtype)
        return branch

    def _branch(self, module: Any, x: Tensor, stream: Tensor | None, **options: Any) -> tuple[Tensor, Tensor]:
        """What `module` makes of `x + stream`, and what that is to be added to."""
        has_norm = type(module) is LayerNormMLP or (type(module) is MultiheadAttention and module.input_layernorm)
        if has_norm and is_unobserved(module) and not module.return_bias:
            out, *normed, stream = module(x, residual=stream, return_residual=True, **options)
        else:  # as Transformer Engine calls it, which is what a hook or a replacement expects
            stream = x if stream is None else x + stream
            results = module(stream, **options)
            out, *normed = results if isinstance(results, tuple) else (results,)
            if normed and getattr(module, "return_bias", True):
                bias, *normed = normed
                out = out if bias is None or bias.numel() == 0 else out + bias
        assert stream is not None
        return out, normed[0] if normed and self.apply_residual_connection_post_layernorm else stream

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        self_attn_mask_type: str | None = None,
        window_size: Sequence[int] | None = None,
        bottom_right_diagonal: bool | None = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Tensor | Sequence[Tensor] | None = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: Sequence[int] | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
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
        """Returns the output. The arguments that end in `kv` are for cross-attention.

        With a `residual`, the input is `hidden_states + residual`. With that or `return_residual=True`, the result is
        a pair that adds up to the output, so that the next layer's norm can make that add as well.
        """
        refuse_unless_default("TransformerLayer", unsupported, UNSUPPORTED_IN_CALLS)
        refuse_cache("TransformerLayer", inference_params)
        is_decoder, returns_pair = self.layer_type == "decoder", residual is not None or return_residual
        if is_decoder and encoder_output is None:
            raise ValueError('layer_type="decoder" needs an encoder_output')
        for_cross = encoder_output, enc_dec_attn_mask, enc_dec_attn_mask_type, enc_dec_window_size
        has_own_keys = cu_seqlens_kv is not None and cu_seqlens_kv is not cu_seqlens_q
        if not is_decoder and (has_own_keys or any([argument is not None for argument in for_cross])):
            warn_of_argument('encoder_output, enc_dec_* and cu_seqlens_kv are read only if layer_type is "decoder"')
        self._check_shards_alike()
        if returns_pair and self.output_layernorm:
            raise ValueError("residual and return_residual cannot be combined with output_layernorm=True")
        x = hidden_states
        if not returns_pair and isinstance(x, Tensor) and x.is_floating_point() and is_under_autocast(x):
            x = x.to(compute_dtype(x))
        common = dict(
            is_first_microbatch=is_first_microbatch, checkpoint_core_attention=checkpoint_core_attention,
            rotary_pos_emb=rotary_pos_emb, core_attention_bias_type=core_attention_bias_type,
            core_attention_bias=core_attention_bias, alibi_slopes=alibi_slopes, cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_q_padded=cu_seqlens_q_padded, max_seqlen_q=max_seqlen_q, pad_between_seqs=pad_between_seqs,
            softcap=given_or(softcap, self.softcap),
        )  # fmt: skip
        own = dict(
            common, attention_mask=attention_mask, window_size=given_or(window_size, self.window_size),
            attn_mask_type=given_or(self_attn_mask_type, self.self_attn_mask_type),
            bottom_right_diagonal=given_or(bottom_right_diagonal, self.bottom_right_diagonal),
        )  # fmt: skip
        starts = given_or(cu_seqlens_q_padded, cu_seqlens_q) if self.attn_input_format == "thd" else None

        branch, stream = self._branch(self.self_attention, x, residual, **own)
        if self.parallel_attention_mlp:
            out, stream = self._branch(self.layernorm_mlp, stream, None, is_first_microbatch=is_first_microbatch)
            branch = branch + out
        else:
            branch = self._dropped(branch, starts)
            if is_decoder:
                branch, stream = self._branch(
                    self.inter_attention, branch, stream, encoder_output=encoder_output,
                    attention_mask=enc_dec_attn_mask,
                    window_size=given_or(enc_dec_window_size, self.enc_dec_window_size),
                    attn_mask_type=given_or(enc_dec_attn_mask_type, self.enc_dec_attn_mask_type),
                    bottom_right_diagonal=given_or(enc_dec_bottom_right_diagonal, self.enc_dec_bottom_right_diagonal),
                    cu_seqlens_kv=cu_seqlens_kv, cu_seqlens_kv_padded=cu_seqlens_kv_padded, max_seqlen_kv=max_seqlen_kv,
                    **common,
                )  # fmt: skip
                branch = self._dropped(branch, drops_path=False)
            branch, stream = self._branch(self.layernorm_mlp, branch, stream, is_first_microbatch=is_first_microbatch)
        branch = self._dropped(branch, starts)
        if self.output_layernorm:
            return call_replicated(self.layernorm, self._token_sharding(), branch, residual=stream)[0]
        return (branch, stream) if returns_pair else stream + branch
