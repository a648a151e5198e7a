"""Checks of the norms on DTensors. Each runs on every rank."""

import copy

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.testing import assert_close

import te_norms as te
from tests.parallel.common import randomized, share, whole


def _results(call, inputs, parameters):
    outputs = call(*(tensor.requires_grad_() for tensor in inputs))
    sum(whole(output).sin().sum() for output in outputs).backward()
    return outputs, [whole(tensor) for tensor in (*outputs, *(t.grad for t in (*inputs, *parameters)))]


def modules_stay_sharded_over_tokens(world, mode):
    """Five tokens, so the shards are uneven."""
    for cls in (te.LayerNorm, te.RMSNorm):
        norm, inputs = randomized(cls(8, device="cpu")), torch.randn(2, 3, 5, 8).unbind()
        split = parallelize_module(copy.deepcopy(norm), world.mesh, SequenceParallel())
        call = torch.compile(split, backend="aot_eager", fullgraph=True) if mode == "compiled" else split
        shards = [distribute_tensor(tensor.clone(), world.mesh, [Shard(1)]) for tensor in inputs]
        with CommDebugMode() as communication:
            split(shards[0], residual=shards[1])
        passed_back = []  # not `.grad`, which torch 2.11 replicates as it stores an uneven one
        shards[0].requires_grad_().register_hook(passed_back.append)
        outputs, actual = _results(lambda x, r, call=call: call(x, residual=r), shards, [*split.parameters()])
        assert_close(actual, _results(lambda x, r, norm=norm: norm(x, residual=r), inputs, [*norm.parameters()])[1])
        assert communication.get_total_counts() == 0
        assert [tensor.placements for tensor in (*outputs, *passed_back)] == [(Shard(1),)] * 3
        assert split.weight.grad.placements == (Replicate(),)


def functions_take_any_placement(world):
    for placement, kept in ((Shard(0), Shard(0)), (Shard(2), Replicate()), (Replicate(), Replicate())):
        for function, parameters in ((te.rms_norm, torch.randn(1, 8)), (te.layer_norm, torch.randn(2, 4, 8))):
            x, results = torch.randn(3, 4, 8), []
            for given in (x, distribute_tensor(x.clone(), world.mesh, [placement])):
                plain = [parameter.clone().requires_grad_() for parameter in parameters]

                def call(x, function=function, plain=plain):
                    return function(x, *plain, return_stats=True, return_residual=True)

                outputs, values = _results(call, [given], plain)
                results.append(values)
            assert_close(*results)
            assert all(output.placements == (kept,) for output in outputs)
    parts = torch.randn(world.size, 3, 8)
    partial = DTensor.from_local(parts[world.rank], world.mesh, [Partial()])
    assert_close(whole(te.rms_norm(partial)), te.rms_norm(parts.sum(0)))


def mixed_arguments_are_refused(world):
    x = distribute_tensor(torch.randn(4, 8), world.mesh, [Shard(0)])
    with pytest.raises(TypeError, match="residual must be a DTensor"):
        te.rms_norm(x, residual=torch.randn(4, 8))
    with pytest.raises(ValueError, match="quantizer cannot take a DTensor"):
        te.rms_norm(x, quantizer=te.Float8RowwiseQuantizer(torch.float8_e4m3fn))


def no_dtensor_reaches_a_kernel(world):
    x = distribute_tensor(torch.randn(4, 8), world.mesh, [Replicate()])
    calls = (
        lambda: te.rms_norm(torch.randn(4, 8), x[0]),
        lambda: te.Linear(8, 8, device="cpu")(x),
        lambda: te.activation(x, "gelu"),
    )
    for call in calls:
        with pytest.raises(TypeError, match="DTensor"):
            call()


def kernels_read_the_result_of_an_asynchronous_collective(world):
    """torch's own styles return these wrappers, forward and backward."""
    values, results = torch.randn(2, 4, 32), []
    pending = [
        DTensor.from_local(share(world, 0)(tensor), world.mesh, [Shard(0)])
        .redistribute(placements=[Replicate()], async_op=True)
        .to_local()
        for tensor in values
    ]
    mlp = te.LayerNormMLP(32, 32, device="cpu")
    with te.use_backend("triton"), te.autocast(recipe="mxfp8"):
        for x, dy in (pending, values):
            y = mlp(x)
            results.append((y, *torch.autograd.grad(y, [*mlp.parameters()], dy)))
    assert type(pending[0]) is not torch.Tensor
    assert_close(*results, rtol=0, atol=0)
