"""What a column-parallel GEMM communicates from inside a block: its gathered input, and its input's gradient."""

import math

import torch
from torch import Tensor

from te_norms.gemm.stage import prepare
from te_norms.modules.parallel.collectives import all_gather, all_reduce, reduce_scatter
from te_norms.modules.parallel.sharding import Sharding
from te_norms.quantization import reference
from te_norms.quantization.cast import cast
from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.slots import Slot
from te_norms.quantization.spec import TENSOR, WHOLE, Spec


def _shared_scale(sharding: Sharding, spec: Spec, dtype: torch.dtype, x: Tensor, slot: Slot) -> Tensor:
    """One whole-tensor scale for all ranks: the smallest delayed one, or else the one that fits every token."""
    amax = x.new_zeros(1, dtype=torch.float32)
    cast(Request(dtype), x, None, amax)
    given = torch.zeros_like(amax) if slot.scale is None else slot.scale
    # As integers, a NaN wins from any rank.
    bits = all_reduce(torch.cat((amax.view(torch.int32), -given.view(torch.int32))), sharding, "max")
    amax, given = bits[:1].view(torch.float32), (-bits[1:]).view(torch.float32)
    if slot.amax is not None:
        cast(Request(torch.float32), amax, None, slot.amax)  # only an op can raise an amax from inside a graph
    return reference.chosen_scale(given, reference.scales_from_amax(amax, spec)[0])


def _scales_stay_local(spec: Spec, request: Request, run_length: int) -> bool:
    """Whether no block spans two ranks' tokens, which alternate in runs of `run_length`."""
    if spec.block == TENSOR or (request.rowwise and spec.block[0] == 1):
        return True
    return request.columnwise and spec.block[0] == 1 and spec.block[1] != WHOLE and run_length % request.pad == 0


def _gather_rows(matrix: Tensor, leading: torch.Size, sharding: Sharding) -> Tensor:
    by_token = matrix[: math.prod(leading)].reshape(*leading, matrix.shape[1])
    return all_gather(by_token, sharding.token_dim, sharding).flatten(0, -2)


def _gather_columns(matrix: Tensor, columns: int, leading: torch.Size, sharding: Sharding) -> Tensor:
    runs = math.prod(leading[: sharding.token_dim])
    by_run = matrix[:, :columns].reshape(matrix.shape[0], runs, columns // max(runs, 1))
    return all_gather(by_run, 2, sharding).flatten(1)


def regather_operand(sharding: Sharding, request: Request, x: Tensor, slot: Slot) -> Outputs:
    """Every rank's `x` in the one direction that `request` asks for. A whole-tensor scale is in `slot`, and shared.

    FP8 travels if each rank can cast its tokens alone; otherwise high precision does, and is cast afterwards.
    """
    spec, leading = request.spec, x.shape[:-1]
    if spec is None:
        return prepare(request, all_gather(x.to(request.dtype), sharding.token_dim, sharding), slot)
    request = request._replace(dense=False, scale_may_be_unset=False)
    if not _scales_stay_local(spec, request, math.prod(leading[sharding.token_dim :])):
        return prepare(request, all_gather(x, sharding.token_dim, sharding), slot)

    local = cast(request._replace(spec=spec._replace(swizzled=False)), x, slot.scale, None)
    arranged = reference.swizzle if spec.swizzled else Tensor.contiguous
    if request.rowwise:
        local = local._replace(data=_gather_rows(local.data, leading, sharding))
        if spec.block != TENSOR:
            local = local._replace(scale_inv=arranged(_gather_rows(local.scale_inv, leading, sharding)))
        return local
    local = local._replace(data_t=_gather_columns(local.data_t, math.prod(leading), leading, sharding))
    if spec.block != TENSOR:
        scales = _gather_columns(local.scale_inv_t, local.scale_inv_t.shape[1], leading, sharding)
        local = local._replace(scale_inv_t=arranged(scales))
    return local


def gather_operand(sharding: Sharding, request: Request, x: Tensor, slot: Slot) -> Outputs:
    """`regather_operand` for the forward pass, where the ranks have yet to agree on a whole-tensor scale."""
    if request.spec is not None and request.spec.block == TENSOR:
        slot = Slot(_shared_scale(sharding, request.spec, request.dtype, x, slot))
    return regather_operand(sharding, request, x, slot)


def reduce_input_gradient(sharding: Sharding, partial: Tensor, input_shape: tuple[int, ...]) -> Tensor:
    """The sum of the ranks' parts of the input's gradient, for this rank's tokens, as a matrix."""
    if sharding.sequence_dim is None:
        return all_reduce(partial, sharding)
    by_token = partial.view(*sharding.gathered(input_shape[:-1]), input_shape[-1])
    return reduce_scatter(by_token, sharding.token_dim, sharding).flatten(0, -2)
