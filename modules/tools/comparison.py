"""`compare`: what each recipe does to a model's results, before any training and on any device."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from te_norms.modules.base import FP8Module
from te_norms.modules.binding import fp8_modules
from te_norms.modules.conversion.api import convert, is_converted, revert
from te_norms.modules.conversion.swap import Swapped
from te_norms.modules.tools.inspection import Run, table, wrapped_runs
from te_norms.quantization.autocast import autocast
from te_norms.quantization.delayed import positions_given_back
from te_norms.quantization.recipes import RECIPES, Recipe, as_recipe
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.internals import tree_flatten

Recipes = Recipe | str | Sequence[Recipe | str] | Mapping[str, Recipe | str]
_LAYERS_SHOWN = 3


class RecipeResult(NamedTuple):
    loss: float | None
    loss_change: float | None
    output_error: float  # relative, in the Euclidean norm
    layer_errors: dict[str, float]  # the same for each layer alone, given its high-precision input; worst first


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    loss: float | None  # in high precision
    results: dict[str, RecipeResult]

    def __getitem__(self, recipe: str) -> RecipeResult:
        return self.results[recipe]

    def __repr__(self) -> str:
        rows = [("high precision", "" if self.loss is None else f"{self.loss:.4f}", "", "", "")]
        for name, (loss, change, error, layers) in self.results.items():
            worst = ", ".join(f"{layer} {value:.1%}" for layer, value in list(layers.items())[:_LAYERS_SHOWN])
            losses = ("", "") if loss is None else (f"{loss:.4f}", f"{change:+.4f}")
            rows.append((name, *losses, f"{error:.2%}", worst))
        return table(("recipe", "loss", "change", "output error", "layers that suffer most"), rows)


def _stateless(recipe: Recipe | str) -> Recipe:
    """Without its rule, delayed scaling casts as it does before it has any history, and touches no module's state."""
    recipe = copy.copy(as_recipe(recipe))
    vars(recipe).update(_rule=None, _rule_key="")
    return recipe


def _labelled(recipes: Recipes) -> dict[str, Recipe]:
    if isinstance(recipes, Mapping):
        labelled = {label: _stateless(recipe) for label, recipe in recipes.items()}
    else:
        labelled = {}
        for index, recipe in enumerate(recipes if isinstance(recipes, (list, tuple)) else [recipes]):
            label = recipe if isinstance(recipe, str) else type(recipe).__name__
            labelled[f"{label} #{index}" if label in labelled else label] = _stateless(recipe)  # type: ignore[arg-type]
    if not labelled:
        raise ValueError("compare needs at least one recipe")
    return labelled


def _main_tensor(output: Any) -> Tensor:
    """The first floating-point tensor of a result that is no scalar, such as the logits; else a scalar."""
    leaves, _ = tree_flatten(output, is_leaf=lambda leaf: isinstance(leaf, QuantizedTensor))
    leaves = [leaf.dequantize() if isinstance(leaf, QuantizedTensor) else leaf for leaf in leaves]
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    if not tensors:
        raise TypeError(f"compare found no floating-point tensor in an output of type {type(output).__name__}")
    return next((tensor for tensor in tensors if tensor.dim()), tensors[0])


def _squares(actual: Tensor, expected: Tensor) -> Tensor:
    """The squared norms of the difference and of `expected`. Masked logits, infinite in both, count for nothing."""
    masked = (actual == expected) & expected.isinf()
    actual, expected = actual.float().masked_fill(masked, 0), expected.float().masked_fill(masked, 0)
    return torch.stack(((actual - expected).norm(), expected.norm())).cpu().double().square()


def _relative(squares: Tensor) -> float:
    return 0.0 if squares[0] == 0 else float((squares[0] / squares[1]).sqrt())


@contextlib.contextmanager
def _on_trial(model: nn.Module) -> Iterator[None]:
    """Has `model` converted and in eval mode, and then puts it back."""
    with contextlib.ExitStack() as stack:
        if not fp8_modules(model) and not any(map(is_converted, model.modules())):
            stack.enter_context(positions_given_back())  # other ranks may not be comparing
            convert(model, None)
            stack.callback(revert, model)
        if not fp8_modules(model):
            raise ValueError(f"{type(model).__name__} has no linear layer that can run in FP8")
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # a graph for each recipe would not pay
        yield


@contextlib.contextmanager
def _probing(model: nn.Module, recipes: dict[str, Recipe]) -> Iterator[dict[str, dict[str, Tensor]]]:
    """Has each layer repeat its high-precision calls under each recipe. Gives their `_squares`, by recipe and layer."""
    squares: dict[str, dict[str, Tensor]] = {label: {} for label in recipes}

    def probed(name: str, layer: FP8Module) -> Run:
        run = layer._run

        def probed_run(*args: Any, **kwargs: Any) -> Any:
            results = run(*args, **kwargs)
            for label, recipe in recipes.items():
                with autocast(recipe=recipe):
                    trial = _main_tensor(run(*args, **kwargs))
                squares[label][name] = squares[label].get(name, 0) + _squares(trial, results.output)
            return results

        return probed_run

    with wrapped_runs(model, probed), contextlib.ExitStack() as hooks:
        for layer in fp8_modules(model):  # with a hook, a converted layer runs by itself and not in a block
            if isinstance(layer, Swapped):
                hooks.enter_context(layer.register_forward_hook(lambda *_: None))
        yield squares


def _evaluate(model: nn.Module, batch: Any, loss_fn: Callable[[Any], Tensor] | None) -> tuple[float | None, Tensor]:
    if isinstance(batch, Mapping):
        output = model(**batch)
    else:
        output = model(*batch) if isinstance(batch, (tuple, list)) else model(batch)
    tensor = _main_tensor(output)
    loss: Tensor | None
    if loss_fn is not None:
        loss = loss_fn(output)
    elif isinstance(output, Mapping):
        loss = output.get("loss")
    else:
        loss = output if isinstance(output, Tensor) and output.dim() == 0 else getattr(output, "loss", None)
    return None if loss is None else float(loss), tensor


def compare(
    model: nn.Module,
    batch: Any,
    recipes: Recipes = tuple(RECIPES),
    *,
    loss_fn: Callable[[Any], Tensor] | None = None,
) -> Comparison:
    """Runs `batch` forward in high precision and under each recipe, in eval mode. It leaves `model` as it found it.

    A model with no te_norms module is converted for the while. Delayed scaling starts with no history.

    Args:
        batch: a mapping of keyword arguments, a tuple or list of positional ones, or the only argument.
        recipes: recipes or their names, or a mapping from labels of your own to them.
        loss_fn: gives the loss from the model's output. By default the output's `loss` is used, if it has one.
    """
    labelled, results = _labelled(recipes), {}
    with _on_trial(model):
        with _probing(model, labelled) as squares, autocast(enabled=False):
            base_loss, expected = _evaluate(model, batch, loss_fn)
        if not any(squares.values()):
            raise ValueError(f"the batch ran no FP8 layer of {type(model).__name__}, so there is nothing to compare")
        for label, recipe in labelled.items():
            with autocast(recipe=recipe):
                loss, actual = _evaluate(model, batch, loss_fn)
            errors = [(name or "(the model)", _relative(sums)) for name, sums in squares[label].items()]
            errors.sort(key=lambda item: -math.inf if math.isnan(item[1]) else -item[1])
            change = None if loss is None or base_loss is None else loss - base_loss
            results[label] = RecipeResult(loss, change, _relative(_squares(actual, expected)), dict(errors))
    return Comparison(base_loss, results)
