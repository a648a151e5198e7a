"""Weight gradients that do not go to autograd: accumulated into `main_grad`, or put off until `backward_dw`."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_norms.modules.block.layer import Delivery, Layer
from te_norms.modules.block.partial import is_weight_pass_for, refuse_split_backward
from te_norms.modules.block.tensors import Inputs
from te_norms.runtime.checks import check_companion
from te_norms.runtime.internals import call_after_backward, is_tracing, version_of

Deferred = list[Callable[[], None]]


class Accumulation(NamedTuple):
    main_grads: tuple[Tensor, ...] = ()  # one for each parameter of the weight
    overwrite: bool = False
    parts: tuple[Tensor, ...] = ()  # those parameters


def _main_grad(weight: Tensor) -> Tensor:
    main_grad = getattr(weight, "main_grad", None)
    if main_grad is None:
        raise RuntimeError("fuse_wgrad_accumulation=True needs a `main_grad` tensor on each weight")
    if not weight.requires_grad:
        raise RuntimeError("fuse_wgrad_accumulation=True needs all of a layer's weights to be trained, or none")
    if torch.compiler.is_compiling() and hasattr(weight, "grad_added_to_main_grad"):
        raise NotImplementedError("a compiled backward cannot set the weight's `grad_added_to_main_grad`")
    check_companion("main_grad", main_grad, weight.shape, weight)
    return main_grad


def accumulation_for(layer: Layer, is_first_microbatch: bool | None) -> Accumulation:
    if not layer.weight.requires_grad:
        return Accumulation()
    parts = layer.sources()
    overwrite = bool(is_first_microbatch or getattr(parts[0], "overwrite_main_grad", False))
    return Accumulation(tuple([_main_grad(part) for part in parts]), overwrite, parts)


def with_main_grad_dtypes(
    dtypes: tuple[Any, ...], kinds: Any, accumulations: Sequence[Accumulation] | None
) -> tuple[Any, ...]:
    """The flat dtypes of a block's gradients, with each `main_grad`'s in place of its weight's."""
    if accumulations is None:
        return dtypes
    wanted = Inputs.from_flat(dtypes, kinds)
    pairs = zip(wanted.layers, accumulations, strict=True)
    layers = [layer._replace(weight=grads[0].dtype) if grads else layer for layer, (grads, _, _) in pairs]
    return wanted._replace(layers=tuple(layers)).flat()


def _placeholder(weight: Tensor, parts: tuple[Tensor, ...]) -> Tensor | None:
    """Megatron's gradient hooks need autograd to get something, and a flag that tells them to ignore it."""
    if not hasattr(parts[0], "grad_added_to_main_grad"):
        return torch.zeros_like(weight) if is_weight_pass_for(weight) else None
    for part in parts:
        part.grad_added_to_main_grad = True  # type: ignore[attr-defined]
    return torch.zeros_like(weight) if getattr(parts[0], "zero_out_wgrad", False) else torch.empty_like(weight)


def _defer(deferred: Deferred, settle: Callable[[], None]) -> None:
    """A backward that fails takes its entry with it, or every later `backward_dw` would be a step behind."""

    def withdraw() -> None:
        deferred[:] = [entry for entry in deferred if entry is not settle]

    def keep() -> None:
        withdrawal.detach()

    withdrawal = weakref.finalize(keep, withdraw)  # only the pass holds `keep`, and calls it only if it succeeds
    call_after_backward(keep)
    deferred.append(settle)


def _deliver(
    layer: Layer, target: Accumulation, deferred: Deferred | None, multiply: Callable[[], Tensor], operands: Any
) -> Tensor | None:
    main_grads, versions = target.main_grads, [version_of(operand) for operand in operands]

    def settle() -> None:
        if any(version_of(operand) > version for operand, version in zip(operands, versions, strict=True)):
            raise RuntimeError("the layer's input or output gradient was modified in place before backward_dw()")
        with torch.no_grad():
            gradient = multiply()
            for main_grad, part in zip(main_grads, gradient.chunk(len(main_grads) or 1), strict=False):
                (main_grad.copy_ if target.overwrite else main_grad.add_)(part)
        if not main_grads:
            torch.autograd.backward(layer.weight, gradient)

    if deferred is None:
        if is_tracing():
            refuse_split_backward(operands[0])
        settle()
    else:
        _defer(deferred, settle)
    return _placeholder(layer.weight, target.parts) if main_grads else None


def deliveries_for(
    layers: Sequence[Layer], accumulations: Sequence[Accumulation] | None, deferred: Deferred | None
) -> tuple[Delivery, ...]:
    targets = zip(layers, accumulations or [Accumulation()] * len(layers), strict=True)
    return tuple(functools.partial(_deliver, layer, target, deferred) for layer, target in targets)
