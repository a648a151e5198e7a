"""All that a block's forward and backward need to decide, decided once for each kind of call."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from te_norms.activations.searched import can_be_searched
from te_norms.activations.types import NO_REBUILD, Activation
from te_norms.gemm.grouped_stage import Grouping, in_slabs
from te_norms.gemm.routes import Product
from te_norms.gemm.stage import LinearPlan, Needs, plan_linear, rounding_request, with_adapter
from te_norms.gemm.through_activation import Chain, can_be_one_kernel
from te_norms.modules.block.adapter import AdapterPlan
from te_norms.modules.block.layer import LayerPlan
from te_norms.modules.block.stored import warn_unless_exact
from te_norms.modules.block.tensors import NO_HEADS, NO_ROUTING, Inputs, LayerKind
from te_norms.modules.parallel.sharding import Sharding
from te_norms.norms.types import GradientDtypes, NormOptions
from te_norms.quantization.formats import E4M3
from te_norms.quantization.outputs import Request
from te_norms.quantization.scheme import Scheme
from te_norms.quantization.slots import GemmSlots
from te_norms.quantization.spec import MX_BLOCK, TENSOR, Spec
from te_norms.rope.types import Heads
from te_norms.runtime.device import Capabilities

_HIDDEN_SPEC = Spec(E4M3, MX_BLOCK, "ceil")
_PLAIN = LayerKind()
_ALL_SET = GemmSlots(False, False, False)


class Structure(NamedTuple):
    """A block: an optional norm and a linear layer; then, given an `activation`, that and a second linear layer."""

    norm: NormOptions | None = None
    activation: Activation | None = None
    return_norm_output: bool = False
    save_original_input: bool = False
    recompute_hidden: bool = False  # backward runs the first GEMM again, rather than have its output saved
    save_hidden_in_fp8: bool = False
    sm_margin: int = 0
    sharding: Sharding | None = None  # only if the first layer is column-parallel
    grouping: Grouping | None = None  # only if the layers are those of experts; there is then no norm


class Call(NamedTuple):
    """The options of one call of a block."""

    structure: Structure
    scheme: Scheme | None
    dtype: torch.dtype
    input_spec: Spec | None  # of an input that is already in FP8
    return_input: bool
    fp8_grad: bool
    holds_no_weights: bool  # no copy of a weight may outlive the forward, so backward casts it again
    heads: Heads | None = None  # splits a lone layer's result, for attention
    kinds: tuple[LayerKind, ...] = ()  # one for each layer, unless all are plain


@dataclasses.dataclass(frozen=True, eq=False)  # compared by identity, which makes it a quick key
class Plan:
    call: Call
    layers: tuple[LayerPlan, ...]
    first_result: Request
    input_gradient: Request
    norm_gradients: GradientDtypes
    head_gradients: tuple[torch.dtype | None, ...]
    factor_gradient: bool  # the routing weights need theirs
    saves_source: bool
    saves_hidden: bool
    searches: tuple[bool, bool]  # for the activation's amax, and for its input gradient's, given sizes that suit
    chain: Chain | None  # if one kernel may do the second layer's input gradient and the activation's backward
    gathers: Sharding | None  # the first layer takes the tokens of all these ranks
    gradient_dtypes: tuple[torch.dtype | None, ...]
    for_gradients: Callable[..., "Plan"]  # this plan with fewer of those, whose backward reads what this one saved


def _of_kind(gemms: LinearPlan, kind: LayerKind, rebuild_input: bool, grouping: Grouping | None) -> LinearPlan:
    if kind.stored is not None:
        transposed = grouping is not None and grouping.transposed
        warn_unless_exact(kind.stored, gemms.weight._replace(rowwise=not transposed))
        if gemms.weight_rebuild is not None and gemms.dgrad is None:  # the forward's FP8 is all that there is
            gemms = gemms._replace(weight_rebuild=Request(gemms.dtype, True))
    return with_adapter(gemms, rebuild_input) if kind.places else gemms


def _can_search(call: Call, device: Capabilities, product: Product | None, request: Request) -> bool:
    """Whether the peaks of `product` can spare the measuring pass of the activation kernel that answers `request`."""
    act, scheme = call.structure.activation, call.scheme
    if act is None or scheme is None or product is None or request.spec is None:
        return False
    finds_peaks = device.kernels and device.block_gemm and product.route == "tensor" and call.dtype.itemsize == 2
    is_measured = request.spec.block == TENSOR and not scheme.delayed and (request.rowwise or request.columnwise)
    changes_later = call.structure.grouping is not None and any(kind.places for kind in call.kinds)  # experts' adapters
    return finds_peaks and is_measured and can_be_searched(act) and not changes_later


def _chain(call: Call, device: Capabilities, layers: tuple[LayerPlan, ...]) -> Chain | None:
    act, last = call.structure.activation, layers[-1]
    if act is None or call.scheme is None or last.gemms.dgrad is None:
        return None
    chain = Chain(last.gemms.dgrad, act, layers[0].gemms.gradient, last.gemms.input_rebuild or NO_REBUILD)
    is_plain = last.adapters is None and last.grouping is None
    return (
        chain
        if device.kernels and device.block_gemm and is_plain and can_be_one_kernel(chain, call.scheme.delayed)
        else None
    )


@functools.lru_cache(maxsize=4096)
def plan_block(
    call: Call,
    device: Capabilities,
    gradient_dtypes: tuple[torch.dtype | None, ...],
    maybe_unset: tuple[GemmSlots, ...] | None,
    caches_weights: bool,
) -> Plan:
    """`gradient_dtypes` has the dtype of each gradient that is needed, in the order of `Inputs.flat`."""
    structure, scheme, dtype = call.structure, call.scheme, call.dtype
    if structure.grouping is not None and scheme is not None and scheme.backward_override == "dequantized":
        raise NotImplementedError('experts do not support backward_override="dequantized"; "high_precision" works')
    wanted = Inputs.from_flat(gradient_dtypes, call.kinds)
    unset = maybe_unset or (_ALL_SET,) * len(wanted.layers)
    norm_gradients = GradientDtypes(
        wanted.x, wanted.residual, wanted.norm_weight, wanted.norm_bias, structure.sm_margin
    )
    delayed = scheme is not None and scheme.delayed
    fused_dtype = torch.float32 if delayed else dtype  # Transformer Engine does not round before a delayed cast
    kinds = call.kinds or (_PLAIN,) * len(wanted.layers)
    adapters = [
        AdapterPlan(kind.places, layer.adapters) if kind.places else None
        for kind, layer in zip(kinds, wanted.layers, strict=True)
    ]
    own_needs = [
        (*layer[:2], *(each.needs() if each else ())) for each, layer in zip(adapters, wanted.layers, strict=True)
    ]
    rebuilds = [kind.stored is not None or (call.holds_no_weights and not caches_weights) for kind in kinds]
    sharding = structure.sharding
    gathers = sharding if sharding is not None and sharding.sequence_dim is not None else None
    rebuild_input = bool(structure.norm or gathers or (structure.save_original_input and not call.input_spec))

    first = plan_linear(
        scheme,
        device,
        dtype,
        Needs(any((wanted.x, wanted.residual, wanted.norm_weight, wanted.norm_bias)), *own_needs[0]),
        unset[0],
        input_dtype=torch.float32 if not structure.norm else dtype if structure.return_norm_output else fused_dtype,
        gradient_dtype=dtype if structure.activation or call.heads else torch.float32,
        rebuild_input=rebuild_input,
        rebuild_weight=rebuilds[0],
        input_spec=call.input_spec,
    )
    first = _of_kind(first, kinds[0], rebuild_input, structure.grouping)
    if structure.return_norm_output:
        first = first._replace(input=first.input._replace(dense=True))
    same_scales_again = structure.recompute_hidden and delayed
    if gathers is not None or same_scales_again:  # ranks then need not agree on the scale a second time
        first = first._replace(input=first.input._replace(keep_scale=True))
    if same_scales_again:
        first = first._replace(weight=first.weight._replace(keep_scale=True))

    others, head_gradients = [], (wanted.heads or NO_HEADS).parameters()
    factor_gradient = (wanted.routing or NO_ROUTING).factors is not None
    needs_hidden = bool(call.heads and call.heads.norm and (any(first.needs) or any(head_gradients)))
    if structure.activation is not None:
        needs = Needs(any(first.needs) or factor_gradient, *own_needs[1])
        second = plan_linear(scheme, device, dtype, needs, unset[1], fused_dtype, torch.float32, True, rebuilds[1])
        others = [
            LayerPlan(
                _of_kind(second, kinds[1], True, structure.grouping), stored=kinds[1].stored, adapters=adapters[1]
            )
        ]
        needs_hidden = any((needs.input, needs.weight, needs.down))
    runs_again = needs_hidden and structure.recompute_hidden
    hidden_in_fp8 = needs_hidden and structure.save_hidden_in_fp8 and scheme is not None

    gradient_spec = first.gradient.spec if call.fp8_grad else None
    layers = LayerPlan(first, runs_again, call.holds_no_weights, sharding, None, kinds[0].stored, adapters[0]), *others
    if structure.grouping is not None:
        layers = tuple(each._replace(gemms=in_slabs(each.gemms), grouping=structure.grouping) for each in layers)
    in_forward = _can_search(call, device, first.fprop, layers[-1].gemms.input)
    in_backward = _can_search(call, device, layers[-1].gemms.dgrad, first.gradient) and not (
        runs_again or hidden_in_fp8
    )
    return Plan(
        call,
        layers=layers,
        first_result=Request(dtype, True, _HIDDEN_SPEC, True) if hidden_in_fp8 else Request(dtype, True),
        input_gradient=Request(dtype, True) if gradient_spec is None else rounding_request(gradient_spec, dtype),
        norm_gradients=norm_gradients,
        head_gradients=head_gradients,
        factor_gradient=factor_gradient,
        saves_source=bool(first.input_rebuild or (structure.norm and (first.needs.input or runs_again))),
        saves_hidden=needs_hidden and not runs_again,
        searches=(in_forward, in_forward and in_backward),
        chain=_chain(call, device, layers),
        gathers=gathers,
        gradient_dtypes=gradient_dtypes,
        for_gradients=lambda dtypes: plan_block(call, device, dtypes, maybe_unset, caches_weights),
    )
