"""The forward pass of a block: the stages in order."""

from typing import Any

from torch import Tensor

from te_norms.activations.dispatch import activation_forward, grouped_activation_forward
from te_norms.activations.searched import searched_forward
from te_norms.gemm.direct import PEAKS_DEPTH
from te_norms.modules.block.layer import Rows, layer_forward, with_operand
from te_norms.modules.block.plan import Plan
from te_norms.modules.block.tensors import NO_ROUTING, Inputs, Results, Saved, Source
from te_norms.modules.parallel import column
from te_norms.norms.dispatch import norm_forward
from te_norms.norms.stage import sum_dtype_of
from te_norms.quantization.outputs import Matrix, Outputs, Request
from te_norms.quantization.peaks import SEGMENT, WithPeaks, unknown_peaks
from te_norms.quantization.slots import GemmSlots, Slot
from te_norms.rope.dispatch import heads_forward
from te_norms.routing.dispatch import gather_sum
from te_norms.routing.sorting import groups_from_choices, groups_from_counts
from te_norms.runtime.shapes import reshaped, row_count
from te_norms.runtime.steps import launched_together


def _rows(plan: Plan, inputs: Inputs) -> Rows:
    tokens, grouping, routing = row_count(inputs.x), plan.call.structure.grouping, inputs.routing
    if grouping is None or routing is None:
        return Rows(tokens if plan.gathers is None else tokens * plan.gathers.size)
    if routing.index is None:
        return Rows(tokens, groups_from_counts(routing.counts, tokens))
    return Rows(routing.index.numel(), groups_from_choices(routing.index, grouping.experts))


def activate(plan: Plan, request: Request, rows: Rows, hidden: WithPeaks, factors: Any, slot: Slot) -> Outputs:
    """The second layer's input. Routing weights go in here, so that no gradient needs that layer's result."""
    act = plan.call.structure.activation
    assert act is not None
    if hidden.peaks is not None:
        return searched_forward(act, request, hidden, rows.groups, factors)
    if rows.groups is None:
        return activation_forward(act, request, hidden.values, None, None, *slot)
    return grouped_activation_forward(act, request, rows.groups, hidden.values, factors, *slot)


def _searches(plan: Plan, first_weight: Tensor) -> bool:
    """Each half of a gated activation's input must be whole segments."""
    act, grouping = plan.call.structure.activation, plan.call.structure.grouping
    if act is None or not plan.searches[0]:
        return False
    outputs, inputs = first_weight.shape if grouping is None else grouping.sizes(first_weight.shape)
    return bool(outputs % (SEGMENT * (1 + act.gated)) == 0 and (grouping is not None or inputs <= PEAKS_DEPTH))


def by_token(rows: Rows, values: Tensor) -> Tensor:
    """Adds up the rows that were gathered from each token, if they were."""
    if rows.groups is None or rows.groups.places is None:
        return values
    return gather_sum(Request(values.dtype, True), values, rows.groups.places, None).dense


def _first_input(plan: Plan, inputs: Inputs, rows: Rows, slot: Slot) -> tuple[Outputs, Tensor | None, Source]:
    """The first layer's operand; the norm's output in high precision, if there is one; and what they came from."""
    norm, request, gathers, x = plan.call.structure.norm, plan.layers[0].gemms.input, plan.gathers, inputs.x
    if norm is None:
        if gathers is not None:
            return column.gather_operand(gathers, request, x, slot), None, Source(x)
        if inputs.operand is None:
            return rows.prepare(request, x, slot), None, Source(x)
        return inputs.operand._replace(dense=x.to(request.dtype) if request.dense else None), None, Source(x)

    tensors = sum_dtype_of(x, inputs.residual), x, inputs.residual, inputs.norm_weight, inputs.norm_bias
    if gathers is None:
        out, summed, mean, rstd = norm_forward(norm, request, *tensors, *slot)
        operand = out
    else:
        out, summed, mean, rstd = norm_forward(norm, Request(request.dtype, True), *tensors, None, None)
        operand = column.gather_operand(gathers, request, out.dense, slot)
    source = Source(x if summed is None else summed, mean, rstd, inputs.norm_weight, inputs.norm_bias)
    return operand, out.dense if plan.call.structure.return_norm_output else None, source


def forward_pass(plan: Plan, inputs: Inputs, slots: tuple[GemmSlots, ...]) -> tuple[Results, Saved]:
    structure, x = plan.call.structure, inputs.x
    rows, leading, factors = _rows(plan, inputs), tuple(x.shape[:-1]), (inputs.routing or NO_ROUTING).factors
    if plan.gathers is not None:
        leading = plan.gathers.gathered(leading)

    operand, norm_output, source = _first_input(plan, inputs, rows, slots[0].input)
    with launched_together("casts"):
        layers = list(map(with_operand, plan.layers, inputs.layers, [gemm.weight for gemm in slots]))
    # Each layer is popped, so that its FP8 weight is freed once it has been used.
    searches = _searches(plan, inputs.layers[0].weight)
    out, peaks, first = layer_forward(plan.layers[0], layers.pop(0), operand, rows, plan.first_result, searches)
    saved_layers, hidden, hidden_peaks = [first], None, None
    if searches and plan.searches[1]:  # a checkpoint's recompute must save the same tensors, under a mode or not
        hidden_peaks = unknown_peaks(out.dense) if peaks is None else peaks
    if plan.saves_hidden:
        hidden = Matrix(out.dense, None) if out.data is None else Matrix(out.data, out.scale_inv)
    if structure.activation is not None:
        operand = activate(plan, plan.layers[1].gemms.input, rows, WithPeaks(out.dense, peaks), factors, slots[1].input)
        out, _, second = layer_forward(plan.layers[1], layers.pop(0), operand, rows, Request(plan.call.dtype, True))
        saved_layers.append(second)

    output, key, value = reshaped(by_token(rows, out.dense), (*leading, out.dense.shape[1])), None, None
    if plan.call.heads is not None and inputs.heads is not None:
        output, key, value = heads_forward(plan.call.heads, output, *inputs.heads)

    stream = source.x if plan.call.return_input or inputs.residual is not None else None
    kept = source if plan.saves_source else None, hidden, inputs.heads, rows.groups, factors, hidden_peaks
    saved = Saved(tuple(x.shape), tuple(saved_layers), *kept)
    return Results(output, norm_output, stream, key, value), saved
