"""The backward pass of a block: the stages in reverse."""

import functools

import torch
from torch import Tensor

from te_norms.activations.dispatch import activation_backward, grouped_activation_backward
from te_norms.activations.searched import searched_backward, searched_grouped_backward
from te_norms.activations.types import NO_REBUILD
from te_norms.gemm.stage import decoded
from te_norms.modules.block.forward import activate, by_token
from te_norms.modules.block.layer import (
    Delivery,
    InputGradient,
    Rows,
    layer_backward,
    layer_forward_again,
    with_paired_weight,
    without_gradients,
)
from te_norms.modules.block.plan import Plan
from te_norms.modules.block.tensors import Inputs, Results, Routing, Saved, Source
from te_norms.modules.parallel import column
from te_norms.norms.dispatch import norm_rebuild
from te_norms.norms.stage import norm_gradients
from te_norms.quantization.groups import sorted_row_count
from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.peaks import WithPeaks
from te_norms.quantization.slots import GemmSlots, Slot
from te_norms.rope.stage import head_gradients
from te_norms.rope.types import HeadTensors
from te_norms.runtime.checks import check_saved
from te_norms.runtime.shapes import reshaped, row_count
from te_norms.runtime.steps import from_torch, launched_together


def _rebuild_first_input(plan: Plan, saved: Saved, rows: Rows, request: Request) -> Outputs:
    norm, slot = plan.call.structure.norm, Slot(saved.layers[0].input_scale)
    source: Source = saved.source
    if plan.gathers is not None:
        x = source.x if norm is None else norm_rebuild(norm, Request(request.dtype, True), *source, None).dense
        return column.regather_operand(plan.gathers, request, x, slot)
    return rows.prepare(request, source.x, slot) if norm is None else norm_rebuild(norm, request, *source, slot.scale)


def _hidden(plan: Plan, saved: Saved, rows: Rows) -> Tensor:
    """The first of two layers' result."""
    if saved.hidden is None:
        x = _rebuild_first_input(plan, saved, rows, plan.layers[0].gemms.input._replace(scale_may_be_unset=False))
        return layer_forward_again(plan.layers[0], saved.layers[0], x, rows)
    return saved.hidden.data if saved.hidden.scale_inv is None else decoded(plan.first_result, saved.hidden)


def _through_activation(
    plan: Plan, saved: Saved, rows: Rows, slot: Slot, pending: InputGradient | None
) -> tuple[tuple[Outputs | None, Tensor | None], Outputs | None]:
    """The gradients of the first layer's output and of the routing weights; and the second layer's input."""
    act, rebuild = plan.call.structure.activation, plan.layers[1].gemms.input_rebuild
    scale, requests = saved.layers[1].input_scale, (plan.layers[0].gemms.gradient, rebuild or NO_REBUILD)
    assert act is not None
    if pending is None:
        return (None, None), rebuild and activate(
            plan, rebuild, rows, WithPeaks(_hidden(plan, saved, rows)), saved.factors, Slot(scale)
        )
    if plan.chain is not None:
        gradient, rebuilt = pending.through_activation(plan.chain, _hidden(plan, saved, rows), scale, slot)
        return (gradient, None), rebuilt
    searches = plan.searches[1] and saved.hidden_peaks is not None
    dy, dy_peaks = pending.computed(Request(plan.call.dtype, True), peaks=searches)
    tensors = dy.dense, _hidden(plan, saved, rows)
    with_peaks = WithPeaks(tensors[0], dy_peaks), WithPeaks(tensors[1], saved.hidden_peaks)
    if rows.groups is None:
        if dy_peaks is None:
            gradient, rebuilt = activation_backward(act, *requests, *tensors, None, None, scale, *slot)
        else:
            gradient, rebuilt = searched_backward(act, *requests, *with_peaks, scale)
        return (gradient, None), rebuilt
    options = act, *requests, plan.factor_gradient, rows.groups
    if dy_peaks is None:
        grads = grouped_activation_backward(*options, *tensors, saved.factors, scale, *slot)
    else:
        grads = searched_grouped_backward(*options, *with_peaks, saved.factors, scale)
    return (grads.input, grads.factors), grads.rebuilt


def _source_gradients(plan: Plan, saved: Saved, grads: Results, dx: Outputs | None) -> Inputs:
    """From the gradient of the first layer's input, and those of the block's other results."""
    norm, source, dy = plan.call.structure.norm, saved.source, None
    if dx is not None:
        dy = reshaped(dx.dense if dx.data is None else decoded(plan.input_gradient, dx), saved.input_shape)
    if norm is None or not plan.layers[0].gemms.needs.input:
        return Inputs(dy, ())
    if (returned := grads.norm_output) is not None:
        dy = returned if dy is None else from_torch(dy.shape, dy.dtype, Tensor.add_, dy, returned)
    dinput, dresidual, dweight, dbias = norm_gradients(
        norm, plan.norm_gradients, dy, grads.stream, source.x, source.mean, source.rstd, source.weight
    )
    return Inputs(dinput, (), dresidual, dweight, dbias)


def _through_source(
    plan: Plan, saved: Saved, rows: Rows, grads: Results, pending: InputGradient | None
) -> tuple[Inputs, Outputs | None]:
    rebuild = plan.layers[0].gemms.input_rebuild
    dx = None if pending is None else pending.computed(plan.input_gradient, saved.input_shape)[0]
    dx = dx and dx._replace(dense=by_token(rows, dx.dense))
    return _source_gradients(plan, saved, grads, dx), rebuild and _rebuild_first_input(plan, saved, rows, rebuild)


def _result_gradient(
    plan: Plan, saved: Saved, rows: Rows, grads: Results, slot: Slot
) -> tuple[Outputs, HeadTensors | None]:
    """The gradient of the last layer's result, and those of the QK-norm after it."""
    heads, request = plan.call.heads, plan.layers[-1].gemms.gradient
    if heads is None or saved.heads is None:
        return rows.prepare(request, grads.output, slot), None
    by_kind, x = (grads.output, grads.key, grads.value), None if saved.hidden is None else saved.hidden.data
    joined, *of_parameters = head_gradients(heads, request, plan.head_gradients, by_kind, x, saved.heads, slot)
    return joined, HeadTensors(*of_parameters)


def _check_parameters(saved: Saved, device: torch.device) -> None:
    for layer in saved.layers:
        surplus = sum([part.shape[0] for part in layer.weight_parts]) - layer.weight_shape[0]
        for part in layer.weight_parts:
            check_saved("a weight", part, (part.shape[0] - surplus, *layer.weight_shape[1:]), device)
        for codes, _ in layer.stored:
            check_saved("a weight", codes, codes.shape, device)
        for factor in sum(layer.adapters.pairs, ()) if layer.adapters is not None else ():
            check_saved("an adapter", factor, factor.shape, device)
        check_saved("a bias", layer.bias, layer.weight_shape[:1], device)
    if saved.source is not None:
        check_saved("the input", saved.source.x, saved.input_shape, device)
        check_saved("the norm's weight", saved.source.weight, saved.input_shape[-1:], device)
        check_saved("the norm's bias", saved.source.bias, saved.input_shape[-1:], device)


def _rows(plan: Plan, saved: Saved, incoming: Tensor) -> Rows:
    if saved.groups is not None:
        return Rows(sorted_row_count(saved.groups, incoming), saved.groups)
    return Rows(row_count(incoming) // (1 if plan.call.heads is None else incoming.shape[-2]))


def backward_pass(
    plan: Plan, saved: Saved, grads: Results, slots: tuple[GemmSlots, ...], deliveries: tuple[Delivery | None, ...]
) -> Inputs:
    """The gradient of each input that needs one."""
    saved = saved._replace(layers=tuple(map(with_paired_weight, plan.layers, saved.layers)))
    if (incoming := grads.of_last_stage()) is not None:
        _check_parameters(saved, incoming.device)
    first, *others = map(without_gradients, plan.layers)
    gradient, of_heads = None, None
    of_factors: Tensor | None = None
    with launched_together("sums"):
        if incoming is not None:
            rows = _rows(plan, saved, incoming)
            gradient, of_heads = _result_gradient(plan, saved, rows, grads, slots[len(others)].gradient)
            if others:
                producer = functools.partial(_through_activation, plan, saved, rows, slots[0].gradient)
                (gradient, of_factors), others[0] = layer_backward(
                    plan.layers[1], saved.layers[1], gradient, rows, producer, deliveries[1]
                )
        if gradient is None:
            upstream = _source_gradients(plan, saved, grads, None)
        else:
            source = functools.partial(_through_source, plan, saved, rows, grads)
            upstream, first = layer_backward(plan.layers[0], saved.layers[0], gradient, rows, source, deliveries[0])
    return upstream._replace(layers=(first, *others), heads=of_heads, routing=Routing(factors=of_factors))
