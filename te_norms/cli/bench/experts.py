"""The experts table: a SwiGLU MLP on rows that are sorted by expert, with its weights cast on every step."""

import random
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import te_norms
from te_norms.cli.bench import moe_layers
from te_norms.cli.bench.blocks import enable_fp8, package_of
from te_norms.cli.bench.plan import DTYPE, OURS, POWER_BOUND_SECONDS, Entrant, Row, Settings, Work, runnable


class Sizes(NamedTuple):
    rows: int
    experts: int
    hidden: int
    ffn: int


CASES = {
    "qwen3-30b-experts": Sizes(131072, 128, 2048, 768),
    "deepseek-v3-shard": Sizes(32768, 16, 7168, 2048),
    "mixtral-experts": Sizes(16384, 8, 4096, 14336),
}
NAMES = (*CASES, moe_layers.NAME)


def group_sizes(rows: int, experts: int) -> list[int]:
    """From 0.5 to 1.5 of their mean, in multiples of 128, so that no library pads. Each draw has its mirror."""
    mean, draws = rows // experts, random.Random(0)
    unit = min(128, mean // 2)
    reach = mean // 2 // unit
    changes = [unit * draws.randint(-reach, reach) for _ in range(experts // 2)]
    return draws.sample([mean + sign * change for change in changes for sign in (1, -1)], experts)


def _swiglu(hidden: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, -1)
    return F.silu(gate) * up


class _PlainExperts(nn.Module):
    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        super().__init__()
        self.activation = _swiglu
        self.fc1, self.fc2 = (
            nn.Parameter(torch.empty(sizes.experts, *shape, dtype=DTYPE, device=device).normal_(std=0.023))
            for shape in ((2 * sizes.ffn, sizes.hidden), (sizes.hidden, sizes.ffn))
        )

    def forward(self, x: Tensor, *, counts: Tensor) -> Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)
        return F.grouped_mm(self.activation(F.grouped_mm(x, self.fc1.mT, offs=ends)), self.fc2.mT, offs=ends)


class _GroupedLinears(nn.Module):
    """Transformer Engine's, around its own SwiGLU kernel."""

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        super().__init__()
        package = package_of("te")
        linear = partial(package.GroupedLinear, sizes.experts, bias=False, params_dtype=DTYPE, device=device)
        self.fc1, self.fc2 = linear(sizes.hidden, 2 * sizes.ffn), linear(sizes.ffn, sizes.hidden)
        self.activation = package.ops.Sequential(package.ops.SwiGLU())

    def forward(self, x: Tensor, *, counts: Tensor) -> Tensor:
        return self.fc2(self.activation(self.fc1(x, counts)), counts)


def mlp(library: str, sizes: Sizes, device: torch.device) -> nn.Module:
    """A module that is called as `module(x, counts=counts)`."""
    if library == OURS:
        return te_norms.Experts(*sizes[1:], params_dtype=DTYPE, device=device)
    return (_GroupedLinears if library == "te" else _PlainExperts)(sizes, device)


def _build(sizes: Sizes, settings: Settings, entrant: Entrant) -> Work:
    module = mlp(entrant.library, sizes, settings.device)
    context = enable_fp8(entrant, module)
    if entrant.compiled:  # the activation is all that a compiler can fuse
        vars(module)["activation"] = torch.compile(_swiglu, dynamic=False)
    # TE reads the counts on the host, and would wait for any that were on the GPU.
    counts = torch.tensor(group_sizes(*sizes[:2]), device="cpu" if entrant.library == "te" else settings.device)
    x, gradient = (settings.random(sizes.rows, sizes.hidden) for _ in range(2))
    inputs = (x.requires_grad_(), *module.parameters())

    def forward() -> tuple[Tensor]:
        with context():
            return (module(x, counts=counts),)

    return Work([lambda: torch.autograd.grad(forward(), inputs, gradient)], forward)


def rows(settings: Settings) -> Iterator[Row]:
    fp8 = [Entrant(library, recipe) for recipe in settings.recipes_or() for library in (OURS, "te")]
    entrants = runnable(settings, [Entrant("torch"), Entrant("torch", compiled=True), *fp8])
    for name, full in CASES.items():
        if name in (settings.cases or CASES):
            sizes = Sizes(*map(settings.size, full))._replace(experts=max(full.experts // settings.shrink, 4))
            build = partial(_build, sizes, settings)
            gib = 15 if name == "mixtral-experts" else 10
            yield Row(name, sizes, entrants, build, round_seconds=POWER_BOUND_SECONDS, warming_gib=gib)
    yield from moe_layers.rows(settings)
