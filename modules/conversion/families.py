"""The Hugging Face architectures whose decoder layers are fused. Classes go by name, so nothing is imported."""

from typing import NamedTuple


class NormStyle(NamedTuple):
    """How a norm class computes."""

    centered: bool
    eps: str = "eps"  # the attribute that holds it
    weight_offset: float = 0.0
    casting_mode: str = "fp32"


LAYER_NORM, RMS_NORM = NormStyle(True), NormStyle(False)
_LLAMA_NORM = NormStyle(False, "variance_epsilon", casting_mode="llama")
_GEMMA_NORM = NormStyle(False, weight_offset=1.0)


class Family(NamedTuple):
    """A decoder layer, by the names of its children. The defaults are Llama's. It computes

    h = x + after_attention(attention(attention_norm(x)))
    y = h + after_mlp(mlp(mlp_norm(h)))
    """

    package: str  # under transformers.models
    layer_class: str
    mlp_class: str
    norm_class: str | None = None  # None for torch's own
    norm_style: NormStyle = _LLAMA_NORM
    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    attention_inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    attention_by_keyword: bool = True  # how the layer passes `hidden_states`, which hooks can see
    after_attention: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    mlp_inputs: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"
    mlp_output: str = "down_proj"
    mlp_dropout: str | None = None
    after_mlp: str | None = None
    parallel_flag: str | None = None  # the attribute that, if true, has `mlp_norm` read `x` in place of `h`
    stock_argument: str | None = None  # a call that gives this argument runs the layer's own forward

    @property
    def module(self) -> str:
        return f"transformers.models.{self.package}.modeling_{self.package}"

    def layer_children(self) -> set[str]:
        names = self.attention_norm, self.attention, self.after_attention, self.mlp_norm, "mlp", self.after_mlp
        return {name for name in names if name is not None}

    def mlp_children(self) -> set[str]:
        names = *self.mlp_inputs, self.activation, self.mlp_output, self.mlp_dropout
        return {name for name in names if name is not None}


def _like_llama(prefix: str) -> Family:
    return Family(prefix.lower(), f"{prefix}DecoderLayer", f"{prefix}MLP", f"{prefix}RMSNorm")


def _like_gemma(prefix: str) -> Family:
    return _like_llama(prefix)._replace(
        norm_style=_GEMMA_NORM,
        after_attention="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        after_mlp="post_feedforward_layernorm",
    )


FAMILIES = (
    *map(_like_llama, ("Llama", "Mistral", "Qwen2", "Qwen3")),
    *map(_like_gemma, ("Gemma2", "Gemma3")),
    Family(
        "gpt2",
        "GPT2Block",
        "GPT2MLP",
        attention_norm="ln_1",
        attention="attn",
        attention_inputs=("c_attn",),
        attention_by_keyword=False,
        mlp_norm="ln_2",
        mlp_inputs=("c_fc",),
        activation="act",
        mlp_output="c_proj",
        mlp_dropout="dropout",
        stock_argument="encoder_hidden_states",
    ),
    Family(
        "gpt_neox",
        "GPTNeoXLayer",
        "GPTNeoXMLP",
        attention="attention",
        attention_inputs=("query_key_value",),
        attention_by_keyword=False,
        after_attention="post_attention_dropout",
        mlp_inputs=("dense_h_to_4h",),
        activation="act",
        mlp_output="dense_4h_to_h",
        after_mlp="post_mlp_dropout",
        parallel_flag="use_parallel_residual",
    ),
)

LAYERS = {f"{family.module}.{family.layer_class}": family for family in FAMILIES}
MLPS = {f"{family.module}.{family.mlp_class}": family for family in FAMILIES}
NORMS = {
    "torch.nn.modules.normalization.LayerNorm": LAYER_NORM,
    "torch.nn.modules.normalization.RMSNorm": RMS_NORM,
    **{f"{family.module}.{family.norm_class}": family.norm_style for family in FAMILIES if family.norm_class},
}
# Whether each class stores its weight as [in, out].
LINEARS = {"torch.nn.modules.linear.Linear": False, "transformers.pytorch_utils.Conv1D": True}

# The plain and the gated activation that each class computes.
_SILU, _TANH_GELU, _RELU = ("silu", "swiglu"), ("gelu", "geglu"), ("relu", "reglu")
ACTIVATION_CLASSES = {
    "torch.nn.modules.activation.SiLU": _SILU,
    "torch.nn.modules.activation.ReLU": _RELU,
    "transformers.activations.SiLUActivation": _SILU,
    "transformers.activations.GELUActivation": ("gelu_exact", "geglu_exact"),
    "transformers.activations.GELUTanh": _TANH_GELU,
    "transformers.activations.NewGELUActivation": _TANH_GELU,
    "transformers.activations.FastGELUActivation": _TANH_GELU,
    "transformers.activations.AccurateGELUActivation": _TANH_GELU,
    "transformers.activations.QuickGELUActivation": ("qgelu", "qgeglu"),
    "transformers.activations.ReLUSquaredActivation": ("srelu", "sreglu"),
}


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
