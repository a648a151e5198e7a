"""`make_graphed_callables`: PyTorch's, with recipes, keyword arguments and a warm-up that leaves no trace."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from te_norms.modules.binding import fp8_modules
from te_norms.modules.tools.graphed_forward import MICROBATCH, Capture, GraphedForward, tensors_in
from te_norms.quantization.autocast import Settings, autocast, enclosing_settings, updates_paused
from te_norms.quantization.delayed import ScalingState
from te_norms.quantization.recipes import Recipe
from te_norms.runtime.checks import check_size, refuse_unless_default

_OLD_NAMES = {
    "fp8_enabled": "enabled",
    "fp8_calibrating": "calibrating",
    "fp8_recipe": "recipe",
    "fp8_group": "amax_reduction_group",
    "fp8_weight_caching": "cache_quantized_params",
}
_UNSUPPORTED: dict[str, object] = {
    "retain_graph_in_backward": False,
    "pre_warmup_hook": None,
    "post_warmup_hook": None,
    "capture_time_hooks": None,
    "_order": None,
    "_num_layers_per_chunk": None,
    "_reuse_graph_input_output_buffers": False,
}


def _under_new_names(options: dict[str, Any], others: dict[str, Any]) -> dict[str, Any]:
    for old, new in _OLD_NAMES.items():
        if (value := others.pop(old, None)) is not None:
            if options[new] is not None:
                raise ValueError(f"give only one of {old} and {new}")
            options[new] = value
    refuse_unless_default("make_graphed_callables", others, _UNSUPPORTED)
    return options


def _for_each(name: str, values: Any, count: int) -> tuple[Any, ...]:
    if not isinstance(values, tuple):
        return (values,) * count
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} entries for {count} modules")
    return values


def _settings_for(enabled: bool | None, options: dict[str, Any]) -> Settings | None:
    calibrating, recipe, group = bool(options["calibrating"]), options["recipe"], options["amax_reduction_group"]
    if enabled is None and recipe is None and not calibrating:
        if group is not None:
            raise ValueError("amax_reduction_group needs a recipe")
        return enclosing_settings()
    return autocast(not calibrating if enabled is None else enabled, calibrating, recipe, group)._settings


def _check(module: Any, arguments: Any) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"only an nn.Module can be graphed, got {type(module).__name__}")
    if isinstance(module.forward, GraphedForward) and not module.forward.is_reset:
        raise ValueError(f"this {type(module).__name__} is graphed already")
    if any(member._deferred is not None for member in fp8_modules(module)):
        raise NotImplementedError("delay_wgrad_compute=True cannot be graphed")
    if not isinstance(arguments[0], tuple):
        raise TypeError(f"sample_args must be a tuple for each module, got {type(arguments[0]).__name__}")
    _check_on_gpu((*tensors_in(arguments), *module.parameters()))


def _check_on_gpu(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if not tensor.is_cuda:
            raise ValueError(f"a CUDA graph needs its parameters and arguments on a GPU, got one on {tensor.device}")


def _restorer(state: ScalingState) -> Callable[[], None]:
    saved = (state.scale.clone(), state.pending(), state.history.clone()) if state.allocated else None

    def restore() -> None:
        if saved is not None:
            history = F.pad(saved[2], (state.history.shape[1] - saved[2].shape[1], 0))
            state.install(*saved[:2], history, state.scale.device)
        elif state.allocated:
            state.reset(state.history.shape[1], state.scale.device)

    return restore


@contextlib.contextmanager
def _leaving_no_trace(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Puts back, in place, all that a forward and a backward change."""
    together = nn.ModuleList(modules)
    restorers = [_restorer(module._scaling) for module in fp8_modules(together)]
    main_grads = [p.main_grad for p in together.parameters() if getattr(p, "main_grad", None) is not None]  # type: ignore[attr-defined]
    tensors = [(tensor, tensor.clone()) for tensor in (*together.buffers(), *main_grads)]
    devices = {parameter.device for parameter in together.parameters() if parameter.is_cuda}
    try:
        with torch.random.fork_rng(list(devices)), updates_paused():
            yield
    finally:
        for restore in restorers:
            restore()
        with torch.no_grad():
            for tensor, value in tensors:
                tensor.copy_(value)


def _capture(captures: Sequence[Capture], warmups: int, allow_unused_input: bool, pool: Any) -> None:
    """Replaces the `forward` of each with its graphs. A gradient that goes to `main_grad` counts as unused."""
    fused = any(module.fuse_wgrad_accumulation for module in fp8_modules(nn.ModuleList(captures)))
    # Each run of a graph copies its arguments into the samples, so those must not be the caller's.
    samples = tuple(tuple(t.detach().clone().requires_grad_(t.requires_grad) for t in c.samples) for c in captures)
    torch.cuda.make_graphed_callables(tuple(captures), samples, warmups, allow_unused_input or fused, pool)


def _reset(module: Any) -> None:
    module.forward.reset()


def make_graphed_callables(
    modules: nn.Module | tuple[nn.Module, ...],
    sample_args: tuple[Any, ...],
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    sample_kwargs: dict[str, Any] | tuple[dict[str, Any], ...] | None = None,
    *,
    enabled: bool | tuple[bool, ...] | None = None,
    calibrating: bool | None = None,
    recipe: Recipe | str | None = None,
    amax_reduction_group: Any = None,
    cache_quantized_params: bool | None = None,
    pool: Any = None,
    clone_param_grads_on_return: bool = True,
    **others: Any,
) -> Any:
    """Makes the forward and the backward of each module run as CUDA graphs, and returns `modules`.

    Give several modules in the order in which they run. Without `enabled` or `recipe`, each is captured under the
    recipe that it would run with now. `cache_quantized_params` captures both values of `is_first_microbatch`, which
    each call must then give by keyword. The keywords' older `fp8_` names are accepted.

    Arguments that are not tensors are constants. `enabled` may be a tuple, with a value for each module.
    `clone_param_grads_on_return=False` saves a copy, but lets `.grad` alias the graph's buffer, which breaks gradient
    accumulation. `num_warmup_iters`, `allow_unused_input` and `pool` are as in PyTorch.

    `module.reset()` frees its graphs. A module that has a `reset` of its own keeps it: call `module.forward.reset()`.
    """
    options = {"enabled": enabled, "calibrating": calibrating, "recipe": recipe}
    options |= {"amax_reduction_group": amax_reduction_group, "cache_quantized_params": cache_quantized_params}
    options = _under_new_names(options, others)
    check_size("num_warmup_iters", num_warmup_iters)
    group, all_args = (modules, sample_args) if isinstance(modules, tuple) else ((modules,), (sample_args,))
    all_args = _for_each("sample_args", all_args, len(group))
    all_kwargs = _for_each("sample_kwargs", sample_kwargs or {}, len(group))
    settings = [_settings_for(on, options) for on in _for_each("enabled", options["enabled"], len(group))]
    for module, args, kwargs in zip(group, all_args, all_kwargs, strict=True):
        _check(module, (args, kwargs))

    variants = [{MICROBATCH: True}, {MICROBATCH: False}] if options["cache_quantized_params"] else [{}]
    calls = list(zip(group, all_args, all_kwargs, settings, strict=True))
    sets = [[Capture(m, args, kwargs | variant, s) for m, args, kwargs, s in calls] for variant in variants]
    pool = torch.cuda.graph_pool_handle() if pool is None else pool
    with _leaving_no_trace(group):
        for index, captures in enumerate(sets):
            # The second set reads the weights that the first has cached; a warm-up would replace them.
            _capture(captures, 0 if index else num_warmup_iters, allow_unused_input, pool)
    for module, captures_of_module in zip(group, zip(*sets, strict=True), strict=True):
        module.forward = GraphedForward(captures_of_module, clone_param_grads_on_return)
        if not hasattr(module, "reset"):
            vars(module)["reset"] = functools.partial(_reset, module)
    return modules
