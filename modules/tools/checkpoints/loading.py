"""`load_pretrained`."""

import os
import warnings
from typing import Any

import torch
from torch import nn

from te_norms.modules.conversion import convert
from te_norms.modules.tools.checkpoints.folders import HUB_KEYWORDS, local_folder
from te_norms.modules.tools.checkpoints.from_folder import folder_source
from te_norms.modules.tools.checkpoints.scales import decoded
from te_norms.modules.tools.checkpoints.skeleton import convertible_weights
from te_norms.modules.tools.checkpoints.source import ORIGIN, Source, some_of
from te_norms.quantization.recipes import Recipe, as_recipe
from te_norms.quantization.spec import BLOCK_2D, MX_BLOCK, ROW, TENSOR
from te_norms.quantization.weight import FP8Weight
from te_norms.runtime.checks import check_dtype

_RECIPES = {MX_BLOCK: "mxfp8", BLOCK_2D: "blockwise", ROW: "rowwise", TENSOR: "current"}  # the finest first
_MODEL_KEYWORDS = ("attn_implementation", "experts_implementation")


def _device(device: Any, device_map: Any) -> torch.device:
    if device is not None and device_map is not None:
        raise ValueError("pass device or device_map, and not both")
    if isinstance(device_map, dict) and device_map.keys() == {""}:
        device_map = device_map[""]
    if device_map == "auto" and torch.accelerator.device_count() <= 1:
        device_map = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    chosen = next(each for each in (device, device_map, torch.get_default_device()) if each is not None)
    try:
        return torch.empty(0, device=chosen).device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(f"load_pretrained puts the model on one device, and cannot use {chosen!r}: {error}") from error


def _dtype_override(dtype: Any) -> dict[str, torch.dtype]:
    if dtype is None or dtype == "auto":
        return {}
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    check_dtype("dtype", dtype)
    return {"dtype": dtype}


def _hollow_model(source: Source, options: dict[str, Any]) -> Any:
    """transformers builds it as ever, with its buffers, ties and dtypes, around tensors that take no memory."""
    skeleton, dtype = source.skeleton, source.skeleton.config.dtype
    with torch.device("cpu"):
        outlines = {name: skeleton.tensors[name] for name in source.names}
        dtypes = {name: dtype if t.is_floating_point() else t.dtype for name, t in outlines.items()}
        hollow = {name: torch.zeros((), dtype=dtypes[name]).expand(t.shape) for name, t in outlines.items()}
        model_class = type(skeleton.model)
        model = model_class.from_pretrained(None, config=skeleton.config, state_dict=hollow, dtype=dtype, **options)
    model._weight_conversions = None  # it saw none of the files' names, so `save_pretrained` must use the usual ones
    return model


def _fill(model: nn.Module, source: Source, device: torch.device) -> None:
    runnable, tensors = convertible_weights(model), model.state_dict(keep_vars=True)
    places: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        places.setdefault(id(tensor), []).append(name)
    lost = []
    for name in source.names:
        value, old = source.read(name), tensors[name]
        if isinstance(value, FP8Weight) and name in runnable:
            value = value.with_parts(value.codes.to(device), value.scale_inv.to(device), old.dtype)
        else:
            lost += [name] if name in source.stored else []
            value = decoded(value).to(device, old.dtype).contiguous()
        if isinstance(old, nn.Parameter):
            value = nn.Parameter(value, old.requires_grad and not isinstance(value, FP8Weight))
        for place in places[id(old)]:
            owner, _, key = place.rpartition(".")
            setattr(model.get_submodule(owner), key, value)
    model.to(device)  # the buffers that no file holds
    if lost:
        warnings.warn(
            f"te_norms cannot run {some_of(lost)} from FP8, so they are decoded to high precision", stacklevel=3
        )


def _convert(model: nn.Module, recipe: Recipe | str | None) -> None:
    """What the checkpoint keeps in high precision also runs in it."""
    weights = {name: model.get_parameter(name) for name in convertible_weights(model)}
    plain = {name.rpartition(".")[0] for name, weight in weights.items() if not isinstance(weight, FP8Weight)}
    blocks = {weight.spec.block for weight in weights.values() if isinstance(weight, FP8Weight)}
    if recipe == "auto":
        recipe = next((name for block, name in _RECIPES.items() if block in blocks), None)
    convert(model, recipe, skip=lambda name, _: name in plain)


def load_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    recipe: Recipe | str | None = "auto",
    dtype: torch.dtype | str | None = "auto",
    device: torch.device | str | int | None = None,
    device_map: Any = None,
    trust_remote_code: bool = False,
    **kwargs: Any,
) -> Any:
    """Opens a transformers "fp8" or compressed-tensors checkpoint as a converted model, in eval mode.

    Its FP8 weights keep their bytes, and are frozen. They are read one at a time, straight to the device.

    Args:
        recipe: by default the one whose scale blocks are those of the weights. With `None`, the layers decode their
            weights at each call, and multiply in high precision.
        dtype: that of the activations and the other tensors; by default the checkpoint's.
        device_map: another way to name the one `device`.
        kwargs: the hub's `revision`, `subfolder`, `cache_dir`, `token`, `local_files_only` and `force_download`;
            `attn_implementation` and `experts_implementation`; and fields of the model's configuration.
    """
    if recipe is not None and recipe != "auto":
        recipe = as_recipe(recipe)
    target, overrides = _device(device, device_map), _dtype_override(dtype)
    if "torch_dtype" in kwargs:
        raise TypeError("load_pretrained takes dtype, and not torch_dtype")
    hub, options = ({key: kwargs.pop(key) for key in keys if key in kwargs} for keys in (HUB_KEYWORDS, _MODEL_KEYWORDS))
    source = folder_source(local_folder(name_or_folder, **hub), trust_remote_code, **overrides, **kwargs)
    if not source.stored:
        raise ValueError(f"{name_or_folder} has no FP8 weights: open it with transformers, and use te.quantize_weights")
    model = _hollow_model(source, options)
    _fill(model, source, target)
    _convert(model, recipe)
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_folder)
    if source.generation_config is not None:
        model.generation_config = source.generation_config
    setattr(model, ORIGIN, (source.origin, source.has_blocks))
    return model
