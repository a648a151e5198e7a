"""One sweep over the tokens, which gives their losses and the gradients of a weighted sum of them.

The GEMMs see the logits' gradient without each target's term. That term is most of the gradient and has the other
sign, so it is added apart, from the input and the weight in high precision.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from te_norms.gemm.stage import LinearPlan, decoded, forward_product, input_gradient, prepare, weight_gradient
from te_norms.losses.dispatch import add_by_label, logit_statistics, write_logit_gradient
from te_norms.losses.types import NO_GROUP, Group, Loss, RowStatistics
from te_norms.modules.head.plan import Head, chunk_rows, group_rows, plan_head
from te_norms.quantization.outputs import Outputs, Requested, allocate
from te_norms.quantization.slots import Slot
from te_norms.quantization.spec import TENSOR, Spec
from te_norms.runtime.device import capabilities, holds_data
from te_norms.runtime.internals import autocast_disabled
from te_norms.runtime.ops import op
from te_norms.runtime.shapes import ceil_div


class Swept(NamedTuple):
    """Each gradient that was asked for is `unit` times the tensor here."""

    losses: Tensor
    unit: Requested = None
    dx: Requested = None
    dweight: Requested = None
    dbias: Requested = None


def _add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """Adds `a @ b` to the fp32 `total`, inside the GEMM. The `first` product overwrites it."""
    if a.is_cuda and a.dtype != torch.float32:
        torch.addmm(total, a, b, out_dtype=torch.float32, beta=int(not first), out=total)
    else:
        total.addmm_(a.float(), b.float(), beta=int(not first))


def _rows_of(operand: Outputs, spec: Spec | None, rows: slice) -> Outputs:
    if spec is None:
        return Outputs(operand.dense[rows])
    scales = slice(None) if spec.block == TENSOR else slice(*(end // spec.block[0] for end in (rows.start, rows.stop)))
    return Outputs(data=operand.data[rows], scale_inv=operand.scale_inv[scales])


def _unit(plan: LinearPlan, loss: Loss, x: Tensor, weight: Tensor, bias: Tensor | None, weights: Tensor) -> Tensor:
    """In this unit the logits' gradient reaches up to 2^15, the top of E5M2 and of fp16, which keeps its tail."""
    if plan.gradient.spec is None and plan.dtype != torch.float16:
        return weights.new_ones(1)
    classes = weight.shape[0]
    bound = weights.abs().amax(0, keepdim=True).clamp_min(2.0**-100)
    if loss.z_loss:  # it multiplies the softmax by 1 + 2 * z_loss * logsumexp
        longest = [torch.linalg.vector_norm(each, dim=1, dtype=torch.float32).amax() for each in (x, weight)]
        reach = longest[0] * longest[1] + (0.0 if bias is None else bias.amax().abs().float())
        reach = reach if loss.softcap is None else reach.clamp_max(loss.softcap)
        bound *= (1 + 2 * loss.z_loss * (reach + math.log(classes))).log2().ceil().exp2()
    # Under smoothing the whole tail has one value. It becomes a power of two, or its roundings would all lean one way.
    return bound * (2.0**-14 * (math.frexp(loss.label_smoothing / classes)[0] or 0.5))


class _Sweep:
    """The operands, and the sums that the chunks add to."""

    def __init__(self, plan: LinearPlan, head: Head, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.plan, self.loss, self.bias = plan, head.loss, bias
        self.classes, self.width = weight.shape
        self.input, self.weight = prepare(plan.input, x, Slot()), prepare(plan.weight, weight, Slot())
        self.in_fp8 = plan.gradient.spec is not None
        if any(plan.needs) and head.backward_override == "dequantized":
            x = decoded(plan.input._replace(dtype=plan.dtype), self.input)[: len(x), : self.width]
            weight = decoded(plan.weight._replace(dtype=plan.dtype), self.weight)[: self.classes, : self.width]
        elif any(plan.needs) and not self.in_fp8:
            x, weight = (
                (x.to(plan.dtype), weight.to(plan.dtype)) if plan.fprop else (self.input.dense, self.weight.dense)
            )
        self.x, self.dense_weight = x, weight  # as backward reads them in high precision
        self.scale = x.new_ones(1, dtype=torch.float32) if self.in_fp8 and any(plan.needs) else None
        self.dx: Requested = x.new_empty(x.shape, dtype=torch.float32) if plan.needs.input else None
        self.dbias: Requested = x.new_zeros(self.classes, dtype=torch.float32) if plan.needs.bias else None
        self.dweight: Requested = None
        if plan.needs.weight is not None and not self.in_fp8:
            self.dweight = x.new_empty(weight.shape, dtype=torch.float32)

    def chunk(self, rows: slice, labels: Tensor, weights: Tensor | None, group: Group) -> RowStatistics:
        plan, count, x = self.plan, len(labels), _rows_of(self.input, self.plan.input.spec, rows)
        # An FP8 weight's padding stays in the product, since cropping it would take a copy.
        outputs = self.classes if plan.fprop is None else len(self.weight.data)
        logits = forward_product(plan, x, self.weight, self.bias, count, outputs, self.width).values[:, : self.classes]
        statistics = logit_statistics(self.loss, logits, labels)
        if weights is None:
            return statistics

        request = plan.gradient._replace(dense=False, columnwise=False)
        gradient = allocate(request, logits.shape, logits.device)
        if plan.gradient.dense:
            request, gradient = request._replace(dense=True), gradient._replace(dense=logits)
        vectors = labels, weights[rows], statistics.peak, statistics.log_sum, None
        write_logit_gradient(self.loss, request, logits, vectors, gradient, group, self.scale)
        if plan.dgrad is not None:
            weight = self.weight.for_backward()
            self.dx[rows] = input_gradient(plan, gradient, weight, count, self.classes, self.width).values
        elif plan.needs.input:
            _add_product(self.dx[rows], gradient.dense, self.dense_weight, True)
        if plan.needs.weight is not None and not self.in_fp8:
            _add_product(self.dweight, gradient.dense.T, self.x[rows], rows.start == 0)
        if plan.needs.bias is not None:
            self.dbias += gradient.column_sums
        return statistics

    def new_group(self, rows: int) -> Group:
        if self.plan.wgrad is None:
            return NO_GROUP
        request = self.plan.gradient._replace(rowwise=False, sum_dtype=None)
        return Group(request, allocate(request, (rows, self.classes), self.x.device), rows)

    def group_product(self, start: int, group: Group) -> Tensor:
        """The FP8 GEMM cannot add to a sum, so it takes many chunks at once."""
        assert self.plan.input_rebuild is not None
        x = prepare(self.plan.input_rebuild, self.x[start : start + group.rows], Slot(self.input.scale))
        sizes = group.rows, self.classes, self.width
        return weight_gradient(self.plan, group.out.for_backward(), x.for_backward(), *sizes)

    def run(self, labels: Tensor, weights: Tensor | None) -> list[RowStatistics]:
        tokens, chunk = len(labels), chunk_rows(self.plan, self.classes, self.width)
        size, statistics = group_rows(tokens, chunk, self.width), []
        if self.plan.wgrad is not None and ceil_div(tokens, size) > 1:
            self.dweight = self.x.new_zeros((self.classes, self.width), dtype=torch.float32)
        for start in range(0, tokens, size):
            count = min(size, tokens - start)
            group = self.new_group(count)
            for offset in range(0, count, chunk):
                rows = slice(start + offset, start + offset + chunk)
                statistics.append(self.chunk(rows, labels[rows], weights, group._replace(first_row=offset)))
            if start + size >= tokens:
                self.weight = Outputs()  # makes room for the last product
            if self.plan.wgrad is not None:
                self._add_to_dweight(self.group_product(start, group))
            del group  # before the next is allocated
        return statistics

    def _add_to_dweight(self, product: Tensor) -> None:
        self.dweight = product if self.dweight is None else self.dweight.add_(product)


def _of_no_tokens(plan: LinearPlan, x: Tensor, weight: Tensor) -> Swept:
    """Also gives the shapes for a trace."""
    dtypes = torch.float32, torch.float32 if any(plan.needs) else None, torch.float32 if plan.needs.input else None
    shapes = x.shape[:1], (1,), x.shape, weight.shape, weight.shape[:1]
    pairs = zip(shapes, (*dtypes, plan.needs.weight, plan.needs.bias), strict=True)
    return Swept(*(dtype and x.new_zeros(shape, dtype=dtype) for shape, dtype in pairs))  # type: ignore[arg-type]


@op
def sweep_head(
    head: Head, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, weights: Tensor | None
) -> Swept:
    """`weights` are those of the rows' losses, if `head` asks for any gradient.

    It is one op, so that a compiled graph does not depend on the number of chunks.
    """
    plan = plan_head(head, capabilities(x.device))
    if not holds_data(x) or len(x) == 0:
        return _of_no_tokens(plan, x, weight)
    with autocast_disabled():
        sweep = _Sweep(plan, head, x, weight, bias)
        if weights is None:
            return Swept(torch.cat([chunk.loss for chunk in sweep.run(labels, None)]))
        unit = _unit(plan, head.loss, x, weight, bias, weights)
        weights = weights / unit
        chunks = sweep.run(labels, weights)
        at_target = torch.cat([chunk.target_slope for chunk in chunks]) * weights
        if sweep.dx is not None:
            sweep.dx.addcmul_(sweep.dense_weight.index_select(0, labels.clamp_min(0)), at_target[:, None])
        if sweep.dbias is not None:
            add_by_label(sweep.dbias[:, None], labels, at_target, at_target.new_ones(len(x), 1))
        if sweep.dweight is not None:
            add_by_label(sweep.dweight, labels, at_target, sweep.x)
            sweep.dweight = sweep.dweight.to(plan.needs.weight)
        return Swept(torch.cat([chunk.loss for chunk in chunks]), unit, sweep.dx, sweep.dweight, sweep.dbias)
