"""The tensors that go into a block, come out of it and are saved by it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from te_norms.adapters.types import Pair, Placement
from te_norms.modules.block.layer import Layer, SavedLayer
from te_norms.quantization.groups import Groups
from te_norms.quantization.outputs import Matrix, Outputs
from te_norms.quantization.spec import Spec
from te_norms.rope.types import HeadTensors

NO_HEADS = HeadTensors()


class Routing(NamedTuple):
    """Which expert takes each row: `counts` of sorted rows, or each token's choices with their weights."""

    counts: Any = None
    index: Any = None
    factors: Any = None


NO_ROUTING = Routing()


class LayerKind(NamedTuple):
    stored: Spec | None = None  # of a weight that is stored in FP8
    places: tuple[Placement, ...] = ()  # of its adapters


def _layers_of_kinds(flat: Sequence[Any], kinds: Sequence[LayerKind]) -> Iterator[Layer]:
    items = iter(flat)
    for kind in kinds:
        yield Layer(next(items), next(items), tuple([Pair(next(items), next(items)) for _ in kind.places]))


class Inputs(NamedTuple):
    """A block's tensors; or their gradients, or the dtypes of those."""

    x: Any
    layers: tuple[Layer, ...]
    residual: Any = None
    norm_weight: Any = None
    norm_bias: Any = None
    operand: Outputs | None = None  # `x` in FP8, if its producer has cast it
    heads: HeadTensors | None = None
    routing: Routing | None = None

    def flat(self) -> tuple[Any, ...]:
        """Those that can have a gradient, as autograd takes and returns them."""
        flat = self.x, self.residual, self.norm_weight, self.norm_bias, *(self.heads or NO_HEADS).parameters()
        flat += ((self.routing or NO_ROUTING).factors,)
        for layer in self.layers:
            flat += layer.weight, layer.bias
            for pair in layer.adapters:
                flat += pair
        return flat

    @classmethod
    def from_flat(cls, flat: Sequence[Any], kinds: Sequence[LayerKind] = ()) -> "Inputs":
        x, residual, norm_weight, norm_bias, query_weight, query_bias, key_weight, key_bias, factors, *others = flat
        layers = tuple(_layers_of_kinds(others, kinds) if kinds else map(Layer, others[::2], others[1::2]))
        heads = HeadTensors(query_weight, query_bias, key_weight, key_bias)
        return cls(x, layers, residual, norm_weight, norm_bias, None, heads, Routing(factors=factors))


class Results(NamedTuple):
    """A block's results, or their gradients."""

    output: Any  # the queries, if the block ends in heads
    norm_output: Tensor | None
    stream: Tensor | None  # the residual stream
    key: Any = None
    value: Any = None

    def of_last_stage(self) -> Tensor | None:
        """One of the results that the last layer leads to, if there is any."""
        return self.output if self.output is not None else self.key if self.key is not None else self.value


class Source(NamedTuple):
    """What the first layer's input was made from: `x + residual`, and the norm's statistics and parameters."""

    x: Tensor
    mean: Tensor | None = None
    rstd: Any = None
    weight: Tensor | None = None
    bias: Tensor | None = None


class Saved(NamedTuple):
    input_shape: tuple[int, ...]
    layers: tuple[SavedLayer, ...]
    source: Any  # a `Source`, if backward needs it
    hidden: Matrix | None  # the first layer's result, for an activation or a QK-norm; in high precision or in MXFP8
    heads: HeadTensors | None = None
    groups: Groups | None = None
    factors: Tensor | None = None
    hidden_peaks: Tensor | None = None
