"""One call of attention, checked and in one layout, as every route reads it."""

from typing import NamedTuple

from torch import Tensor

from te_norms.modules.attention.masks import Band
from te_norms.modules.attention.sequences import Sequences


class Problem(NamedTuple):
    """All but the queries, the keys and the values, which are (batch, length, heads, width) views."""

    band: Band
    scale: float
    dropout: float
    softcap: float  # 0 for none
    queries: Sequences | None  # both sides have sequences, or neither
    keys: Sequences | None
    same_sequences: bool  # each sequence has as many keys as queries
    hidden: Tensor | None  # an arbitrary mask; it broadcasts to (batch, heads, queries, keys), as the bias does
    bias: Tensor | None
    bias_before_scale: bool
    slopes: Tensor | None  # ALiBi's, (batch or 1, heads)
    sinks: Tensor | None  # one more score for each head, which has no value

    @property
    def has_dense_operand(self) -> bool:
        return self.hidden is not None or self.bias is not None

    @property
    def changes_scores(self) -> bool:
        return self.has_dense_operand or self.softcap != 0 or self.slopes is not None or self.sinks is not None
