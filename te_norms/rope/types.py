"""The options and the tensors of the heads stage."""

from typing import Any, NamedTuple

from torch import Tensor

from te_norms.quantization.outputs import Outputs
from te_norms.runtime.options import encodable

MAX_HEAD_WIDTH = 8192  # a program holds a whole head


@encodable
class Heads(NamedTuple):
    """How a projection's columns make up heads, and what is done to those of the queries and the keys."""

    queries: int
    keys: int
    values: int
    width: int
    groups: int = 1  # the columns run group by group: its queries, its keys, its values
    rotary: int = 0  # how many of a head's first lanes are rotated
    interleaved: bool = False  # a lane turns with its neighbour, rather than with the one `rotary / 2` away
    sequence_first: bool = False  # tokens that share a row of the tables are neighbours, rather than a table apart
    norm: str | None = None  # "RMSNorm", "LayerNorm" or "L2Normalization"
    eps: float = 0.0
    weight_offset: float = 0.0
    norm_first: bool = False  # before the rotation
    length_step: int = 1  # in memory, zeros follow each sequence of a (batch, length) input, up to a multiple of this

    @property
    def total(self) -> int:
        return self.queries + self.keys + self.values


class HeadTensors(NamedTuple):
    """The stage's tensors besides the projection; or the gradients of its parameters, or the dtypes of those."""

    query_weight: Any = None
    query_bias: Any = None
    key_weight: Any = None
    key_bias: Any = None
    cos: Any = None  # (positions, rotary), as is `sin`
    sin: Any = None

    def parameters(self) -> tuple[Any, ...]:
        return self[:4]


class SplitHeads(NamedTuple):
    """Each is (tokens..., heads, width), or `None` if there are no such heads."""

    query: Tensor | Any
    key: Tensor | Any
    value: Tensor | Any


class HeadGradients(NamedTuple):
    joined: Outputs  # the projection's
    query_weight: Tensor | None
    query_bias: Tensor | None
    key_weight: Tensor | None
    key_bias: Tensor | None
