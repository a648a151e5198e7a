"""The model table: decoder layers of Llama-3-8B's width, as a converted Hugging Face model and as a whole step."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import te_norms
from te_norms.cli.bench.blocks import Context, Shape, block, compile_each, enable_fp8, linear
from te_norms.cli.bench.plan import DTYPE, EPS, OURS, Entrant, Row, Settings, Work, runnable

TOKENS = 8192
HUGGING_FACE, WHOLE_STEP = CASES = ("hf-llama", "train-step")
_HEADS, _KV_HEADS = 32, 8


class _Sizes(NamedTuple):
    batch: int
    length: int
    hidden: int
    ffn: int


def _swap_linears(model: nn.Module, device: torch.device) -> None:
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, linear("te", child.in_features, child.out_features, False, device))


def _hugging_face(sizes: _Sizes, settings: Settings, entrant: Entrant) -> Work:
    """Forward and backward of the decoder layers alone."""
    from transformers import AutoModel, LlamaConfig

    config = LlamaConfig(
        vocab_size=16,
        hidden_size=sizes.hidden,
        intermediate_size=sizes.ffn,
        num_hidden_layers=settings.layers,
        num_attention_heads=_HEADS,
        num_key_value_heads=_KV_HEADS,
        max_position_embeddings=TOKENS,
        rms_norm_eps=EPS,
        use_cache=False,
    )
    with settings.device:
        model = AutoModel.from_config(config, dtype=DTYPE, attn_implementation="sdpa").train()
    model.norm = nn.Identity()
    context: Context = contextlib.nullcontext
    if entrant.library == OURS:
        te_norms.convert(model, recipe=entrant.recipe)
    else:
        if entrant.library == "te":
            _swap_linears(model, settings.device)
        context = enable_fp8(entrant, model)
    if entrant.compiled:
        compile_each(model.layers)
    x, gradient = settings.random(*sizes[:3]).requires_grad_(), settings.random(*sizes[:3])
    inputs = (x, *model.layers.parameters())

    def forward() -> tuple[Tensor]:
        with context():
            return (model(inputs_embeds=x).last_hidden_state,)

    return Work([lambda: torch.autograd.grad(forward(), inputs, gradient)], forward)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


class _Layer(nn.Module):
    """Takes and returns the residual stream as two terms, so that each add is next to the norm that follows it."""

    def __init__(self, entrant: Entrant, sizes: _Sizes, device: torch.device) -> None:
        super().__init__()
        self.head_size = sizes.hidden // _HEADS
        self.qkv = block(entrant, Shape(sizes.hidden, (_HEADS + 2 * _KV_HEADS) * self.head_size, None), device)
        self.out = linear(entrant.library, sizes.hidden, sizes.hidden, False, device)
        self.mlp = block(entrant, Shape(sizes.hidden, sizes.ffn, "swiglu"), device)

    def forward(self, x: Tensor, residual: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        qkv, residual = self.qkv(x, residual=residual)
        q, k, v = qkv.unflatten(-1, (-1, self.head_size)).split([_HEADS, _KV_HEADS, _KV_HEADS], 2)
        q, k, v = (each.transpose(1, 2) for each in (_rotated(q, cos, sin), _rotated(k, cos, sin), v))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.mlp(self.out(attended.transpose(1, 2).flatten(2)), residual=residual)


def _whole_step(sizes: _Sizes, settings: Settings, entrant: Entrant) -> Work:
    """Forward, backward and fused AdamW, on the same layers built from each library's modules."""
    device, half = settings.device, sizes.hidden // _HEADS // 2
    layers = nn.ModuleList(_Layer(entrant, sizes, device) for _ in range(settings.layers))
    context = enable_fp8(entrant, layers)
    if entrant.compiled:
        compile_each(layers)
    optimizer = torch.optim.AdamW(layers.parameters(), lr=1e-5, fused=True)
    angles = torch.outer(torch.arange(sizes.length), 500000.0 ** -(torch.arange(half) / half)).repeat(1, 2)[:, None]
    cos, sin = angles.cos().to(device, DTYPE), angles.sin().to(device, DTYPE)
    first, second, target = (settings.random(*sizes[:3]) for _ in range(3))

    def step() -> Tensor:
        x, residual = first.detach().requires_grad_(), second.detach().requires_grad_()  # as an embedding's output does
        with context():
            for layer in layers:
                x, residual = layer(x, residual, cos, sin)
        loss = F.mse_loss(x + residual, target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Work([step])


def rows(settings: Settings) -> Iterator[Row]:
    """Without `settings.recipes`, only the per-tensor recipes: each contender here takes seconds."""
    length = settings.sequence_length
    sizes = _Sizes(TOKENS // length, settings.size(length), settings.size(4096), settings.size(14336))
    entrants = [Entrant("torch")]
    for recipe in settings.recipes_or(("delayed", "current")):
        entrants += [Entrant(OURS, recipe), Entrant("te", recipe)]
        if recipe in ("current", "rowwise"):
            entrants += [Entrant(OURS, recipe, compiled=True), Entrant("torchao", recipe, compiled=True)]
    for name, build in ((HUGGING_FACE, _hugging_face), (WHOLE_STEP, _whole_step)):
        if name in (settings.cases or CASES) and (name != HUGGING_FACE or "transformers" in settings.peers):
            yield Row(name, sizes, runnable(settings, entrants), partial(build, sizes, settings))
