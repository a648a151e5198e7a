"""The quantization rules again, in NumPy and ml_dtypes. It shares no code and no bit trick with what it checks."""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from te_norms.quantization.spec import MX_BLOCK, TENSOR, Spec

Array = np.ndarray[Any, Any]
_FLOAT32_MAX = np.finfo(np.float32).max


def _numpy_type(dtype: torch.dtype) -> Any:
    return getattr(ml_dtypes, str(dtype).removeprefix("torch."))


def _as_torch(array: Array, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array).view(np.uint8)).view(dtype)


def decode(tensor: Tensor) -> Tensor:
    """The float64 values of a tensor in any float format, FP8 and E8M0 included, on the CPU."""
    tensor = tensor.detach()
    if tensor.element_size() > 1:
        return tensor.cpu().double()
    codes = tensor.view(torch.uint8).cpu().numpy()
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(codes.view(_numpy_type(tensor.dtype)).astype(np.float64))


def _block_shape(block: tuple[int, int], rows: int, cols: int) -> tuple[int, int]:
    return block[0] or rows, block[1] or cols


def per_element(scales: Tensor, block: tuple[int, int], rows: int, cols: int) -> Tensor:
    """The scale of each element of a rows x cols matrix."""
    height, width = _block_shape(block, rows, cols)
    scales = scales.reshape(1, 1) if block == TENSOR else scales
    return scales[torch.arange(rows) // height][:, torch.arange(cols) // width]


def _scales(amax: Array, spec: Spec) -> Array:
    limit = np.float32(ml_dtypes.finfo(_numpy_type(spec.dtype)).max)
    amax = np.maximum(amax, np.float32(spec.amax_epsilon))
    if spec.rule in ("exact", "pow2"):
        scale = np.minimum(limit / amax, _FLOAT32_MAX)
        if spec.rule == "pow2":
            scale = np.ldexp(0.5, np.frexp(scale)[1])
        return np.where(np.isfinite(amax) & (amax > 0), scale, 1).astype(np.float32)
    if spec.rule == "ceil":
        fraction, exponent = np.frexp((amax * (np.float32(1) / limit)).astype(np.float64))
        exponent = exponent - (fraction == 0.5)
    else:
        fraction, exponent = np.frexp(amax.astype(np.float64))
        exponent = exponent - np.frexp(limit)[1]
    exponent = np.where(fraction == 0, -127, np.maximum(exponent, -127))
    return np.ldexp(1.0, -np.where(np.isfinite(amax), exponent, 0)).astype(np.float32)


def quantize(matrix: Tensor, spec: Spec, scale: float | None = None) -> tuple[Tensor, Tensor]:
    """`(data, scale_inv)` of a matrix, on the CPU. A whole-tensor `scale`, if given, replaces the one from its amax."""
    values = matrix.detach().cpu().float().numpy()
    rows, cols = values.shape
    height, width = _block_shape(spec.block, rows, cols)
    fp8 = _numpy_type(spec.dtype)
    limit = float(ml_dtypes.finfo(fp8).max)
    with np.errstate(all="ignore"):
        amax = np.maximum.reduceat(np.abs(values), np.arange(0, cols, width), 1)
        amax = np.maximum.reduceat(amax, np.arange(0, rows, height), 0)
        scales = _scales(amax, spec) if scale is None else np.full((1, 1), scale, np.float32)
        scaled = values * per_element(torch.from_numpy(scales), spec.block, rows, cols).numpy()
        codes = np.where(np.isfinite(values), np.clip(scaled, -limit, limit), np.float32("nan")).astype(fp8)
        scale_inv = np.float32(1) / scales
    data = _as_torch(codes, spec.dtype)
    if spec.block == MX_BLOCK:
        return data, _as_torch((np.frexp(scale_inv.astype(np.float64))[1] + 126).astype(np.uint8), torch.float8_e8m0fnu)
    return data, torch.from_numpy(scale_inv.reshape(1) if spec.block == TENSOR else scale_inv)


def dequantize(data: Tensor, scale_inv: Tensor, block: tuple[int, int]) -> Tensor:
    """The float64 values that an FP8 matrix stands for."""
    return decode(data) * per_element(decode(scale_inv), block, *data.shape)


def unswizzle(scales: Tensor) -> Tensor:
    """MX scales in row-major order, from Blackwell's 128x4 tiles."""
    row, col = torch.meshgrid(torch.arange(scales.shape[0]), torch.arange(scales.shape[1]), indexing="ij")
    tile = row // 128 * (scales.shape[1] // 4) + col // 4
    offset = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + col % 4
    return scales.view(torch.uint8).cpu().flatten()[offset].view(scales.dtype)
