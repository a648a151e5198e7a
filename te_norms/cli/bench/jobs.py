"""The jobs table: Hugging Face models as people train them, with random weights."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import te_norms
from te_norms.cli.bench import frozen
from te_norms.cli.bench.blocks import compile_each, enable_fp8
from te_norms.cli.bench.modules import token_counts
from te_norms.cli.bench.plan import DTYPE, OURS, Entrant, Row, Settings, Work, compiled, runnable

LLAMA, VIT = "llama1b-model", "vit-l-layers"
CASES = (LLAMA, VIT, *frozen.CASES)
FUSED_HEAD, FP8_HEAD, VARYING = "fused head", "FP8 head", "varying length"
_BATCH, _LENGTH, _IMAGES, _PATCHES = 4, 2048, 128, 197
_STEPS_TO_SEE_EACH_BUCKET = 32  # cuDNN plans each padded length once; bf16 meets a new length on most steps
Trainee = tuple[Any, torch.optim.Optimizer]


def _llama(settings: Settings) -> Trainee:
    """Llama-3.2-1B."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=settings.size(128256),
        hidden_size=settings.size(2048),
        intermediate_size=settings.size(8192),
        num_hidden_layers=16 if settings.layers > 1 else 1,  # one compiles all that the others need
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=64 if settings.shrink == 1 else 2,
        max_position_embeddings=2 * _LENGTH,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with settings.device:
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPE, attn_implementation="sdpa").train()
    return model, torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)


def _loss_function(model: Any, entrant: Entrant) -> Callable[[Tensor], Tensor]:
    """Readies `model`. Compiling covers each layer, and a peer's head with its loss."""
    if entrant.library == OURS:
        fuses = entrant.variant in (FUSED_HEAD, FP8_HEAD)
        te_norms.convert(model, entrant.recipe, fuse_head=fuses, include_head=entrant.variant == FP8_HEAD)
    else:
        enable_fp8(entrant, model if entrant.variant == FP8_HEAD else model.model)
    if entrant.compiled:
        compile_each(model.model.layers)
    if entrant.library == OURS or not entrant.compiled:
        return lambda tokens: model(input_ids=tokens, labels=tokens).loss

    @compiled
    def head_loss(hidden: Tensor, tokens: Tensor) -> Tensor:
        targets = F.pad(tokens[:, 1:], (0, 1), value=-100)
        return F.cross_entropy(model.lm_head(hidden).flatten(0, 1).float(), targets.flatten())

    return lambda tokens: head_loss(model.model(input_ids=tokens).last_hidden_state, tokens)


def _training_step(shared: Callable[[], Trainee], settings: Settings, entrant: Entrant) -> Work:
    """The contenders share their parameters and optimizer, so that all fit one GPU and each peak is as if alone."""
    original, optimizer = shared()
    model = copy.deepcopy(original, {id(parameter): parameter for parameter in original.parameters()})
    loss_of, mean = _loss_function(model, entrant), _BATCH * settings.size(_LENGTH)
    counts = token_counts(mean) if entrant.variant == VARYING else itertools.repeat(mean)

    def step() -> None:
        tokens = torch.randint(model.config.vocab_size, (_BATCH, next(counts) // _BATCH), device=settings.device)
        loss_of(tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    if entrant.variant == VARYING and entrant.library == OURS:
        for _ in range(_STEPS_TO_SEE_EACH_BUCKET // settings.shrink):
            step()
    return Work([step, step], reports_peak=True)  # two lengths in a row have the mean


def _vit_layers(width: int, settings: Settings, entrant: Entrant) -> Work:
    """Forward and backward of six layers of ViT-L."""
    from transformers import AutoModel, ViTConfig

    config = ViTConfig(hidden_size=width, intermediate_size=4 * width, num_hidden_layers=6, num_attention_heads=16)
    with settings.device:
        model = AutoModel.from_config(config, dtype=DTYPE, attn_implementation="sdpa").train()
    layers = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    if entrant.library == OURS:
        te_norms.convert(model, entrant.recipe)
    x, gradient = settings.random(2, max(_IMAGES // settings.shrink, 1), _PATCHES, width)
    inputs = (x.requires_grad_(), *layers.parameters())

    def forward() -> tuple[Tensor]:
        return (functools.reduce(lambda hidden, layer: layer(hidden), layers, x),)

    return Work([lambda: torch.autograd.grad(forward(), inputs, gradient)], forward)


def _llama_entrants(recipes: tuple[str, ...]) -> Iterator[Entrant]:
    yield from (Entrant("torch"), Entrant("torch", compiled=True), Entrant("torch", variant=VARYING))
    for recipe in recipes:
        yield from (Entrant(OURS, recipe), Entrant(OURS, recipe, variant=FP8_HEAD))
        if recipe in ("current", "rowwise"):
            yield from (Entrant(OURS, recipe, variant=variant) for variant in (FUSED_HEAD, VARYING))
            yield Entrant(OURS, recipe, compiled=True)
            yield from (Entrant("torchao", recipe, True, variant) for variant in ("", FP8_HEAD))


def rows(settings: Settings) -> Iterator[Row]:
    recipes = tuple(settings.recipes_or(("delayed", "current")))
    cases = (settings.cases or CASES) if "transformers" in settings.peers else ()
    if LLAMA in cases:
        build = functools.partial(_training_step, functools.cache(functools.partial(_llama, settings)), settings)
        entrants = runnable(settings, list(_llama_entrants(recipes)))
        yield Row(LLAMA, (_BATCH, settings.size(_LENGTH)), entrants, build, profiled=False)
    if VIT in cases:
        width, entrants = settings.size(1024), [Entrant("torch"), *(Entrant(OURS, recipe) for recipe in recipes)]
        yield Row(
            VIT, (_IMAGES, _PATCHES, width), entrants, functools.partial(_vit_layers, width, settings), False, 0.2
        )
    yield from frozen.rows(settings)
