"""The rows of the jobs table whose weights do not change: LoRA, and generation."""

import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import te_norms
from te_norms.cli.bench.plan import DTYPE, OURS, POWER_BOUND_SECONDS, Entrant, Row, Settings, Work


class _Llama(NamedTuple):
    hidden: int
    inner: int
    layers: int
    batch: int
    length: int


_LORA = {"llama8b-lora": _Llama(4096, 14336, 8, 2, 2048), "llama1b-lora": _Llama(2048, 8192, 16, 1, 512)}
GENERATE, _GENERATOR, _NEW_TOKENS = "llama1b-generate", _Llama(2048, 8192, 16, 1, 128), 32
LORA_CASES = tuple(_LORA)
CASES = (*LORA_CASES, GENERATE)
CAST, CACHED, DROPOUT = "cast each call", "cached", "dropout"  # without one of the first two, weights are stored in FP8
_RANK, _DROPOUT = 16, 0.05


def _config(llama: _Llama, vocabulary: int, settings: Settings) -> Any:
    from transformers import LlamaConfig

    return LlamaConfig(
        vocab_size=settings.size(vocabulary),
        hidden_size=settings.size(llama.hidden),
        intermediate_size=settings.size(llama.inner),
        num_hidden_layers=llama.layers if settings.layers > 1 else 1,  # one compiles all that the others need
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=llama.hidden // 32 if settings.shrink == 1 else 2,
        tie_word_embeddings=True,
        eos_token_id=None,
    )


def _enable_fp8(model: Any, entrant: Entrant) -> None:
    if entrant.library == OURS:
        te_norms.convert(model, entrant.recipe, evaluation="cached" if entrant.variant == CACHED else "fp8")
        if entrant.variant not in (CAST, CACHED):
            te_norms.quantize_weights(model)


def _lora_step(llama: _Llama, settings: Settings, entrant: Entrant) -> Callable[[], None]:
    """Forward, backward and AdamW for the decoder layers, with bf16 adapters on all their linear layers."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModel

    with settings.device:
        model = AutoModel.from_config(_config(llama, 32, settings), dtype=DTYPE, attn_implementation="sdpa")
        lora = LoraConfig(r=_RANK, target_modules="all-linear", lora_dropout=_DROPOUT * (entrant.variant == DROPOUT))
        lora.init_lora_weights = False  # zeros would draw less power than trained values
        model = get_peft_model(model, lora, autocast_adapter_dtype=False).train()
    _enable_fp8(model, entrant)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-5, fused=True)
    x, gradient = settings.random(2, llama.batch, settings.size(llama.length), settings.size(llama.hidden))

    def step() -> None:
        model(inputs_embeds=x, use_cache=False).last_hidden_state.backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _generation(settings: Settings, entrant: Entrant) -> Callable[[], Any]:
    from transformers import AutoModelForCausalLM

    with settings.device:
        config = _config(_GENERATOR, 128256, settings)
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPE, attn_implementation="sdpa")
    _enable_fp8(model.requires_grad_(False).eval(), entrant)
    prompt = torch.randint(config.vocab_size, (1, settings.size(_GENERATOR.length)), device=settings.device)
    options = {"max_new_tokens": max(_NEW_TOKENS // settings.shrink, 2), "do_sample": False, "pad_token_id": 0}
    return functools.partial(model.generate, prompt, attention_mask=torch.ones_like(prompt), **options)


def _allocated(device: torch.device) -> int:
    gc.collect()
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def _on_its_own(make: Callable[[Settings, Entrant], Callable[[], Any]], settings: Settings, entrant: Entrant) -> Work:
    """The contenders cannot share their weights, so each one's peak counts only what it has added."""
    before, call = _allocated(settings.device), make(settings, entrant)
    call()
    return Work([call], reports_peak=True, own_bytes=_allocated(settings.device) - before)


def _entrants(recipes: tuple[str, ...], *variants: str) -> list[Entrant]:
    """The variants are for the first recipe."""
    ours = [Entrant(OURS, recipe) for recipe in recipes] + [Entrant(OURS, recipes[0], False, each) for each in variants]
    return [Entrant("torch"), *([Entrant("torch", variant=DROPOUT)] if DROPOUT in variants else []), *ours]


def rows(settings: Settings) -> Iterator[Row]:
    recipes = tuple(settings.recipes_or(("current", "rowwise", "blockwise")))
    for name, llama in _LORA.items():
        if name in (settings.cases or CASES) and "peft" in settings.peers:
            build = functools.partial(_on_its_own, functools.partial(_lora_step, llama), settings)
            shape, entrants = (llama.batch, settings.size(llama.length)), _entrants(recipes, CAST, DROPOUT)
            yield Row(name, shape, entrants, build, round_seconds=POWER_BOUND_SECONDS, warming_gib=8)
    if GENERATE in (settings.cases or CASES) and "transformers" in settings.peers:
        build, shape = functools.partial(_on_its_own, _generation, settings), (1, settings.size(_GENERATOR.length))
        yield Row(GENERATE, shape, _entrants(recipes, CAST, CACHED), build, profiled=False)
