"""The adapter stage's ops. `seed` is one int32, and is given only if some adapter has dropout."""

from torch import Tensor

from te_norms.adapters import torch_path
from te_norms.adapters.types import LowRank, Pair, Placement, Wanted, slots
from te_norms.runtime.device import holds_data, runs_kernels
from te_norms.runtime.ops import lazy_module, replayable_op
from te_norms.runtime.shapes import row_count
from te_norms.runtime.steps import empty

_kernels = lazy_module("te_norms.adapters.launchers")
Places = tuple[Placement, ...]


def _inner(
    places: Places, backward: bool, wide: Tensor, pairs: list[Pair], seed: Tensor | None, right_rows: int | None
) -> LowRank:
    width = slots([pair.down.shape[0] for pair in pairs])[-1]
    right = None if right_rows is None else empty((right_rows, width), wide.dtype, wide.device)
    out = LowRank(empty((row_count(wide), width), wide.dtype, wide.device), right)
    if runs_kernels(wide):
        _kernels().inner(places, backward, wide, pairs, seed, out)
    elif holds_data(wide):
        torch_path.inner(places, backward, wide, pairs, seed, out)
    return out


@replayable_op
def adapter_forward(
    places: Places, x: Tensor, downs: tuple[Tensor, ...], ups: tuple[Tensor, ...], seed: Tensor | None, outputs: int
) -> LowRank:
    """What the adapters add to the layer's result: their first products, and each `up` in its rows and its slot."""
    return _inner(places, False, x, list(map(Pair, downs, ups)), seed, outputs)


@replayable_op
def adapter_backward(
    places: Places, with_right: bool, dy: Tensor, downs: tuple[Tensor, ...], ups: tuple[Tensor, ...]
) -> LowRank:
    """What they add to the input's gradient, but for dropout: `gain * dy @ up`, and if asked for, each `down.T`."""
    return _inner(places, True, dy, list(map(Pair, downs, ups)), None, downs[0].shape[1] if with_right else None)


@replayable_op
def add_dropped_gradient(places: Places, dx: Tensor, dinner: Tensor, downs: tuple[Tensor, ...], seed: Tensor) -> Tensor:
    """`dx` plus each `dinner @ down` under its own mask, which a GEMM's sum cannot apply."""
    out = empty(dx.shape, dx.dtype, dx.device)
    if runs_kernels(dx):
        _kernels().add_dropped(places, dx, dinner, downs, seed, out)
    elif holds_data(dx):
        torch_path.add_dropped(places, dx, dinner, downs, seed, out)
    return out


@replayable_op
def factor_gradients(
    wanted: Wanted,
    x: Tensor | None,
    dinner: Tensor | None,
    dy: Tensor,
    inner: Tensor | None,
    seed: Tensor | None,
    slot: int,
    rank: int,
    outputs: int,
) -> Pair:
    """Of one adapter. That of `down` needs `x` and `dinner`; that of `up`, which has `outputs` rows, needs `inner`."""
    down = None if wanted.down is None or x is None else empty((rank, x.shape[-1]), wanted.down, dy.device)
    out = Pair(down, None if wanted.up is None else empty((outputs, rank), wanted.up, dy.device))
    if runs_kernels(dy):
        _kernels().factor_gradients(wanted, x, dinner, dy, inner, seed, slot, out)
    elif holds_data(dy):
        torch_path.factor_gradients(wanted, x, dinner, dy, inner, seed, slot, out)
    return out
