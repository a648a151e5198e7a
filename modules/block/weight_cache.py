"""FP8 weights kept from the first microbatch for the others."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from te_norms.quantization.outputs import Outputs
from te_norms.quantization.recall import may_see_backward
from te_norms.quantization.scheme import Scheme
from te_norms.runtime.device import capturing
from te_norms.runtime.internals import version_of


@functools.cache
def _optimizer_steps() -> list[int]:
    """Counts every optimizer's steps: a fused one changes weights without raising their version."""
    steps = [0]

    def count(*_: Any) -> None:
        steps[0] += 1

    register_optimizer_step_post_hook(count)
    return steps


def versions_of(parameters: Sequence[Tensor]) -> Any:
    """Differs after any visible change to `parameters`."""
    return _optimizer_steps()[0], [(p.data_ptr(), 0 if p.is_inference() else version_of(p)) for p in parameters]


class WeightCache:
    def __init__(self) -> None:
        self.clear()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WeightCache, ()

    def clear(self) -> None:
        self.operands: list[Outputs] = []
        self._made_from: Any = None

    def entries(self, refresh: bool, scheme: Scheme, parameters: Sequence[Tensor]) -> list[Outputs]:
        """The cached operands; an empty list to fill, on `refresh` or if anything visible has changed."""
        # Operands are not shared between a CUDA graph and eager mode, since a capture computes nothing; nor between
        # evaluation and training, since a cast made for evaluation records no amax.
        made_from = scheme, versions_of(parameters), capturing(parameters[0].device), may_see_backward()
        if refresh or made_from != self._made_from:
            self.operands, self._made_from = [], made_from
        return self.operands
