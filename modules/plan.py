"""All that a module's forward and backward need to decide, decided once for each kind of call."""

import functools
from typing import NamedTuple

import torch

from te_norms.activations.types import Activation
from te_norms.gemm.stage import LinearPlan, Needs, plan_linear
from te_norms.modules.parallel.sharding import Sharding
from te_norms.norms.types import GradientDtypes, NormOptions
from te_norms.quantization.scheme import Scheme
from te_norms.quantization.spec import Spec
from te_norms.runtime.device import Capabilities
from te_norms.runtime.options import decode, encodable

OptionalDtypes = tuple[torch.dtype | None, ...]


@encodable
class Layout(NamedTuple):
    """A block: an optional norm and a linear layer; then, given an `activation`, that and a second linear layer."""

    norm: NormOptions | None = None
    activation: Activation | None = None
    return_norm_output: bool = False
    save_original_input: bool = False
    recompute_hidden: bool = False  # backward runs the first GEMM again, rather than have its output saved
    save_hidden_in_fp8: bool = False
    recast_weights: bool = False  # backward transposes the weights itself, so that no copy of them is held
    sm_margin: int = 0
    sharding: Sharding | None = None  # only if the first GEMM is column-parallel


class Plan(NamedTuple):
    layout: Layout
    first: LinearPlan
    second: LinearPlan | None
    norm_gradients: GradientDtypes
    first_has_gradients: bool
    input_gradient_spec: Spec | None  # the first GEMM's input gradient is rounded through this
    gathers: Sharding | None  # the first GEMM takes the tokens of all these ranks


def _unset_of(unset: tuple[bool, ...], gemm: int) -> tuple[bool, bool, bool]:
    if not unset:
        return False, False, False
    return unset[2 * gemm], unset[2 * gemm + 1], unset[len(unset) // 3 * 2 + gemm]


@functools.lru_cache(maxsize=4096)
def plan_block(
    layout_text: str,
    scheme_text: str | None,
    input_spec_text: str | None,
    dtype: torch.dtype,
    device: Capabilities,
    gradients: OptionalDtypes,
    unset: tuple[bool, ...],
    fp8_grad: bool,
    caches_weights: bool,
) -> Plan:
    """`gradients` has the dtype of each that is needed, in the order of `run.Tensors`."""
    layout: Layout = decode(layout_text)
    scheme: Scheme | None = decode(scheme_text) if scheme_text else None
    # Delayed scaling casts a fused forward result straight from fp32, as Transformer Engine does.
    fused_dtype = torch.float32 if scheme is not None and scheme.delayed else dtype
    replay_weight = layout.recast_weights and not caches_weights
    gathers = layout.sharding if layout.sharding is not None and layout.sharding.sequence_dim is not None else None
    saves_source = (
        layout.norm is not None or gathers is not None or (layout.save_original_input and not input_spec_text)
    )

    first_needs = Needs(any(gradients[:4]), gradients[4], gradients[5])
    first = plan_linear(
        scheme,
        device,
        dtype,
        first_needs,
        _unset_of(unset, 0),
        input_dtype=torch.float32 if layout.norm is None else dtype if layout.return_norm_output else fused_dtype,
        gradient_dtype=dtype if layout.activation else torch.float32,
        replay_input=saves_source,
        replay_weight=replay_weight,
        input_spec=decode(input_spec_text) if input_spec_text else None,
    )
    if layout.return_norm_output:
        first = first._replace(input=first.input._replace(dense=True))
    if gathers is not None:  # so that backward need not agree on the scale again
        first = first._replace(input=first.input._replace(keep_scale=True))
    second = None
    if layout.activation is not None:
        needs = Needs(any(first_needs), gradients[6], gradients[7])
        second = plan_linear(
            scheme, device, dtype, needs, _unset_of(unset, 1), fused_dtype, torch.float32, True, replay_weight
        )
    if layout.recompute_hidden and scheme is not None and scheme.delayed:  # so that it sees the forward's scales
        first = first._replace(
            input=first.input._replace(keep_scale=True), weight=first.weight._replace(keep_scale=True)
        )

    rounding = first.gradient.spec if fp8_grad else None
    norm_gradients = GradientDtypes._make((*gradients[:4], layout.sm_margin))
    return Plan(layout, first, second, norm_gradients, any(first_needs), rounding, gathers)
