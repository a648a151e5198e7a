"""Weight gradients that do not go to autograd: accumulated into `main_grad`, or put off until `backward_dw`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from te_norms.modules.forward_pass import Delivery
from te_norms.runtime.checks import check_companion

# For each layer: its `main_grad`, and whether this call overwrites it.
Accumulation = tuple[tuple[Tensor | None, bool], ...]


def accumulation_for(weights: Sequence[Tensor | None], is_first_microbatch: bool | None) -> Accumulation:
    targets = []
    for weight in weights:
        main_grad = None
        if weight is not None and weight.requires_grad:
            main_grad = getattr(weight, "main_grad", None)
            if main_grad is None:
                raise RuntimeError("fuse_wgrad_accumulation=True needs a `main_grad` tensor on each weight")
            if torch.compiler.is_compiling() and hasattr(weight, "grad_added_to_main_grad"):
                raise NotImplementedError("a compiled backward cannot set the weight's `grad_added_to_main_grad`")
            check_companion("main_grad", main_grad, weight.shape, weight)
        targets.append((main_grad, bool(is_first_microbatch or getattr(weight, "overwrite_main_grad", False))))
    return tuple(targets)


def _placeholder(weight: Tensor) -> Tensor | None:
    """Megatron's gradient hooks need autograd to get something, and a flag that tells them to ignore it."""
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    weight.grad_added_to_main_grad = True
    return torch.zeros_like(weight) if getattr(weight, "zero_out_wgrad", False) else torch.empty_like(weight)


def delivery_for(
    weights: Sequence[Tensor | None],
    gradients: tuple[torch.dtype | None, ...],
    accumulation: Accumulation | None,
    deferred: list[Callable[[], None]] | None,
) -> tuple[tuple[torch.dtype | None, ...], Delivery]:
    """The gradients' dtypes with each `main_grad`'s in place of its weight's, and the function that delivers them."""
    targets = accumulation or ((None, False),) * 2
    dtypes = list(gradients)
    for index, (main_grad, _) in enumerate(targets):
        if main_grad is not None:
            dtypes[4 + 2 * index] = main_grad.dtype

    def deliver(index: int, compute: Callable[[], Tensor]) -> Tensor | None:
        weight, (main_grad, overwrite) = weights[index], targets[index]
        assert weight is not None

        def settle() -> None:
            with torch.no_grad():
                gradient = compute()
                if main_grad is not None:
                    (main_grad.copy_ if overwrite else main_grad.add_)(gradient)
            if main_grad is None:
                torch.autograd.backward(weight, gradient)

        if deferred is None:
            settle()
        else:
            deferred.append(settle)
        return None if main_grad is None else _placeholder(weight)

    return tuple(dtypes), deliver
