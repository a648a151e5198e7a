"""Grouped rows: each group gets from the sort, the casts and the GEMMs what it would get alone."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import Tensor

from te_norms.activations.dispatch import (
    activation_backward,
    grouped_activation_backward,
    grouped_activation_forward,
)
from te_norms.activations.types import ACTIVATIONS
from te_norms.gemm import grouped_stage
from te_norms.gemm.grouped_stage import Grouping, cast_weights, in_slabs
from te_norms.gemm.stage import LinearPlan, Needs, plan_linear
from te_norms.quantization.cast import cast_groups
from te_norms.quantization.groups import SLAB, TILE_ROWS, Groups, Span, spans
from te_norms.quantization.outputs import Matrix, Outputs, Request
from te_norms.quantization.recipes import as_recipe
from te_norms.quantization.reference import STEP_WITHOUT_GRADIENT
from te_norms.quantization.slots import GemmSlots, Slot
from te_norms.quantization.spec import BLOCK_2D, Spec
from te_norms.quantization.stacks import matrix_of_group, rows_of_group
from te_norms.routing.sorting import groups_from_choices, groups_from_counts
from te_norms.runtime.device import capabilities
from te_norms.testing import oracle
from te_norms.testing.compare import assert_rounded_from
from te_norms.testing.properties.casting import Delayed, assert_outputs
from te_norms.testing.properties.stages import BF16, SETUPS, linear_plan, slot_for
from te_norms.testing.runner import Trial, cases_of

# Empty, one row, and either side of a slab's end and of a tile's.
_FEW, _MANY = (0, 0, 1, 1, 2, 17, 64, 127, 128, 129), (255, 256, 257, 700, 2049, 2400)


def drawn_counts(trial: Trial, groups: int, large: bool) -> list[int]:
    """With `large`, some groups may fill more than a band of the GEMM."""
    counts = st.lists(st.sampled_from(_FEW + _MANY * large), min_size=groups, max_size=groups)
    return trial.draw("counts", counts.filter(any))


def drawn_choices(trial: Trial, experts: int, choices: int, large: bool) -> Tensor:
    """Lopsided, with skipped choices, and with tokens that choose one expert twice."""
    counts = drawn_counts(trial, experts + 1, large)
    counts[-1] += -sum(counts) % choices
    index = torch.arange(experts + 1).repeat_interleave(torch.tensor(counts))
    dice = torch.Generator().manual_seed(trial.draw("order", st.integers(0, 99)))
    return trial.memory.place(index[torch.randperm(len(index), generator=dice)].view(-1, choices), trial.device)


def _drawn_groups(trial: Trial, routed: bool, large: bool = False) -> tuple[Groups, int, Tensor]:
    """Three groups; the rows of their input; and the row of that input which each sorted row is."""
    if routed:
        index = drawn_choices(trial, 3, 2, large)
        return groups_from_choices(index, 3), len(index), index.flatten().argsort(stable=True) // 2
    counts = drawn_counts(trial, 3, large)
    rows = sum(counts)
    return groups_from_counts(torch.tensor(counts, device=trial.device), rows), rows, torch.arange(rows)


def tables_list_each_row_once(trial: Trial, experts: int, choices: int) -> None:
    index = drawn_choices(trial, experts, choices, large=True)
    groups, chosen = groups_from_choices(index, experts), index.flatten().cpu()
    counts = chosen.bincount(minlength=experts + 1).tolist()[:experts]
    order, used = chosen.argsort(stable=True), sum(counts)
    assert groups.slots is not None and groups.places is not None
    assert groups.slots.tolist() == order.tolist()
    assert groups.places.flatten().tolist() == [row if row < used else -1 for row in order.argsort().tolist()]

    bounds, slabs, bands = [], list[list[int]](), list[list[int]]()
    for group, (first, count) in enumerate(zip(itertools.accumulate(counts, initial=0), counts, strict=False)):
        bounds.append([first, count, len(slabs)])
        for row in range(0, count, 8 * TILE_ROWS):
            height = min(count - row, 8 * TILE_ROWS)
            bands += [[first + row, height, group, len(slabs) + row // SLAB, len(bands)]] * -(-height // TILE_ROWS)
        slabs += [[first + row, min(count - row, SLAB), group] for row in range(0, count, SLAB)]
    assert groups.bounds.tolist() == bounds
    for table, expected in ((groups.slabs, slabs), (groups.bands, bands)):
        assert table[: len(expected)].tolist() == expected and not table[len(expected) :, 1].any()
    assert len(groups.bands) > len(bands)

    measured, cast = list[int](), list[int]()
    for *entry, slab, awaited in filter(lambda phase: phase[1], groups.phases.tolist()):
        own = {number for number, each in enumerate(slabs) if each[2] == entry[2]}
        assert entry == slabs[slab] and awaited in (0, len(own))
        assert not awaited or own <= set(measured), "a cast would wait for a program that comes after it"
        (cast if awaited else measured).append(slab)
    assert sorted(measured) == sorted(cast) == list(range(len(slabs)))


def _as_lone(spec: Spec, rowwise: Matrix | None, columnwise: Matrix | None, **others: Tensor | None) -> Outputs:
    def padded(matrix: Matrix | None) -> Matrix:
        if matrix is None or spec.block != BLOCK_2D:
            return matrix or Matrix(None, None)
        return Matrix(matrix.data, F.pad(matrix.scale_inv, (0, -matrix.scale_inv.shape[1] % 4), value=1.0))

    return Outputs(None, *padded(rowwise), *padded(columnwise))._replace(**others)


def _assert_groups(out: Outputs, values: Tensor, request: Request, groups: Groups, slot: Delayed, name: str) -> None:
    """`values` are the sorted rows. A scale that was kept has an entry for each group."""
    spec, used = request.spec, [span.rows for span in spans(groups)]
    assert spec is not None
    for span in spans(groups):
        rowwise = rows_of_group(spec, Matrix(out.data, out.scale_inv), span, False) if request.rowwise else None
        columnwise = rows_of_group(spec, out.for_backward(), span, True) if request.columnwise else None
        sums = None if request.sum_dtype is None else out.column_sums[span.group]
        scale = slot.scale if slot.scale is None or len(slot.scale) == 1 else slot.scale[span.group]
        lone = _as_lone(spec, rowwise, columnwise, column_sums=sums)
        assert_outputs(lone, values[span.rows], request, Delayed(scale), f"{name} of group {span.group}: ")
    if request.sum_dtype is not None:
        assert not out.column_sums[groups.bounds[:, 1] == 0].any(), "an empty group has sums"
    if used:
        slot.check_amax(values[: used[-1].stop].to(request.dtype), STEP_WITHOUT_GRADIENT if request.ends_step else 0.0)


def grouped_cast_equals_oracle(trial: Trial, setup: str, routed: bool, width: int) -> None:
    request, slot = in_slabs(linear_plan(setup)).gradient, slot_for(trial, setup)
    groups, tokens, sources = _drawn_groups(trial, routed)
    x = trial.tensor("x", (tokens, width), BF16, 2.0**100)
    _assert_groups(
        cast_groups(request, groups, x, slot.scale, slot.amax), x[sources], request, groups, slot, "the cast"
    )


def weight_casts_equal_oracle(trial: Trial, setup: str, form: str, shape: tuple[int, int]) -> None:
    request, grouping = in_slabs(linear_plan(setup)).weight, Grouping(2, form == "transposed")
    matrices = [trial.tensor(f"weight {group}", shape, BF16, 2.0**100) for group in range(grouping.experts)]
    out = cast_weights(grouping, request, tuple(matrices) if form == "separate" else (torch.stack(matrices),), None)
    assert request.spec is not None
    for group, matrix in enumerate(matrices):
        directions = (matrix_of_group(request.spec, stack, group) for stack in (Matrix(*out[1:3]), out.for_backward()))
        lone = _as_lone(request.spec, *directions)
        assert_outputs(lone, matrix.T if grouping.transposed else matrix, request, Delayed(), f"group {group}: ")


def grouped_activation_equals_oracle(trial: Trial, setup: str, name: str, routed: bool, width: int) -> None:
    """Each routing weight is a power of two, so it commutes with every rounding."""
    plan, act = in_slabs(linear_plan(setup)), ACTIVATIONS[name]
    assert plan.input_rebuild is not None
    groups, tokens, _ = _drawn_groups(trial, routed)
    rows, dice = tokens * (1 + routed), torch.Generator().manual_seed(tokens)
    x, dy = (
        torch.randn(rows, size, generator=dice).to(trial.device, BF16) for size in (width * (1 + act.gated), width)
    )
    dense = Request(torch.float32, dense=True)
    plain = activation_backward(act, dense, dense, dy, x, None, None, None, None, None)
    y, dx, factors, by_row = plain.rebuilt.dense, plain.input.dense, None, x.new_ones(())
    if name == "clamped_swiglu":
        act = act._replace(interleaved=True)
        x, dx = (each.unflatten(1, (2, -1)).mT.flatten(1) for each in (x, dx))
    if routed:
        factors = 2.0 ** torch.randint(-3, 2, (tokens, 2), generator=dice).to(trial.device)
        by_row = factors.view(-1, 1)[groups.slots]

    slot = slot_for(trial, setup)
    out = grouped_activation_forward(act, plan.input, groups, x, factors, slot.scale, slot.amax)
    _assert_groups(out, y * by_row, plan.input, groups, slot, "the result")
    slot, requests = slot_for(trial, setup), (plan.gradient, plan.input_rebuild)
    grads = grouped_activation_backward(
        act, *requests, routed, groups, dy, x, factors, out.scale, slot.scale, slot.amax
    )
    _assert_groups(grads.input, dx * by_row, plan.gradient, groups, slot, "the gradient")
    _assert_groups(grads.rebuilt, y * by_row, plan.input_rebuild, groups, Delayed(out.scale), "the rebuild")
    if groups.places is not None:
        terms, places = oracle.decode(dy * y), groups.places.cpu()
        exact, slack = (torch.where(places >= 0, sums[places], 0) for sums in (terms.sum(1), terms.abs().sum(1)))
        assert_rounded_from(grads.factors, exact, slack * 2**-20, torch.float32, "the routing weights' gradient")


def _decoded(spec: Spec, matrix: Matrix) -> Tensor:
    scale_inv = oracle.unswizzle(matrix.scale_inv) if spec.swizzled else matrix.scale_inv
    return oracle.dequantize(matrix.data, scale_inv.view(torch.float8_e8m0fnu) if spec.e8m0 else scale_inv, spec.block)


def _both_ways(spec: Any, out: Outputs, span: Span, is_weight: bool = False) -> Iterator[Tensor]:
    """One group's values, and their transpose."""
    for transposed, stack in ((False, Matrix(out.data, out.scale_inv)), (True, out.for_backward())):
        own = matrix_of_group(spec, stack, span.group) if is_weight else rows_of_group(spec, stack, span, transposed)
        yield _decoded(spec, own)


def _assert_product(actual: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, name: str) -> None:
    """FP8 units add with about 14 bits. A product that is decoded may round its operands' scales too."""
    a, b, added = a[: actual.shape[0]], b[: actual.shape[1]], a.new_zeros(()) if bias is None else oracle.decode(bias)
    assert_rounded_from(actual, a @ b.T + added, (a.abs() @ b.abs().T + added.abs()) * 2**-9, actual.dtype, name)


def grouped_products_equal_a_loop(
    trial: Trial, recipe: str, sizes: tuple[int, int], transposed: bool, bias: bool, gradient_dtype: torch.dtype
) -> None:
    large = trial.device.type == "cuda"
    if not large:  # only the Hopper GEMM has tiles to fill, and the interpreter takes minutes over a large cast
        sizes = min(sizes[0], 144), min(sizes[1], 136)
    (outputs, inputs), device, grouping = sizes, trial.device, Grouping(3, transposed)
    needs, unset = Needs(True, gradient_dtype, None), GemmSlots(False, False, False)
    options = BF16, needs, unset, BF16, BF16, False, False
    plan: LinearPlan = in_slabs(plan_linear(as_recipe(recipe)._scheme, capabilities(device), *options))
    groups, rows, _ = _drawn_groups(trial, False, large)
    dice = torch.Generator().manual_seed(rows)

    def drawn(*shape: int) -> Tensor:
        """Rows differ in magnitude, so that a scale from the wrong place shows."""
        return (torch.randn(shape, generator=dice) * 4 ** torch.randn(*shape[:-1], 1, generator=dice)).to(device, BF16)

    x = grouped_stage.prepare(plan.input, groups, drawn(rows, inputs), Slot())
    dy = grouped_stage.prepare(plan.gradient, groups, drawn(rows, outputs), Slot())
    weight = cast_weights(grouping, plan.weight, (drawn(3, *(sizes[::-1] if transposed else sizes)),), None)
    added, layer = drawn(3, outputs) if bias else None, (plan, grouping, groups)
    y = grouped_stage.forward_product(*layer, x, weight, added, rows, *sizes).values
    dx = grouped_stage.input_gradient(*layer, dy, weight.for_backward(), rows, *sizes).values
    dweight = grouped_stage.weight_gradient(*layer, dy.for_backward(), x.for_backward(), rows, *sizes)

    assert not dweight[groups.bounds[:, 1] == 0].any(), "an empty group has a gradient"
    for span in spans(groups):
        x_rows, x_columns = _both_ways(plan.input.spec, x, span)
        dy_rows, dy_columns = _both_ways(plan.gradient.spec, dy, span)
        w_rows, w_columns = _both_ways(plan.weight.spec, weight, span, is_weight=True)
        name, own = f" of group {span.group}", dweight[span.group]
        _assert_product(y[span.rows], x_rows, w_rows, None if added is None else added[span.group], "y" + name)
        _assert_product(dx[span.rows], dy_rows, w_columns, None, "dx" + name)
        _assert_product(own.T if transposed else own, dy_columns, x_columns, None, "dweight" + name)


_EACH = len(SETUPS)
CASES = [
    *cases_of(tables_list_each_row_once, 1, 4, experts=(1, 5, 33, 8), choices=(1, 2, 8)),
    *cases_of(
        grouped_cast_equals_oracle, 3, 2 * _EACH, setup=tuple(SETUPS), routed=(False, True), width=(72, 136, 256)
    ),
    *cases_of(
        weight_casts_equal_oracle,
        3,
        2 * _EACH,
        setup=tuple(SETUPS),
        form=("stacked", "separate", "transposed"),
        shape=((40, 136), (131, 71), (256, 128)),
    ),
    *cases_of(
        grouped_activation_equals_oracle,
        3,
        3 * _EACH,
        setup=tuple(SETUPS),
        name=("swiglu", "clamped_swiglu", "gelu", "swiglu"),
        routed=(True, False, True),
        width=(40, 128),
    ),
    *cases_of(
        grouped_products_equal_a_loop,
        1,
        20,
        recipe=("current", "blockwise", "rowwise", "mxfp8"),
        sizes=((72, 40), (656, 272), (384, 2304), (2320, 136), (256, 128)),
        transposed=(False, False, True),
        bias=(False, True),
        gradient_dtype=(BF16, BF16, torch.float32),
    ),
]
