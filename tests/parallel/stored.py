"""Checks of weights that are stored in FP8, under DDP, FSDP2 and distributed checkpoints. Each runs on every rank."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

import te_norms as te
from te_norms.quantization.weight import FP8Weight
from tests.parallel.common import whole
from tests.support import relative_error
from tests.support.training import assert_same

BF16 = torch.bfloat16


class Model(nn.Module):
    """Its shards hold whole blocks, cut through blocks, are uneven, and hold whole experts."""

    def __init__(self, device):
        super().__init__()
        where = {"device": device, "params_dtype": BF16}
        self.mlp = te.LayerNormMLP(192, 256, **where)
        self.uneven = te.Linear(192, 129, **where)
        self.experts = te.Experts(2, 129, 16, **where)

    def forward(self, x):
        return self.experts(self.uneven(self.mlp(x)), counts=[3, len(x) - 3])


def frozen(world, recipe):
    model = Model(world.device)
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.dim() == 1)
    te.set_recipe(model, recipe)
    te.quantize_weights(model)
    return model


def sharded(model, world, **options):
    for module in (*model.children(), model):
        fully_shard(module, mesh=world.mesh, **options)
    return model


def results(model, seed=0):
    """Every rank takes the same batch, so that it finds the scales that one process does."""
    model.zero_grad()
    x = torch.randn(8, 192, generator=torch.Generator().manual_seed(seed)).to(next(model.parameters()).device, BF16)
    y = model(x.requires_grad_())
    y.float().square().sum().backward()
    return y, x.grad, *[whole(each.grad) for each in model.parameters() if each.requires_grad]


def fsdp_matches_one_process(world, recipe):
    model = frozen(world, recipe)
    alone = copy.deepcopy(model)
    sharded(model, world, mp_policy=MixedPrecisionPolicy(BF16))
    assert all(isinstance(each.to_local(), FP8Weight) for each in model.parameters() if each.dim() > 1)
    for seed in range(2):
        assert_same(results(model, seed), results(alone, seed))


def gathered_bytes(model):
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    with mock.patch.object(dist, name, wraps=getattr(dist, name)) as gather:
        model(torch.randn(8, 512, dtype=BF16, requires_grad=True)).sum().backward()
    return sum((call.args or [*call.kwargs.values()])[0].nbytes for call in gather.call_args_list)


def fsdp_gathers_half_the_bytes(world, recipe):
    plain = nn.Sequential(te.LayerNormMLP(512, 512, device="cpu", params_dtype=BF16)).requires_grad_(False)
    te.set_recipe(plain, recipe)
    model = copy.deepcopy(plain)
    te.quantize_weights(model)
    ratio = gathered_bytes(sharded(model, world)) / gathered_bytes(sharded(plain, world))
    print(f"{recipe}: {ratio:.4f} of the bytes")
    assert 0.5 < ratio < 0.51


def fsdp_with_master_weights(world, recipe):
    """From the meta device. A shard cannot know the whole weight's amax, and takes a power of two for its scale."""
    with te.quantized_model_init(recipe=recipe):
        model, alone = sharded(Model("meta"), world).to_empty(device="cpu"), Model("cpu")
    for each in (model, alone):
        te.set_recipe(each, recipe)
    for module in model.children():
        module.reset_parameters()
    assert all(isinstance(each.to_local(), FP8Weight) for each in model.parameters() if each.dim() > 1)
    assert results(model)[0].isfinite().all()
    for seed in range(2):
        torch.manual_seed(seed)
        with torch.no_grad():
            for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
                master = torch.randn(ours.shape) * 0.1
                master[len(master) // 2 :] *= seed  # a shard of zeros must not set the scale
                ours.copy_(dist.tensor.distribute_tensor(master, world.mesh, ours.placements))
                theirs.copy_(master)
        for actual, expected in zip(results(model), results(alone), strict=True):
            assert relative_error(actual, expected) <= (0.3 if recipe == "current" else 1e-3)


def fsdp_with_lora(world):
    peft = pytest.importorskip("peft")
    from tests.conversion.models import step, tiny

    model = peft.get_peft_model(tiny("llama"), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    te.quantize_weights(model)
    expected = step(copy.deepcopy(model))
    for module in (*model.base_model.model.model.layers, model):
        fully_shard(module, mesh=world.mesh)
    assert_same({name: whole(tensor) for name, tensor in step(model).items()}, expected)


def checkpoints_keep_the_codes(world, kind):
    models = [frozen(world, "blockwise") for _ in range(2)]
    expected = results(models[0])
    saved, loaded = (sharded(each, world) if kind == "fsdp" else each for each in models)
    dcp.save(get_model_state_dict(saved), checkpoint_id=world.folder / f"stored-{kind}")
    state = get_model_state_dict(loaded)
    dcp.load(state, checkpoint_id=world.folder / f"stored-{kind}")
    set_model_state_dict(loaded, state)
    assert_same(results(loaded), expected)


def ddp_gives_every_rank_the_first_ones_weights(world):
    torch.manual_seed(world.rank)
    model = DistributedDataParallel(frozen(world, "current"))
    torch.manual_seed(0)
    assert_same(results(model)[0], results(frozen(world, "current"))[0])


def collectives_broadcast_or_refuse(world):
    torch.manual_seed(world.rank)
    layer = frozen(world, "blockwise").uneven
    dist.broadcast(layer.weight.data, 0)
    torch.manual_seed(0)
    assert_same(layer.weight.clone(), frozen(world, "blockwise").uneven.weight.clone())
    with pytest.raises(NotImplementedError, match="stored in FP8"):
        dist.all_reduce(layer.weight.data)
    with pytest.raises(NotImplementedError, match="tp_group"):
        parallelize_module(layer, world.mesh, te.parallel.RowwiseParallel())


def quantizing_comes_before_sharding(world):
    model = sharded(Model("cpu").requires_grad_(False), world)
    with pytest.raises(NotImplementedError, match="before `fully_shard`"):
        te.quantize_weights(model)
    with pytest.raises(RuntimeError, match="before `fully_shard`"):
        model.load_state_dict(frozen(world, "current").state_dict())
