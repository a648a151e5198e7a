"""Pairs the FP8 weights in a checkpoint's files with their scales."""

import warnings

import torch
from torch import Tensor

from te_norms.modules.tools.checkpoints.files import Files
from te_norms.modules.tools.checkpoints.formats import FORMATS, Config, declared_blocks
from te_norms.modules.tools.checkpoints.source import some_of
from te_norms.quantization.formats import E4M3
from te_norms.quantization.reference import decode_e8m0
from te_norms.quantization.spec import MX_BLOCK, ROW, TENSOR
from te_norms.quantization.weight import FP8Weight
from te_norms.quantization.weight_codes import Block, grid_shape

_SUFFIXES = tuple(each.scale_suffix for each in FORMATS.values())
_STATIC_SCALES = tuple(f".{what}_scale" for what in ("input", "activation", "output", "q", "k", "v", "kv", "prob"))


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point and tensor.element_size() == 1


def _blocks(outlines: dict[str, Tensor], quantization: Config | None) -> list[Block]:
    if quantization is None:
        return []
    try:
        return declared_blocks(quantization)
    except ValueError as error:
        packed = [name for name, t in outlines.items() if t.dim() > 1 and (_is_narrow(t) or not t.is_floating_point())]
        subject = some_of(packed) if packed else "the checkpoint"
        raise ValueError(f"the format of {subject} is unknown: {error}") from None


class StoredTensors:
    """`outlines` has the tensors that a model takes: no scales."""

    def __init__(self, files: Files, quantization: Config | None) -> None:
        self._files, self._declared = files, _blocks(files.outlines, quantization)
        self._scales: dict[str, str] = {}
        self.blocks: dict[str, Block] = {}
        for name, outline in files.outlines.items():
            if _is_narrow(outline) and not name.endswith(_SUFFIXES):
                self._pair(name, outline)
            elif name.endswith(".weight") and (scale := self._scale_of(name)) and self._declared:
                raise ValueError(f"{name!r} has the scales {scale!r}, but is {outline.dtype} and not {E4M3}")
        static = [name for name in files.outlines if self._declared and name.endswith(_STATIC_SCALES)]
        if static:
            message = f"the static scales of activations ({some_of(static)}) are dropped: scales are found at run time"
            warnings.warn(message, stacklevel=2)
        taken = {*self._scales.values(), *static}
        self.outlines = {name: outline for name, outline in files.outlines.items() if name not in taken}

    def _scale_of(self, name: str) -> str | None:
        return next((name + suffix for suffix in _SUFFIXES if name + suffix in self._files.outlines), None)

    def _pair(self, name: str, codes: Tensor) -> None:
        if codes.dtype != E4M3 or codes.dim() not in (2, 3):
            raise ValueError(f"the format of {name!r} is unknown: it is {codes.dtype} of shape {tuple(codes.shape)}")
        if not self._declared:
            raise ValueError(f"the format of {name!r} is unknown: it is in FP8, with no quantization_config")
        if (scale := self._scale_of(name)) is None:
            raise ValueError(f"{name!r} is in FP8, and its scales are missing: {name + _SUFFIXES[0]!r}, or `_scale`")
        found = self._files.outlines[scale].shape
        for block in self._declared:
            grid = grid_shape(block, codes.shape)
            # Writers differ in whether they keep a grid's sides of length 1.
            if found == grid or (block in (TENSOR, ROW) and [n for n in found if n > 1] == [n for n in grid if n > 1]):
                self._scales[name], self.blocks[name] = scale, block
                return
        needed = " or ".join(str(grid_shape(block, codes.shape)) for block in self._declared)
        raise ValueError(f"{scale!r} has shape {tuple(found)}, and a weight of {tuple(codes.shape)} needs {needed}")

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        """`dtype` is the one that an FP8 weight stands for."""
        tensor = self._files.read(name)
        if name not in self.blocks:
            return tensor
        block = self.blocks[name]
        scales = self._files.read(self._scales[name]).reshape(grid_shape(block, tensor.shape))
        if block != MX_BLOCK and scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
            scales = decode_e8m0(scales)
        return FP8Weight.checked(name, tensor, scales, dtype, block)
