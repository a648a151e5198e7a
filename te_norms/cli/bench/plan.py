"""What to time: a table is a list of rows, and a row is a set of contenders that do the same work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_norms.quantization.recipes import RECIPES
from te_norms.runtime.device import capabilities

OURS = "ours"
DTYPE = torch.bfloat16
EPS = 1e-5
POWER_BOUND_SECONDS = 0.2  # a round this long spans the swings of the power limiter, which move the clock by a tenth
WIDTHS = (128, 768, 1024, 2048, 2880, 3584, 4096, 5120, 7168, 8192, 12288, 16384)

Call = Callable[[], Any]


@dataclass(frozen=True)
class Settings:
    """An empty `ops`, `cases` or `recipes` leaves the choice to each table."""

    device: torch.device
    peers: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    cases: tuple[str, ...] = ()
    recipes: tuple[str, ...] = ()
    widths: tuple[int, ...] = WIDTHS
    detail_widths: tuple[int, ...] = (4096,)
    sequence_length: int = 2048
    rounds: int = 5
    buffer_sets: int = 3  # used in turn, so that no call finds its data in L2
    layers: int = 4
    shrink: int = 1  # divides every size, to exercise the harness without a GPU

    def size(self, full: int) -> int:
        return full if self.shrink == 1 else max(full // self.shrink // 32, 1) * 32

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=DTYPE, device=self.device)

    def recipes_or(self, default: Sequence[str] = tuple(RECIPES)) -> Sequence[str]:
        return self.recipes or default


class Entrant(NamedTuple):
    library: str  # "ours", "torch", "te", "torchao", "liger" or "ceiling"
    recipe: str | None = None
    compiled: bool = False
    variant: str = ""

    @property
    def name(self) -> str:
        return " ".join(filter(None, (self.library, self.recipe, "compiled" if self.compiled else "", self.variant)))

    def can_run(self, settings: Settings) -> bool:
        """Whether its library was asked for, and has its recipe on this device."""
        if self.library in (OURS, "torch", "ceiling"):
            return not self.compiled or "compile" in settings.peers
        if self.library not in settings.peers:
            return False
        device = capabilities(settings.device)
        recipes = {
            "te": {"delayed": True, "current": True, "blockwise": device.block_gemm, "mxfp8": device.mx_gemm},
            "torchao": {"current": True, "rowwise": True},
            "liger": {},
        }
        return self.recipe is None or recipes[self.library].get(self.recipe, False)


class Work(NamedTuple):
    calls: Sequence[Call]  # one for each set of buffers
    forward: Callable[[], Sequence[Tensor]] | None = None  # given where the memory held for backward is wanted
    reports_peak: bool = False  # the GPU holds nothing but what this contender needs
    own_bytes: int | None = None  # or else it holds others too, and this much of its memory is this contender's


class Row(NamedTuple):
    label: str
    shape: tuple[int, ...]
    entrants: Sequence[Entrant]
    build: Callable[[Entrant], Work]
    graphed: bool = False
    round_seconds: float = 0.04
    least_bytes: int | None = None  # the fewest bytes that one call must move
    in_mean: bool = False  # counts towards the geometric mean against Transformer Engine
    profiled: bool = True
    warming_gib: int = 5  # the most that a process needs to compile one contender, with its CUDA context


def runnable(settings: Settings, entrants: Sequence[Entrant]) -> list[Entrant]:
    return [entrant for entrant in entrants if entrant.can_run(settings)]


def compiled(function: Any) -> Any:
    """With `fullgraph`, so that a graph break or the recompile limit is an error and not a slow result."""
    return torch.compile(function, fullgraph=True, dynamic=False)
