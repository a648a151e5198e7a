"""What decides a run's result: its size, its recipe and its seed."""

import math
from typing import Any, NamedTuple

BASELINE = "bf16"
WARMUP_SHARE = 0.1


class Size(NamedTuple):
    width: int
    layers: int
    heads: int
    ffn: int  # of the MLP, or of each expert
    context: int
    batch: int  # sequences a step, over all ranks
    steps: int
    lr: float
    held_out_batches: int
    experts: int = 0  # none in a dense model
    top_k: int = 0

    def as_settings(self) -> dict[str, Any]:
        """Fields at their default are left out, so that releases without them can read a dense model's."""
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults.get(name)}

    @property
    def tokens_per_step(self) -> int:
        return self.batch * self.context

    def learning_rate(self, step: int) -> float:
        """A linear rise, then a linear fall to zero, which keeps the last batches' noise out of the final loss."""
        warmup = math.ceil(WARMUP_SHARE * self.steps)
        return self.lr * min((step + 1) / warmup, (self.steps - step) / (self.steps - warmup + 1))


# Few, wide layers: a step's host time grows with the depth, and FP8's gain with the width.
PRESETS = {
    "tiny": Size(64, 2, 2, 128, context=64, batch=16, steps=300, lr=6e-3, held_out_batches=32),
    "small": Size(1024, 2, 8, 2048, context=128, batch=64, steps=1000, lr=6e-4, held_out_batches=64),
    "small-moe": Size(512, 2, 4, 512, 128, batch=64, steps=1000, lr=1e-3, held_out_batches=64, experts=8, top_k=2),
    "medium": Size(2048, 4, 16, 5632, context=512, batch=32, steps=400, lr=4e-4, held_out_batches=32),
    "large": Size(4096, 4, 32, 14336, context=512, batch=32, steps=200, lr=2e-4, held_out_batches=16),
}


class Run(NamedTuple):
    recipe: str
    seed: int

    @property
    def name(self) -> str:
        return f"{self.recipe}-seed{self.seed}"
