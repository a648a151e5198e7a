"""Experts are recognised by what they compute, whatever their class is called and its flags claim."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import te_norms as te
from tests.conversion.mixtures import EXPERTS, HIDDEN, WIDTH, interface, results, routed, worst_error

NO_FORM = "what it computes between its weights has no fused form"
OTHER_FORWARD = "its forward is not the one that its layout flags describe"


def swiglu(self, hidden):
    gate, up = hidden.chunk(2, -1)
    return F.silu(gate) * up


def clamped(self, hidden):
    gate, up = hidden.chunk(2, -1)
    return F.silu(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)


def clamped_after(self, hidden):
    gate, up = hidden.chunk(2, -1)
    return F.silu(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)


def interleaved(self, hidden):
    return self.act_fn(hidden[..., ::2]) * hidden[..., 1::2]


def experts_with(gate=swiglu, own_gate=None, factors=lambda weights: weights, act_fn=None, **flags):
    """`own_gate` is what its own forward uses, where the interface's functions use `gate`."""

    class Custom(nn.Module):
        _apply_gate = gate

        def __init__(self, config):
            super().__init__()
            self.num_experts, self.limit, self.act_fn = EXPERTS, 2.5, act_fn
            gated, order = flags.get("has_gate", True), -1 if flags.get("is_transposed") else 1
            self.names = "gate_up_proj" if gated else "up_proj", "down_proj"
            for name, shape in zip(self.names, ((HIDDEN * (1 + gated), WIDTH), (WIDTH, HIDDEN)), strict=True):
                setattr(self, name, nn.Parameter(torch.randn(EXPERTS, *shape[::order]) / 4))

        def forward(self, x, index, weights):
            first, second = (getattr(self, name)[index] for name in self.names)
            first, second = (first, second) if self.is_transposed else (first.mT, second.mT)
            hidden = x[:, None, None] @ first
            hidden = (own_gate or gate)(self, hidden) if self.has_gate else self.act_fn(hidden)
            return ((hidden @ second)[:, :, 0] * factors(weights)[..., None]).sum(1)

    config = types.SimpleNamespace(_experts_implementation="eager")
    return interface().use_experts_implementation(Custom, **flags)(config)


def reason_for(experts):
    """`None` if they are converted."""
    entry = te.convert(nn.ModuleList([experts, nn.Linear(4, 4)]), None)["0"]
    return entry.reason if entry.action == "left alone" else None


@pytest.mark.parametrize(
    "options",
    [
        {"gate": clamped, "is_transposed": True},
        {"gate": interleaved, "act_fn": nn.GELU("tanh"), "is_concatenated": False},
        {"act_fn": F.gelu, "has_gate": False},
    ],
)
def test_other_layouts_and_activations(options):
    stock, arguments = experts_with(**options), routed()
    assert reason_for(converted := copy.deepcopy(stock)) is None
    assert worst_error(results(converted, *arguments), results(stock, *arguments)) < 1e-4


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"gate": clamped_after}, NO_FORM),
        ({"gate": lambda self, hidden: swiglu(self, hidden).clamp(max=65504)}, NO_FORM),
        ({"gate": lambda self, hidden: swiglu(self, 1e4 * torch.tanh(hidden / 1e4))}, NO_FORM),
        ({"gate": lambda self, hidden: swiglu(self, (hidden + hidden.detach()) / 2)}, NO_FORM),
        ({"gate": lambda self, hidden: swiglu(self, hidden.flip(-1))}, NO_FORM),
        ({"gate": swiglu, "own_gate": clamped}, NO_FORM),
        ({"gate": clamped, "own_gate": swiglu}, NO_FORM),
        ({"gate": interleaved, "act_fn": nn.SiLU()}, OTHER_FORWARD),
        ({"is_concatenated": False}, OTHER_FORWARD),
        ({"factors": lambda weights: weights / weights.sum(-1, keepdim=True)}, OTHER_FORWARD),
        ({"factors": lambda weights: (weights + weights.detach()) / 2}, OTHER_FORWARD),
        ({"act_fn": nn.PReLU(), "has_gate": False}, "its parameters are not the experts' weights and biases alone"),
        ({"gate": lambda self, hidden: F.dropout(swiglu(self, hidden), 1e-9, self.training)}, "can follow"),
    ],
)
def test_whatever_differs_is_left_alone(options, reason):
    assert reason in reason_for(experts_with(**options))


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("has_post_expert_norm", True, "it has a norm after each expert"),
        ("num_experts", EXPERTS + 1, "its gate_up_proj is no stack of 5 matrices"),
        ("_apply_gate", torch.relu, "its _apply_gate has been replaced"),
        ("forward", F.relu, "torch owns its forward"),
        ("down_proj", nn.Parameter(torch.ones(4, 2, 2, dtype=torch.uint8), False), "its parameters are torch.uint8"),
    ],
)
def test_a_module_that_is_set_up_otherwise_is_left_alone(name, value, reason):
    setattr(experts := experts_with(), name, value)
    assert reason_for(experts) == reason
