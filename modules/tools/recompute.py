"""`checkpoint`: PyTorch's, under Transformer Engine's keywords. The modules find their recipe again by themselves."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint as stock

from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import refuse_unless_default

_UNSUPPORTED: dict[str, object] = {"distribute_saved_activations": False}
_NON_REENTRANT_ONLY = {"determinism_check": "default", "debug": False}


def _copy_states(tracker: Any) -> dict[str, Any]:
    states = tracker.get_states()
    return {name: s.clone_state() if isinstance(s, torch.Generator) else s for name, s in states.items()}


@contextlib.contextmanager
def _rewound(tracker: Any, states: dict[str, Any]) -> Iterator[None]:
    current = dict(tracker.get_states())
    tracker.set_states(states)
    try:
        yield
    finally:
        tracker.set_states(current)


def _recomputable(function: Callable[..., Any], get_tracker: Any, context_fn: Any) -> Callable[..., Any]:
    """`function` for one checkpoint: its first call is the forward, and any other a recompute."""
    forward_context, recompute_context = context_fn()
    tracker = None if get_tracker is None else get_tracker()
    start: list[dict[str, Any]] = []

    def run(*args: Any) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(recompute_context if start else forward_context)
            if not start:
                start.append({} if tracker is None else _copy_states(tracker))
            elif tracker is not None:
                stack.enter_context(_rewound(tracker, start[0]))
                tracker.set_states(_copy_states(tracker))  # a second recompute starts from the same states
            return function(*args)

    return run


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool = True,
    distribute_saved_activations: bool = False,
    tp_group: Any = None,
    get_rng_state_tracker: Callable[[], Any] | None = None,
    context_fn: Callable[[], tuple[Any, Any]] = stock.noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """Runs `function(*args, **kwargs)` now, saving only its arguments, and again in backward.

    The tracker that `get_rng_state_tracker` returns is rewound for the recompute. `tp_group` only says where
    `distribute_saved_activations` would send the activations, and that is refused. The rest is as in PyTorch.
    """
    refuse_unless_default("checkpoint", {"distribute_saved_activations": distribute_saved_activations}, _UNSUPPORTED)
    if use_reentrant and any(isinstance(arg, QuantizedTensor) for arg in (*args, *kwargs.values())):
        raise TypeError("a reentrant checkpoint would lose a QuantizedTensor's gradient: pass use_reentrant=False")

    # Tensors go by position, since a reentrant checkpoint gives gradients to no others.
    names = [name for name, value in kwargs.items() if isinstance(value, torch.Tensor)]
    others, count = {name: value for name, value in kwargs.items() if name not in names}, len(args)

    def call(*values: Any) -> Any:
        result = function(*values[:count], **dict(zip(names, values[count:], strict=True)), **others)
        parts = result if isinstance(result, tuple) else (result,)
        if use_reentrant and any(isinstance(part, QuantizedTensor) for part in parts):
            raise TypeError("a reentrant checkpoint cannot return a QuantizedTensor: pass use_reentrant=False")
        return result

    run: Callable[..., Any] = call
    own_context = context_fn if use_reentrant else stock.noop_context_fn  # PyTorch's reentrant mode takes none
    if get_rng_state_tracker is not None or own_context is not stock.noop_context_fn:
        run = _recomputable(call, get_rng_state_tracker, own_context)
    options: dict[str, Any] = {"determinism_check": determinism_check, "debug": debug}
    if use_reentrant:
        refuse_unless_default("checkpoint with use_reentrant=True", options, _NON_REENTRANT_ONLY)
    elif context_fn is not stock.noop_context_fn:
        options["context_fn"] = context_fn
    values = (*args, *[kwargs[name] for name in names])
    return stock.checkpoint(run, *values, use_reentrant=use_reentrant, preserve_rng_state=preserve_rng_state, **options)
