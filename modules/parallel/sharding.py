"""How a module's GEMMs are spread over the ranks of a group."""

from collections.abc import Sequence
from typing import NamedTuple


class Sharding(NamedTuple):
    group: str | None  # the process group's name; None until `set_tensor_parallel_group`
    size: int
    rank: int
    column: bool  # the first GEMM's output features are sharded
    row: bool  # the last GEMM's input features are sharded
    sequence_dim: int | None = None  # outside the sharded GEMMs, each rank has a slice of this dimension
    pairs_halves: bool = False  # a gated fc1 is stored in plain row order, so ranks trade rows to get matching halves

    @property
    def token_dim(self) -> int:
        """Where the ranks' tokens are joined. Inside an MLP their order is free, and dimension 0 takes no copy."""
        return 0 if self.column and self.row else self.sequence_dim or 0

    def gathered(self, leading: Sequence[int]) -> tuple[int, ...]:
        """The token dimensions of all ranks together, from those of one."""
        return tuple(size * self.size if dim == self.token_dim else size for dim, size in enumerate(leading))


def share_of(name: str, size: int, ranks: int) -> int:
    if size % ranks:
        raise ValueError(f"{name} is {size}, which does not divide among {ranks} tensor-parallel ranks")
    return size // ranks
