"""One linear layer's forward and backward: the unit that blocks are built from."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from te_norms.activations.types import ActivationGradients
from te_norms.adapters.types import LowRank, Pair, Placement
from te_norms.gemm import grouped_stage, stage
from te_norms.gemm.flops import count_product
from te_norms.gemm.grouped_stage import Grouping
from te_norms.gemm.matmul import Factors
from te_norms.gemm.stage import LinearPlan
from te_norms.gemm.through_activation import Chain, gradient_through_activation
from te_norms.modules.block import adapter, stored
from te_norms.modules.block.adapter import Adapter, AdapterPlan, SavedAdapters, dropout_seed
from te_norms.modules.block.joining import prepare_parts, stand_in_for
from te_norms.modules.parallel import column
from te_norms.modules.parallel.collectives import pair_halves
from te_norms.modules.parallel.sharding import Sharding
from te_norms.quantization.cast import cast
from te_norms.quantization.groups import Groups
from te_norms.quantization.outputs import Matrix, Outputs, Request
from te_norms.quantization.peaks import WithPeaks
from te_norms.quantization.slots import Slot
from te_norms.quantization.spec import Spec
from te_norms.runtime.shapes import reshaped
from te_norms.runtime.steps import from_torch

_Upstream = TypeVar("_Upstream")
# Takes the GEMM of a weight's gradient and its two operands, and returns what autograd should get.
Delivery = Callable[[Callable[[], Tensor], tuple[Tensor, Tensor]], Tensor | None]


class Layer(NamedTuple):
    """A layer's tensors; or their gradients, or the dtypes of those."""

    weight: Any = None
    bias: Any = None
    adapters: tuple[Pair, ...] = ()
    operand: Outputs | None = None  # the weight as its GEMMs read it, if that is ready
    parts: tuple[Tensor, ...] = ()  # the parameters that the weight was made from
    stored: tuple[Matrix, ...] = ()  # in their place, if they are in FP8: the codes and the scales of each
    seed: Tensor | None = None  # of the adapters' dropout
    places: tuple[Placement, ...] = ()  # of the adapters, until they have gone into the call's options

    @classmethod
    def joined(cls, weights: tuple[Tensor, ...], bias: Tensor | None) -> "Layer":
        """The layer whose weight is `weights`, one above the other."""
        if len(weights) == 1:
            return cls(weights[0], bias)
        return cls(stand_in_for(weights), bias, (), None, weights)

    def sources(self) -> tuple[Tensor, ...]:
        """What holds the weight's values."""
        if self.stored:
            return tuple([part.data for part in self.stored])
        return self.parts if len(self.parts) > 1 else (self.weight,)

    def with_tensors(self, weight: Any, bias: Any) -> "Layer":
        """Not `_replace`: in torch 2.11 Dynamo cannot pass its result to a `graph_entry`."""
        return Layer(weight, bias, self.adapters, self.operand, self.parts, self.stored, self.seed, self.places)

    def with_adapters(self, adapters: tuple[Adapter, ...]) -> "Layer":
        if not adapters:
            return self
        pairs, places = tuple([each.pair for each in adapters]), tuple([each.place for each in adapters])
        return Layer(
            self.weight, self.bias, pairs, self.operand, self.parts, self.stored, dropout_seed(adapters), places
        )


class LayerPlan(NamedTuple):
    gemms: LinearPlan
    runs_again: bool = False  # backward repeats the forward GEMM, whose result is not saved
    saves_parts: bool = False  # in place of a weight that is a copy of them
    sharding: Sharding | None = None  # only if the layer is column-parallel
    grouping: Grouping | None = None  # only if it has a weight for each of several experts
    stored: Spec | None = None  # only if its weight is stored in FP8
    adapters: AdapterPlan | None = None


class SavedLayer(NamedTuple):
    """Each field is set only if some gradient needs it."""

    weight_shape: tuple[int, ...]
    input: Matrix | None  # transposed, for the weight's gradient; None if the input's producer rebuilds it
    input_scale: Tensor | None
    weight: Matrix | None  # transposed, for the input's gradient; None if backward casts the weight again
    weight_parts: tuple[Tensor, ...] = ()  # what it is then cast from
    weight_scale: Tensor | None = None
    bias: Tensor | None = None
    stored: tuple[Matrix, ...] = ()  # in place of those parts
    adapters: SavedAdapters | None = None


class Rows(NamedTuple):
    """What a layer multiplies."""

    size: int
    groups: Groups | None = None  # which expert's weight each takes

    def prepare(self, request: Request, tensor: Tensor, slot: Slot) -> Outputs:
        """An operand that no other kernel produces."""
        if self.groups is None:
            return stage.prepare(request, tensor, slot)
        return grouped_stage.prepare(request, self.groups, tensor, slot)


def _cast_weight(plan: LayerPlan, request: Request, parts: tuple[Any, ...], slot: Slot) -> Outputs:
    """`parts` are tensors, or the `Matrix` of each if the weight is stored in FP8."""
    grouping = plan.grouping
    if plan.stored is not None and grouping is None:
        return stored.matrix_operand(plan.stored, request, parts)
    if plan.stored is not None and grouping is not None:
        cast_each = functools.partial(stored.stack_operand, plan.stored, parts, grouping.experts)
        return grouped_stage.weights_from(grouping, request, cast_each)
    if grouping is None or request.spec is None:
        return prepare_parts(request, parts, slot)
    return grouped_stage.cast_weights(grouping, request, parts, slot.scale)


def weight_operand(plan: LayerPlan, request: Request, layer: Layer, slot: Slot) -> Outputs:
    """A delayed scale would span all experts, so each of their weights is measured instead."""
    return _cast_weight(plan, request, layer.stored or layer.sources(), slot if plan.grouping is None else Slot())


def with_operand(plan: LayerPlan, layer: Layer, slot: Slot) -> Layer:
    return layer if layer.operand else layer._replace(operand=weight_operand(plan, plan.gemms.weight, layer, slot))


def _forward_product(
    plan: LayerPlan, rows: Rows, shape: Any, x: Outputs, weight: Outputs, bias: Any, factors: Factors, peaks: bool
) -> WithPeaks:
    if plan.grouping is None or rows.groups is None:
        return stage.forward_product(plan.gemms, x, weight, bias, rows.size, *shape, factors=factors, peaks=peaks)
    sizes = rows.size, *plan.grouping.sizes(shape)
    out = grouped_stage.forward_product(plan.gemms, plan.grouping, rows.groups, x, weight, bias, *sizes, peaks=peaks)
    return adapter.plus_by_group(out, rows.groups, factors)


def _input_product(
    plan: LayerPlan, rows: Rows, shape: Any, gradient: Outputs, weight: Matrix, factors: Factors, peaks: bool
) -> WithPeaks:
    if plan.grouping is None or rows.groups is None:
        return stage.input_gradient(plan.gemms, gradient, weight, rows.size, *shape, factors=factors, peaks=peaks)
    sizes = rows.size, *plan.grouping.sizes(shape)
    dx = grouped_stage.input_gradient(plan.gemms, plan.grouping, rows.groups, gradient, weight, *sizes, peaks=peaks)
    return adapter.plus_by_group(dx, rows.groups, factors)


def _weight_product(plan: LayerPlan, rows: Rows, shape: Any, gradient: Matrix, x: Matrix) -> Tensor:
    if plan.grouping is None or rows.groups is None:
        return stage.weight_gradient(plan.gemms, gradient, x, rows.size, *shape)
    sizes = rows.size, *plan.grouping.sizes(shape)
    return reshaped(grouped_stage.weight_gradient(plan.gemms, plan.grouping, rows.groups, gradient, x, *sizes), shape)


def _as_requested(request: Request, product: WithPeaks) -> tuple[Outputs, Tensor | None]:
    values, peaks = product
    out = Outputs() if request.spec is None else cast(request._replace(dense=False), values, None, None)
    return out._replace(dense=values if request.dense or request.spec is None else None), peaks


def layer_forward(
    plan: LayerPlan, layer: Layer, x: Outputs, rows: Rows, request: Request, peaks: bool = False
) -> tuple[Outputs, Tensor | None, SavedLayer]:
    """`x @ weight.T + bias` as `request` asks for it, and its `peaks` if the GEMM finds them.

    `layer` has its operand.
    """
    gemms, weight = plan.gemms, layer.operand
    assert weight is not None
    saved = SavedLayer(
        tuple(layer.weight.shape),
        gemms.for_backward(x) if gemms.needs.weight is not None and gemms.input_rebuild is None else None,
        x.scale,
        gemms.for_backward(weight) if gemms.needs.input and gemms.weight_rebuild is None else None,
    )
    if plan.runs_again or gemms.weight_rebuild is not None:
        parts = () if layer.stored else layer.parts if plan.saves_parts and layer.parts else layer.sources()
        bias = layer.bias if plan.runs_again else None
        saved = saved._replace(weight_parts=parts, weight_scale=weight.scale, bias=bias, stored=layer.stored)
    factors: Factors = ()
    if plan.adapters is not None:
        factors = adapter.forward_term(
            plan.adapters, rows.groups, layer.adapters, layer.seed, x.dense, saved.weight_shape[0]
        )
        saved = saved._replace(adapters=_saved_adapters(gemms, layer, x.dense, factors[0]))
        factors = tuple(factors)
    product = _forward_product(plan, rows, saved.weight_shape, x, weight, layer.bias, factors, peaks)
    return *_as_requested(request, product), saved


def _saved_adapters(gemms: LinearPlan, layer: Layer, x: Tensor, inner: Tensor) -> SavedAdapters | None:
    needs, is_rebuilt = gemms.needs, gemms.input_rebuild is not None and gemms.input_rebuild.dense
    keeps_input = needs.down is not None and not is_rebuilt
    if keeps_input and needs.down != x.dtype:  # PEFT would save a converted copy, so a caller may overwrite `x`
        x = from_torch(x.shape, x.dtype, functools.partial(torch.clone, memory_format=torch.contiguous_format), x)
    kept = x if keeps_input else None, inner if needs.up else None
    return SavedAdapters(layer.adapters, layer.seed, *kept) if needs.input or needs.down or needs.up else None


def with_paired_weight(plan: LayerPlan, saved: SavedLayer) -> SavedLayer:
    """Trades a saved shard's rows again, as forward did. Backward starts with this."""
    if saved.weight_parts and plan.saves_parts and plan.sharding is not None and plan.sharding.pairs_halves:
        return saved._replace(weight_parts=(pair_halves(saved.weight_parts[0], plan.sharding),))
    return saved


def _cast_weight_again(plan: LayerPlan, saved: SavedLayer, request: Request) -> Outputs:
    return _cast_weight(plan, request, saved.stored or saved.weight_parts, Slot(saved.weight_scale))


def layer_forward_again(plan: LayerPlan, saved: SavedLayer, x: Outputs, rows: Rows) -> Tensor:
    """The forward's result, from the forward's scales."""
    weight = _cast_weight_again(plan, saved, plan.gemms.weight._replace(columnwise=False, scale_may_be_unset=False))
    return _forward_product(plan, rows, saved.weight_shape, x, weight, saved.bias, (), False).values


class InputGradient(NamedTuple):
    """The gradient of a layer's input, for that input's producer to compute in the form that it needs."""

    plan: LayerPlan
    saved: SavedLayer
    gradient: Outputs  # of the layer's result
    rows: Rows
    term: LowRank  # what the adapters add

    def _weight(self) -> Matrix:
        gemms, saved = self.plan.gemms, self.saved
        return saved.weight or gemms.for_backward(_cast_weight_again(self.plan, saved, gemms.weight_rebuild))  # type: ignore[arg-type]

    def computed(self, request: Request, shape: Any = (), peaks: bool = False) -> tuple[Outputs, Tensor | None]:
        """With its `peaks`, if the GEMM finds them and nothing changes it after that. `shape` is the input's."""
        plan, saved, gradient, rows, term = self
        factors = () if term.right is None else tuple(term)
        dx = _input_product(plan, rows, saved.weight_shape, gradient, self._weight(), factors, peaks)
        if plan.adapters is not None and saved.adapters is not None and term.right is None:
            dx = WithPeaks(adapter.plus_dropped(plan.adapters, saved.adapters, dx.values, term.left))
        if plan.sharding is not None:
            dx = WithPeaks(column.reduce_input_gradient(plan.sharding, dx.values, shape))
        return _as_requested(request, dx)

    def through_activation(self, chain: Chain, x: Tensor, scale: Tensor | None, slot: Slot) -> ActivationGradients:
        """Only for a layer that has no adapters, groups or sharding."""
        outputs, inputs = self.saved.weight_shape
        count_product(self.rows.size, inputs, outputs)
        gradient = Matrix(self.gradient.data, self.gradient.scale_inv)
        return gradient_through_activation(chain, gradient, self._weight(), x, scale, slot)


def without_gradients(plan: LayerPlan) -> Layer:
    return Layer() if plan.adapters is None else Layer(adapters=(Pair(),) * len(plan.adapters.places))


def layer_backward(
    plan: LayerPlan,
    saved: SavedLayer,
    gradient: Outputs,
    rows: Rows,
    producer_backward: Callable[[InputGradient | None], tuple[_Upstream, Outputs | None]],
    deliver: Delivery | None,
) -> tuple[_Upstream, Layer]:
    """The gradients of what produced the layer's input, and those of its own parameters.

    `producer_backward` returns its own gradients, and the input as `input_rebuild` asks for it: the producer's backward
    reads its source anyway, so forward need not save that copy.
    """
    needs, adapted, term = plan.gemms.needs, saved.adapters, LowRank(None, None)
    if plan.adapters is not None and adapted is not None and (needs.input or needs.down):
        term = adapter.backward_term(plan.adapters, rows.groups, adapted, gradient.dense, needs.input)
    upstream, rebuilt = producer_backward(InputGradient(plan, saved, gradient, rows, term) if needs.input else None)
    dweight, pairs = None, without_gradients(plan).adapters
    if plan.adapters is not None and adapted is not None and (needs.down or needs.up):
        x = rebuilt.dense if adapted.input is None and rebuilt is not None else adapted.input
        pairs = adapter.gradients(plan.adapters, rows.groups, adapted, x, term.left, gradient.dense)
    if needs.weight is not None:
        left, right = gradient.for_backward(), saved.input or plan.gemms.for_backward(rebuilt)  # type: ignore[arg-type]
        multiply = functools.partial(_weight_product, plan, rows, saved.weight_shape, left, right)
        dweight = multiply() if deliver is None else deliver(multiply, (left.data, right.data))
    return upstream, Layer(dweight, gradient.column_sums, pairs)
