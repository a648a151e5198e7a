"""The formats of a head's operands, and how its tokens are cut into chunks and groups."""

import functools
from typing import Any, NamedTuple

import torch

from te_norms.gemm.routes import route_for
from te_norms.gemm.stage import LinearPlan, Needs, operand_specs, plan_linear
from te_norms.losses.types import CHUNK_ALIGNMENT, Loss
from te_norms.quantization.formats import E5M2
from te_norms.quantization.scheme import Scheme
from te_norms.quantization.slots import GemmSlots
from te_norms.quantization.spec import WHOLE, Spec
from te_norms.runtime.device import Capabilities
from te_norms.runtime.options import encodable
from te_norms.runtime.shapes import ceil_div, next_power_of_2, round_up

CHUNK_BYTES = 2**29  # for a chunk's logits and their gradient
# A second group needs an fp32 sum of the weight's shape. Halving a group saves that much only beyond this many tokens
# for each of the weight's columns.
GROUP_TOKENS_PER_COLUMN = 8


@encodable
class Head(NamedTuple):
    """The options of one call."""

    loss: Loss
    dtype: torch.dtype
    scheme: tuple[Any, ...] | None  # the fields of a `Scheme`
    gradients: tuple[torch.dtype | None, ...]  # of the input, the weight and the bias; `None` if it is not needed

    @property
    def backward_override(self) -> str | None:
        return None if self.scheme is None else Scheme(*self.scheme).backward_override


def _with_room_for_the_tail(scheme: Scheme, device: Capabilities) -> Scheme:
    """Where one scale would span a vocabulary, the gradient is E5M2 under a scale that is known beforehand.

    E4M3 would flush what lies 2^-19 below the largest probability, and a measured scale would cost another pass.
    """
    x, weight, gradient = operand_specs(scheme, device)
    if gradient.block[1] != WHOLE and route_for(gradient, weight, device, scheme.exact) != "folded":
        return scheme
    return scheme._replace(input=x, weight=weight, gradient=Spec(E5M2))


@functools.lru_cache(maxsize=256)
def plan_head(head: Head, device: Capabilities) -> LinearPlan:
    """A delayed scheme is given no scales, so its operands are measured as under current scaling."""
    input_dtype, weight_dtype, bias_dtype = head.gradients
    scheme = None if head.scheme is None else _with_room_for_the_tail(Scheme(*head.scheme), device)
    # The gradients wait for their factor, so they need fp32's range. Beside FP8's error, bf16's rounding is slight.
    in_fp8 = scheme is not None and scheme.backward_override is None
    product = torch.bfloat16 if in_fp8 and weight_dtype != torch.float32 else torch.float32
    needs = Needs(input_dtype is not None, weight_dtype and product, bias_dtype and torch.float32)
    measured = GemmSlots(False, False, False)
    plan = plan_linear(scheme, device, head.dtype, needs, measured, torch.float32, torch.float32, True, False)
    return plan._replace(dgrad=plan.dgrad and plan.dgrad._replace(out_dtype=torch.float32))


def chunk_rows(plan: LinearPlan, classes: int, width: int) -> int:
    """A power of two, so that the GEMMs' tiles fill whole waves."""
    in_fp8 = plan.gradient.spec is not None  # otherwise the gradient overwrites the logits
    rows = CHUNK_BYTES // (classes * (plan.dtype.itemsize + in_fp8))
    if plan.needs.weight is not None and not in_fp8:
        # Each chunk passes over the fp32 sum. Logits of the weight's size take no more than its gradient will.
        rows = max(rows, width)
    return max(next_power_of_2(rows + 1) // 2, CHUNK_ALIGNMENT)


def group_rows(tokens: int, chunk: int, width: int) -> int:
    """The tokens that share one FP8 GEMM for the weight's gradient: whole chunks, evenly shared out."""
    groups = ceil_div(tokens, round_up(GROUP_TOKENS_PER_COLUMN * width, chunk))
    return round_up(ceil_div(tokens, groups), chunk)
