"""Checks of a sharded `TransformerLayer`. Each runs on every rank."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module

import te_norms as te
from te_norms.parallel import AttentionParallel, MLPParallel
from tests.attention import mixes
from tests.parallel.common import randomized, share, whole
from tests.parallel.te_arguments import _shard_of

INPUTS = mixes.drawn_inputs()


def _compare(world, name, alone, split, dim, gradient_of, right_part=lambda gradient, _: gradient, wrap=lambda f: f):
    x, dy, call = mixes.call_for(te, name, INPUTS, "cpu", torch.float32)
    expected, own = mixes.results_of(alone, x, dy, call), share(world, dim)
    x = own(x).detach().requires_grad_()
    if "encoder_output" in call:
        call["encoder_output"] = own(call["encoder_output"]).detach().requires_grad_()
    y = wrap(split)(x, **call)
    y.backward(own(dy))
    actual, wanted = {"y": y.detach(), "x": x.grad}, {"y": own(expected["y"]), "x": own(expected["x"])}
    for key, parameter in split.named_parameters():
        actual[key], wanted[key] = gradient_of(parameter), right_part(expected[key], parameter)
    errors = mixes.errors(actual, wanted)
    assert max(errors.values()) < 5e-6, (name, dim, errors)


def te_arguments_match_one_process(world):
    for name in ("llama", "interleaved", "bert", "bloom", "sinks", "decoder", "packed"):
        for dim in (None, 0):
            alone = randomized(mixes.build(te, name, "cpu"))
            split = mixes.build(te, name, "cpu", tp_size=world.size, set_parallel_mode=True, sequence_parallel=dim == 0)
            split.set_tensor_parallel_group(dist.group.WORLD)
            for source, parameter in zip(alone.parameters(), split.parameters(), strict=True):
                parameter.data.copy_(_shard_of(world, source, parameter))
            _compare(world, name, alone, split, dim, lambda p: p.grad, lambda g, p: _shard_of(world, g, p))


def styles_match_one_process(world):
    for name, dim in (("llama", 1), ("interleaved", None), ("sinks", 0), ("decoder", 0), ("bert", 1), ("bloom", None)):
        alone = randomized(mixes.build(te, name, "cpu"))
        plan = {"*_attention": AttentionParallel(sequence_dim=dim), "layernorm_mlp": MLPParallel(sequence_dim=dim)}
        split = parallelize_module(copy.deepcopy(alone), world.mesh, plan)
        compiled = lambda layer: torch.compile(layer, fullgraph=True, backend="aot_eager")  # noqa: E731
        wrap = {"wrap": compiled} if name == "interleaved" else {}
        _compare(world, name, alone, split, dim, lambda parameter: whole(parameter.grad), **wrap)
    with pytest.raises(NotImplementedError, match="qkv_weight_interleaved"):
        parallelize_module(mixes.build(te, "qwen3", "cpu"), world.mesh, {"self_attention": AttentionParallel()})


def a_path_is_dropped_on_every_rank_or_none(world):
    layer = mixes.build(te, "gpt", "cpu", drop_path_rate=0.5)
    x = torch.randn(2, 32, mixes.HIDDEN)
    parallelize_module(layer, world.mesh, {"self_attention": AttentionParallel(sequence_dim=0)})
    with pytest.raises(ValueError, match="same sequence_dim"):
        layer(x)
    parallelize_module(layer, world.mesh, {"layernorm_mlp": MLPParallel(sequence_dim=0)})
    torch.manual_seed(world.rank)
    untouched, of_ranks = (layer(x) == x).all(2).all(0).tolist(), [None] * world.size
    dist.all_gather_object(of_ranks, untouched)
    assert of_ranks == [untouched] * world.size and 0 < sum(untouched) < 32


def fsdp_matches_one_process(world):
    for apart in (False, True):
        alone = randomized(mixes.build(te, "interleaved", "cpu"))
        split = copy.deepcopy(alone)
        for module in (split.self_attention.layernorm_qkv, split.self_attention.q_norm) * apart + (split,):
            fully_shard(module, mesh=world.mesh)
        _compare(world, "interleaved", alone, split, 1, lambda parameter: whole(parameter.grad) * world.size)
