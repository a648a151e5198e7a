"""A whole pass as one op of a compiled graph, which then runs it from one replay, as eager mode does.

The pass is first traced op by op. That shows which of its results are new tensors and which amaxes it raises. The one
op then supplies those, and the compiler drops the others, which nothing reads any more.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_norms.runtime.internals import dispatch_modes, is_tracing
from te_norms.runtime.layouts import leaves, mapped
from te_norms.runtime.ops import define_op, keep_only_results
from te_norms.runtime.options import decode, encode
from te_norms.runtime.replay import replayed
from te_norms.runtime.stand_in import StandIn, view_of
from te_norms.runtime.steps import from_torch


class _Argument(NamedTuple):
    """Where the op finds a leaf of the pass's arguments."""

    kind: str  # "tensor", "size" or "amax"
    place: int


def traces_whole_passes() -> bool:
    """Not in a checkpoint: its policy names single ops, and its recompute leaves out those that backward can spare.

    Nor in an exported program, which a later release must run.
    """
    if not is_tracing() or torch.compiler.is_exporting() or "recompute" in torch.fx.traceback.get_current_meta():
        return False
    return all(mode.is_infra_mode() for mode in dispatch_modes())


def _unshared(results: Sequence[Any], inputs: Sequence[Any]) -> list[Tensor]:
    """An op's results may share memory neither with its inputs nor with each other."""

    def storage(tensor: Any) -> Any:
        return tensor.storage if isinstance(tensor, StandIn) else tensor.untyped_storage()

    taken, own = set(map(storage, inputs)), []
    copy = functools.partial(torch.clone, memory_format=torch.contiguous_format)
    for result in results:
        own.append(from_torch(result.shape, result.dtype, copy, result) if storage(result) in taken else result)
        taken.add(storage(result))
    return own


def _register(function: Callable[..., Any]) -> Any:
    def run(text: str, tensors: tuple[Any, ...], sizes: tuple[Any, ...]) -> tuple[Tensor, ...]:
        keep_only_results()
        options, outline, returned = decode(text)

        def fetch(leaf: Any) -> Any:
            if not isinstance(leaf, _Argument):
                return leaf
            if leaf.kind == "amax":
                return view_of(tensors[-1], torch.float32, 4 * leaf.place, (1,), (1,))
            return (tensors if leaf.kind == "tensor" else sizes)[leaf.place]

        results = leaves(function(options, *mapped(fetch, outline, _Argument)))
        return tuple(_unshared([results[position] for position in returned], tensors))

    def implementation(text: str, tensors: list[Tensor], sizes: list[int], amaxes: int) -> list[Tensor]:
        seen = [tensors[0].new_zeros(amaxes, dtype=torch.float32)] if amaxes else []
        return [*replayed(run, (text,), tensors[0].device, (*tensors, *seen), tuple(sizes)), *seen]

    run.__name__ = function.__name__
    return define_op(
        function.__name__, "(str text, Tensor[] tensors, SymInt[] sizes, int amaxes) -> Tensor[]", implementation
    )


def one_op(function: Callable[..., Any]) -> Callable[..., Any]:
    """Registers `function(options, *nests)`, which returns a nest. Call the result where `traces_whole_passes`.

    The function must suit `replayed`. It may change no input, except that its ops raise amaxes that have `raise_to`.
    """
    registered = _register(function)

    def call(options: Any, *nests: Any) -> Any:
        found: dict[str, list[Any]] = {"tensor": [], "size": [], "amax": []}
        arguments: dict[int, _Argument] = {}
        raised: dict[int, None] = {}

        def outlined(leaf: Any) -> Any:
            if not (type(leaf) is int or isinstance(leaf, (Tensor, torch.SymInt))):
                return leaf
            kind = "amax" if hasattr(leaf, "raise_to") else "tensor" if isinstance(leaf, Tensor) else "size"
            if kind == "size" or id(leaf) not in arguments:
                arguments[id(leaf)] = _Argument(kind, len(found[kind]))
                found[kind].append(leaf)
            return arguments[id(leaf)]

        def watched(leaf: Any) -> Any:
            if not hasattr(leaf, "raise_to"):
                return leaf
            watcher = leaf.new_zeros(1)
            watcher.raise_to = lambda _: raised.setdefault(arguments[id(leaf)].place)
            return watcher

        outline = mapped(outlined, nests)
        traced = function(options, *mapped(watched, nests))
        new = {id(t): at for at, t in enumerate(leaves(traced)) if isinstance(t, Tensor) and id(t) not in arguments}
        if not (new or raised):
            return traced
        text = encode((options, outline, tuple(new.values())))
        results = registered(text, found["tensor"], found["size"], len(found["amax"]))
        for place in raised:
            found["amax"][place].raise_to(results[-1][place : place + 1])
        replacements = dict(zip(new, results, strict=False))
        return mapped(lambda leaf: replacements.get(id(leaf), leaf), traced)

    return call
