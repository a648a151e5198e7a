"""Creates and initialises parameters under Transformer Engine's names and defaults."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from te_norms.modules.model_init import empty_weight, note_initial_value
from te_norms.modules.stored_parameters import converted, stored_part
from te_norms.quantization.weight import FP8Weight
from te_norms.runtime.checks import check_choice, check_dtype, check_size
from te_norms.runtime.device import default_device
from te_norms.runtime.dtensor import is_dtensor

InitMethod = Callable[[Tensor], Any]
Device = torch.device | str | int | None
Split = Sequence[str] | Mapping[str, int] | None


def check_warm_up_hint(name: str, size: int | None) -> None:
    """Transformer Engine compiles ahead for these sizes. No kernel here depends on the token count."""
    if size is not None:
        check_size(name, size)


# Arguments that are accepted at their default only, and the two hints.
UNSUPPORTED: dict[str, object] = {
    "ub_overlap_ag": False,
    "ub_overlap_rs": False,
    "ub_overlap_rs_dgrad": False,
    "ub_bulk_dgrad": False,
    "ub_bulk_wgrad": False,
    "ub_name": None,
    "symmetric_ar_type": None,
    "seq_length": check_warm_up_hint,
    "micro_batch_size": check_warm_up_hint,
}


def factory(device: Device, dtype: torch.dtype | None) -> dict[str, Any]:
    dtype = dtype or torch.get_default_dtype()
    check_dtype("params_dtype", dtype)
    return {"device": default_device() if device is None else device, "dtype": dtype}


def add_parameter(module: nn.Module, name: str, shape: Sequence[int], where: dict[str, Any]) -> None:
    module.register_parameter(name, nn.Parameter(torch.empty(shape, **where)))


def add_weight(module: nn.Module, name: str, shape: Sequence[int], where: dict[str, Any]) -> None:
    """A GEMM's weight, which `quantized_model_init` stores in FP8."""
    module.register_parameter(name, empty_weight(tuple(shape), **where))


def on_meta(module: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in module.parameters(recurse=False))


def materialize(module: nn.Module) -> None:
    """Gives meta parameters memory on the default device. Sharded ones are left to `to_empty`."""
    for name, parameter in list(module.named_parameters(recurse=False)):
        if parameter.is_meta and type(parameter) in (nn.Parameter, FP8Weight) and default_device().type != "meta":
            memory = converted(functools.partial(torch.empty_like, device=default_device()), parameter)
            real = nn.Parameter(memory, parameter.requires_grad)
            vars(real).update(vars(parameter) | vars(real))
            module.register_parameter(name, real)


def add_bias(module: nn.Module, name: str, size: int | tuple[int, ...], wanted: bool, where: dict[str, Any]) -> None:
    """Without a bias the attribute is an empty tensor, which TE code adds to nothing and tests with `numel`."""
    if wanted:
        add_parameter(module, name, size if isinstance(size, tuple) else (size,), where)
    else:
        setattr(module, name, torch.empty(0, dtype=where["dtype"], device="cpu"))


def add_norm_parameters(module: nn.Module, size: int, normalization: str, where: dict[str, Any]) -> None:
    check_choice("normalization", normalization, ("LayerNorm", "RMSNorm"))
    add_parameter(module, "layer_norm_weight", (size,), where)
    if normalization == "LayerNorm":
        add_parameter(module, "layer_norm_bias", (size,), where)
    else:
        module.register_parameter("layer_norm_bias", None)


def split_sizes(parameters_split: Split, out_features: int) -> dict[str, int]:
    """The prefix of each part's parameter names, and its share of `out_features`."""
    if parameters_split is None:
        return {"": out_features}
    if isinstance(parameters_split, str) or not parameters_split:
        raise ValueError(f"parameters_split must be a non-empty sequence of names or a dict, got {parameters_split!r}")
    if isinstance(parameters_split, Mapping):
        sizes = dict(parameters_split)
    else:
        sizes = dict.fromkeys(parameters_split, out_features // len(parameters_split))
    parts = {name.rstrip("_") + "_": size for name, size in sizes.items()}
    if len(parts) != len(parameters_split):
        raise ValueError(f"parameters_split repeats a name: {parameters_split!r}")
    for name, size in sizes.items():
        check_size(f"the size of part {name!r}", size)
    if sum(parts.values()) != out_features:
        raise ValueError(f"parameters_split gives sizes {sizes}, which do not add up to out_features={out_features}")
    return parts


def reset_norm(weight: Tensor | None, bias: Tensor | None, zero_centered_gamma: bool) -> None:
    if weight is not None:
        nn.init.constant_(weight, 0.0 if zero_centered_gamma else 1.0)
    if bias is not None:
        nn.init.zeros_(bias)


def default_init(weight: Tensor) -> None:
    nn.init.normal_(weight, std=0.023)


def for_each_expert(init_method: InitMethod | None) -> InitMethod | None:
    """A method that reads a fan-in would misread that of a stack."""

    def fill(stack: Tensor) -> None:
        whole = torch.empty(stack.shape, dtype=stack.dtype, device=stack.device) if is_dtensor(stack) else stack
        for matrix in whole:
            init_method(matrix)  # type: ignore[misc]
        if whole is not stack:  # ranks with one seed would fill their own shards with the same experts
            from torch.distributed.tensor import distribute_tensor

            stack.copy_(distribute_tensor(whole, stack.device_mesh, stack.placements, src_data_rank=None))  # type: ignore[attr-defined]

    return init_method and fill


def reset_layer(
    weight: Tensor,
    bias: Tensor | None,
    init_method: InitMethod | None,
    get_rng_state_tracker: Callable[[], Any] | None,
    rng_tracker_name: str | None = None,
) -> None:
    rng: Any = contextlib.nullcontext()
    if get_rng_state_tracker is not None:
        rng = get_rng_state_tracker().fork(*([] if rng_tracker_name is None else [rng_tracker_name]))
    with torch.no_grad(), rng:
        values = weight if stored_part(weight) is None else torch.empty_like(weight)  # which is in high precision
        (init_method or default_init)(values)
        if values is not weight:
            note_initial_value(weight.copy_(values), values)
    if bias is not None:
        nn.init.zeros_(bias)
