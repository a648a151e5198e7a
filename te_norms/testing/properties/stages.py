"""The padded, swizzled and transposed operands that modules ask of each stage, against the oracle."""

import torch
from hypothesis import strategies as st
from torch import Tensor

import te_norms as te
from te_norms.activations.dispatch import activation_backward, activation_forward
from te_norms.activations.types import ACTIVATIONS
from te_norms.gemm.stage import LinearPlan, Needs, plan_linear
from te_norms.norms.dispatch import norm_forward, norm_rebuild
from te_norms.norms.types import NormOptions
from te_norms.quantization.cast import cast, cast_joined
from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.recipes import Recipe
from te_norms.quantization.slots import GemmSlots
from te_norms.runtime.device import target_capabilities
from te_norms.testing.properties.casting import ALIGNED, RAGGED, Delayed, assert_outputs
from te_norms.testing.properties.norms import NormCall, Stream, stated_rounding
from te_norms.testing.runner import Geometry, Trial, cases_of

BF16 = torch.bfloat16
# A recipe, and the GPU whose GEMMs decide the layouts. Any device can write them all.
SETUPS: dict[str, tuple[Recipe, str]] = {
    "delayed": (te.recipe.DelayedScaling(), "sm_90"),
    "delayed, first step": (te.recipe.DelayedScaling(), "sm_90"),
    "current": (te.recipe.Float8CurrentScaling(), "sm_90"),
    "current, FNUZ": (te.recipe.Float8CurrentScaling(), "gfx942"),
    "rowwise": (te.recipe.Float8RowwiseScaling(), "sm_90"),
    "blockwise": (te.recipe.Float8BlockScaling(), "sm_90"),
    "mxfp8, folded": (te.recipe.MXFP8BlockScaling(), "sm_90"),
    "mxfp8, exact": (te.recipe.MXFP8BlockScaling(route="exact"), "sm_90"),
    "mxfp8, swizzled": (te.recipe.MXFP8BlockScaling(), "sm_100"),
}


def linear_plan(setup: str) -> LinearPlan:
    """What a layer that trains asks of the stages on both sides of it."""
    recipe, target = SETUPS[setup]
    scheme, unset = recipe._scheme, "first step" in setup
    fused = torch.float32 if scheme.delayed else BF16
    device, needs = target_capabilities(target), Needs(True, BF16, BF16)
    return plan_linear(scheme, device, BF16, needs, GemmSlots(unset, unset, unset), fused, fused, True, False)


def slot_for(trial: Trial, setup: str) -> Delayed:
    return Delayed.drawn(trial, "first step" in setup) if setup.startswith("delayed") else Delayed()


def _assert_rebuilt(rebuilt: Outputs, forward: Outputs, values: Tensor, plan: LinearPlan) -> None:
    assert plan.input_rebuild is not None
    assert_outputs(rebuilt, values, plan.input_rebuild, Delayed(forward.scale), "the rebuild's ")
    if forward.scale is not None:
        assert torch.equal(rebuilt.scale_inv, forward.scale_inv), "the rebuild has another scale than the forward"


def cast_stage_equals_oracle(trial: Trial, setup: str, geometry: Geometry) -> None:
    plan, shape = linear_plan(setup), trial.shape(geometry)
    # Of the weight's requests, only that for square blocks is not a gradient's without its column sums.
    for name, request in [("gradient", plan.gradient)] + [("weight", plan.weight)] * (setup == "blockwise"):
        x, slot = trial.tensor(name, shape, BF16, 2.0**100), slot_for(trial, setup)
        assert_outputs(cast(request, x, slot.scale, slot.amax), x, request, slot, f"the {name}'s ")


def joined_cast_equals_oracle(trial: Trial, setup: str, parts: int, geometry: Geometry) -> None:
    request, slot, width = linear_plan(setup).weight, slot_for(trial, setup), trial.shape(geometry)[-1]
    heights = trial.draw("heights", st.lists(st.sampled_from((3, 21, 50)), min_size=parts, max_size=parts))
    first, second, *third = (trial.tensor(f"part {i}", (rows, width), BF16) for i, rows in enumerate(heights))
    out = cast_joined(request, first, second, third[0] if third else None, slot.scale, slot.amax)
    assert_outputs(out, torch.cat((first, second, *third)), request, slot)


def norm_stage_equals_oracle(trial: Trial, setup: str, centered: bool, adds: bool, geometry: Geometry) -> None:
    plan, slot = linear_plan(setup), slot_for(trial, setup)
    assert plan.input_rebuild is not None
    call = NormCall(trial, centered, "weight bias", Stream(added=adds), BF16, BF16, geometry)
    options = NormOptions(centered, call.eps)
    out, summed, mean, rstd = norm_forward(
        options,
        plan.input,
        BF16 if adds else None,
        call.x,
        call.residual,
        call.weight,
        call.bias,
        slot.scale,
        slot.amax,
    )
    saved = (call.x if summed is None else summed, mean, rstd, call.weight, call.bias)
    values = norm_rebuild(options, Request(plan.input.dtype, dense=True), *saved, None).dense
    leading = call.x.shape[:-1]
    exact = stated_rounding(call, None if mean is None else mean.view(leading), rstd.view(leading), "fp32")
    exact.check(values, plan.input.dtype, "the rebuilt values")
    assert_outputs(out, values, plan.input, slot)
    _assert_rebuilt(norm_rebuild(options, plan.input_rebuild, *saved, out.scale), out, values, plan)


def activation_stage_equals_oracle(trial: Trial, setup: str, name: str, geometry: Geometry) -> None:
    plan, act, shape = linear_plan(setup), ACTIVATIONS[name], trial.shape(geometry)
    assert plan.input_rebuild is not None
    x = trial.tensor("x", (*shape[:-1], shape[-1] * (1 + act.gated)), BF16, 2.0**10)
    dy, dense = trial.tensor("dy", shape, BF16, 2.0**10), Request(plan.input.dtype, dense=True)
    plain = activation_backward(act, dense, dense, dy, x, None, None, None, None, None)

    slot = slot_for(trial, setup)
    out = activation_forward(act, plan.input, x, None, None, slot.scale, slot.amax)
    assert_outputs(out, plain.rebuilt.dense, plan.input, slot)
    slot = slot_for(trial, setup)
    grads = activation_backward(
        act, plan.gradient, plan.input_rebuild, dy, x, None, None, out.scale, slot.scale, slot.amax
    )
    assert_outputs(grads.input, plain.input.dense, plan.gradient, slot, "the gradient's ")
    _assert_rebuilt(grads.rebuilt, out, plain.rebuilt.dense, plan)


_EACH = len(SETUPS)
CASES = [
    *cases_of(cast_stage_equals_oracle, _EACH, 2 * _EACH, setup=tuple(SETUPS), geometry=(RAGGED, RAGGED, ALIGNED)),
    *cases_of(joined_cast_equals_oracle, 3, _EACH, setup=tuple(SETUPS), parts=(2, 3), geometry=(RAGGED, ALIGNED)),
    *cases_of(
        norm_stage_equals_oracle,
        _EACH,
        2 * _EACH,
        setup=tuple(SETUPS),
        centered=(False, True),
        adds=(False, True),
        geometry=(Geometry("ragged", 200), Geometry("ragged", 72), Geometry("aligned", 256, most_rows=144)),
    ),
    *cases_of(
        activation_stage_equals_oracle,
        _EACH,
        2 * _EACH,
        setup=tuple(SETUPS),
        name=("swiglu", "swiglu", "gelu"),
        # The halves of a gated gradient meet inside a block or on its edge.
        geometry=(RAGGED, Geometry("ragged", 128)),
    ),
]
