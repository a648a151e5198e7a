"""Checks of `Experts` and `GroupedLinear` under DDP, FSDP2 and expert parallelism. Each runs on every rank."""

import functools
import runpy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import te_norms as te
from tests.parallel.common import error, recipe_named, share, train, whole
from tests.parallel.launch import ROOT

EXPERTS, WIDTH, TOKENS = 3, 24, 12  # two ranks shard three experts unevenly
CHOICES = torch.tensor([[0, 1], [1, 0]] * 3 + [[2, 1], [0, 2], [1, 2]] * 2)  # none of rank 0's is the last expert
INIT = functools.partial(nn.init.normal_, std=WIDTH**-0.5)


class Mixture(nn.Module):
    """Both forms of `GroupedLinear`, then both ways into `Experts`. Each row's result depends on that row alone."""

    def __init__(self, device):
        super().__init__()
        options = {"bias": True, "init_method": INIT, "device": device}
        self.separate = te.GroupedLinear(EXPERTS, WIDTH, WIDTH, **options)
        self.stacked = te.GroupedLinear(
            EXPERTS, WIDTH, WIDTH, single_grouped_weight=True, single_grouped_bias=True, **options
        )
        self.sorted = te.Experts(EXPERTS, WIDTH, 20, output_layer_init_method=INIT, **options)
        self.routed = te.Experts(EXPERTS, WIDTH, 20, output_layer_init_method=INIT, **options)

    def forward(self, x, choices):
        order, counts = choices[:, 0].argsort(), choices[:, 0].bincount(minlength=EXPERTS)
        rows = self.sorted(self.stacked(self.separate(x[order], counts), counts), counts=counts)
        return self.routed(x + rows[order.argsort()], choices, x[:, :2].softmax(-1))


def _built():
    torch.manual_seed(1)
    model = Mixture("cpu")
    for name, parameter in model.named_parameters():
        if "bias" in name:
            nn.init.normal_(parameter, std=0.2)
    return model


def _sharded(model, world):
    for module in (*model.children(), model):
        fully_shard(module, mesh=world.mesh)
    return model


def _from_meta(world):
    torch.manual_seed(1)
    model = _sharded(Mixture("meta"), world).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().to_local().fill_(torch.nan)
    for module in model.children():
        module.reset_parameters()
    return model


def _trained(model, own=lambda tensor: tensor, replicas=1):
    x, dy = torch.randn(2, TOKENS, WIDTH, generator=torch.Generator().manual_seed(2))
    return train(model, own(x), own(dy), replicas, call=lambda x: model(x, own(CHOICES)))


def _assert_within_fp8s_noise(recipe, results, exact, alone):
    assert results.keys() == exact.keys()
    for name, actual in results.items():
        if not exact[name].any():
            assert actual.shape == exact[name].shape and not actual.any(), name
            continue
        noise, found = error(alone[name], exact[name]), error(actual, exact[name])
        assert found <= 2 * noise + 2e-6, f"{name}: error {found:.2e}, and {noise:.2e} in one process"
    if recipe != "none" and len(exact["y"]):
        assert error(results["y"], exact["y"]) > 5e-3, "FP8 was not used"


def _unreduced(recipe):
    return te.recipe.DelayedScaling(reduce_amax=False) if recipe == "delayed" else recipe_named(recipe)


@functools.cache
def _in_one_process(recipe):
    model = _built()
    te.set_recipe(model, _unreduced(recipe))
    return _trained(model)


def data_parallel(world, kind, recipe):
    if kind == "meta":
        model = _from_meta(world)
        with torch.no_grad():
            for parameter, source in zip(model.parameters(), _built().parameters(), strict=True):
                parameter.copy_(distribute_tensor(source, world.mesh, parameter.placements, src_data_rank=None))
    else:
        model = _sharded(_built(), world) if kind == "fsdp" else _built()
    te.set_recipe(model, recipe_named(recipe))
    own = share(world, 0)
    results = _trained(DistributedDataParallel(model) if kind == "ddp" else model, own, world.size)
    references = [
        each | {"y": own(each["y"]), "dx": own(each["dx"])} for each in map(_in_one_process, ("none", recipe))
    ]
    _assert_within_fp8s_noise(recipe, results, *references)
    if recipe == "delayed":
        te.update_scales(model)
        states = [None] * world.size
        dist.all_gather_object(states, [module.state_dict()["_extra_state"] for module in model.children()])
        torch.testing.assert_close(*states, rtol=0, atol=0)


def fsdp_sees_a_result_that_is_changed_in_place(world):
    """FSDP2 hooks the result, and a view loses its hooks when it is changed."""
    x, gradients = torch.randn(TOKENS, WIDTH), []
    for experts in (_built().routed, fully_shard(_built().routed, mesh=world.mesh, reshard_after_forward=True)):
        y = experts(x, CHOICES, x[:, :2])
        assert y._base is None
        y.add_(x).sum().backward()
        gradients.append([whole(parameter.grad) for parameter in experts.parameters()])
    torch.testing.assert_close(*gradients)


def reset_parameters_fills_every_shard(world):
    for name, parameter in _from_meta(world).named_parameters():
        values = whole(parameter).detach()
        if "bias" in name:
            assert not values.any(), name
        else:
            assert ((values.std((-2, -1)) * WIDTH**0.5 - 1).abs() < 0.15).all(), name


def experts_from_meta_differ_between_ranks(world):
    """The ranks have the same seed, as DTensor's own random ops expect."""
    model = _from_meta(world)
    for stack in (model.stacked.weight, model.routed.fc1_weight, model.routed.fc2_weight):
        assert len(whole(stack).detach().unique(dim=0)) == EXPERTS


@functools.cache
def _example():
    return runpy.run_path(str(ROOT / "examples" / "expert_parallel.py"))


def _experts(count, recipe, source=None, own=None):
    torch.manual_seed(1)
    experts = te.Experts(count, WIDTH, 20, init_method=INIT, output_layer_init_method=INIT, device="cpu")
    if source is not None:
        experts.load_state_dict({name: own(parameter) for name, parameter in source.named_parameters()})
    te.set_recipe(experts, _unreduced(recipe))
    return experts


def _routed(experts, call, x, dy, index, weights, steps):
    weights = weights.clone().requires_grad_()
    results = train(experts, x, dy, steps=steps, call=lambda x: call(x, index, weights))
    return results | {"dweights": weights.grad}


def expert_parallel(world, recipe):
    """All ranks busy; then rank 1 receives no rows; then rank 0 has no tokens."""
    own, steps = share(world, 0), 2 if recipe == "delayed" else 1
    for chosen_from, first_ranks_tokens in ((4, 5), (2, 5), (4, 0)):
        x, dy = torch.randn(2, TOKENS, WIDTH)
        weights, index = torch.rand(TOKENS, chosen_from).topk(2)
        tokens = slice(first_ranks_tokens) if world.rank == 0 else slice(first_ranks_tokens, None)
        references = []
        for name in ("none", recipe):
            alone = _experts(4, name)
            found = _routed(alone, alone, x, dy, index, weights, steps)
            references.append({key: own(value) if ".grad" in key else value[tokens] for key, value in found.items()})
        experts = _experts(2, recipe, _experts(4, "none"), own)
        call = functools.partial(_example()["across_ranks"], experts)
        results = _routed(experts, call, x[tokens], dy[tokens], index[tokens], weights[tokens], steps)
        _assert_within_fp8s_noise(recipe, results, *references)


def the_example_trains(world):
    losses = _example()["train"]("cpu", steps=4)
    assert losses[-1] < 0.9 * losses[0], losses
