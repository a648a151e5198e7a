"""A quantized tensor as a dict of packed tensors, which any checkpoint format can hold."""

import json
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from te_norms.quantization.outputs import Matrix
from te_norms.quantization.parts import PUBLIC_BLOCKS, Parts, checked_parts, packed_codes, plain_directions, spec_for
from te_norms.quantization.spec import TENSOR, Spec
from te_norms.runtime.checks import FLOAT_DTYPES

_VERSION = 1
_DTYPES = {str(dtype): dtype for dtype in FLOAT_DTYPES}


def pack(spec: Spec, parts: Parts, shape: Sequence[int], dtype: torch.dtype, prefix: str) -> dict[str, Tensor]:
    facts = {"version": _VERSION, "shape": list(shape), "dtype": str(dtype), "block": PUBLIC_BLOCKS[spec.block]}
    entries = {"format": torch.tensor(list(json.dumps(facts).encode()), dtype=torch.uint8, device="cpu")}
    for suffix, matrix in zip(("", "_t"), plain_directions(spec, parts, shape), strict=True):
        if matrix is not None:
            entries["data" + suffix] = packed_codes(matrix.data)
            entries["scale_inv" + ("" if spec.block == TENSOR else suffix)] = matrix.scale_inv.contiguous()
    return {prefix + name: tensor for name, tensor in entries.items()}


def _facts(entries: Mapping[str, Tensor], key: str) -> tuple[tuple[int, ...], torch.dtype, str]:
    if key not in entries:
        raise ValueError(f"the state dict has no {key!r}, so it holds no QuantizedTensor under that prefix")
    try:
        facts = json.loads(bytes(entries[key].tolist()))
        version, shape, dtype, block = facts["version"], tuple(facts["shape"]), _DTYPES[facts["dtype"]], facts["block"]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{key!r} does not describe a QuantizedTensor: {error!r}") from None
    if version != _VERSION:
        raise ValueError(f"{key!r} has format version {version}, and this te_norms reads version {_VERSION}")
    if not shape or not all(isinstance(size, int) and size >= 0 for size in shape):
        raise ValueError(f"{key!r} gives the impossible shape {shape}")
    return shape, dtype, block


def unpack(entries: Mapping[str, Tensor], prefix: str) -> tuple[Spec, Parts, tuple[int, ...], torch.dtype]:
    shape, dtype, block = _facts(entries, prefix + "format")
    data, scale_inv, data_t, scale_inv_t = (
        entries.get(prefix + name) for name in ("data", "scale_inv", "data_t", "scale_inv_t")
    )
    codes = data_t if data is None else data
    if codes is None:
        raise ValueError(f"the state dict has neither {prefix + 'data'!r} nor {prefix + 'data_t'!r}")
    spec = spec_for(codes, block)
    rowwise = None if data is None else Matrix(data, scale_inv)
    columnwise = None if data_t is None else Matrix(data_t, scale_inv if spec.block == TENSOR else scale_inv_t)
    return spec, checked_parts(spec, rowwise, columnwise, shape, codes.device), shape, dtype
