"""The norm table: RMSNorm and LayerNorm without quantization, through each library's public function and autograd."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import te_norms
from te_norms.cli.bench.plan import EPS, OURS, Call, Entrant, Row, Settings, Work, runnable


def _function(library: str, centered: bool) -> Callable[..., Tensor]:
    """Takes the input, the weight and, if `centered`, the bias."""
    if library == OURS:
        return partial(te_norms.layer_norm if centered else te_norms.rms_norm, eps=EPS)
    if library == "torch":
        norm: Callable[..., Tensor] = F.layer_norm if centered else F.rms_norm
        return lambda x, *parameters: norm(x, x.shape[-1:], *parameters, EPS)
    from liger_kernel.ops import LigerLayerNormFunction, LigerRMSNormFunction

    if centered:
        return lambda *inputs: LigerLayerNormFunction.apply(*inputs, EPS)
    return lambda *inputs: LigerRMSNormFunction.apply(*inputs, EPS, 0.0, "llama", False)  # leaves the gradient intact


def _call(norm: Callable[..., Tensor], centered: bool, passes: str, shape: tuple[int, int], settings: Settings) -> Call:
    shapes = [shape, shape[1:], shape[1:]][: 3 if centered else 2]
    inputs = [settings.random(*each).requires_grad_() for each in shapes]
    if passes == "forward":
        return partial(norm, *inputs)
    dy = settings.random(*shape)
    if passes == "backward":
        return partial(torch.autograd.grad, norm(*inputs), inputs, dy, retain_graph=True)
    return lambda: torch.autograd.grad(norm(*inputs), inputs, dy)


def _build(
    centered: bool, passes: str, shape: tuple[int, int], sets: int, settings: Settings, entrant: Entrant
) -> Work:
    norm = _function(entrant.library, centered)
    return Work([_call(norm, centered, passes, shape, settings) for _ in range(sets)])


def rows(settings: Settings) -> Iterator[Row]:
    entrants = runnable(settings, [Entrant(OURS), Entrant("liger"), Entrant("torch")])
    large, small = (settings.size(16384), settings.size(4096)), (16, settings.size(4096))
    for name, centered in (("rms", False), ("ln", True)):
        for passes, element_bytes in (("forward", 4), ("backward", 6)):
            build = partial(_build, centered, passes, large, settings.buffer_sets, settings)
            yield Row(f"{name} {passes}", large, entrants, build, True, 0.01, element_bytes * large[0] * large[1])
        for passes in ("forward", "both"):
            build = partial(_build, centered, passes, small, 1, settings)
            yield Row(f"{name} {passes}, host", small, entrants, build, round_seconds=0.02, profiled=False)
