"""The row of the experts table for two decoder layers of Hugging Face's Qwen3-30B-A3B, with random weights."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import te_norms
from te_norms.cli.bench.blocks import Context
from te_norms.cli.bench.plan import DTYPE, OURS, POWER_BOUND_SECONDS, Entrant, Row, Settings, Work, runnable

NAME = "qwen3-30b-layers"
_BATCH, _LENGTH, _EXPERTS, _HIDDEN, _FFN = 8, 2048, 128, 2048, 768
# Independent tokens would load all experts evenly. A part that they share makes a random router favour some.
_SHARED_PART = 0.1


class Problem(NamedTuple):
    model: Any
    x: Tensor
    gradient: Tensor


def problem(settings: Settings) -> Problem:
    from transformers import AutoModel, Qwen3MoeConfig

    config = Qwen3MoeConfig(
        vocab_size=16,
        hidden_size=settings.size(_HIDDEN),
        moe_intermediate_size=settings.size(_FFN),
        num_hidden_layers=min(settings.layers, 2),
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128 if settings.shrink == 1 else 2,
        num_experts=settings.size(_EXPERTS),
        num_experts_per_tok=8,
        norm_topk_prob=True,
        use_cache=False,
    )
    with settings.device:
        model = AutoModel.from_config(config, dtype=DTYPE, attn_implementation="sdpa").train()
    x, gradient = (settings.random(_BATCH, settings.size(_LENGTH), config.hidden_size) for _ in range(2))
    x += _SHARED_PART * settings.random(config.hidden_size)
    return Problem(model, x.requires_grad_(), gradient)


def _apply_liger(model: Any) -> Context:
    """Liger also patches transformers' own module, which the other contenders must find as it was."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3_moe
    from transformers.models.qwen3_moe import modeling_qwen3_moe as source

    with mock.patch.dict(vars(source)):
        apply_liger_kernel_to_qwen3_moe(model=model, fused_linear_cross_entropy=False)
        return functools.partial(mock.patch.object, source, "apply_rotary_pos_emb", source.apply_rotary_pos_emb)


def _build(shared: Callable[[], Problem], entrant: Entrant) -> Work:
    """The contenders share their parameters and input, so that they route alike and each peak is as if alone."""
    original, x, gradient = shared()
    model = copy.deepcopy(original, {id(parameter): parameter for parameter in original.parameters()})
    context = _apply_liger(model) if entrant.library == "liger" else contextlib.nullcontext
    model.norm = nn.Identity()
    if entrant.library == OURS:
        te_norms.convert(model, entrant.recipe)
    inputs = (x, *model.layers.parameters())

    def step() -> Any:
        with context():
            y = model(inputs_embeds=x).last_hidden_state
        return torch.autograd.grad(y, inputs, gradient)

    return Work([step], reports_peak=True)


def rows(settings: Settings) -> Iterator[Row]:
    if NAME in (settings.cases or (NAME,)) and "transformers" in settings.peers:
        ours = [Entrant(OURS, recipe) for recipe in settings.recipes_or(("delayed", "current", "blockwise"))]
        entrants = runnable(settings, [Entrant("torch"), Entrant("liger"), *ours])
        shape = (_BATCH * settings.size(_LENGTH), *map(settings.size, (_EXPERTS, _HIDDEN, _FFN)))
        build = functools.partial(_build, functools.cache(functools.partial(problem, settings)))
        yield Row(NAME, shape, entrants, build, round_seconds=POWER_BOUND_SECONDS, warming_gib=10)
