"""`autocast`: the recipe in force, and how a module finds it again when its forward is recomputed."""

import contextlib
import threading
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from te_norms.quantization.cohort import whole_process
from te_norms.quantization.delayed_ops import group_key, start_step
from te_norms.quantization.recall import (
    NO_CHECKPOINT,
    ForwardMemory,
    checkpoint_region,
    in_backward,
    in_function_forward,
    may_see_backward,
)
from te_norms.quantization.recipes import Recipe, as_recipe
from te_norms.runtime.internals import NO_BACKWARD, backward_id
from te_norms.runtime.transforms import unsupported_transform


class Settings(NamedTuple):
    recipe: Recipe | None = None  # None, unless FP8 is on or amaxes are being recorded
    enabled: bool = False
    calibrating: bool = False
    group: Any = None
    evaluation: str = "fp8"  # of a bound recipe: what a module does out of training mode

    def __deepcopy__(self, _memo: Any) -> "Settings":
        return self  # a process group cannot be copied


HIGH_PRECISION = Settings()
EVALUATIONS = ("fp8", "cached", "high_precision")


class _Traced(NamedTuple):
    """An `autocast` that compiled code has entered."""

    settings: Settings
    outer: Any


class _Entry(NamedTuple):
    """An `autocast`, and where it was entered."""

    settings: Settings | None = None
    region: tuple[Any, bool] = NO_CHECKPOINT
    backward: int = NO_BACKWARD
    owner: Any = None
    outer: Any = None
    outer_traced: _Traced | None = None


class _Context:
    def __init__(self) -> None:
        self.entry = _Entry()
        self.traced: _Traced | None = None  # inside `entry`
        self.updates_paused = False


class _Thread(threading.local):
    """Dynamo cannot trace a ContextVar, and loses a write to a thread-local. It keeps one to an object inside that."""

    def __init__(self) -> None:
        self.context = _Context()


THREAD = _Thread()


def enclosing_settings() -> Settings | None:
    """Those of this thread's innermost `autocast`."""
    context = THREAD.context
    if context.traced is not None:
        return context.traced.settings
    return _AROUND_GRAPH.settings if torch.compiler.is_compiling() else context.entry.settings


def resolve(memory: ForwardMemory[Any], bound: Settings | None) -> Any:
    """The settings for this forward: an enclosing `autocast`'s, else `bound`; in a recompute, the original's."""
    settings, region, backward, _, _, _ = THREAD.context.entry
    settings = settings or bound
    if in_backward():
        return memory.recall(settings) if backward == NO_BACKWARD else memory.recomputing_with(settings)
    # An autocast inside the checkpointed function needs no record, since the recompute enters it again.
    # Under `no_grad` a module is still recomputed if a checkpoint encloses it.
    recomputable = may_see_backward() or checkpoint_region()[0] is not None
    if recomputable and (region == NO_CHECKPOINT or region != checkpoint_region()):
        memory.record(settings)
    return settings


class _AroundGraph(types.ModuleType):
    """The `autocast` around a compiled function.

    Dynamo does not trace the attributes of a Python module: it reads them, and its guards read them again before each
    call. So a recompute selects the graph of its forward, though that forward's `autocast` has exited.
    """

    _memory: ForwardMemory[Settings | None] = ForwardMemory()

    @property
    def settings(self) -> Settings | None:
        return resolve(self._memory, None)

    @property
    def reruns_with_gradients(self) -> bool:
        return in_function_forward()


_AROUND_GRAPH = _AroundGraph("te_norms.around_graph")


def is_training() -> bool:
    """`may_see_backward`, in compiled code too."""
    if not torch.compiler.is_compiling():
        return may_see_backward()
    return torch.is_grad_enabled() or _AROUND_GRAPH.reruns_with_gradients


def starts_step(entering_delayed: bool = False) -> bool:
    """Whether delayed scales may move now. In a graph, `start_step` decides the rest as it runs."""
    outer = enclosing_settings()
    # Only a delayed autocast starts a step, so any other around it does not count.
    outermost = outer is None or (entering_delayed and (outer.recipe is None or not outer.recipe._rule_key))
    if not outermost or THREAD.context.updates_paused or unsupported_transform(()):
        return False
    return torch.compiler.is_compiling() or (may_see_backward() and not in_backward())


@contextlib.contextmanager
def updates_paused() -> Iterator[None]:
    context = THREAD.context
    previous = context.updates_paused
    try:
        context.updates_paused = True
        yield
    finally:
        context.updates_paused = previous


class autocast(contextlib.ContextDecorator):
    """Runs the te_norms modules inside it in FP8, in this thread. Backward needs no context.

    `recipe` is a recipe or its name; the default is current scaling. `enabled=False` forces high precision, and with
    `calibrating=True` records amaxes for delayed scaling. Delayed amaxes are reduced over `amax_reduction_group`,
    by default all ranks. It also decorates a function.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | str | None = None,
        amax_reduction_group: Any = None,
    ) -> None:
        if isinstance(enabled, (Recipe, str)):
            raise TypeError("autocast's first argument is `enabled`; pass the recipe as recipe=...")
        runs = enabled or calibrating
        recipe = as_recipe(recipe if recipe is not None else "delayed" if calibrating else "current", runs)
        if calibrating and recipe._rule is None:
            raise ValueError(f"calibrating=True needs DelayedScaling: {type(recipe).__name__} keeps no amax history")
        self._settings = Settings(recipe if runs else None, enabled, calibrating, amax_reduction_group)

    def __enter__(self) -> None:
        settings, context = self._settings, THREAD.context
        recipe = settings.recipe
        if torch.compiler.is_compiling():
            if recipe is not None and recipe._rule_key and starts_step(True):
                start_step([], recipe._rule_key, group_key(settings.group), torch.is_grad_enabled())
            context.traced = _Traced(settings, context.traced)
            return
        if recipe is not None and (rule := recipe._rule) is not None and starts_step(True):
            whole_process(settings.group, rule.reduce_amax).start_step(rule, settings.group)
        entry = _Entry(settings, checkpoint_region(), backward_id(), self, context.entry, context.traced)
        context.entry, context.traced = entry, None  # last, since nothing calls `__exit__` if this is interrupted

    def __exit__(self, *_: object) -> None:
        context = THREAD.context
        if context.traced is not None:
            context.traced = context.traced.outer
            return
        entry = context.entry
        while entry.owner is not self:  # an inner context was interrupted as it left
            entry = entry.outer
            if entry is None:
                raise RuntimeError("this autocast is not open in this thread")
        context.entry, context.traced = entry.outer, entry.outer_traced


def fp8_autocast(
    enabled: bool = True, calibrating: bool = False, fp8_recipe: Recipe | str | None = None, fp8_group: Any = None
) -> autocast:
    """`autocast` under Transformer Engine's older names."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)
