"""The heads stage in plain PyTorch, in fp32 as the kernels compute it."""

import math

import torch
from torch import Tensor

from te_norms.rope.types import Heads, HeadTensors

Affine = tuple[Tensor | None, Tensor | None]


def split(heads: Heads, x: Tensor) -> list[Tensor]:
    """The queries, the keys and the values in `x`, as (rows, heads, width)."""
    rows, counts = math.prod(x.shape[:-1]), heads[:3]
    grouped = x.reshape(rows, heads.groups, heads.total // heads.groups, heads.width)
    return [part.flatten(1, 2) for part in grouped.split([count // heads.groups for count in counts], 2)]


def _joined(heads: Heads, parts: list[Tensor]) -> Tensor:
    by_group = [part.unflatten(1, (heads.groups, part.shape[1] // heads.groups)) for part in parts]
    return torch.cat(by_group, 2).flatten(1)


def quarter_turned(x: Tensor, interleaved: bool) -> Tensor:
    """Each pair of lanes `(a, b)` as `(-b, a)`."""
    dim = -1 if interleaved else -2
    half = x.shape[-1] // 2
    a, b = x.unflatten(-1, (half, 2) if interleaved else (2, half)).unbind(dim)
    return torch.stack((-b, a), dim).flatten(-2)


def rotated(heads: Heads, x: Tensor, cos: Tensor, sin: Tensor, transposed: bool = False) -> Tensor:
    """For fp32 `x` of (rows, heads, width). The `transposed` map takes a gradient back."""
    if not heads.rotary:
        return x
    repeats = len(x) // max(len(cos), 1)
    tables = (t.repeat_interleave(repeats, 0) if heads.sequence_first else t.repeat(repeats, 1) for t in (cos, sin))
    cos, sin = (table.float()[:, None] for table in tables)
    turning, resting = x[..., : heads.rotary], x[..., heads.rotary :]
    if transposed:
        across = -quarter_turned(turning * sin, heads.interleaved)
    else:
        across = quarter_turned(turning, heads.interleaved) * sin
    return torch.cat((turning * cos + across, resting), -1)


def _unit(heads: Heads, x: Tensor) -> tuple[Tensor, Tensor]:
    x = x - x.mean(-1, keepdim=True) if heads.norm == "LayerNorm" else x
    rstd = (_averaged(heads, x * x) + heads.eps).rsqrt()
    return x * rstd, rstd


def _averaged(heads: Heads, x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True) if heads.norm == "L2Normalization" else x.mean(-1, keepdim=True)


def _scaled(heads: Heads, x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else x * (weight.float() + heads.weight_offset)


def _normalized(heads: Heads, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if heads.norm is None:
        return x
    y = _scaled(heads, _unit(heads, x)[0], weight)
    return y if bias is None else y + bias.float()


def forward(heads: Heads, x: Tensor, tensors: HeadTensors) -> list[Tensor]:
    def transformed(part: Tensor, *affine: Tensor | None) -> Tensor:
        if heads.norm_first:
            return rotated(heads, _normalized(heads, part, *affine), tensors.cos, tensors.sin)
        return _normalized(heads, rotated(heads, part, tensors.cos, tensors.sin), *affine)

    query, key, value = split(heads, x.float().contiguous())
    return [transformed(query, *tensors[:2]), transformed(key, *tensors[2:4]), value]


def _part_backward(
    heads: Heads, grad: Tensor, x: Tensor | None, weight: Tensor | None, tables: tuple[Tensor, Tensor]
) -> tuple[Tensor, Affine]:
    if x is None:
        return rotated(heads, grad, *tables, transposed=True), (None, None)
    if heads.norm_first:
        grad = rotated(heads, grad, *tables, transposed=True)
    unit, rstd = _unit(heads, x if heads.norm_first else rotated(heads, x, *tables))
    dunit = _scaled(heads, grad, weight)
    dx = dunit - unit * _averaged(heads, dunit * unit)
    dx = (dx - dunit.mean(-1, keepdim=True) if heads.norm == "LayerNorm" else dx) * rstd
    dx = dx if heads.norm_first else rotated(heads, dx, *tables, transposed=True)
    return dx, ((grad * unit).sum((0, 1)), grad.sum((0, 1)))


def backward(
    heads: Heads, grads: tuple[Tensor | None, ...], x: Tensor | None, tensors: HeadTensors
) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    """The joined gradient, and those of the four parameters. `x` is given if there is a norm."""
    some = next(grad for grad in grads if grad is not None)
    rows = math.prod(some.shape[:-2])
    dquery, dkey, dvalue = (
        (some[..., :0, :] if grad is None else grad).float().contiguous().view(rows, count, heads.width)
        for grad, count in zip(grads, heads[:3], strict=True)
    )
    query, key, _ = (None,) * 3 if x is None else split(heads, x.float().contiguous())
    tables = tensors.cos, tensors.sin
    dquery, of_query = _part_backward(heads, dquery, query, tensors.query_weight, tables)
    dkey, of_key = _part_backward(heads, dkey, key, tensors.key_weight, tables)
    return _joined(heads, [dquery, dkey, dvalue]), of_query + of_key
