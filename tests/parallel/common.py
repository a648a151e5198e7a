"""The model of the distributed checks, and its comparison with one process."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

import te_norms as te
from te_norms.parallel import ColwiseParallel, MLPParallel, RowwiseParallel


def recipe_named(name):
    return None if name == "none" else name


def randomized(module):
    """Biases and norm weights that differ from their defaults, so that none can be lost or added twice unseen."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
            else:
                parameter.normal_(std=parameter.shape[1] ** -0.5)
    return module


class Layer(nn.Module):
    """A transformer layer, with a gate in place of attention."""

    def __init__(self, width, hidden, **where):
        super().__init__()
        self.qk = te.LayerNormLinear(width, 2 * width, parameters_split=("q", "k"), normalization="RMSNorm", **where)
        self.proj = te.Linear(width, width, **where)
        self.mlp = te.LayerNormMLP(width, hidden, activation="swiglu", normalization="RMSNorm", **where)

    def forward(self, x):
        qk, x = self.qk(x, return_residual=True)
        q, k = qk.chunk(2, -1)
        y, x = self.mlp(self.proj(q * k.sigmoid()), residual=x)
        return x + y


def build(world, recipe, width=64, hidden=96):
    """The same layer on every rank. On a GPU it is bf16, and wide enough for whole blocks."""
    torch.manual_seed(1)
    if world.device == "cuda":
        layer = randomized(Layer(256, 256, device="cuda", params_dtype=torch.bfloat16))
    else:
        layer = randomized(Layer(width, hidden, device="cpu"))
    te.set_recipe(layer, recipe_named(recipe))
    return layer


def batch_for(layer):
    """An input of shape (batch, sequence, width), and the output's gradient."""
    weight = layer.proj.weight
    tokens = (2, 256) if weight.is_cuda else (4, 12)
    values = torch.randn(2, *tokens, weight.shape[0], generator=torch.Generator().manual_seed(2), device="cpu")
    return values.to(weight.device, weight.dtype).unbind()


def parallelized(layer, mesh, sequence_dim=None, **options):
    styles = {"qk": ColwiseParallel, "proj": RowwiseParallel, "mlp": MLPParallel}
    plan = {name: style(sequence_dim=sequence_dim) for name, style in styles.items()}
    return parallelize_module(layer, mesh, plan, **options)


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor
    if not tensor.is_cuda or tensor.placements[0].is_replicate():
        return tensor.full_tensor()
    shard = tensor.to_local().detach().contiguous()  # `full_tensor` needs a collective that gloo has for the CPU only
    shards = [torch.empty_like(shard) for _ in range(dist.get_world_size())]
    dist.all_gather(shards, shard)
    return torch.cat(shards, tensor.placements[0].dim)


def train(model, x, dy, replicas=1, steps=2, call=None):
    """The last step's results. Data parallelism averages the gradients of its `replicas`, where one process sums."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)
    for _ in range(steps):
        optimizer.zero_grad()
        x = x.detach().requires_grad_()
        y = model(x) if call is None else call(x)
        y.backward(dy * replicas)
        optimizer.step()
    results = {"y": y.detach(), "dx": x.grad / replicas}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            results[name.removeprefix("module.") + ".grad"] = whole(parameter.grad)
    return results


def error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_matches_one_process(world, recipe, results, own, **sizes):
    """Close without FP8; with it, no further from high precision than twice what FP8 costs one process.

    `own` takes this rank's tokens from the whole batch.
    """
    references = []
    for name in ("none", recipe):
        layer = build(world, "none", **sizes)
        te.set_recipe(layer, te.recipe.DelayedScaling(reduce_amax=False) if name == "delayed" else recipe_named(name))
        reference = train(layer, *batch_for(layer))
        references.append(reference | {"y": own(reference["y"]), "dx": own(reference["dx"])})
    exact, alone = references
    rounding = 2e-2 if world.device == "cuda" else 2e-6
    assert results.keys() == exact.keys()
    for name, actual in results.items():
        noise, found = error(alone[name], exact[name]), error(actual, exact[name])
        assert found <= 2 * noise + rounding, f"{name}: error {found:.2e}, and {noise:.2e} in one process"
    if recipe != "none":
        assert error(results["y"], exact["y"]) > 5e-3, "FP8 was not used"


def share(world, dim):
    return lambda tensor: tensor if dim is None else tensor.chunk(world.size, dim)[world.rank]
