"""FP8 weights kept from the first microbatch for the others, or from call to call in evaluation."""

from typing import Any

import torch

from te_norms.quantization.outputs import Outputs
from te_norms.quantization.recall import may_see_backward
from te_norms.quantization.scheme import Scheme
from te_norms.runtime.changes import Snapshot
from te_norms.runtime.device import capturing

Operands = list[Outputs | None]  # one for each layer


class WeightCache:
    def __init__(self) -> None:
        self.clear()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WeightCache, ()

    def clear(self) -> None:
        self.operands: Operands = []
        self._made_from: Any = None

    def entries(self, refresh: bool, scheme: Scheme, weights: Snapshot, device: torch.device) -> Operands:
        """The cached operands; an empty list to fill, on `refresh` or if anything visible has changed."""
        # Operands are not shared between a CUDA graph and eager mode, since a capture computes nothing; nor between
        # evaluation and training, since a cast made for evaluation records no amax.
        made_from = scheme, weights, capturing(device), may_see_backward()
        if refresh or made_from != self._made_from:
            self.operands, self._made_from = [], made_from
        return self.operands
