"""Rows of the module table for one Llama-like `TransformerLayer`, forward and backward."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import te_norms
from te_norms.cli.bench.blocks import enable_fp8, package_of
from te_norms.cli.bench.plan import DTYPE, EPS, OURS, POWER_BOUND_SECONDS, Entrant, Row, Settings, Work, runnable

CASES = {"llama8b-layer": (4096, 14336), "llama1b-layer": (2048, 8192)}
_BATCH, _LENGTH, _HEADS, _KV_HEADS = 4, 2048, 32, 8


def _build(length: int, hidden: int, ffn: int, settings: Settings, entrant: Entrant) -> Work:
    device, width = settings.device, max(hidden // _HEADS, 2)
    layer = package_of(entrant.library).TransformerLayer(
        hidden, ffn, _HEADS, _KV_HEADS, EPS, hidden_dropout=0.0, attention_dropout=0.0, kv_channels=width, bias=False,
        normalization="RMSNorm", activation="swiglu", fuse_qkv_params=True, attn_input_format="bshd",
        params_dtype=DTYPE, device=device,
    )  # fmt: skip
    context, angles = enable_fp8(entrant, layer), te_norms.RotaryPositionEmbedding(width, device=device)(length)
    x, gradient = settings.random(_BATCH, length, hidden).requires_grad_(), settings.random(_BATCH, length, hidden)
    inputs = (x, *layer.parameters())

    def forward() -> tuple[Tensor]:
        with context():
            return (layer(x, rotary_pos_emb=angles),)

    return Work([lambda: torch.autograd.grad(forward(), inputs, gradient)], forward)


def rows(settings: Settings) -> Iterator[Row]:
    """With no recipe, each library's layer runs in bf16."""
    recipes = (None, *settings.recipes_or(("delayed", "current", "blockwise")))
    entrants = runnable(settings, [Entrant(library, recipe) for recipe in recipes for library in (OURS, "te")])
    for name, sizes in CASES.items():
        if name in (settings.cases or CASES):
            length, hidden, ffn = map(settings.size, (_LENGTH, *sizes))
            build = partial(_build, length, hidden, ffn, settings)
            yield Row(name, (_BATCH * length, hidden, ffn), entrants, build, round_seconds=POWER_BOUND_SECONDS)
