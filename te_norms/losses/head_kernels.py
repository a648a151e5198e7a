"""The kernels that finish the gradients of a linear layer under the loss."""

import triton
import triton.language as tl
from torch import Tensor

from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.store import store_tiles
from te_norms.quantization.tiles import TilePlan, load_tile, load_vector, locate_tile
from te_norms.runtime.device import Capabilities, capabilities
from te_norms.runtime.launch import Launch
from te_norms.runtime.shapes import ceil_div, row_count, strided_rows
from te_norms.runtime.tuning import plan_cache

_RUN_ROWS, _RUN_COLS = 4, 1024


@triton.jit(do_not_specialize=["rows"])
def add_by_label_kernel(
    total: tl.tensor,
    labels: tl.tensor,
    order: tl.tensor,
    factors: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """`labels` are sorted, and came from the rows in `order`. The first of each run of equal labels sums the run."""
    strips = tl.cdiv(cols, COLS)
    start = tl.program_id(0) // strips
    col = tl.program_id(0) % strips * COLS + tl.arange(0, COLS)
    label = tl.load(labels + start)
    if (label >= 0) & (label != tl.load(labels + start - 1, start > 0, other=-1)):
        sums = tl.zeros((ROWS, COLS), tl.float32)
        while tl.load(labels + start, start < rows, other=-1) == label:
            place = start + tl.arange(0, ROWS)
            member = tl.load(labels + place, place < rows, other=-1) == label
            row = tl.load(order + place, member, other=0)
            values = load_tile(x, stride, row, col, member[:, None] & (col < cols)[None, :])
            sums += values * tl.load(factors + row, member, other=0.0)[:, None]
            start += ROWS
        target = total + label.to(tl.int64) * cols
        tl.store(target + col, load_vector(target, col, cols) + tl.sum(sums, 0), col < cols)


@triton.jit(do_not_specialize=["rows"])
def scale_kernel(
    x: tl.tensor,
    stride: tl.tensor,
    factor: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    sink: tl.tuple,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first_row, first_col, row, col = locate_tile(cols, FORMAT, TILE)
    inside = (row < rows)[:, None] & (col < cols)[None, :]
    values = tl.where(inside, load_tile(x, stride, row, col, inside) * tl.load(factor), 0.0)
    store_tiles((values,), first_row, first_col, cols, rows, cols, sink, FORMAT)


_ADD_BY_LABEL = Launch(add_by_label_kernel, (_RUN_ROWS, _RUN_COLS), 4)


def add_by_label(total: Tensor, labels: Tensor, factors: Tensor, x: Tensor) -> None:
    rows, cols = x.shape
    arguments = total, *labels.sort(stable=True), factors, *strided_rows(x), rows, cols
    _ADD_BY_LABEL(rows * ceil_div(cols, _RUN_COLS), x.device, arguments)


@plan_cache
def _scale_plan(request: Request, device: Capabilities) -> TilePlan:
    return TilePlan.of(scale_kernel, "cast", (), device, (request, False, False))


def scale(request: Request, x: Tensor, factor: Tensor, out: Outputs) -> None:
    plan = _scale_plan(request, capabilities(x.device))
    plan.run((*strided_rows(x), factor), row_count(x), x.shape[-1], out, None, None, x.device)
