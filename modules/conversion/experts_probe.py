"""Finds out whether a module of transformers' experts interface computes what our block of experts does."""

import functools
import inspect
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from te_norms.activations import torch_path
from te_norms.activations.types import ACTIVATIONS, Activation
from te_norms.modules.conversion.fallback import value_at
from te_norms.modules.conversion.families import ACTIVATION_CLASSES, Flags, Path, qualified_name
from te_norms.modules.conversion.stand_ins import Probes, Reads, Watcher
from te_norms.modules.conversion.swap import described_class, unsharded_class

_LAYOUT = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
# The class's own forward, and one that goes by `_LAYOUT` and `_apply_gate`, as all the others do.
_IMPLEMENTATIONS = ("eager", "batched_mm")
_EXPERTS, _WIDTH, _HIDDEN, _TOKENS = 3, 10, 6, 16


class ExpertsPlan(NamedTuple):
    layers: tuple[tuple[str, str | None], ...]  # the names of each weight and its bias
    transposed: bool
    activation: Activation
    called: tuple[tuple[Path, type], ...]  # the children that the activation stands for, with their classes
    flags: Flags


def has_experts_interface(module: nn.Module) -> bool:
    return all(name in vars(module) for name in ("num_experts", *_LAYOUT))


def _layers(module: Any) -> tuple[tuple[str, str | None], ...]:
    weights = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    return tuple((name, f"{name}_bias" if module.has_bias else None) for name in weights)


class _Config:
    """Stands for the module's configuration, with another choice of implementation."""

    def __init__(self, watcher: Watcher, implementation: str) -> None:
        self._watcher, self._experts_implementation = watcher, implementation

    def __getattr__(self, name: str) -> Any:
        return getattr(self._watcher.get(("config",)), name)


class _Trial:
    """A module's forward on a few tiny experts."""

    def __init__(self, module: nn.Module, reads: Reads) -> None:
        self.watcher, self.layers = Watcher(module, reads, self._call_child), _layers(module)
        self.gated, _, self.transposed, self.concatenated = (self.watcher.get((name,)) for name in _LAYOUT)
        self.called: dict[Path, type] = {}

    def _call_child(self, path: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        child = value_at(self.watcher.root, path)
        self.called[path] = type(child)
        if qualified_name(described_class(child)) in ACTIVATION_CLASSES:  # some hold what no stand-in can
            return type(child).forward(child, *args, **kwargs)
        return self.watcher.run(path, {}, *args, **kwargs)

    def forwards(self, layers: list[tuple[Tensor, Tensor]], *args: Tensor) -> Iterator[Tensor]:
        """The result in every way of running. Each weight is given as (experts, outputs, inputs)."""
        for implementation, training in itertools.product(_IMPLEMENTATIONS, (True, False)):
            given: dict[str, Any] = {"num_experts": len(layers[0][0]), "training": training}
            for (name, bias_name), (weight, bias) in zip(self.layers, layers, strict=True):
                given[name] = weight.mT if self.transposed else weight
                given |= {} if bias_name is None else {bias_name: bias}
            yield self.watcher.run((), given | {"config": _Config(self.watcher, implementation)}, *args)


def _grid(gated: bool) -> Tensor:
    """Pairs of a gate and its partner. They reach past any clamp, and miss the round numbers where one bends."""
    sizes = torch.cat((torch.arange(0.13, 12, 0.71), torch.logspace(1.2, 12, 12))).float()
    values = torch.cat((sizes, -sizes))
    return torch.cartesian_prod(values, values) if gated else values[:, None]


def _candidates(trial: _Trial) -> Iterator[Activation]:
    """Our named activations, then the swishes whose options are numbers that the forward read."""
    yield from (activation for activation in ACTIVATIONS.values() if activation.gated == trial.gated)
    numbers = [float(value) for value in trial.watcher.reads.values() if type(value) in (int, float)]
    numbers = [number for number in numbers if 0 < number < math.inf]
    for alpha in (1.0, 1.702, *numbers):
        yield Activation("swish", trial.gated, alpha)
        for limit, offset in itertools.product(numbers if trial.gated else (), (0.0, 1.0)):
            yield Activation("swish", True, alpha, limit, offset)


def _activation(trial: _Trial) -> Activation | None:
    """With weights that only pass values on, the forward is its activation."""
    x = _grid(trial.gated).requires_grad_()
    rows, width = x.shape
    identity = torch.eye(width, dtype=x.dtype)[None]
    layers = [(identity, x.new_zeros(1, width)), (identity[:, :, :1], x.new_zeros(1, width))]
    results = trial.forwards(layers, x, torch.zeros(rows, 1, dtype=torch.int64), x.new_ones(rows, 1))
    found = [torch.cat((y[:, :1], *torch.autograd.grad(y[:, 0].sum(), x)), 1).detach() for y in results]
    x = x.detach()
    # Where a function's tail rounds to nothing, the partner multiplies the error.
    floor = torch.full((rows, 1 + width), 2e-6, dtype=x.dtype)
    floor[:, :2] *= 1 + x[:, 1:].abs() if trial.gated else 1
    for activation in _candidates(trial):
        value = torch_path.forward(activation, x, None, None)
        expected = torch.cat((value, torch_path.backward(activation, torch.ones_like(value), x, None, None)), 1)
        if all(((actual - expected).abs() <= 1e-5 * expected.abs() + floor).all() for actual in found):
            return activation._replace(interleaved=trial.gated and not trial.concatenated)
    return None


def _described(
    activation: Activation, layers: list[tuple[Tensor, Tensor]], x: Tensor, index: Tensor, factors: Tensor
) -> Tensor:
    (first, first_bias), (second, second_bias) = layers
    hidden = torch.einsum("tkoi,ti->tko", first[index], x) + first_bias[index]
    hidden = torch_path.forward(activation, hidden, None, None).view(*index.shape, -1)
    return ((torch.einsum("tkoi,tki->tko", second[index], hidden) + second_bias[index]) * factors[..., None]).sum(1)


def _mixes_alike(trial: _Trial, activation: Activation, size: float) -> bool:
    """With every gradient, for random weights and an input of that size."""
    generator = torch.Generator().manual_seed(0)
    draw = functools.partial(torch.randn, generator=generator, dtype=torch.float32, requires_grad=True)
    layers = [
        (draw(_EXPERTS, outputs, inputs), draw(_EXPERTS, outputs) if bias else torch.zeros(_EXPERTS, outputs).float())
        for (_, bias), outputs, inputs in zip(
            trial.layers, (_HIDDEN * (1 + trial.gated), _WIDTH), (_WIDTH, _HIDDEN), strict=True
        )
    ]
    x, factors, dy = draw(_TOKENS, _WIDTH), draw(_TOKENS, 2), draw(_TOKENS, _WIDTH)
    index = draw(_TOKENS, _EXPERTS).topk(2).indices
    leaves = [tensor for tensor in (x, factors, *itertools.chain(*layers)) if tensor.requires_grad]
    arguments = x * size, index, factors
    results = _described(activation, layers, *arguments), *trial.forwards(layers, *arguments)
    expected, *found = ((y, *torch.autograd.grad(y, leaves, dy, retain_graph=True)) for y in results)
    return all(
        a.shape == b.shape and (a - b).abs().max() <= 1e-4 * b.abs().max()
        for actual in found
        for a, b in zip(actual, expected, strict=True)
    )


def _probe(module: nn.Module, reads: Reads) -> ExpertsPlan | str:
    trial = _Trial(module, reads)
    trial.watcher.get(("num_experts",))  # the trials give their own, but the block is planned for this one
    activation = _activation(trial)
    if activation is None:
        return "what it computes between its weights has no fused form"
    if not all(_mixes_alike(trial, activation, size) for size in (0.5, 1e6)):
        return "its forward is not the one that its layout flags describe"
    return ExpertsPlan(trial.layers, trial.transposed, activation, tuple(trial.called.items()), tuple(reads.items()))


def _obstacle(module: Any) -> str | None:
    if getattr(module, "has_post_expert_norm", False):
        return "it has a norm after each expert"
    parameters = dict(module.named_parameters())
    if parameters.keys() != set(filter(None, itertools.chain(*_layers(module)))):
        return "its parameters are not the experts' weights and biases alone"
    for name, _ in _layers(module):
        if parameters[name].dim() != 3 or len(parameters[name]) != module.num_experts:
            return f"its {name} is no stack of {module.num_experts} matrices"
    if len(inspect.signature(unsharded_class(module).forward).parameters) != 4:
        return "its forward takes other arguments than the interface's three"
    return "its _apply_gate has been replaced" if "_apply_gate" in vars(module) else None


def experts_plan(module: nn.Module, probes: Probes) -> ExpertsPlan | str:
    """The plan, or why there is none."""
    return _obstacle(module) or probes.ask(_probe, module) or "its forward is not one that te_norms can follow"
