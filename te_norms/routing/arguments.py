"""What the host can check of a permutation's arguments. Values that lie on the device are checked in `maps.py`."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import MAX_ROWS, check_input, check_same_device

_INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)
_DTYPES = {
    "floats": (torch.float32, torch.bfloat16, torch.float16, torch.float64),
    "integers": _INTEGERS,
    "booleans or integers": (torch.bool, *_INTEGERS),
    "int32": (torch.int32,),
}


def check_rows(inp: Tensor) -> None:
    if isinstance(inp, QuantizedTensor):
        raise NotImplementedError("inp is a QuantizedTensor, and FP8 rows cannot be permuted: quantize them afterwards")
    check_input(inp, "inp")
    if inp.dim() != 2:
        raise ValueError(f"inp must have the shape (rows, width), got {tuple(inp.shape)}")


def check_table(name: str, table: Tensor, holds: str, shape: Sequence[int | str], inp: Tensor) -> None:
    """A word in `shape` stands for any size."""
    if not isinstance(table, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(table).__name__}")
    if table.dtype not in _DTYPES[holds]:
        raise TypeError(f"{name} must hold {holds}, got {table.dtype}")
    sizes = zip(table.shape, shape, strict=False)
    if table.dim() != len(shape) or any(not isinstance(wanted, str) and size != wanted for size, wanted in sizes):
        raise ValueError(f"{name} must have the shape ({', '.join(map(str, shape))}), got {tuple(table.shape)}")
    if table.numel() > MAX_ROWS:
        raise ValueError(f"{name} of shape {tuple(table.shape)} is over the limit of {MAX_ROWS} elements")
    check_same_device(name, table, inp)


def check_routing(inp: Tensor, routing_map: Tensor, map_type: str) -> None:
    check_rows(inp)
    holds, slots = ("booleans or integers", "experts") if map_type == "mask" else ("integers", "k")
    check_table("routing_map", routing_map, holds, (inp.shape[0], slots), inp)
    if routing_map.shape[1] == 0:
        raise ValueError(f"routing_map needs at least one column, got shape {tuple(routing_map.shape)}")


def output_rows(num_out_tokens: int, routing_map: Tensor, map_type: str) -> int:
    if isinstance(num_out_tokens, bool) or not (
        isinstance(num_out_tokens, int) or hasattr(num_out_tokens, "__index__")
    ):
        raise TypeError(f"num_out_tokens must be an integer, got {num_out_tokens!r}")
    rows = num_out_tokens if isinstance(num_out_tokens, int) else operator.index(num_out_tokens)
    if not -1 <= rows <= routing_map.numel():
        raise ValueError(f"num_out_tokens must be -1 or at most routing_map's {routing_map.numel()} slots, got {rows}")
    if map_type == "index":
        return rows if rows > 0 else routing_map.numel()
    return rows if rows >= 0 else int(routing_map.count_nonzero())


def check_restore_shape(restore_shape: Sequence[int] | None, tokens: int, inp: Tensor) -> None:
    if restore_shape is not None and tuple(restore_shape) != (tokens, inp.shape[1]):
        raise ValueError(f"restore_shape is {tuple(restore_shape)}, but the result has shape {(tokens, inp.shape[1])}")
