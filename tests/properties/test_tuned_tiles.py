"""Every launch shape that ships. Triton 3.8 miscompiled a transposed store in some launch shapes only."""

from unittest import mock

import pytest
import torch

import te_norms as te
from te_norms.activations.dispatch import activation_backward, activation_forward
from te_norms.activations.types import ACTIVATIONS
from te_norms.losses.dispatch import write_logit_gradient
from te_norms.losses.types import Loss
from te_norms.norms.dispatch import norm_rebuild
from te_norms.norms.types import NormOptions
from te_norms.quantization import spec as specs
from te_norms.quantization.cast import cast
from te_norms.quantization.formats import E4M3
from te_norms.quantization.outputs import Request, allocate
from te_norms.rope.dispatch import heads_backward
from te_norms.rope.types import Heads
from te_norms.runtime.tuned import ROW_TILES, TILES
from te_norms.runtime.tuning import MAX_HELD_WIDTHS, MAX_RESIDENT_WIDTH, forcing
from te_norms.testing.memory import GuardedMemory
from te_norms.testing.properties import groups
from te_norms.testing.properties.casting import Delayed, assert_outputs
from te_norms.testing.runner import run_trials
from tests.conftest import PROFILE, SEED
from tests.properties.helpers import BF16, check_norm_against_float64, randn

DENSE = Request(BF16, dense=True)
TUNED_WIDTHS = sorted({width for kinds in ROW_TILES.values() for table in kinds.values() for width in table})
_SCALINGS = {
    "": (specs.TENSOR, "exact"),
    "_lines": (specs.ROW, "exact"),
    "_32": (specs.MX_BLOCK, "ceil"),
    "_128": (specs.BLOCK_1D, "pow2"),
}
TRANSPOSING = {
    direction + suffix: Request(BF16, False, specs.Spec(E4M3, *scaling), direction == "both", True, 128)
    for direction in ("columns", "both")
    for suffix, scaling in _SCALINGS.items()
} | {"squares": Request(BF16, False, specs.Spec(E4M3, specs.BLOCK_2D, "pow2"), True, True, 128)}


def _norm_rebuild(request, x, slot):
    rstd = torch.linspace(0.5, 2, len(x), device=x.device)
    return [norm_rebuild(NormOptions(False, 1e-5), request, x, None, rstd, x[0], None, slot.scale)]


def _forward(name):
    return lambda request, x, slot: [activation_forward(ACTIVATIONS[name], request, x, None, None, slot.scale, None)]


def _backward(name):
    def run(request, x, slot):
        act, rebuild = ACTIVATIONS[name], request._replace(rowwise=False)
        dy = x[:, : x.shape[1] // (1 + act.gated)].flip(0)
        return activation_backward(act, request, rebuild, dy, x, None, None, slot.scale, slot.scale, None)

    return run


def _logit_gradient(request, x, slot):
    labels = torch.arange(len(x), dtype=torch.int32, device=x.device)
    weights, out = torch.linspace(0.5, 2, len(x), device=x.device), allocate(request, x.shape, x.device)
    vectors = labels, weights, weights * 2, weights.flip(0), -weights
    write_logit_gradient(Loss(), request, x, vectors, out, scale=slot.scale)
    return [out]


def _heads_backward(norm):
    def run(request, x, slot):
        """With so few bits in each value, a norm's sums are the same in any order."""
        x = x[:, : x.shape[1] // 128 * 128]
        heads = Heads(x.shape[1] // 128, 0, 0, 128, rotary=128, norm=norm, norm_first=True)
        dy, table = (x * 8).round().unflatten(1, (-1, 128)), x[:, :128].flip(0).round()
        tensors = dy, None, None, x.flip(1).sign() if norm else None, None, None, table, table.flip(1)
        return [heads_backward(heads, request, (None,) * 4, *tensors, slot.scale, None).joined]

    return run


# Each gives its result, and in backward also the forward's result, transposed.
FAMILIES = {
    "cast": lambda request, x, slot: [cast(request, x, slot.scale, None)],
    "norm_rebuild": _norm_rebuild,
    "activation": _forward("gelu"),
    "gated": _forward("swiglu"),
    "activation_backward": _backward("gelu"),
    "gated_backward": _backward("swiglu"),
    "logit_gradient": _logit_gradient,
    "heads_backward": _heads_backward(None),
    "normed_heads_backward": _heads_backward("RMSNorm"),
}


def test_every_entry_that_transposes_is_covered():
    """Those for groups by `test_transposed_bytes_of_groups`."""
    families = {family for family, table in TILES.items() if set(table) != {"plain"}}
    assert {family.removeprefix("phased_").removeprefix("grouped_") for family in families} <= set(FAMILIES)
    kinds = {kind for table in TILES.values() for kind in table}
    assert {kind for kind in kinds if not kind.startswith(("plain", "measure", "rows"))} <= set(TRANSPOSING)


@pytest.mark.parametrize("kind", TRANSPOSING)
@pytest.mark.parametrize("family", FAMILIES)
def test_transposed_bytes(kernel_device, family, kind):
    request = TRANSPOSING[kind]
    x = randn(*((528, 1280) if kernel_device.type == "cuda" else (40, 160)), device=kernel_device)
    slot = Delayed(torch.full((1,), 30.0, device=kernel_device) if request.spec.block == specs.TENSOR else None)
    with GuardedMemory():
        results = FAMILIES[family](request, x, slot), FAMILIES[family](DENSE, x, Delayed())
    for out, plain, asked in zip(*results, (request, request._replace(rowwise=False)), strict=False):
        assert_outputs(out, plain.dense, asked, slot)


@pytest.mark.parametrize("family", ["activation", "gated"])
@pytest.mark.parametrize(("width", "launches"), [(72, 1), (2880, 1), (14336, 1), (MAX_RESIDENT_WIDTH + 16, 2)])
def test_rows_that_a_program_holds_need_no_measuring_pass(kernel_device, family, width, launches):
    from te_norms.runtime.launch import Launch

    request = Request(BF16, False, specs.Spec(E4M3, specs.ROW), True, False, 16)
    x = randn(19, width * (1 + (family == "gated")), device=kernel_device)
    x[3, -1], x[5, 0] = 900.0, float("inf")
    with GuardedMemory(), mock.patch.object(Launch, "__call__", autospec=True, side_effect=Launch.__call__) as launch:
        (out,) = FAMILIES[family](request, x, Delayed())
    assert launch.call_count == launches
    assert_outputs(out, FAMILIES[family](DENSE, x, Delayed())[0].dense, request, Delayed())


@pytest.mark.gpu
@pytest.mark.parametrize("setup", ["delayed", "current", "rowwise", "blockwise"])
def test_transposed_bytes_of_groups(kernel_device, setup):
    def check(trial):
        groups.grouped_cast_equals_oracle(trial, setup, routed=True, width=1280)
        groups.weight_casts_equal_oracle(trial, setup, "stacked", (528, 1280))
        groups.grouped_activation_equals_oracle(trial, setup, "swiglu", routed=True, width=640)

    assert run_trials(check, kernel_device, 3, SEED)


def test_groups_that_are_measured_in_a_launch_of_their_own(kernel_device):
    """As off Hopper. Each program of that launch then takes several strips."""

    def check(trial):
        groups.grouped_activation_equals_oracle(trial, "rowwise", "swiglu", routed=True, width=128)

    with mock.patch("te_norms.quantization.tiles._ORDERED_TARGETS", ()), forcing({}):
        assert run_trials(check, kernel_device, 2, SEED)


@pytest.mark.gpu
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("width", TUNED_WIDTHS if PROFILE.every_case else TUNED_WIDTHS[1::5])
def test_each_tuned_width(kernel_device, width, centered):
    """With more rows than the backward kernel has programs, and than the forward kernel prefetches ahead."""
    check_norm_against_float64(randn(2**22 // width // 16 * 16 + 304, width, device=kernel_device), centered)


@pytest.mark.parametrize(("centered", "offset"), [(False, 1.0), (True, 0.0)])
def test_rows_that_backward_reads_twice(kernel_device, centered, offset):
    """Ragged, misaligned and with gaps between them, and more of them than there are programs."""
    width = MAX_HELD_WIDTHS["layer_norm_backward" if centered else "norm_backward"] + 3
    x = randn(300 if kernel_device.type == "cuda" else 6, width + 2, device=kernel_device)[:, 1:-1]
    check_norm_against_float64(x, centered, offset=offset)


@pytest.mark.parametrize("trained", [(0, 1, 2, 3), (1,), (2, 3)], ids=["all", "residual", "parameters"])
def test_reread_rows_with_a_residual_stream(kernel_device, trained):
    width = MAX_HELD_WIDTHS["layer_norm_backward"] + 16
    x, residual, dy, dh = randn(4, 5, width, device=kernel_device, dtype=torch.float32)
    tensors = [x, residual, *randn(2, width, device=kernel_device, dtype=torch.float32)]
    leaves = [tensors[index].requires_grad_() for index in trained]

    def gradients(y, h):
        return torch.autograd.grad((y * dy).sum() + (h * dh).sum(), leaves)

    ours = gradients(*te.layer_norm(x, *tensors[2:], residual=residual))
    torchs = gradients(torch.nn.functional.layer_norm(x + residual, (width,), *tensors[2:]), x + residual)
    torch.testing.assert_close(ours, torchs, rtol=1e-5, atol=1e-5)
