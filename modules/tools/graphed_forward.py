"""What stands between a module and PyTorch's graphed callables, which take and give nothing but tensors."""

import contextlib
import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from te_norms.modules.binding import fp8_modules, update_hooks
from te_norms.quantization.autocast import Settings, autocast, enclosing_settings
from te_norms.quantization.recall import in_backward
from te_norms.runtime.changes import Snapshot
from te_norms.runtime.internals import tree_flatten, tree_unflatten

MICROBATCH = "is_first_microbatch"


class Skeleton:
    """A nest of containers with its tensors taken out."""

    def __init__(self, tree: Any) -> None:
        leaves, self._spec = tree_flatten(tree)
        self._leaves = [_Hole(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and (self._spec, self._leaves) == (other._spec, other._leaves)

    def __repr__(self) -> str:
        return repr(tree_unflatten(self._leaves, self._spec))

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, _Hole) else leaf for leaf in self._leaves]
        return tree_unflatten(leaves, self._spec)

    def drops_gradient_of(self, tensors: Sequence[Tensor]) -> bool:
        holes = [leaf for leaf in self._leaves if isinstance(leaf, _Hole)]
        return any(t.requires_grad and not hole.requires_grad for t, hole in zip(tensors, holes, strict=True))


class _Hole:
    def __init__(self, tensor: Tensor) -> None:
        self.kind, self.requires_grad = (tuple(tensor.shape), tensor.dtype, tensor.device), tensor.requires_grad

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hole) and self.kind == other.kind

    def __repr__(self) -> str:
        return "<{} {} on {}>".format(*self.kind)


def tensors_in(tree: Any) -> tuple[Tensor, ...]:
    return tuple(leaf for leaf in tree_flatten(tree)[0] if isinstance(leaf, Tensor))


def _call_tree(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return tuple(args), dict(sorted(kwargs.items()))


def _meaning(settings: Settings) -> tuple[Any, ...]:
    recipe = settings.recipe
    return () if recipe is None else (recipe._scheme, recipe._rule, settings.enabled)


def _entered(settings: Settings | None) -> contextlib.AbstractContextManager[None]:
    if settings is None:
        return contextlib.nullcontext()
    return autocast(settings.enabled, settings.calibrating, settings.recipe, settings.group)


class Capture(nn.Module):
    """One kind of call of `module`, from tensors to tensors. The module's own hooks stay outside the graph."""

    def __init__(
        self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any], settings: Settings | None
    ) -> None:
        super().__init__()
        self.module, self.settings = module, settings
        self._eager: Any = module.forward._eager if isinstance(module.forward, GraphedForward) else module.forward
        call = _call_tree(args, kwargs)
        self.arguments, self.samples = Skeleton(call), tensors_in(call)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = self.arguments.filled(tensors)
        with _entered(self.settings):
            result = self._eager(*args, **kwargs)
        self.results = Skeleton(result)
        # The graphs read these by address, whatever becomes of the modules' caches.
        self.cached_weights = [module._weight_cache.operands for module in fp8_modules(self.module)]
        return tensors_in(result)


def _own_gradients(node: Any) -> None:
    """Autograd would adopt a graph's buffer as `.grad`, and the next microbatch overwrite it."""
    to_leaf = [hasattr(function, "variable") for function, _ in node.next_functions]

    def clone(gradients: Sequence[Tensor | None], _: Any) -> tuple[Tensor | None, ...]:
        return tuple(g.clone() if leaf and g is not None else g for g, leaf in zip(gradients, to_leaf, strict=True))

    node.register_hook(clone)


class GraphedForward:
    """A module's `forward`, as graphs: one `Capture`, or one for the first microbatch and one for the others."""

    def __init__(self, captures: Sequence[Capture], clone_gradients: bool) -> None:
        self._captures, self._clone_gradients = captures, clone_gradients
        self._module, self._settings = captures[0].module, captures[0].settings
        self._eager: Callable[..., Any] = captures[0]._eager
        self._training = self._module.training
        self._members = fp8_modules(self._module)
        self._recipes = self._recipes_under(self._settings)
        self._delayed_members = [member for member in self._members if member._scaling.graphed]
        self._cached_versions: Any = None
        self._runs = 0
        self._inner_updates = [hook for child in self._module.children() for hook in update_hooks(child)]

    @property
    def is_reset(self) -> bool:
        return not self._captures

    def reset(self) -> None:
        """Frees the graphs and their buffers. The module cannot be called until it is graphed again."""
        if self.is_reset:
            return
        self._captures = ()
        for member in self._members:
            member._weight_cache.clear()
        gc.collect()  # torch keeps its graphs in reference cycles

    def _check_not_reset(self) -> None:
        if self.is_reset:
            raise RuntimeError(f"this graphed {type(self._module).__name__} has been reset: graph it again to use it")

    def _recipes_under(self, settings: Settings | None) -> list[tuple[Any, ...]]:
        return [_meaning(settings or module._bound) for module in self._members]

    def _check_recipe(self) -> None:
        kept_out_of_fp8 = self._settings is not None and self._settings.recipe is None
        if not kept_out_of_fp8 and self._recipes_under(enclosing_settings() or self._settings) != self._recipes:
            raise RuntimeError(f"{type(self._module).__name__} was graphed under another recipe than it is called in")

    def _capture_for(self, kwargs: dict[str, Any]) -> Capture:
        if len(self._captures) == 1:
            return self._captures[0]
        first = kwargs.get(MICROBATCH)
        if not isinstance(first, bool):
            raise TypeError(f"cache_quantized_params=True needs the keyword {MICROBATCH}=True or False, got {first!r}")
        return self._captures[0 if first else 1]

    def _check_weights_are_cached(self, first: bool) -> None:
        versions = Snapshot(self._module.parameters())
        if first:
            self._cached_versions = versions
        elif versions != self._cached_versions:
            raise RuntimeError(f"the weights have changed since the last call with {MICROBATCH}=True")

    def _check_is_latest(self, run: int, _gradients: Any) -> None:
        self._check_not_reset()
        if run != self._runs:
            raise RuntimeError("a graphed module keeps the activations of one forward, and has run another since")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._check_not_reset()
        if self._module.training != self._training:
            with _entered(enclosing_settings() or self._settings):
                return self._eager(*args, **kwargs)
        capture, call = self._capture_for(kwargs), _call_tree(args, kwargs)
        tensors = tensors_in(call)
        if Skeleton(call) != capture.arguments:
            raise ValueError(f"the graph was captured for the arguments {capture.arguments}, got {Skeleton(call)}")
        if capture.arguments.drops_gradient_of(tensors):
            raise ValueError("an argument requires a gradient, and its sample did not")
        self._check_recipe()
        if len(self._captures) > 1:
            self._check_weights_are_cached(kwargs[MICROBATCH])
        with _entered(self._settings):  # which updates delayed scales, unless an outer context has
            for update in self._inner_updates:  # a CUDA graph runs no hook of a submodule
                update(self._module, args)
            for member in self._delayed_members:  # nor their own start of a step
                member._precision(member._scaling.scale.device)
            outputs = capture.forward(*tensors)
        self._runs += not in_backward()  # a recompute writes the same activations again
        node = next((out.grad_fn for out in outputs if out.grad_fn is not None), None)
        if node is not None:
            node.register_prehook(functools.partial(self._check_is_latest, self._runs))
            if self._clone_gradients:
                _own_gradients(node)
        return capture.results.filled(outputs)
