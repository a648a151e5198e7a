"""What torch's ops do to an `FP8Weight`. Views and moves stay in FP8; all other results are plain tensors."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from te_norms.quantization.spec import WHOLE
from te_norms.quantization.weight import FP8Weight
from te_norms.quantization.weight_codes import blank
from te_norms.runtime.internals import tree_map, written_arguments

aten = torch.ops.aten
_OVERWRITES = (aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_)


@functools.cache
def warn_of_lost_updates() -> None:
    warnings.warn(
        "a weight that is stored in FP8 was updated in place, as by an optimizer's step. It is rounded again each "
        "time, so small updates are lost: step a master weight in high precision, and `copy_` that into it",
        stacklevel=2,
    )


def _view(op: Any, weight: FP8Weight, args: Any, kwargs: Any) -> Any:
    def wrapped(window: Any) -> FP8Weight:
        # A view is an inference tensor only if its base is.
        with torch.inference_mode(weight.is_inference()):
            return FP8Weight(weight.codes, weight.scale_inv, weight.spec, weight.dtype, weight.is_cut, window)

    if op in (aten.detach.default, aten.alias.default):
        return wrapped(None if weight.is_whole else weight.window())
    outline = torch.empty(weight.codes.numel(), device="meta").as_strided(*weight.window())
    return tree_map(lambda t: wrapped((t.shape, t.stride(), t.storage_offset())), op(outline, *args, **kwargs))


def _shard(weight: FP8Weight, shape: Any) -> FP8Weight:
    """FSDP asks for its shard as `new_zeros`."""
    height = weight.spec.block[0]
    is_cut = len(shape) == 2 and (weight.is_cut or height == WHOLE or shape[0] % height != 0)
    spec = weight.spec._replace(block=(1, weight.spec.block[1])) if is_cut else weight.spec
    return FP8Weight(*blank(spec, shape, weight.device), weight.spec, weight.dtype, is_cut)


def _copied_exactly(target: FP8Weight, source: Tensor) -> bool:
    if not isinstance(source, FP8Weight) or source.shape != target.shape or (rows := target.row_range()) is None:
        return False
    block = target.own_spec.block
    part, stored = target.grid_rows(rows, block), source.as_stored(block)
    if part is None or stored is None:
        return False
    target.codes[rows] = stored.data
    target.scale_inv[part] = stored.scale_inv
    target.note_change()
    return True


def _decoded(value: Any) -> Any:
    return value.dequantize() if isinstance(value, FP8Weight) else value


def _copy(target: Tensor, source: Tensor) -> Tensor:
    """Values in fp32 are not first rounded to the dtype that the weight stands for."""
    if not isinstance(target, FP8Weight):
        return target.copy_(source.dequantize(torch.float32))  # type: ignore[call-arg]
    if target.numel() and not _copied_exactly(target, source):
        if isinstance(source, FP8Weight):
            source = source.dequantize(torch.float32)
        if target.is_whole and source.dtype in (target.dtype, torch.float32):
            values = source.to(target.device).expand(target.shape)
        else:
            values = target.base_values(torch.float32)
            values.as_strided(*target.window()).copy_(source)
        target.assign(values)
    return target


def _on_values(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs `op` on the decoded weights, and casts back those that it has written."""
    written = [each for each in written_arguments(op, args, kwargs) if isinstance(each, FP8Weight)]
    if written and torch.Tag.inplace_view in op.tags:
        raise NotImplementedError(f"{op} cannot change the layout of a weight that is stored in FP8")
    bases = {id(weight): weight.base_values(weight.dtype) for weight in written}

    def values(value: Any) -> Any:
        return bases[id(value)].as_strided(*value.window()) if id(value) in bases else _decoded(value)

    result = op(*tree_map(values, args), **tree_map(values, kwargs))
    if written and op.overloadpacket not in _OVERWRITES:
        warn_of_lost_updates()
    for weight in written:
        weight.assign(bases[id(weight)])
    return written[0] if written and isinstance(result, Tensor) else result


def _collective(op: Any, args: Any, kwargs: Any) -> Any:
    """They write later, and do not declare it, so a decoded copy would not do."""
    if op.name() != "c10d::broadcast_" or not all(isinstance(each, FP8Weight) and each.is_whole for each in args[0]):
        raise NotImplementedError(f"{op} cannot take a weight that is stored in FP8: pass its `dequantize()`")
    for weight in args[0]:
        for part in (weight.codes.view(torch.uint8), weight.scale_inv):
            if (work := op([part], *args[1:], **kwargs)[1]) is not None:
                torch.distributed.Work.unbox(work).wait()
        weight.note_change()
    return args[0], work


def dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op is aten.copy_.default:
        return _copy(*args[:2])
    if op.namespace == "c10d":
        return _collective(op, args, kwargs)
    if op is not aten.detach.default and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result  # inference mode leaves ops such as `to` and `reshape` whole
    weight = args[0] if args else None
    if isinstance(weight, FP8Weight):
        keeps_dtype = kwargs.get("dtype") in (None, weight.dtype)
        device = kwargs.get("device") or weight.device
        if op.is_view and op is not aten.view.dtype:
            return _view(op, weight, args[1:], kwargs)
        if op.name() == "aten::_to_copy" and keeps_dtype and device != weight.device:
            options = {"device": device, "non_blocking": kwargs.get("non_blocking", False)}
            return weight.with_parts(weight.codes.to(**options), weight.scale_inv.to(**options))
        if op is aten.is_pinned.default:
            return weight.codes.is_pinned()
        if op.name() == "aten::_pin_memory":
            return weight.with_parts(weight.codes.pin_memory(), weight.scale_inv.pin_memory())
        if op is aten.new_zeros.default and keeps_dtype and device == weight.device:
            if len(args[1]) > 1 and tuple(args[1][1:]) == weight.codes.shape[1:]:
                return _shard(weight, args[1])
        if op.overloadpacket in (aten.empty_like, aten.zeros_like, aten.new_empty, aten.new_empty_strided):
            return op(weight.codes.new_empty((), dtype=weight.dtype).expand(weight.shape), *args[1:], **kwargs)
    return _on_values(op, args, kwargs)
