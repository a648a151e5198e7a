"""`h = x + residual; return block(h), h` in each library, and what turns its FP8 on."""

import contextlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import te_norms
from te_norms.cli.bench.plan import DTYPE, EPS, OURS, Entrant
from te_norms.quantization.recipes import RECIPES

SAVES_FP8 = "saving fc1 in FP8"
Context = Callable[[], contextlib.AbstractContextManager[Any]]


class Shape(NamedTuple):
    hidden: int
    inner: int  # the MLP's width, or the outputs of a lone Linear
    activation: str | None  # None for a norm and one Linear
    gpt: bool = False  # LayerNorm and biases, where Llama has RMSNorm and none

    @property
    def layers(self) -> list[tuple[int, int]]:
        """The inputs and outputs of each Linear."""
        if self.activation is None:
            return [(self.hidden, self.inner)]
        return [(self.hidden, self.inner * (2 if self.activation == "swiglu" else 1)), (self.inner, self.hidden)]


class _PlainBlock(nn.Module):
    def __init__(self, shape: Shape, device: torch.device) -> None:
        super().__init__()
        self.activation = shape.activation
        self.norm = (nn.LayerNorm if shape.gpt else nn.RMSNorm)(shape.hidden, EPS, device=device, dtype=DTYPE)
        self.layers = nn.ModuleList(linear("torch", *sizes, shape.gpt, device) for sizes in shape.layers)

    def forward(self, x: Tensor, *, residual: Tensor) -> tuple[Tensor, Tensor]:
        h = x + residual
        y = self.layers[0](self.norm(h))
        if self.activation == "swiglu":
            gate, up = y.chunk(2, -1)
            y = self.layers[1](F.silu(gate) * up)
        elif self.activation == "gelu":
            y = self.layers[1](F.gelu(y, approximate="tanh"))
        return y, h


class _AfterAdd(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor, *, residual: Tensor) -> tuple[Tensor, Tensor]:
        h = x + residual
        return self.module(h), h


def package_of(library: str) -> Any:
    if library == OURS:
        return te_norms
    import transformer_engine.pytorch

    return transformer_engine.pytorch


def linear(library: str, inputs: int, outputs: int, bias: bool, device: torch.device) -> nn.Module:
    if library in (OURS, "te"):
        return package_of(library).Linear(inputs, outputs, bias=bias, params_dtype=DTYPE, device=device)
    layer = nn.Linear(inputs, outputs, bias, device, DTYPE)
    nn.init.normal_(layer.weight, std=0.023)  # as in the other two, since a GEMM's speed depends on its data
    return layer


def block(entrant: Entrant, shape: Shape, device: torch.device) -> nn.Module:
    """A module that is called as `y, h = module(x, residual=residual)`."""
    if entrant.library not in (OURS, "te"):
        return _PlainBlock(shape, device)
    package = package_of(entrant.library)
    normalization = "LayerNorm" if shape.gpt else "RMSNorm"
    options = {"bias": shape.gpt, "normalization": normalization, "params_dtype": DTYPE, "device": device}
    if entrant.variant == SAVES_FP8:
        options["save_fc1_output_in_fp8"] = True
    if shape.activation is None:
        module = package.LayerNormLinear(shape.hidden, shape.inner, EPS, **options)
    else:
        module = package.LayerNormMLP(shape.hidden, shape.inner, EPS, activation=shape.activation, **options)
    return module if entrant.library == OURS else _AfterAdd(module)


def enable_fp8(entrant: Entrant, model: nn.Module, bind: bool = False) -> Context:
    """Readies `model` for the entrant's recipe, and returns the context of its forward pass.

    te_norms runs under `autocast`, as Transformer Engine must, unless it is compiled or `bind` is set.
    """
    if entrant.recipe is None:
        return contextlib.nullcontext
    if entrant.library == "torchao":
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        name = "tensorwise" if entrant.recipe == "current" else "rowwise"
        convert_to_float8_training(model, config=Float8LinearConfig.from_recipe_name(name))
    elif entrant.library == "te":
        from transformer_engine.common import recipe

        return partial(package_of("te").autocast, recipe=getattr(recipe, RECIPES[str(entrant.recipe)].__name__)())
    elif entrant.library == OURS and not (bind or entrant.compiled):
        return partial(te_norms.autocast, recipe=entrant.recipe)
    elif entrant.library == OURS:
        te_norms.set_recipe(model, entrant.recipe)
    return contextlib.nullcontext


def compile_each(layers: Iterable[nn.Module]) -> None:
    """Layers of one shape then share one compiled graph."""
    for layer in layers:
        layer.compile(fullgraph=True, dynamic=False)
