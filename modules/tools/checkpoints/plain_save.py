"""Has transformers' `save_pretrained` decode FP8 weights, since a load would silently drop their scales."""

import functools
import inspect
from typing import Any

import torch

from te_norms.modules.tools.checkpoints.shards import local_part
from te_norms.quantization.weight import FP8Weight
from te_norms.runtime.dtensor import is_dtensor
from te_norms.runtime.imports import when_imported

_SCALES = "_scale_inv"


def _decoded(state: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """To the host's memory, since the device may have room only for FP8."""
    result = dict(state)
    for name, value in state.items():
        if is_dtensor(value):
            raise ValueError(f"{name!r} is sharded, and the model has FP8 weights: call te.export on every rank")
        if name + _SCALES in state and value.element_size() == 1:
            value = FP8Weight.checked(name, value, result.pop(name + _SCALES), dtype)
        if isinstance(value, FP8Weight):
            result[name] = value.dequantize().cpu()
    return result


def _extend(module: Any) -> None:
    save = module.PreTrainedModel.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        stored = [p for p in self.parameters() if isinstance(local_part(p) if is_dtensor(p) else p, FP8Weight)]
        if not stored or getattr(self, "_hf_peft_config_loaded", False):  # with adapters, it saves only those
            return save(self, *args, **kwargs)
        call = inspect.signature(save).bind(self, *args, **kwargs)
        state = call.arguments.get("state_dict")
        call.arguments["state_dict"] = _decoded(self.state_dict() if state is None else state, stored[0].dtype)
        return save(*call.args, **call.kwargs)

    module.PreTrainedModel.save_pretrained = save_pretrained


@functools.cache
def decode_for_save_pretrained() -> None:
    when_imported("transformers.modeling_utils", _extend)
