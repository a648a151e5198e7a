"""The module table: forward and backward of a block, with gradients for both outputs and weights cast every step."""

import itertools
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from te_norms.cli.bench import layers
from te_norms.cli.bench.blocks import SAVES_FP8, Shape, block, enable_fp8
from te_norms.cli.bench.plan import DTYPE, OURS, POWER_BOUND_SECONDS, Entrant, Row, Settings, Work, compiled, runnable
from te_norms.quantization.formats import E4M3, E5M2
from te_norms.quantization.spec import Spec
from te_norms.runtime.device import capabilities
from te_norms.runtime.internals import scaled_mm

CASES = {
    "llama8b-mlp": (8192, Shape(4096, 14336, "swiglu")),
    "llama1b-mlp": (8192, Shape(2048, 8192, "swiglu")),
    "llama8b-qkv": (16384, Shape(4096, 6144, None)),
    "gpt2m-mlp": (8192, Shape(1024, 4096, "gelu", gpt=True)),
    "small-mlp": (1024, Shape(768, 3072, "gelu", gpt=True)),
    "gpt2m-mlp-graphed": (8192, Shape(1024, 4096, "gelu", gpt=True)),
}
RAGGED, _RAGGED_LAYERS = "gpt2m-ragged", 24
NAMES = (*CASES, RAGGED, *layers.CASES)
GEMMS_ALONE = Entrant("ceiling", variant="(the FP8 GEMMs alone)")


def _gemms_alone(tokens: int, shape: Shape, settings: Settings) -> Work:
    """With whole-tensor scales, and fast accumulation in forward only, as the per-tensor recipes have it."""
    one = torch.ones((), device=settings.device)

    def operand(count: int, depth: int, dtype: torch.dtype = E4M3) -> Tensor:
        return (settings.random(count, depth) * 32).to(Spec(dtype).on(capabilities(settings.device)).dtype)

    products = []
    for inputs, outputs in shape.layers:
        products.append((operand(tokens, inputs), operand(outputs, inputs).T, True))
        products.append((operand(tokens, outputs, E5M2), operand(inputs, outputs).T, False))
        products.append((operand(outputs, tokens, E5M2), operand(inputs, tokens).T, False))

    def step() -> None:
        for a, b, fast in products:
            scaled_mm(a, b, one, one, None, None, DTYPE, fast)

    return Work([step])


def _build(tokens: int, shape: Shape, graphed: bool, settings: Settings, entrant: Entrant) -> Work:
    if entrant == GEMMS_ALONE:
        return _gemms_alone(tokens, shape, settings)
    x, residual = (settings.random(tokens, shape.hidden).requires_grad_() for _ in range(2))
    gradients = settings.random(tokens, shape.layers[-1][1]), settings.random(tokens, shape.hidden)
    module = block(entrant, shape, settings.device)
    context = enable_fp8(entrant, module, bind=graphed)
    inputs = (x, residual, *module.parameters())
    run = compiled(module) if entrant.compiled else module

    def forward() -> tuple[Tensor, Tensor]:
        with context():
            return run(x, residual=residual)

    return Work([lambda: torch.autograd.grad(forward(), inputs, gradients)], None if graphed else forward)


def token_counts(mean: int) -> Iterator[int]:
    """Within a quarter of `mean`, in steps of 8. Each draw is followed by its mirror, so any run has that mean."""
    draws = random.Random(0)
    while True:
        change = 8 * draws.randint(-(mean // 32), mean // 32)
        yield from (mean + change, mean - change)


def _build_stack(tokens: int, varies: bool, shape: Shape, depth: int, settings: Settings, entrant: Entrant) -> Work:
    stack = nn.ModuleList(block(entrant, shape, settings.device) for _ in range(depth))
    context, parameters = enable_fp8(entrant, stack), tuple(stack.parameters())
    buffers = settings.random(4, tokens + tokens // 4, shape.hidden)
    counts = token_counts(tokens) if varies else itertools.repeat(tokens)

    def step() -> Any:
        x, residual, *gradients = buffers[:, : next(counts)]
        inputs = x.requires_grad_(), residual.requires_grad_()
        with context():
            for layer in stack:
                x, residual = layer(x, residual=residual)
        return torch.autograd.grad((x, residual), (*inputs, *parameters), gradients)

    return Work([step])


def _ragged_rows(settings: Settings) -> Iterator[Row]:
    """A stack of gpt2m-mlp blocks: at a fixed token count, and then at another on every step."""
    tokens, shape = _sized("gpt2m-mlp", settings)
    recipes = settings.recipes_or(("delayed", "current"))
    depth = _RAGGED_LAYERS if settings.shrink == 1 else settings.layers
    for label, varies in ((f"{RAGGED}, fixed", False), (RAGGED, True)):
        libraries = (OURS,) if varies else (OURS, "te")  # TE's backward refuses a count that is no multiple of 16
        entrants = [Entrant("torch"), *(Entrant(library, recipe) for recipe in recipes for library in libraries)]
        build = partial(_build_stack, tokens, varies, shape, depth, settings)
        yield Row(label, (tokens, *shape[:2]), runnable(settings, entrants), build, round_seconds=0.6, profiled=False)


def _sized(name: str, settings: Settings) -> tuple[int, Shape]:
    tokens, shape = CASES[name]
    return settings.size(tokens), shape._replace(hidden=settings.size(shape.hidden), inner=settings.size(shape.inner))


def _entrants(shape: Shape, graphed: bool, settings: Settings) -> list[Entrant]:
    entrants = [Entrant("torch"), Entrant("torch", compiled=True)]
    for recipe in settings.recipes_or():
        entrants.append(Entrant(OURS, recipe))
        if shape.activation == "swiglu":
            entrants.append(Entrant(OURS, recipe, variant=SAVES_FP8))
        if not graphed:
            entrants += [Entrant("te", recipe), Entrant("torchao", recipe, compiled=True)]
    return runnable(settings, [*entrants, GEMMS_ALONE])


def rows(settings: Settings) -> Iterator[Row]:
    for name in CASES:
        if name in (settings.cases or CASES):
            (tokens, shape), graphed = _sized(name, settings), name.endswith("-graphed")
            build = partial(_build, tokens, shape, graphed, settings)
            entrants = _entrants(shape, graphed, settings)
            seconds = 0.04 if shape.gpt else POWER_BOUND_SECONDS
            yield Row(name, (tokens, *shape[:2]), entrants, build, graphed, seconds, profiled=not graphed)
    if RAGGED in (settings.cases or NAMES):
        yield from _ragged_rows(settings)
    yield from layers.rows(settings)
