"""How a module moves, saves and loads parameters that are stored in FP8."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from te_norms.quantization.formats import E4M3
from te_norms.quantization.weight import FP8Weight
from te_norms.quantization.weight_codes import grid_shape
from te_norms.runtime.dtensor import is_dtensor

SCALE_SUFFIX = "_scale_inv"


def stored_part(parameter: Any) -> FP8Weight | None:
    """`parameter`, or this rank's shard of it, if that is in FP8."""
    local = parameter.detach().to_local() if is_dtensor(parameter) else parameter
    return local if isinstance(local, FP8Weight) else None


def converted(convert: Callable[[Tensor], Tensor], tensor: Any) -> Tensor:
    """`convert(tensor)`, but what is in FP8 stays so."""
    if (stored := stored_part(tensor)) is None:
        return convert(tensor)
    result = stored.converted(convert)
    if stored is tensor:
        return result
    return tensor.from_local(result, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride())


def _loaded(key: str, codes: Tensor, scale_inv: Any, parameter: Tensor) -> FP8Weight:
    if is_dtensor(parameter):
        raise ValueError(f"{key!r} is a whole weight in FP8, and the module is sharded: load it before `fully_shard`")
    own = parameter.spec if isinstance(parameter, FP8Weight) and codes.shape == parameter.shape else None
    if own is None or getattr(scale_inv, "shape", None) != grid_shape(own.block, codes.shape):
        return FP8Weight.checked(key, codes, scale_inv, parameter.dtype)
    weight = FP8Weight.checked(key, codes, scale_inv, parameter.dtype, own.block)
    return FP8Weight(weight.codes, weight.scale_inv, own, parameter.dtype)


class StoredParameters(nn.Module):
    """A state dict has such a parameter as two plain tensors: its codes, and `<name>_scale_inv`."""

    def _decode_weights(self, chosen: Callable[[FP8Weight], bool] = lambda _: True) -> None:
        for name, weight in list(self._parameters.items()):
            if isinstance(weight, FP8Weight) and chosen(weight):
                setattr(self, name, nn.Parameter(weight.dequantize(), weight.requires_grad))
                vars(self).pop(name + SCALE_SUFFIX, None)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """torch swaps a subclass for its converted twin, which lacks attributes such as `main_grad`."""
        self._decode_weights(lambda weight: weight.dtype_after(fn) is None)
        attributes = {name: dict(vars(each)) for name, each in self._parameters.items() if isinstance(each, FP8Weight)}
        result = super()._apply(lambda tensor: converted(fn, tensor), *args, **kwargs)
        for name, before in attributes.items():
            now = vars(self._parameters[name])
            now.update({key: value for key, value in before.items() if key not in (*now, *FP8Weight.__annotations__)})
        return result

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, weight in () if keep_vars else self._parameters.items():
            if isinstance(weight, FP8Weight):
                destination[prefix + name], destination[prefix + name + SCALE_SUFFIX] = weight.codes, weight.scale_inv
                vars(self).setdefault(name + SCALE_SUFFIX, None)  # torch.distributed.checkpoint looks each key up

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, parameter in self._parameters.items():
            key, scale_key = prefix + name, prefix + name + SCALE_SUFFIX
            is_codes = parameter is not None and getattr(state_dict.get(key), "dtype", None) == E4M3
            if is_codes and (scale_key in state_dict or stored_part(parameter) is not None):
                try:
                    state_dict[key] = _loaded(key, state_dict[key], state_dict.pop(scale_key, None), parameter)  # type: ignore[arg-type]
                except ValueError as error:
                    raise RuntimeError(str(error)) from None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
