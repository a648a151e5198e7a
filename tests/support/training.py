"""A small model with every GEMM module, and the means to train twins of it and compare them."""

import contextlib
import copy

import torch
from torch import nn

import te_norms as te

RECIPES = ("delayed", "current", "rowwise", "blockwise", "mxfp8")
WIDTH = 128
GAINS = (1.0, 3.0, 0.5, 2.0, 1.5, 0.25)  # the amaxes change, so that a missed or extra update shows


class Block(nn.Module):
    def __init__(self, device, dtype=torch.float32):
        super().__init__()
        where = {"device": device, "params_dtype": dtype}
        self.first = te.LayerNormLinear(WIDTH, WIDTH, normalization="RMSNorm", **where)
        self.second = te.Linear(WIDTH, WIDTH, **where)
        self.mlp = te.LayerNormMLP(WIDTH, WIDTH, normalization="RMSNorm", activation="swiglu", **where)

    def forward(self, x, is_first_microbatch=None):
        y, h = self.first(x, is_first_microbatch, return_residual=True)
        y, h = self.mlp(self.second(y, is_first_microbatch), is_first_microbatch, residual=h)
        return y + h


def linear(device, **options):
    return te.Linear(WIDTH, WIDTH, device=device, **options)


def twins(model, bound=None):
    if bound is not None:
        te.set_recipe(model, bound)
    return model, copy.deepcopy(model)


def under(recipe):
    return contextlib.nullcontext() if recipe is None else te.autocast(recipe=recipe)


def batch(step, like, tokens=32):
    """An input and an output gradient, in the dtype and on the device of the model `like`."""
    generator = torch.Generator().manual_seed(step)
    pair = torch.randn(2, tokens, WIDTH, generator=generator) * GAINS[step % len(GAINS)]
    x, dy = (part.to(next(like.parameters()), copy=True) for part in pair)
    return x.requires_grad_(), dy


def snapshot(model, *tensors):
    """`tensors`, the gradients and the state dict, scaling state included."""
    named = {f"result {index}": tensor for index, tensor in enumerate(tensors)}
    named |= {f"{name}.grad": p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: tensor.detach().clone() for name, tensor in (named | model.state_dict()).items()}


def descend(model, rate=1e-4):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.sub_(parameter.grad * rate)
    model.zero_grad()


def train(model, call=None, recipe=None, steps=range(3), tokens=lambda step: 32):
    """A snapshot of each step. `recipe` is entered around the forward alone."""
    record = []
    for step in steps:
        x, dy = batch(step, model, tokens(step))
        with under(recipe):
            y = (model if call is None else call)(x)
        y.backward(dy)
        record.append(snapshot(model, y, x.grad))
        descend(model)
    return record


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_tracks(actual, expected, tolerance):
    """Each tensor is within `tolerance` of its twin, relative to its norm; scaling state, entry by entry."""
    for step, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert ours.keys() == theirs.keys()
        for name, tensor in theirs.items():
            if name.endswith("_extra_state"):
                torch.testing.assert_close(ours[name], tensor, rtol=tolerance, atol=0)
            else:
                error = (ours[name].double() - tensor.double()).norm()
                assert error <= tolerance * tensor.double().norm(), f"{name} at step {step}"


def compiled(function, device, inductor=True, **options):
    """Inductor is slow to start, so it serves on the GPU alone, and there for one case of each kind."""
    backend = "inductor" if inductor and device.type == "cuda" else "aot_eager"
    return torch.compile(function, **({"fullgraph": True, "backend": backend} | options))


def no_recompile():
    return torch.compiler.set_stance("fail_on_recompile")
