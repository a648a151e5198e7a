"""Checks of Transformer Engine's tensor-parallel arguments. Each runs on every rank."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import te_norms as te
from tests.parallel.common import error, randomized, recipe_named, share


def _shard_of(world, whole, parameter):
    if not getattr(parameter, "tensor_model_parallel", False):
        return whole
    dim = parameter.partition_dim
    return torch.cat([share(world, dim)(half) for half in whole.chunk(parameter.partition_stride, dim)], dim)


def _pair(world, cls, options, parallel):
    """The module in one process and this rank's part of it. Equal seeds must give equal weights."""
    modules = []
    for extra in ({}, {"tp_group": dist.group.WORLD, **parallel}):
        torch.manual_seed(3)
        modules.append(cls(32, 64, device="cpu", **options, **extra))
    alone, split = modules
    for whole, parameter in zip(alone.parameters(), split.parameters(), strict=True):
        assert torch.equal(parameter, _shard_of(world, whole, parameter))
    for whole, parameter in zip(randomized(alone).parameters(), split.parameters(), strict=True):
        parameter.data.copy_(_shard_of(world, whole, parameter))
    return alone, split


def modules_match_one_process(world, recipe):
    column, row = {"parallel_mode": "column"}, {"parallel_mode": "row"}
    cases = [
        (te.Linear, {}, column),
        (te.Linear, {"return_bias": True}, row),
        (te.LayerNormLinear, {"zero_centered_gamma": True}, column),
        (te.LayerNormMLP, {"activation": "swiglu"}, {"set_parallel_mode": True}),
        (te.LayerNormMLP, {"return_bias": True, "checkpoint": True}, {"set_parallel_mode": True}),
    ]
    for cls, options, parallel in cases:
        for tokens in (None, 0):
            alone, split = _pair(world, cls, options, parallel | {"sequence_parallel": tokens == 0})
            own_x, own_y = (
                share(world, -1 if parallel is row else tokens),
                share(world, -1 if parallel is column else tokens),
            )
            x, dy = torch.randn(16, 3, 32), torch.randn(16, 3, 32 if cls is te.LayerNormMLP else 64)
            results = []
            for module, given, gradient in ((alone, x, dy), (split, own_x(x).clone(), own_y(dy))):
                te.set_recipe(module, recipe_named(recipe))
                y = module(given.requires_grad_())
                y = y[0] + y[1] if options.get("return_bias") else y
                y.backward(gradient)
                results.append([y, given.grad, *(parameter.grad for parameter in module.parameters())])
            (y, dx, *grads), actual = results
            shards = [_shard_of(world, grad, p) for grad, p in zip(grads, split.parameters(), strict=True)]
            for found, expected in zip(actual, (own_y(y), own_x(dx), *shards), strict=True):
                assert error(found, expected) < (2e-6 if recipe == "none" else 0.08), (cls, options, tokens)


def split_parameters_are_sharded_each(world):
    alone, split = _pair(world, te.Linear, {"parameters_split": {"q": 48, "k": 16}}, {"parallel_mode": "column"})
    x = torch.randn(4, 32)
    assert_close(split(x), torch.cat([share(world, 1)(part) for part in alone(x).split([48, 16], 1)], 1))


def a_gathered_norm_output_sums_its_gradients(world):
    options = {"return_layernorm_output": True, "return_layernorm_output_gathered": True}
    alone, split = _pair(world, te.LayerNormLinear, options, {"parallel_mode": "column", "sequence_parallel": True})
    x, gradients = torch.randn(8, 32, requires_grad=True), torch.randn(world.size, 8, 32)
    own = share(world, 0)(x).detach().requires_grad_()
    expected, actual = alone(x)[1], split(own)[1]
    expected.backward(gradients.sum(0))
    actual.backward(gradients[world.rank])
    assert_close(
        (actual, own.grad, split.layer_norm_bias.grad), (expected, share(world, 0)(x.grad), alone.layer_norm_bias.grad)
    )


def main_grad_takes_the_weight_gradients(world):
    parallel = {"set_parallel_mode": True, "sequence_parallel": True}
    alone, split = _pair(world, te.LayerNormMLP, {}, parallel | {"fuse_wgrad_accumulation": True})
    for weight in (split.fc1_weight, split.fc2_weight):
        weight.main_grad = torch.zeros_like(weight)
    for x in torch.randn(2, 8, 32):
        alone(x).square().sum().backward()
        split(share(world, 0)(x)).square().sum().backward()
    for whole, weight in ((alone.fc1_weight, split.fc1_weight), (alone.fc2_weight, split.fc2_weight)):
        assert weight.grad is None and error(weight.main_grad, _shard_of(world, whole.grad, weight)) < 2e-6


def the_group_may_come_later(world):
    alone, early = _pair(world, te.Linear, {}, {"parallel_mode": "row"})
    late, x = te.Linear(32, 64, parallel_mode="row", tp_size=world.size, device="cpu"), torch.randn(4, 32)
    late.load_state_dict(early.state_dict())
    with pytest.raises(RuntimeError, match="set_tensor_parallel_group"):
        late(share(world, 1)(x))
    late.set_tensor_parallel_group(dist.group.WORLD)
    assert late.tp_group is dist.group.WORLD
    assert_close(late(share(world, 1)(x)), alone(x))
    with pytest.raises(ValueError, match="tp_size=8"):
        te.Linear(32, 64, parallel_mode="row", tp_size=8, device="cpu").set_tensor_parallel_group(dist.group.WORLD)
