"""`autocast`: the recipe in force, and how a module finds it again when its forward is recomputed."""

import dataclasses
from collections import deque
from typing import Any, NamedTuple

import torch

from te_norms.quantization.delayed import LIVE_STATES
from te_norms.quantization.delayed_update import update_after_backward
from te_norms.quantization.recipes import Recipe, as_recipe


class Settings(NamedTuple):
    recipe: Recipe | None = None  # None, unless FP8 is on or amaxes are being recorded
    enabled: bool = False
    calibrating: bool = False
    group: Any = None
    updates_in_graph: bool = False  # entered inside a compiled function, so each module updates its own scales


HIGH_PRECISION = Settings()


class _Context:
    settings: Settings | None = None  # a plain global, because Dynamo cannot trace a ContextVar


CONTEXT = _Context()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def may_see_backward() -> bool:
    """Whether gradients are on, or off only because a reentrant checkpoint is running its first forward."""
    return torch.is_grad_enabled() or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def starts_step() -> bool:
    """Whether delayed scales may move now."""
    if CONTEXT.settings is not None:
        return False
    return torch.is_grad_enabled() if torch.compiler.is_compiling() else may_see_backward() and not in_backward()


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
        self._outer: list[Settings | None] = []

    def __enter__(self) -> None:
        settings, outer = self._settings, CONTEXT.settings
        if torch.compiler.is_compiling():
            in_graph = starts_step() if outer is None else outer.updates_in_graph
            settings = Settings(settings.recipe, settings.enabled, settings.calibrating, settings.group, in_graph)
        elif starts_step():
            rule = settings.recipe._rule if settings.recipe else None
            update_after_backward(list(LIVE_STATES.values()), rule, settings.group)
        self._outer.append(outer)
        CONTEXT.settings = settings

    def __exit__(self, *_: object) -> None:
        CONTEXT.settings = self._outer.pop()


def fp8_autocast(
    enabled: bool = True, calibrating: bool = False, fp8_recipe: Recipe | str | None = None, fp8_group: Any = None
) -> autocast:
    """`autocast` under Transformer Engine's older names."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)


@dataclasses.dataclass
class _Span:
    """A run of forwards with the same settings, between two of autograd's sequence numbers."""

    settings: Settings
    first: int
    last: int


class SettingsMemory:
    """A module's recent settings. Stock checkpointing reruns a forward after its `autocast` has exited."""

    def __init__(self) -> None:
        self._spans: deque[_Span] = deque(maxlen=64)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return SettingsMemory, ()

    def resolve(self, bound: Settings) -> Settings:
        """The settings for this forward: an enclosing `autocast`'s, else `bound`; in a recompute, the original's."""
        settings = CONTEXT.settings or bound
        spans = self._spans
        if in_backward():
            return self._recall() if spans else settings
        if may_see_backward():
            now = torch._C._autograd._get_sequence_nr()
            if spans and spans[-1].settings == settings:
                spans[-1].last = now
            else:
                spans.append(_Span(settings, now, now))
        return settings

    def _recall(self) -> Settings:
        node = torch._C._current_autograd_node() if len(self._spans) > 1 else None
        if node is None:
            return self._spans[-1].settings
        number = node._sequence_nr()
        # A reentrant checkpoint's node is made before the forward that it reruns; a saved tensor's node, after.
        if "Checkpoint" in node.name():
            return next((span for span in self._spans if span.last > number), self._spans[-1]).settings
        return next((span for span in reversed(self._spans) if span.first <= number), self._spans[0]).settings
