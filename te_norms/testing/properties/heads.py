"""The heads stage against float64, and its gradient's cast against the oracle."""

from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

from te_norms.quantization.outputs import Request
from te_norms.quantization.slots import Slot
from te_norms.rope.dispatch import heads_backward
from te_norms.rope.functional import split_heads
from te_norms.rope.types import Heads, HeadTensors
from te_norms.runtime.checks import FLOAT_DTYPES
from te_norms.testing.compare import assert_identical
from te_norms.testing.float64 import FP32_SLACK, PARAMETER_LIMIT, Bounded, NormReference, as_double
from te_norms.testing.properties.casting import assert_outputs
from te_norms.testing.properties.stages import BF16, SETUPS, linear_plan, slot_for
from te_norms.testing.runner import Geometry, Trial, cases_of

_LIMIT = 2.0**8
_COUNTS = ((2, 1, 1, 1), (4, 2, 2, 2), (2, 0, 0, 1), (0, 2, 2, 2))  # queries, keys, values, groups
_NORMS = (None, "RMSNorm", "LayerNorm", "L2Normalization")


def _arguments(trial: Trial, heads: Heads, dtype: torch.dtype, shifted: bool = False) -> tuple[Tensor, HeadTensors]:
    trial.shape(Geometry(1, 1, shifted))
    length, batch = trial.draw("tokens", st.tuples(st.integers(1, 13), st.integers(1, 3)))
    tokens = (length, batch) if heads.sequence_first else (batch, length)
    x = trial.tensor("x", (*tokens, heads.total * heads.width), dtype, _LIMIT)
    names = {"RMSNorm": ("weight",), "LayerNorm": ("weight", "bias")}.get(heads.norm or "", ())
    tensors = {
        f"{side}_{name}": trial.tensor(f"{side}_{name}", (heads.width,), dtype, PARAMETER_LIMIT)
        for side in ("query", "key")
        for name in names
    }
    if heads.rotary:  # any values, so that no symmetry of real tables can hide a fault
        positions = trial.draw("positions", st.sampled_from((length, length * batch)))
        tensors |= {name: trial.tensor(name, (positions, heads.rotary), torch.float32, 1.0) for name in ("cos", "sin")}
    return x, HeadTensors(**tensors)


def _rotation(heads: Heads, tensors: HeadTensors, rows: int, count: int) -> Tensor:
    """A matrix for each head of each token."""
    matrices = torch.eye(heads.width, dtype=torch.float64).repeat(rows, 1, 1)
    if heads.rotary:
        lane, row, positions = torch.arange(heads.rotary), torch.arange(rows), len(tensors.cos)
        partner = lane ^ 1 if heads.interleaved else (lane + heads.rotary // 2) % heads.rotary
        position = row // (rows // positions) if heads.sequence_first else row % positions
        matrices[:, lane, lane] = as_double(tensors.cos)[position]
        matrices[:, lane, partner] = as_double(tensors.sin)[position] * torch.where(partner > lane, -1, 1)
    return matrices.repeat_interleave(count, 0)


def _turned(matrices: Tensor, values: Bounded) -> Bounded:
    exact, slack = values.exact.detach(), values.slack.detach()
    sizes = slack + FP32_SLACK * exact.abs()
    return Bounded(torch.einsum("rij,rj->ri", matrices, exact), torch.einsum("rij,rj->ri", matrices.abs(), sizes))


def _exactly(values: Tensor) -> Bounded:
    return Bounded(values, torch.zeros_like(values))


def _side_reference(heads: Heads, x: Tensor, dy: Tensor, turn: Tensor, affine: tuple[Any, ...]) -> list[Bounded]:
    """For a head in each row: the result, and the gradients of `x`, the weight and the bias."""
    if heads.norm is None:
        return [_turned(turn, _exactly(x)), _turned(turn.mT, _exactly(dy))]
    gain, eps = None if affine[0] is None else as_double(affine[0]) + heads.weight_offset, heads.eps
    if heads.norm == "L2Normalization":
        gain, eps = x.new_full((heads.width,), heads.width**-0.5), eps / heads.width
    source = _exactly(x) if heads.norm_first else _turned(turn, _exactly(x))
    gradient = _turned(turn.mT, _exactly(dy)) if heads.norm_first else _exactly(dy)

    def results(source: Tensor, gradient: Tensor) -> list[Bounded]:
        norm = NormReference(source, gain, affine[1], eps, heads.norm == "LayerNorm")
        return [norm.y, *norm.gradients(gradient)]

    # A rotation's terms can cancel, and the norm magnifies what they leave. Some such errors show by how much.
    y, dx, *others = exact = results(source.exact, gradient.exact)
    for seed in range(4 * bool(heads.rotary)):
        signs = torch.randn((2, *x.shape), generator=torch.Generator().manual_seed(seed), dtype=x.dtype)
        moved = results(source.exact + source.slack * signs[0], gradient.exact + gradient.slack * signs[1])
        y, dx, *others = exact = [
            Bounded(old.exact, old.slack + (new.exact - old.exact).abs()) for old, new in zip(exact, moved, strict=True)
        ]
    return [_turned(turn, y), dx, *others] if heads.norm_first else [y, _turned(turn.mT, dx), *others]


def _columns(heads: Heads, kind: int) -> Tensor:
    """Those of the projection that hold this kind of head."""
    in_group = [count // heads.groups * heads.width for count in heads[:3]]
    starts = torch.arange(heads.groups) * sum(in_group) + sum(in_group[:kind])
    return (starts[:, None] + torch.arange(in_group[kind])).flatten()


def heads_match_float64(
    trial: Trial,
    counts: tuple[int, int, int, int],
    widths: tuple[int, int],
    interleaved: bool,
    sequence_first: bool,
    norm: str | None,
    norm_first: bool,
    dtype: torch.dtype,
    shifted: bool,
) -> None:
    heads = Heads(*counts[:3], widths[0], counts[3], widths[1], interleaved, sequence_first, norm, 1e-2)
    heads = heads._replace(weight_offset=float(norm_first != interleaved), norm_first=norm_first)
    x, tensors = _arguments(trial, heads, dtype, shifted)
    leaves = [tensor.requires_grad_() for tensor in (x, *tensors.parameters()) if tensor is not None]
    outs = {kind: out for kind, out in enumerate(split_heads(heads, x, tensors)) if out is not None}
    dys = {kind: trial.tensor(f"dy {kind}", out.shape, dtype, 1.0) for kind, out in outs.items()}
    torch.autograd.backward(list(outs.values()), list(dys.values()), inputs=leaves)

    assert x.grad is not None and list(outs) == [kind for kind in range(3) if counts[kind]]
    for kind, out in outs.items():
        assert out.shape == (*x.shape[:-1], counts[kind], heads.width) and out.is_contiguous()
        source, dx = (tensor.detach().cpu()[..., _columns(heads, kind)] for tensor in (x, x.grad))
        if kind == 2:
            assert_identical(out.flatten(-2), source, name="the values")
            assert_identical(dx, dys[kind].flatten(-2), name="the values' gradient")
            continue
        rows = [as_double(tensor).reshape(-1, heads.width) for tensor in (source, dys[kind])]
        turn, affine = _rotation(heads, tensors, x.shape[0] * x.shape[1], counts[kind]), tensors[2 * kind :][:2]
        actual = [out, dx, *[parameter.grad for parameter in affine if parameter is not None]]
        expected = _side_reference(heads, rows[0], rows[1], turn, affine)
        for name, ours, right in zip(("y", "dx", "dweight", "dbias"), actual, expected, strict=False):
            right.check(ours, dtype, f"{name} of the {('queries', 'keys')[kind]}")


def heads_stage_equals_oracle(trial: Trial, setup: str, width: int, norm: str | None) -> None:
    heads = Heads(2, 1, 1, width, 1, width // 4 * 2, norm=norm, eps=1e-2, norm_first=True)
    x, tensors = _arguments(trial, heads, BF16)
    dq, dk, dv = (trial.tensor("dy", (*x.shape[:-1], count, width), BF16, _LIMIT) for count in heads[:3])
    operands = dq, dk, dv, x if norm else None, tensors.query_weight, tensors.key_weight, tensors.cos, tensors.sin
    request, slot, no_sums = linear_plan(setup).gradient._replace(dtype=BF16), slot_for(trial, setup), (None,) * 4
    # A norm's sums depend on the tile's shape, so there the values come from the same launch.
    request = request._replace(dense=norm is not None)
    joined = heads_backward(heads, request, no_sums, *operands, *slot[:2]).joined
    plain = joined if norm else heads_backward(heads, Request(BF16, True), no_sums, *operands, *Slot()).joined
    assert_outputs(joined, plain.dense, request, slot, "the gradient's ")


CASES = [
    *cases_of(
        heads_match_float64,
        4,
        48,
        counts=_COUNTS,
        widths=((64, 64), (32, 16), (24, 24), (7, 2), (16, 0), (80, 32), (128, 128)),  # of a head, and its rotation
        interleaved=(False, False, True),
        sequence_first=(False, True),
        norm=_NORMS,
        norm_first=(False, True),
        dtype=FLOAT_DTYPES,
        shifted=(False, False, True),
    ),
    *cases_of(
        heads_stage_equals_oracle,
        4,
        4 * len(SETUPS),
        setup=tuple(SETUPS),
        width=(128, 64, 80, 20),
        norm=(None, None, "RMSNorm"),
    ),
]
