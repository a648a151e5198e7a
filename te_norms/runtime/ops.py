"""Op registration: a plain call in eager mode, one opaque node in a traced graph."""

import functools
import importlib
import inspect
import itertools
import sys
import typing
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from te_norms.runtime.internals import declare_ordered_effect, dispatch_mode_count, traced_graph
from te_norms.runtime.layouts import leaves as leaves_of
from te_norms.runtime.options import decode, encode, specialized
from te_norms.runtime.released import RELEASED_OP_NAMES
from te_norms.runtime.replay import replayed
from te_norms.runtime.sizes import RECORDING
from te_norms.runtime.transforms import refuse_transforms

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LIBRARY = torch.library.Library("te_norms", "FRAGMENT")
_SCHEMA_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", int: "SymInt", tuple[Tensor, ...]: "Tensor[]"}


def _is_record(annotation: Any) -> bool:
    return hasattr(annotation, "_fields")


def _schema_type(annotation: Any) -> str:
    """A NamedTuple of tensors travels as a list, and any other options as text."""
    if _is_record(annotation) and Tensor in annotation.__annotations__.values():
        return "Tensor?[]"
    return _SCHEMA_TYPES.get(annotation, "str")


def _received(annotation: Any, value: Any) -> Any:
    if isinstance(value, str):
        return decode(value)
    return getattr(annotation, "_make", tuple)(value) if isinstance(value, (list, tuple)) else value


def _leaf_count(annotation: Any) -> int:
    return sum(map(_leaf_count, annotation.__annotations__.values())) if _is_record(annotation) else 1


def _unflatten(annotation: Any, leaves: Iterator[Tensor | None]) -> Any:
    if not _is_record(annotation):
        return next(leaves)
    return annotation(*(_unflatten(field, leaves) for field in annotation.__annotations__.values()))


def _fold(amax: Tensor, seen: Tensor) -> None:
    if hasattr(amax, "raise_to"):  # it stands for state that the graph does not hold
        amax.raise_to(seen)
    else:
        amax.copy_(torch.maximum(amax, seen.view_as(amax)))


def define_op(name: str, schema: str, implementation: Callable[..., Any]) -> Any:
    """Registers a pure op that serves as its own fake implementation."""
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    torch.library.register_fake(f"te_norms::{name}", implementation, lib=_LIBRARY)
    return getattr(torch.ops.te_norms, name).default


def keep_only_results() -> None:
    """For an op's recording: "reduce-overhead" refuses a graph that keeps any other memory."""
    if RECORDING.recorder is not None:
        RECORDING.recorder.leaves_no_memory = True


def _through_replay(body: Callable[..., Any], as_text: list[bool]) -> Callable[..., Any]:
    """`body`, from a recording for each value of its options."""

    def with_options_first(*arguments: Any) -> Any:
        keep_only_results()
        options, others = iter(arguments), iter(arguments[-1])
        return body(*[next(options if text else others) for text in as_text])

    def run(*values: Any) -> Any:
        options = tuple([value for value, text in zip(values, as_text, strict=True) if text])
        others = tuple([value for value, text in zip(values, as_text, strict=True) if not text])
        device = next(value.device for value in leaves_of(others) if isinstance(value, Tensor))
        return replayed(with_options_first, options, device, others)

    with_options_first.__name__ = body.__name__
    return run


def replayable_op(body: _Function) -> _Function:
    """An `op` that acts through `steps` alone. A compiled graph then replays it, as eager mode does a whole pass."""
    return op(body, replays=True)


def op(body: _Function, replays: bool = False) -> _Function:
    """Registers `body` as `torch.ops.te_norms.<name>`, with the schema that its annotations give.

    `body` takes positional arguments and returns a tensor or nested NamedTuples of optional tensors. It serves as
    its own fake implementation, so it only allocates when its inputs hold no data.

    A last parameter named `amax` is raised in place. The registered op stays pure, since a declared mutation fails
    under compiled checkpointing: it returns the amax that it saw, and the caller folds that in.
    """
    hints = typing.get_type_hints(body)
    names = list(inspect.signature(body).parameters)
    records_amax = names[-1] == "amax"
    annotations = [hints[name] for name in names]
    as_text = [_schema_type(annotation) == "str" for annotation in annotations]
    parameters = [f"{_schema_type(hints[name])} {name}" for name in names]
    if records_amax:
        parameters[-1] = "bool with_amax"
    result_count = _leaf_count(hints["return"]) + records_amax
    results = "Tensor" if result_count == 1 else f"({', '.join(['Tensor?'] * result_count)})"
    run = _through_replay(body, as_text) if replays else body

    def implementation(*arguments: Any) -> Any:
        values = list(map(_received, annotations, arguments))
        if records_amax:
            like = next(value for value in values if isinstance(value, Tensor))
            values[-1] = like.new_zeros(1, dtype=torch.float32) if values[-1] else None
        leaves = leaves_of(run(*values)) + values[-1:] * records_amax
        return leaves[0] if result_count == 1 else tuple(leaves)

    op_name = RELEASED_OP_NAMES.get(body.__name__, body.__name__)
    registered = define_op(op_name, f"({', '.join(parameters)}) -> {results}", implementation)

    @functools.wraps(body)
    def call(*arguments: Any) -> Any:
        if not dispatch_mode_count():
            return body(*arguments)
        values = [encode(value) if text else value for value, text in zip(arguments, as_text, strict=True)]
        amax = arguments[-1] if records_amax else None
        if records_amax:
            values[-1] = amax is not None
        leaves = registered(*values)
        if amax is not None:
            _fold(amax, leaves[-1])
        return _unflatten(hints["return"], iter([leaves] if result_count == 1 else leaves))

    return typing.cast(_Function, call)


GRAPH_ENTRIES: list[Callable[..., Any]] = []


def graph_entry(function: _Function) -> _Function:
    """Has Dynamo record a call to `function` unread, leaving AOTAutograd to trace the ops inside it.

    The body may then use caches and any other Python. Its arguments must be tensors, constants and tuples of them,
    named or not, and it must get every tensor that it uses through them.
    """

    @functools.wraps(function)
    def in_graph(*arguments: Any) -> Any:
        return function(*specialized(arguments))

    GRAPH_ENTRIES.append(in_graph)
    if "te_norms.runtime.dynamo" in sys.modules:  # defined after the first compilation
        torch.compiler.allow_in_graph(in_graph)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        refuse_transforms(arguments)
        if not torch.compiler.is_dynamo_compiling():
            return function(*arguments)
        # Dynamo runs imports as it traces. Registering here keeps it, and Triton, out of `import te_norms`.
        import te_norms.runtime.dynamo  # noqa: F401

        return in_graph(*arguments)

    return typing.cast(_Function, call)


def _never_recomputed(registered: Any, arguments: tuple[Any, ...]) -> Any:
    """Calls an op, exempting it from any traced checkpoint: an effect cannot be repeated in a compiled backward."""
    if (graph := traced_graph()) is None:
        return registered(*arguments)
    nodes = graph.nodes
    before = len(nodes)
    result = registered(*arguments)
    for node in itertools.islice(reversed(nodes), len(nodes) - before):
        node.meta.pop("recompute", None)
    return result


def effect(schema: str, fake: Callable[..., Any] = lambda *_: None) -> Callable[[_Function], _Function]:
    """Registers a function as an op with side effects: a compiled graph runs each such op once, and in order."""

    def register(body: _Function) -> _Function:
        name = f"te_norms::{body.__name__}"
        _LIBRARY.define(body.__name__ + schema, tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(body.__name__, body, "CompositeExplicitAutograd")
        torch.library.register_fake(name, fake, lib=_LIBRARY)
        declare_ordered_effect(name, _LIBRARY)
        registered = torch.fx.has_side_effect(getattr(torch.ops.te_norms, body.__name__).default)

        def call(*arguments: Any) -> Any:
            return _never_recomputed(registered, arguments)

        call.__name__ = call.__qualname__ = body.__name__
        entry = graph_entry(call)
        torch.fx.has_side_effect(GRAPH_ENTRIES[-1])
        return typing.cast(_Function, entry)

    return register


def lazy_module(name: str) -> Callable[[], Any]:
    """A getter for a module that needs Triton."""
    return functools.cache(functools.partial(importlib.import_module, name))
