"""`autocast`: the recipe in force, and how a module finds it again when its forward is recomputed."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from te_norms.quantization.delayed_ops import group_key, start_step
from te_norms.quantization.delayed_update import update_after_backward
from te_norms.quantization.recall import (
    NO_CHECKPOINT,
    ForwardMemory,
    checkpoint_region,
    in_backward,
    may_see_backward,
)
from te_norms.quantization.recipes import Recipe, as_recipe
from te_norms.runtime.internals import NO_BACKWARD, backward_id


class Settings(NamedTuple):
    recipe: Recipe | None = None  # None, unless FP8 is on or amaxes are being recorded
    enabled: bool = False
    calibrating: bool = False
    group: Any = None

    def __deepcopy__(self, _memo: Any) -> "Settings":
        return self  # a process group cannot be copied


HIGH_PRECISION = Settings()


class _Entry(NamedTuple):
    """An `autocast`, and where it was entered."""

    settings: Settings | None = None
    region: tuple[Any, bool] = NO_CHECKPOINT
    backward: int = NO_BACKWARD


class _Context:
    """A plain global, because Dynamo cannot trace a ContextVar."""

    def __init__(self) -> None:
        self.entry = _Entry()
        self.traced: Settings | None = None  # entered by compiled code, inside `entry`
        self.updates_paused = False

    @property
    def settings(self) -> Settings | None:
        if self.traced is not None:
            return self.traced
        return _AROUND_GRAPH.settings if torch.compiler.is_compiling() else self.entry.settings


CONTEXT = _Context()


def resolve(memory: ForwardMemory[Any], bound: Settings | None) -> Any:
    """The settings for this forward: an enclosing `autocast`'s, else `bound`; in a recompute, the original's."""
    settings, region, backward = CONTEXT.entry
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


_AROUND_GRAPH = _AroundGraph("te_norms.around_graph")


def starts_step(entering_delayed: bool = False) -> bool:
    """Whether delayed scales may move now. In a graph, `start_step` decides the rest as it runs."""
    outer = CONTEXT.settings
    # Only a delayed autocast reduces amaxes over ranks, so any other around it cannot have done its update.
    outermost = outer is None or (entering_delayed and (outer.recipe is None or not outer.recipe._rule_key))
    if not outermost or CONTEXT.updates_paused:
        return False
    return torch.compiler.is_compiling() or (may_see_backward() and not in_backward())


@contextlib.contextmanager
def updates_paused() -> Iterator[None]:
    previous, CONTEXT.updates_paused = CONTEXT.updates_paused, True
    try:
        yield
    finally:
        CONTEXT.updates_paused = previous


class autocast:
    """Runs the te_norms modules inside it in FP8. Backward needs no context.

    `recipe` is a recipe or its name; the default is current scaling. `enabled=False` forces high precision, and with
    `calibrating=True` records amaxes for delayed scaling. Delayed amaxes are reduced over `amax_reduction_group`,
    by default all ranks.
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
        recipe = as_recipe(recipe if recipe is not None else "delayed" if calibrating else "current")
        if calibrating and recipe._rule is None:
            raise ValueError(f"calibrating=True needs DelayedScaling: {type(recipe).__name__} keeps no amax history")
        self._settings = Settings(
            recipe if enabled or calibrating else None, enabled, calibrating, amax_reduction_group
        )
        self._outer: list[tuple[_Entry | None, Settings | None]] = []

    def __enter__(self) -> None:
        settings = self._settings
        recipe = settings.recipe
        if torch.compiler.is_compiling():
            if recipe is not None and recipe._rule_key and starts_step(True):
                start_step([], recipe._rule_key, group_key(settings.group), torch.is_grad_enabled())
            self._outer.append((None, CONTEXT.traced))
            CONTEXT.traced = settings
            return
        rule = recipe._rule if recipe else None
        if starts_step(rule is not None):
            update_after_backward(None, rule, settings.group)
        self._outer.append((CONTEXT.entry, CONTEXT.traced))
        CONTEXT.entry, CONTEXT.traced = _Entry(settings, checkpoint_region(), backward_id()), None

    def __exit__(self, *_: object) -> None:
        entry, CONTEXT.traced = self._outer.pop()
        if entry is not None:
            CONTEXT.entry = entry


def fp8_autocast(
    enabled: bool = True, calibrating: bool = False, fp8_recipe: Recipe | str | None = None, fp8_group: Any = None
) -> autocast:
    """`autocast` under Transformer Engine's older names."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)
