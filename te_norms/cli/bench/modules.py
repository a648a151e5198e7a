"""The module table: forward and backward of a block, with gradients for both outputs and weights cast every step."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from te_norms.cli.bench.blocks import SAVES_FP8, Shape, block, enable_fp8
from te_norms.cli.bench.plan import DTYPE, OURS, Entrant, Row, Settings, Work, compiled, runnable
from te_norms.quantization.formats import E4M3, E5M2
from te_norms.quantization.spec import Spec
from te_norms.runtime.device import capabilities

CASES = {
    "llama8b-mlp": (8192, Shape(4096, 14336, "swiglu")),
    "llama1b-mlp": (8192, Shape(2048, 8192, "swiglu")),
    "llama8b-qkv": (16384, Shape(4096, 6144, None)),
    "gpt2m-mlp": (8192, Shape(1024, 4096, "gelu", gpt=True)),
    "small-mlp": (1024, Shape(768, 3072, "gelu", gpt=True)),
    "gpt2m-mlp-graphed": (8192, Shape(1024, 4096, "gelu", gpt=True)),
}
POWER_BOUND_SECONDS = 0.2  # a round this long spans the swings of the power limiter, which move the clock by a tenth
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
            torch._scaled_mm(a, b, one, one, out_dtype=DTYPE, use_fast_accum=fast)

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
    for name, (tokens, shape) in CASES.items():
        if name in (settings.cases or CASES):
            tokens, graphed = settings.size(tokens), name.endswith("-graphed")
            shape = shape._replace(hidden=settings.size(shape.hidden), inner=settings.size(shape.inner))
            build = partial(_build, tokens, shape, graphed, settings)
            entrants = _entrants(shape, graphed, settings)
            seconds = 0.04 if shape.gpt else POWER_BOUND_SECONDS
            yield Row(name, (tokens, *shape[:2]), entrants, build, graphed, seconds, profiled=not graphed)
