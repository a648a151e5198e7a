"""`Experts` and `GroupedLinear` against a loop over dense layers under the same recipe."""

import torch
from torch import Tensor

import te_norms as te
from te_norms.testing.properties.groups import drawn_choices, drawn_counts
from te_norms.testing.runner import Trial, cases_of

RECIPES = (None, "current", "delayed", "rowwise", "blockwise", "mxfp8")


def dense_layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    layer = te.Linear(weight.shape[1], weight.shape[0], bias=bias is not None, device="meta")
    return torch.func.functional_call(layer, {"weight": weight} | ({} if bias is None else {"bias": bias}), x)


def looped_experts(experts: te.Experts, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """The routing weights multiply the second layer's input, as they do in `Experts`."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(experts.num_experts):
        token, choice = (index == expert).nonzero(as_tuple=True)
        bias = None if experts.fc1_bias is None else experts.fc1_bias[expert]
        hidden, share = dense_layer(x[token], experts.fc1_weight[expert], bias), weights[token, choice, None]
        y = dense_layer(
            (te.activation(hidden, experts.activation) * share).to(x.dtype), experts.fc2_weight[expert], None
        )
        out = out.index_add(0, token, (y if experts.fc2_bias is None else y + share * experts.fc2_bias[expert]).float())
    return out.to(x.dtype)


def assert_same_step(ours: Tensor, looped: Tensor, leaves: dict[str, Tensor], tolerance: float) -> None:
    """The results, and the gradients of `leaves`, differ by at most `tolerance` of their norms."""
    dy = torch.randn(ours.shape, generator=torch.Generator().manual_seed(0)).to(ours)
    steps = [(y, *torch.autograd.grad(y, list(leaves.values()), dy)) for y in (ours, looped)]
    for name, actual, expected in zip(("the result", *leaves), *steps, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
        error, norm = (actual.double() - expected).norm(), expected.double().norm()
        assert error <= tolerance * norm, f"{name} is off by {error / norm:.2g} of its norm"


def tolerance_for(recipe: str | None) -> float:
    """In fp32 both sides cast the same values, but a last bit can move a rare code. FP8's own error is 4% to 9%."""
    return 1e-5 if recipe is None else 1e-2


def _filled(module: torch.nn.Module, seed: int) -> None:
    """Experts differ in magnitude, so that one's scale cannot serve another."""
    dice = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            for part in parameter if parameter.dim() == 3 else (parameter,):
                part.copy_(torch.randn(part.shape, generator=dice) * 0.1 * 2 ** torch.randn((), generator=dice))


def experts_equal_a_loop(
    trial: Trial, recipe: str | None, activation: str, bias: bool, sizes: tuple[int, int], choices: int
) -> None:
    index = drawn_choices(trial, 3, choices, large=trial.device.type == "cuda")
    experts, dice = te.Experts(3, *sizes, activation=activation, bias=bias, device=trial.device), torch.Generator()
    _filled(experts, len(index))
    x = torch.randn(len(index), sizes[0], generator=dice.manual_seed(1)).to(trial.device).requires_grad_()
    weights = torch.rand(index.shape, generator=dice).to(trial.device).requires_grad_()
    with te.autocast(recipe is not None, recipe=recipe):
        ours, looped = experts(x, index, weights), looped_experts(experts, x, index, weights)
    assert_same_step(
        ours, looped, {"x": x, "weights": weights, **dict(experts.named_parameters())}, tolerance_for(recipe)
    )


def grouped_linear_equals_a_loop(trial: Trial, recipe: str | None, single: bool, sizes: tuple[int, int]) -> None:
    counts = drawn_counts(trial, 3, large=trial.device.type == "cuda")
    layer = te.GroupedLinear(3, *sizes, single_grouped_weight=single, device=trial.device)
    _filled(layer, sum(counts))
    x = torch.randn(sum(counts), sizes[0], generator=torch.Generator().manual_seed(1)).to(trial.device).requires_grad_()
    weights = layer._parts("weight")[0] if single else layer._parts("weight")
    with te.autocast(recipe is not None, recipe=recipe):
        ours = layer(x, counts)
        looped = torch.cat(list(map(dense_layer, x.split(counts), weights, layer._parts("bias"))))
    assert_same_step(ours, looped, {"x": x, **dict(layer.named_parameters())}, tolerance_for(recipe))


CASES = [
    *cases_of(
        experts_equal_a_loop,
        1,
        18,
        recipe=RECIPES,
        activation=("swiglu", "gelu", "swiglu", "clamped_swiglu"),
        bias=(False, True),
        sizes=((72, 40), (128, 128), (136, 256)),
        choices=(2, 1, 4),
    ),
    *cases_of(grouped_linear_equals_a_loop, 1, 12, recipe=RECIPES, single=(False, True), sizes=((72, 40), (136, 272))),
]
