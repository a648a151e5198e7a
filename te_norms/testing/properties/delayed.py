"""Delayed scaling, through any sequence of steps, against a small model of its rule."""

import contextlib
import copy
import math
from typing import Any

import hypothesis
import numpy as np
import torch
from hypothesis import stateful
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import te_norms as te
from te_norms.quantization.formats import E4M3, E5M2, ENCODINGS
from te_norms.quantization.spec import TENSOR, Spec
from te_norms.runtime.device import capabilities
from te_norms.testing import oracle
from te_norms.testing.compare import assert_identical, assert_rounded_from
from te_norms.testing.runner import Case, brief_shrinking, search_settings
from te_norms.testing.strategies import NON_FINITE, delayed_recipes

SIZE = 16
GEMM_SLACK = 2.0**-8  # of the sum of the products' magnitudes: FP8 units keep about 13 bits as they add
_LAYERS = st.sampled_from(((0,), (0, 1), (1,), (0, 0)))
_GAINS = st.sampled_from((1.0, 0.03, 50.0))
_WAYS = st.sampled_from(("autocast", "call", "forward"))  # the last two need a bound recipe


class SlotModel:
    """The whole rule, for one tensor. A scale of 0 means that there is no history yet."""

    def __init__(self, recipe: te.recipe.DelayedScaling, spec: Spec) -> None:
        self.recipe, self.spec = recipe, spec
        self.scale, self.pending, self.history = 0.0, 0.0, [0.0] * recipe.amax_history_len

    def cast(self, x: Tensor, training: bool) -> Tensor:
        amax, scale = x.abs().max().item(), self.scale
        if training:
            self.pending = float(np.maximum(self.pending, amax))
        else:
            own = np.float32(ENCODINGS[self.spec.dtype].max) / np.float32(amax)
            scale = scale if own / np.float32(256) <= scale <= own * np.float32(1.0625) else 0.0
        return oracle.dequantize(*oracle.quantize(x, self.spec, scale or None), TENSOR)

    def update(self) -> None:
        if 0 < self.pending < math.inf:
            self.history = [*self.history[1:], self.pending]
            amax = max(self.history) if self.recipe.amax_compute_algo == "max" else self.pending
            self.scale = float(np.float32(ENCODINGS[self.spec.dtype].max / 2**self.recipe.margin) / np.float32(amax))
        self.pending = 0.0


def _assert_product(actual: Tensor | None, a: Tensor, b: Tensor, name: str) -> None:
    assert actual is not None
    exact, slack = a @ b, GEMM_SLACK * (a.abs() @ b.abs())
    assert torch.equal(actual.isfinite().cpu(), exact.isfinite()), f"{name} hides or spreads a non-finite value"
    assert_rounded_from(actual.nan_to_num(0, 0, 0), exact.nan_to_num(), slack.nan_to_num(), torch.float32, name)


class _Pair(nn.Module):
    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(layers)

    def forward(self, used: tuple[int, ...], inputs: list[Tensor], reentrant: bool | None) -> list[Tensor]:
        calls = zip([self.layers[index] for index in used], inputs, strict=True)
        return [layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant) for layer, x in calls]


def _fail(_gradient: Tensor) -> None:
    raise InterruptedError


class DelayedScalingMachine(stateful.RuleBasedStateMachine):
    """Two linear layers. Each has a model for its input, its weight and its gradient."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.generator = device, torch.Generator().manual_seed(0)

    def _random(self, gain: float) -> Tensor:
        return (torch.randn(SIZE, SIZE, generator=self.generator) * gain).to(self.device)

    def _new_pair(self) -> _Pair:
        def fill(weight: Tensor) -> None:
            weight.data.copy_(self._random(1.0))

        pair = _Pair([te.Linear(SIZE, SIZE, bias=False, device=self.device, init_method=fill) for _ in range(2)])
        te.set_recipe(pair, self.recipe if self.bound else None)
        return pair

    @stateful.initialize(recipe=delayed_recipes(), bound=st.booleans())
    def start(self, recipe: te.recipe.DelayedScaling, bound: bool) -> None:
        formats = E4M3, E4M3, E5M2 if recipe.fp8_format is te.recipe.Format.HYBRID else E4M3
        specs = [Spec(dtype).on(capabilities(self.device)) for dtype in formats]
        self.recipe, self.bound = recipe, bound
        self.pair = self._new_pair()
        self.models = [[SlotModel(recipe, spec) for spec in specs] for _ in self.pair.layers]

    def _update_models(self, only_after_backward: bool) -> None:
        for slots in self.models:
            if slots[2].pending != 0 or not only_after_backward:
                for slot in slots:
                    slot.update()

    def _call(self, way: str, *arguments: Any) -> list[Tensor]:
        enters = way == "autocast" or not self.bound
        with te.autocast(recipe=self.recipe) if enters else contextlib.nullcontext():
            return (self.pair.forward if way == "forward" else self.pair)(*arguments)

    def _forward(
        self, way: str, used: tuple[int, ...], inputs: list[Tensor], reentrant: bool | None = None
    ) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For each layer in `used`: its output, and the input and the weight as the model casts them."""
        training, results = torch.is_grad_enabled(), []
        if training:
            self._update_models(only_after_backward=True)
        for index, x, y in zip(used, inputs, self._call(way, used, inputs, reentrant), strict=True):
            weight, (x_slot, weight_slot, _) = self.pair.layers[index].weight, self.models[index]
            cast_x, cast_weight = x_slot.cast(x, training), weight_slot.cast(weight, training)
            _assert_product(y, cast_x, cast_weight.T, "y")
            results.append((y, cast_x, cast_weight))
        return results

    def _train(
        self,
        way: str,
        used: tuple[int, ...],
        gain: float,
        reentrant: bool | None = None,
        spoil: tuple[int, float] | None = None,
    ) -> None:
        pairs = [(self._random(gain), self._random(gain)) for _ in used]
        if spoil is not None:
            pairs[0][spoil[0]][3, 5] = spoil[1]
        results = self._forward(way, used, [x.requires_grad_() for x, _ in pairs], reentrant)
        for index, (x, dy), (y, cast_x, cast_weight) in zip(used, pairs, results, strict=True):
            weight = self.pair.layers[index].weight
            weight.grad = None
            y.backward(dy)
            cast_dy = self.models[index][2].cast(dy, True)
            _assert_product(x.grad, cast_dy, cast_weight, "the gradient of x")
            _assert_product(weight.grad, cast_dy.T, cast_x, "the gradient of the weight")
        for layer in self.pair.layers:
            layer.weight.data.mul_(0.9)

    @stateful.rule(way=_WAYS, used=_LAYERS, gain=_GAINS)
    def step(self, way: str, used: tuple[int, ...], gain: float) -> None:
        self._train(way, used, gain)

    @stateful.rule(way=_WAYS, index=st.integers(0, 1), gain=_GAINS, reentrant=st.booleans())
    def step_with_recompute(self, way: str, index: int, gain: float, reentrant: bool) -> None:
        self._train(way, (index,), gain, reentrant)

    @stateful.rule(way=_WAYS, used=_LAYERS, in_gradient=st.booleans(), value=st.sampled_from(NON_FINITE))
    def non_finite_step(self, way: str, used: tuple[int, ...], in_gradient: bool, value: float) -> None:
        self._train(way, used, 1.0, spoil=(in_gradient, value))

    @stateful.rule(way=_WAYS, index=st.integers(0, 1), gain=_GAINS, reentrant=st.sampled_from((None, False, True)))
    def backward_that_fails(self, way: str, index: int, gain: float, reentrant: bool | None) -> None:
        """It fails after it has passed through the layer."""
        x, dy = self._random(gain).requires_grad_(), self._random(gain)
        x.register_hook(_fail)
        ((y, _, _),) = self._forward(way, (index,), [x], reentrant)
        with contextlib.suppress(InterruptedError):
            y.backward(dy)
            raise AssertionError("the error was lost")
        self.models[index][2].cast(dy, True)

    @stateful.rule(way=_WAYS, gain=_GAINS)
    def forward_that_fails(self, way: str, gain: float) -> None:
        """The first layer runs, and the second refuses its input."""
        x = self._random(gain)
        with contextlib.suppress(ValueError):
            self._call(way, (0, 1), [x, x[:, 1:]], None)
            raise AssertionError("an input of the wrong width was accepted")
        self._update_models(only_after_backward=True)
        self.models[0][0].cast(x, True)
        self.models[0][1].cast(self.pair.layers[0].weight, True)

    @stateful.rule(way=_WAYS, used=_LAYERS, gain=_GAINS, gradients=st.booleans())
    def forward_alone(self, way: str, used: tuple[int, ...], gain: float, gradients: bool) -> None:
        with torch.set_grad_enabled(gradients):
            self._forward(way, used, [self._random(gain).requires_grad_(gradients) for _ in used])

    @stateful.rule(way=_WAYS, gain=st.sampled_from((1.0, 1e-4, 50.0)), inference=st.booleans())
    def evaluate_a_copy_with_other_weights(self, way: str, gain: float, inference: bool) -> None:
        original, self.pair = self.pair, copy.deepcopy(self.pair)
        for layer in self.pair.layers:
            layer.weight.data.mul_(gain)
        with torch.inference_mode() if inference else torch.no_grad():
            self._forward(way, (0, 1), [self._random(1.0), self._random(gain)])
        self.pair = original

    @stateful.rule()
    def go_on_with_a_copy(self) -> None:
        self.pair = copy.deepcopy(self.pair)

    @stateful.rule()
    def update_scales(self) -> None:
        te.update_scales(self.pair)
        self._update_models(only_after_backward=False)

    @stateful.rule()
    def save_and_load(self) -> None:
        saved, self.pair = copy.deepcopy(self.pair.state_dict()), self._new_pair()
        self.pair.load_state_dict(saved)
        with torch.no_grad():  # without a bound recipe, a loaded layer learns it from its first forward
            self._forward("call", (0, 1), [self._random(1.0), self._random(1.0)])

    @stateful.invariant()
    def state_equals_model(self) -> None:
        for layer, slots in zip(self.pair.layers, self.models, strict=True):
            expected = torch.tensor([[slot.scale, slot.pending, *slot.history] for slot in slots])
            saved = layer.state_dict().get("_extra_state")
            actual = torch.zeros_like(expected) if saved is None else saved[:, 1:]
            assert_identical(actual, expected, name="each slot's scale, pending amax and history")


def _run(device: torch.device, examples: int, seed: int) -> int:
    started = []

    @hypothesis.seed(seed)
    def machine() -> DelayedScalingMachine:
        started.append(True)
        return DelayedScalingMachine(device)

    settings = search_settings(examples, stateful_step_count=16)
    with brief_shrinking():
        stateful.run_state_machine_as_test(machine, settings=settings)  # type: ignore[arg-type]
    return len(started)


CASES = [Case(f"delayed_scaling_follows_its_model-{index}", _run, index < 2) for index in range(3)]
