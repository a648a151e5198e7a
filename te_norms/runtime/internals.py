"""Every private name of torch that te_norms uses.

Each is looked up by its path, so that a release which drops one cannot break `import te_norms`. Its first use then
warns and runs a substitute that is slower but right. Where there is no substitute, the one feature that needs the name
raises an error.
"""

import contextlib
import functools
import math
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from te_norms.runtime.slow_paths import warn_once

MISSING: dict[str, str] = {}  # the paths that this torch lacks, each with what that costs
NO_BACKWARD = -1


def _find(path: str, loss: str, substitute: Callable[..., Any] | None = None) -> Any:
    """The object at `path`, written as `module:attribute`."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        MISSING[path] = loss

    def missing(*arguments: Any, **keywords: Any) -> Any:
        message = f"torch {torch.__version__} has no {path.replace(':', '.')}, so {loss}"
        if substitute is None:
            raise NotImplementedError(message)
        warn_once(message)
        return substitute(*arguments, **keywords)

    return missing


def _find_on_first_use(path: str, loss: str, substitute: Callable[..., Any] | None = None) -> Any:
    """For a function in a module that is slow to import."""
    found = functools.cache(lambda: _find(path, loss, substitute))
    return lambda *arguments, **keywords: found()(*arguments, **keywords)


def _no_context(*_: Any, **__: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


# Quicker forms of public calls.

_SLOWER = "each step takes more host time"


def _empty_on(device: str) -> Callable[..., Tensor]:
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


@contextlib.contextmanager
def _autocast_off() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


empty_on_cpu = _find("torch._C:_dynamo.guards._empty_strided_cpu", _SLOWER, _empty_on("cpu"))
empty_on_current_gpu = _find("torch._C:_dynamo.guards._empty_strided_cuda", _SLOWER, _empty_on("cuda"))
# A build without CUDA has neither of these two, and never calls them.
current_gpu = torch.cuda.current_device
stream_of_gpu: Callable[[int], int] = lambda index: torch.cuda.current_stream(index).cuda_stream  # noqa: E731
if torch.backends.cuda.is_built():
    current_gpu = _find("torch._C:_cuda_getDevice", _SLOWER, current_gpu)
    stream_of_gpu = _find("torch._C:_cuda_getCurrentRawStream", _SLOWER, stream_of_gpu)
any_autocast_enabled = _find("torch._C:_is_any_autocast_enabled", _SLOWER, lambda: True)
autocast_disabled = _find("torch._C:_DisableAutocast", _SLOWER, _autocast_off)
function_mode_count = _find("torch._C:_len_torch_function_stack", _SLOWER, lambda: 0)
function_modes_disabled = _find("torch._C:DisableTorchFunction", _SLOWER, _no_context)


def apply_without_transforms(function: Any) -> Callable[..., Any]:
    """An autograd Function's `apply`, less its Python half, which only serves `torch.func` and `setup_context`."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


# Modes: tracing, fake tensors, selective checkpointing and `monitor` are dispatch modes.

dispatch_mode_count = _find("torch._C:_len_torch_dispatch_stack", "every op goes through the dispatcher", lambda: 1)
dispatch_modes_disabled = _find(
    "torch.utils._python_dispatch:_disable_current_modes", "dispatch modes also see scale updates", _no_context
)
function_modes = _find(
    "torch.overrides:_get_current_function_mode_stack", 'new modules ignore `with torch.device("cpu")`', list
)
list_device_constructors = _find(
    "torch.utils._device:_device_constructors", "GuardedMemory may hide factories from `with torch.device`", set
)


def _class_or_stand_in(found: Any) -> Any:
    """A class that is missing has no instances, and making one raises."""
    return found if isinstance(found, type) else type("Missing", (), {"__init__": found})


FakeTensor = _class_or_stand_in(_find("torch._subclasses.fake_tensor:FakeTensor", "ops cannot be traced"))
DispatchMode = _class_or_stand_in(_find("torch.utils._python_dispatch:TorchDispatchMode", "`monitor` cannot run"))


dispatch_modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", "FP8 FLOPs go uncounted", list)


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """What a call of `op` changes in place."""
    given = dict(zip(argument_names(op), args, strict=False), **kwargs)
    names = [each.name for each in op._schema.arguments if each.alias_info is not None and each.alias_info.is_write]
    return tree_flatten([given.get(name) for name in names])[0]


make_wrapper_tensor = _find("torch:Tensor._make_wrapper_subclass", "weights cannot be stored in FP8")
has_kernel_for = _find(
    "torch._C:_dispatch_has_kernel_for_dispatch_key", "converted norms give fp32 under torch.autocast", lambda *_: True
)

# Autograd: where a call stands towards backward passes and checkpoints.

_UNKNOWN_HOOKS = (None, None)
_RECOMPUTE = "a checkpoint cannot be recomputed once its modules have run under several recipes"

backward_id = _find("torch._C:_current_graph_task_id", _SLOWER, lambda: 0 if ModuleTracker().is_bw else NO_BACKWARD)
forward_grad_enabled = _find("torch._C:_is_fwd_grad_enabled", "delayed scales also move under no_grad", lambda: False)
saved_tensor_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks", _SLOWER, lambda _: _UNKNOWN_HOOKS)
next_node_number = _find("torch._C:_autograd._get_sequence_nr", _RECOMPUTE, lambda: math.nan)
current_node = _find("torch._C:_current_autograd_node", _RECOMPUTE)
call_after_backward = _find("torch.autograd:Variable._execution_engine.queue_callback", "nothing can be recomputed")
# NaN equals no earlier version, so whatever was made from the tensor is made again.
version_of = _find("torch:Tensor._version.__get__", "FP8 copies of tensors are never reused", lambda _: float("nan"))


_WHOLE_BACKWARD = "each part of a split backward computes every gradient"
backward_keeps_graph = _find("torch._C:_autograd._get_current_graph_task_keep_graph", _SLOWER, lambda: True)
_will_execute = _find("torch._C:_will_engine_execute_node", _WHOLE_BACKWARD, lambda _: True)
is_zero_tensor = _find("torch:Tensor._is_zerotensor", _SLOWER, lambda tensor: not tensor.data_ptr())


def is_returned(node: Any) -> bool:
    """Whether `torch.autograd.grad` is running, and must return the gradient of the leaf that `node` stands for."""
    try:
        _will_execute(node)
    except RuntimeError:  # for just that case, torch refuses the question
        return True
    return False


def is_demanded(node: Any) -> bool:
    """Whether the running backward pass needs the gradient that goes to `node`."""
    try:
        return node is not None and _will_execute(node)
    except RuntimeError:
        return True


_TRANSFORMS = "torch.func's transforms give torch's own errors"
function_transform_active = _find("torch._C:_are_functorch_transforms_active", _TRANSFORMS, lambda: False)
is_batched_gradient = _find("torch._C:_functorch.is_legacy_batchedtensor", _TRANSFORMS, lambda _: False)
_forward_ad = torch.autograd.forward_ad


def in_dual_level() -> bool:
    """False only if no tensor can have a forward-mode tangent."""
    return getattr(_forward_ad, "_current_level", 0) >= 0


def number_of_node(node: Any) -> int:
    if math.isnan(next_node_number()) or not hasattr(node, "_sequence_nr"):
        raise NotImplementedError(f"torch {torch.__version__} does not number autograd's nodes, so {_RECOMPUTE}")
    return node._sequence_nr()


# Hooks.

_CALL_HOOKS = ("_forward_pre_hooks", "_backward_pre_hooks", "_backward_hooks", "_forward_hooks")
_GLOBAL_HOOKS = [_find(f"torch.nn.modules.module:_global{name}", "modules are not fused") for name in _CALL_HOOKS]
_HOOKS_ARE_KNOWN = all(isinstance(table, dict) for table in (*_GLOBAL_HOOKS, *map(vars(nn.Module()).get, _CALL_HOOKS)))
_hooks = torch.nn.modules.module


def is_unobserved(module: nn.Module) -> bool:
    """Whether a call goes straight to its class's forward, so that nothing else sees its arguments or its result."""
    if not _HOOKS_ARE_KNOWN:
        warn_once(f"torch {torch.__version__} keeps hooks where te_norms cannot see them, so modules are not fused")
        return False
    if (
        module._forward_pre_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or "forward" in module.__dict__
        or _hooks._global_forward_pre_hooks
        or _hooks._global_forward_hooks
        or _hooks._global_backward_pre_hooks
        or _hooks._global_backward_hooks
    ):
        return False
    # transformers leaves a hook on attention that only collects results.
    hooks = module._forward_hooks
    return not hooks or all([getattr(hook, "__name__", "") == "output_capturing_hook" for hook in hooks.values()])


def run_forward_hooks(module: nn.Module, result: Any) -> None:
    """For an unobserved module that was not called: transformers' hooks still collect its result."""
    for hook in module._forward_hooks.values():
        hook(module, (), result)


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    """The module's own table: deleting an entry removes that hook."""
    return module._forward_pre_hooks


# The compiler.

_COMPILE = "delayed scaling cannot be compiled"
_register_effect = _find("torch.library:_register_effectful_op", _COMPILE)
_ordered_effect = _find("torch._library.effects:EffectType.ORDERED", _COMPILE)
_dispatch_mode_for = _find("torch._C:_get_dispatch_mode", _COMPILE)
_proxy_key = _find("torch._C:_TorchDispatchModeKey.PROXY", _COMPILE)
dynamo_config = _find_on_first_use("torch._dynamo.config:patch", "compiled contenders may fail", _no_context)
inductor_config = _find_on_first_use("torch._inductor.config:patch", "compiling is slower", _no_context)


def declare_ordered_effect(op_name: str, library: Any) -> None:
    if _COMPILE not in MISSING.values():
        _register_effect(op_name, _ordered_effect, lib=library)


def traced_graph() -> Any:
    """The FX graph that is being traced, or `None`."""
    if _COMPILE in MISSING.values():
        raise NotImplementedError(f"torch {torch.__version__} lacks private names that te_norms uses, so {_COMPILE}")
    tracing = _dispatch_mode_for(_proxy_key)
    return None if tracing is None else tracing.tracer.graph


def is_tracing() -> bool:
    """Whether ops go into a graph. In torch 2.11 `is_compiling` is false while a backward is traced."""
    return bool(dispatch_mode_count()) and _COMPILE not in MISSING.values() and traced_graph() is not None


def mark_constant_result(function: Any) -> None:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True


def mark_static_address(tensor: Any) -> None:
    """`torch._dynamo.mark_static_address`, without importing Dynamo."""
    tensor._dynamo_static_input_type = "unguarded"


# Nested containers.

_TREES = "`compare` and `make_graphed_callables` cannot run"
tree_flatten = _find("torch.utils._pytree:tree_flatten", _TREES)
tree_unflatten = _find("torch.utils._pytree:tree_unflatten", _TREES)
tree_map = _find("torch.utils._pytree:tree_map", "weights cannot be stored in FP8")
register_container = _find(
    "torch.utils._pytree:register_pytree_node",
    "torch's tools see no tensors in a QuantizedTensor",
    lambda *_, **__: None,
)

# Attention, and checks that do not wait for the device.

_NO_FLASH = "windows and packed or padded sequences take a dense mask"
flash_attention = _find("torch:ops.aten._flash_attention_forward", _NO_FLASH)
HAS_FLASH = _NO_FLASH not in MISSING.values()


def _assert_on_host(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


assert_on_device = _find("torch:_assert_async", "checks of indices wait for the GPU", _assert_on_host)

# FP8 GEMMs.

_EMULATED = "FP8 GEMMs are emulated, except on Hopper"
_find("torch:_scaled_mm", _EMULATED)
_find("torch:_scaled_mm_v2", _EMULATED)
HAS_SCALED_MM = _EMULATED not in MISSING.values()


def scaled_mm(*arguments: Any) -> Tensor:
    return torch._scaled_mm(*arguments)


def scaled_mm_v2(*arguments: Any) -> Tensor:
    return torch._scaled_mm_v2(*arguments)


# Distributed.

_PARALLEL = "tensor parallelism and compiled amax reductions cannot run"
process_group_named = _find_on_first_use("torch.distributed.distributed_c10d:_resolve_process_group", _PARALLEL)


def traced_collective(name: str, *arguments: Any) -> Tensor:
    """The finished result of one of torch's functional collectives."""
    ops = _functional_collectives()
    return ops.wait_tensor(getattr(ops, name)(*arguments))


@functools.cache
def _functional_collectives() -> Any:
    _find("torch.distributed._functional_collectives:wait_tensor", _PARALLEL)  # registers the fake implementations
    return _find("torch:ops._c10d_functional", _PARALLEL)
