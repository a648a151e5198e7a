"""Launches the kernels of the heads stage."""

from typing import Any

import torch
from torch import Tensor

from te_norms.quantization import cast_kernels
from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.tiles import TilePlan, finish_sums
from te_norms.rope.kernels import heads_backward_kernel, heads_kernel
from te_norms.rope.types import HeadGradients, Heads, HeadTensors, SplitHeads
from te_norms.runtime.device import Capabilities, capabilities
from te_norms.runtime.launch import Launch
from te_norms.runtime.reduce import sum_partials
from te_norms.runtime.shapes import ceil_div, next_power_of_2, packed, row_count, strided_rows, with_own_memory
from te_norms.runtime.sizes import derived
from te_norms.runtime.steps import empty, launched_together
from te_norms.runtime.tuning import plan_cache, tile_for

_MOST_CAST_LANES = 256  # a tile of wider heads has too few rows for its transposed copy
_PACKED = 0, 0  # as the length of a sequence, and the tokens from its start to the next one's
_MOST_SPACING = 2**30


def _family(heads: Heads) -> str:
    return "heads" if heads.norm is None else "normed_heads"


def _tables(tensors: HeadTensors) -> tuple[Any, ...]:
    return packed(tensors.cos), packed(tensors.sin), 0 if tensors.cos is None else tensors.cos.shape[0]


def _three(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """A kernel picks one of three pointers, so a kind of head that is absent needs some pointer too."""
    some = next(part for part in parts if part is not None)
    return tuple(some if part is None else part for part in parts)


def _both(of_query: Tensor | None, of_key: Tensor | None) -> tuple[Any, ...]:
    if of_query is None and of_key is None:
        return None, None
    return _three((packed(of_query), packed(of_key)))


@plan_cache
def _forward_plan(heads: Heads) -> tuple[Launch, int]:
    tile = tile_for(_family(heads), "plain").with_width(next_power_of_2(heads.width))
    return Launch(heads_kernel, (tile.rows, tile.cols, heads), tile.warps), tile.rows


def forward(heads: Heads, x: Tensor, tensors: HeadTensors, out: SplitHeads) -> None:
    """`out` includes the zeros that `heads.length_step` asks for. One binary serves with and without them."""
    (launch, tile_rows), targets = _forward_plan(heads._replace(length_step=1)), _three(out)
    rows, places = row_count(x), row_count(targets[0]) // targets[0].shape[-2]
    sequences = _PACKED if heads.length_step == 1 else (x.shape[1], targets[0].shape[1])
    weights, biases = _both(tensors.query_weight, tensors.key_weight), _both(tensors.query_bias, tensors.key_bias)
    arguments = *strided_rows(x), weights, biases, *_tables(tensors), rows, *sequences, places, targets
    launch(ceil_div(places, tile_rows) * heads.total, x.device, arguments)


def _casts_by_head(heads: Heads, request: Request) -> bool:
    """Whether a tile of one head can be cast by itself: it holds whole scale blocks, and fits a program."""
    if request.spec is None:
        return True
    block = request.spec.block[1] or 1
    most_lanes = _MOST_CAST_LANES if block < 128 else 128 if heads.norm is None else 0
    return heads.width % max(request.pad, block) == 0 and heads.width <= most_lanes


@plan_cache
def _backward_plan(heads: Heads, request: Request, has_scale: bool, record: bool, device: Capabilities) -> TilePlan:
    family, lanes = _family(heads) + "_backward", next_power_of_2(heads.width)
    return TilePlan.of(heads_backward_kernel, family, (heads,), device, (request, has_scale, record), width=lanes)


def _finish_parameter_sums(jobs: list[tuple[Any, Any]]) -> None:
    """Over the tiles, and then over the heads: a single head has too few columns to keep the GPU busy."""
    by_head = [
        empty((1, partials.shape[2] // total.shape[0], total.shape[0]), torch.float32, total.device)
        for partials, total in jobs
    ]
    with launched_together("sums"):
        for (partials, _), sums in zip(jobs, by_head, strict=True):
            sum_partials(partials, (sums,))
    for (_, total), sums in zip(jobs, by_head, strict=True):
        sum_partials(sums, (total,))


def _store_backward(
    heads: Heads, request: Request, operands: tuple[Any, ...], rows: int, out: HeadGradients, slot: tuple[Any, Any]
) -> None:
    device, (scale, amax) = operands[0][0].device, slot
    plan = _backward_plan(heads, request, scale is not None, amax is not None, capabilities(device))
    tiles_down, totals = ceil_div(rows, plan.rows_per_sum), out[1:]
    partials = [
        None if total is None else empty((1, tiles_down, count * heads.width), torch.float32, device)
        for total, count in zip(totals, (heads.queries, heads.queries, heads.keys, heads.keys), strict=True)
    ]
    sink = plan.sink(out.joined, rows, heads.total * heads.width, scale, amax, device)
    arguments = *operands, tuple(partials[0::2]), tuple(partials[1::2]), rows, sink
    plan.launch(rows, heads.total * next_power_of_2(heads.width), device, arguments)
    finish_sums(sink, out.joined)
    _finish_parameter_sums([pair for pair in zip(partials, totals, strict=True) if pair[0] is not None])


def _spacing(*layouts: tuple[Any, Any]) -> int:
    """How many tokens apart the sequences of these (batch, length, heads, width) start; -1 unless that is all that
    sets them apart from packed ones."""
    spacing = layouts[0][1][0] // (layouts[0][0][2] * layouts[0][0][3])
    for (_, _, count, width), strides in layouts:
        if strides != (spacing * count * width, count * width, width if count > 1 else strides[2], 1):
            return -1
    return spacing if spacing <= _MOST_SPACING else -1


def _sources(grads: tuple[Tensor | None, ...]) -> tuple[Any, ...]:
    """The gradients, and how their sequences lie. Those of padded attention need no copy."""
    grads = tuple(map(with_own_memory, grads))
    three = _three(grads)
    if three[0].dim() == 4 and not three[0].is_contiguous():
        spacing = derived(_spacing, *[(tuple(grad.shape), grad.stride()) for grad in three])
        if spacing >= 0:
            return three, three[0].shape[1], spacing
    return _three(tuple(map(packed, grads))), *_PACKED


def backward(
    heads: Heads,
    request: Request,
    grads: tuple[Tensor | None, ...],
    x: Tensor | None,
    tensors: HeadTensors,
    shape: tuple[int, ...],
    out: HeadGradients,
    scale: Tensor | None,
    amax: Tensor | None,
) -> None:
    heads, (sources, *sequences) = heads._replace(length_step=1), _sources(grads)
    weights = _both(tensors.query_weight, tensors.key_weight)
    operands = sources, *sequences, *strided_rows(x), weights, *_tables(tensors)
    rows = row_count(sources[0]) // sources[0].shape[-2]
    if _casts_by_head(heads, request):
        _store_backward(heads, request, operands, rows, out, (scale, amax))
        return
    dense = empty(shape, request.dtype, sources[0].device)
    unquantized = out._replace(joined=Outputs(dense))
    _store_backward(heads, Request(request.dtype, True), operands, rows, unquantized, (None, None))
    cast_kernels.cast(request, dense, out.joined, scale, amax)
