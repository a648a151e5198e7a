"""Checks of DDP, FSDP2, amax reduction and distributed checkpoints. Each runs on every rank."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import te_norms as te
from tests.parallel.common import (
    assert_matches_one_process,
    batch_for,
    build,
    error,
    parallelized,
    share,
    train,
    whole,
)

UNEVEN = {"width": 49, "hidden": 37}


def sharded(layer, mesh, **options):
    for module in (*layer.children(), layer):
        fully_shard(module, mesh=mesh, **options)
    return layer


def ddp(world, recipe):
    layer, own = build(world, recipe), share(world, 0)
    results = train(DistributedDataParallel(layer), *map(own, batch_for(layer)), world.size)
    assert_matches_one_process(world, recipe, results, own)


def fsdp(world, recipe):
    layer, own = build(world, recipe, **UNEVEN), share(world, 0)
    results = train(sharded(layer, world.mesh), *map(own, batch_for(layer)), world.size)
    assert_matches_one_process(world, recipe, results, own, **UNEVEN)


def fsdp_around_a_compiled_layer(world):
    results = []
    for compiles in (False, True):
        layer = build(world, "current")
        model = fully_shard(
            torch.compile(layer, backend="aot_eager", fullgraph=True) if compiles else layer, mesh=world.mesh
        )
        results.append(train(layer, *map(share(world, 0), batch_for(layer)), call=model))
    torch.testing.assert_close(*results)


def fsdp_with_tp(world, recipe, sequence=""):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def own(tensor):
        tensor = tensor.chunk(2, 0)[mesh.get_local_rank("dp")]
        return tensor.chunk(2, 1)[mesh.get_local_rank("tp")] if sequence else tensor

    layer = sharded(parallelized(build(world, recipe), mesh["tp"], 1 if sequence else None), mesh["dp"])
    assert_matches_one_process(world, recipe, train(layer, *map(own, batch_for(layer)), 2), own)


def fsdp_holds_no_weight_until_backward(world):
    for recipe in ("none", "delayed", "blockwise"):
        for recompute in (False, True):
            layer, saved = build(world, recipe, 128, 256), []
            layer.mlp.checkpoint = recompute
            sharded(layer, world.mesh)
            x = torch.randn(2, 128, requires_grad=True)
            with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t) or t, lambda t: t):
                y = layer(x)
            held = [tensor.untyped_storage().nbytes() for tensor in saved if tensor.dim() == 2 and len(tensor) >= 128]
            y.sum().backward()
            # All that may be held is the transposed FP8 input of `proj`, padded to 128 tokens, and its scales.
            assert held and sum(held) <= (128 * 128 + 512 if recipe != "none" else 0), (recipe, held)


def fsdp_with_recompute_and_mixed_precision(world):
    results = []
    for recompute in (False, True):
        layer = build(world, "delayed")
        layer.mlp.checkpoint = recompute
        sharded(layer, world.mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        x, dy = (share(world, 0)(tensor).bfloat16() for tensor in batch_for(layer))

        def checkpointed(x, layer=layer):
            return torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)

        results.append(train(layer, x, dy, call=checkpointed if recompute else None))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def fsdp_returns_a_bias_that_outlives_the_forward(world):
    model = nn.Sequential(te.Linear(8, 8, return_bias=True, device="cpu"))
    nn.init.ones_(model[0].bias)
    _, bias = sharded(model, world.mesh, reshard_after_forward=True)(torch.randn(2, 8))
    assert bias.untyped_storage().nbytes() and bias.tolist() == [1] * 8
    bias.sum().backward()
    assert whole(model[0].bias.grad).tolist() == [1] * 8

    with pytest.raises(NotImplementedError, match=r"delay_wgrad_compute.*FSDP"):
        fully_shard(te.Linear(8, 8, delay_wgrad_compute=True, device="cpu"), mesh=world.mesh)(torch.randn(2, 8))


class _Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.optional = te.Linear(16, 16, device="cpu"), te.Linear(16, 16, device="cpu")

    def forward(self, x, skip):
        return self.shared(x) if skip else self.shared(x) + self.optional(x)


def amax_is_reduced_though_a_rank_skips_a_layer(world, binding):
    """Rank 0 never runs `optional`. The last rank's input has the largest amax."""
    model, recipe = _Branches(), te.recipe.DelayedScaling()
    if binding == "bound":
        te.set_recipe(model, recipe)
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    x = torch.full((4, 16), 2.0 * (world.rank + 1))
    for _ in range(3):
        with te.autocast(recipe=recipe) if binding == "autocast" else torch.enable_grad():
            y = wrapped(x, world.rank == 0)
        y.sum().backward()
    states = [None] * world.size
    dist.all_gather_object(states, model.state_dict())
    assert states[-1]["optional._extra_state"][0, 1] == 448 / (2 * world.size)
    for state in states:
        assert state["shared._extra_state"][0, 1] == 448 / (2 * world.size)
        if binding == "bound":
            assert torch.equal(state["optional._extra_state"][:, 1], states[-1]["optional._extra_state"][:, 1])


def _steps(layer, optimizer, x, dy, count):
    for _ in range(count):
        optimizer.zero_grad()
        layer(x).backward(dy)
        optimizer.step()


def _load(layer, optimizer, path, **options):
    state = dict(zip(("model", "optimizer"), get_state_dict(layer, optimizer), strict=True))
    dcp.load(state, checkpoint_id=path, **options)
    set_state_dict(layer, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def _gathered_state(layer, optimizer):
    state = {name: whole(tensor).clone() for name, tensor in layer.state_dict().items()}
    return state | {
        f"{name}.moment": whole(optimizer.state[p]["exp_avg"]).clone() for name, p in layer.named_parameters()
    }


def checkpoint_resumes_and_loads_in_one_process(world, kind):
    def make(spread=True):
        layer = build(world, "delayed", **(UNEVEN if kind == "fsdp" else {}))
        if spread:
            layer = sharded(layer, world.mesh) if kind == "fsdp" else parallelized(layer, world.mesh, 0)
        return layer, torch.optim.AdamW(layer.parameters(), lr=1e-2)

    original, path = make(), world.folder / f"checkpoint-{kind}"
    batch = [share(world, 0)(tensor) for tensor in batch_for(original[0])]
    _steps(*original, *batch, 2)
    te.update_scales(original[0])
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(*original), strict=True)), checkpoint_id=path)
    saved = _gathered_state(*original)

    resumed, alone = make(), make(spread=False)
    _load(*resumed, path)
    _load(*alone, path, no_dist=True)
    for run in (original, resumed):
        _steps(*run, *batch, 2)
    continued = _gathered_state(*original), _gathered_state(*resumed)
    torch.testing.assert_close(*continued, rtol=0, atol=0)
    torch.testing.assert_close(_gathered_state(*alone), saved, rtol=0, atol=0)
    assert saved["mlp._extra_state"][2:, 1].all() and error(continued[0]["mlp.fc1_weight"], saved["mlp.fc1_weight"]) > 0
