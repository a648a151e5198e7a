"""FP8 products for all groups at once: one launch of the Hopper kernel, and elsewhere a GEMM for each group."""

import functools
from typing import Any

import torch
from torch import Tensor

from te_norms.gemm import hopper, matmul
from te_norms.gemm.problem import GroupedProblem, Variant
from te_norms.gemm.routes import Product, route_for
from te_norms.quantization.groups import SLAB, Groups, spans, tables_for
from te_norms.quantization.outputs import Matrix, Request
from te_norms.quantization.peaks import SEGMENT, WithPeaks, peaks_of, peaks_shape
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, Spec
from te_norms.quantization.stacks import allocate_slabs, allocate_stack, matrix_of_group, rows_of_group
from te_norms.runtime.device import capabilities, holds_data, made_current
from te_norms.runtime.driver import Function
from te_norms.runtime.internals import dispatch_mode_count
from te_norms.runtime.ops import replayable_op
from te_norms.runtime.replay import is_rehearsal
from te_norms.runtime.shapes import aligned, round_up
from te_norms.runtime.sizes import derived
from te_norms.runtime.slow_paths import warn_once
from te_norms.runtime.steps import call_on_stream, empty, from_torch, scratch

_CHECK_COUNTS, _CHECK_SIZES = (300, 0, 70), (144, 256)


def warn_of_loop(device: torch.device, cause: str) -> None:
    if device.type == "cuda":
        warn_once(f"the experts' GEMMs run one by one, and wait for the GPU to give their counts, because {cause}")


def _one_by_one(
    product: Product, groups: Groups, a: Matrix, b: Matrix, bias: Tensor | None, shape: tuple[int, ...]
) -> Tensor:
    out = a.data.new_zeros(shape, dtype=product.out_dtype)
    for span in spans(groups) if a.data.numel() else ():
        by_depth = len(shape) == 3
        left = rows_of_group(product.a, a, span, by_depth)
        right = rows_of_group(product.b, b, span, True) if by_depth else matrix_of_group(product.b, b, span.group)
        part = out[span.group if by_depth else span.rows]
        part.copy_(matmul.fp8_matmul(product, *left, *right, None if bias is None else bias[span.group], *part.shape))
    return out


@functools.lru_cache(maxsize=8192)
def _gemm_for(problem: GroupedProblem, kernel: Function, device: torch.device) -> hopper.Gemm:
    with made_current(device):
        return hopper.Gemm(problem, kernel, capabilities(device).multiprocessors, counted=True)


def _as_read(block: tuple[int, int], operand: Matrix) -> tuple[Tensor, Tensor]:
    """The kernel gets only addresses, and a saved-tensor hook may hand back any layout."""
    return aligned(operand.data), aligned(operand.scale_inv.mT if block == BLOCK_1D else operand.scale_inv)


def _in_one_launch(
    variant: Variant, kernel: Any, groups: Groups, a: Matrix, b: Matrix, bias: Tensor | None, shape: tuple[int, ...]
) -> WithPeaks:
    """The bulk copy engine needs aligned rows, so a result of an odd width is cropped from a wider one."""
    device, dtype, cols = a.data.device, variant.dtypes[2], round_up(shape[-1], 16)
    if bias is not None and (bias.dtype != dtype or cols != shape[-1]):
        bias = from_torch((bias.shape[0], cols), dtype, matmul.padded_bias, bias, cols, dtype)
    problem = GroupedProblem(shape[-2], cols, a.data.shape[2], variant, groups.bounds.shape[0], a.data.shape[0])
    out, counter = empty((*shape[:-1], cols), dtype, device), scratch(4, device, zeroed=True)
    peaks = empty(peaks_shape(*shape), dtype, device) if variant.peaks else None
    table = groups.bands if variant.grouping == "rows" else groups.bounds
    if kernel is not None:  # a recording goes on while it compiles
        operands = *_as_read(variant.blocks[0], a), *_as_read(variant.blocks[1], b)
        tensors: tuple[Tensor | None, ...]
        tensors = *operands, None if bias is None else aligned(bias), out, None, counter, aligned(table)
        tensors += None, None, peaks
        launch = derived(getattr, derived(_gemm_for, problem, kernel, device), "launch")
        call_on_stream(launch, device, *[0 if tensor is None else tensor.data_ptr() for tensor in tensors])
    return WithPeaks(out if cols == shape[-1] else from_torch(shape, dtype, matmul.cropped, out, *shape[-2:]), peaks)


def disagreement(variant: Variant, kernel: Function, device: torch.device) -> str | None:
    """Multiplies small random groups with `kernel` and one by one. Returns how the results differ, if they do."""
    (cols, depth), rows, count = _CHECK_SIZES, sum(_CHECK_COUNTS), len(_CHECK_COUNTS)
    cols = round_up(cols, SEGMENT) if variant.peaks else cols
    groups, generator = tables_for(torch.tensor(_CHECK_COUNTS, device=device), rows), torch.Generator().manual_seed(0)
    (a_spec, b_spec), by_rows = map(Spec, variant.dtypes, variant.blocks), variant.grouping == "rows"

    def drawn(like: Tensor) -> Tensor:
        """Small integers, so that every order of summing gives the same result."""
        return like.copy_(torch.randint(1, 3, like.shape, generator=generator, device="cpu").float())

    left, right = (Request(torch.float32, False, spec, by_rows, not by_rows, SLAB) for spec in (a_spec, b_spec))
    outs = (
        allocate_slabs(left, groups, rows, depth),
        allocate_stack(right, (cols, depth), cols, count, count, device)
        if by_rows
        else allocate_slabs(right, groups, rows, cols),
    )
    a, b = (Matrix(*map(drawn, out[1:3] if by_rows else out.for_backward())) for out in outs)
    bias = drawn(torch.empty(count, cols, dtype=variant.dtypes[2], device=device)) if variant.bias else None
    operands = groups, a, b, bias, (rows, cols) if by_rows else (count, depth, cols)
    route = route_for(a_spec, b_spec, capabilities(device))
    product = Product(a_spec, b_spec, route, variant.dtypes[2], variant.fast_accumulation)
    out, peaks = _in_one_launch(variant, kernel, *operands)
    if peaks is not None and not torch.equal(peaks[:, :rows], peaks_of(out)):
        return "its peaks differ from those of its result"
    agree = torch.allclose(out, _one_by_one(product, *operands), rtol=2**-6)
    return None if agree else "its result differs from that of separate GEMMs"


def _multiply(
    product: Product,
    groups: Groups,
    a: Matrix,
    b: Matrix,
    bias: Tensor | None,
    shape: tuple[int, ...],
    peaks: bool = False,
) -> WithPeaks:
    device, blocks = a.data.device, (product.a.block, product.b.block)
    if not holds_data(a.data):
        return WithPeaks(a.data.new_empty(shape, dtype=product.out_dtype))
    if a.data.numel():
        dtypes, grouping = (a.data.dtype, b.data.dtype, product.out_dtype), "depth" if len(shape) == 3 else "rows"
        variant = Variant(dtypes, blocks, bias is not None, product.fast_accumulation, grouping, peaks=peaks)
        squares_by_depth = grouping == "depth" and BLOCK_2D in blocks
        if not matmul.is_direct(device):
            warn_of_loop(device, "the grouped FP8 kernel needs a Hopper GPU")
        elif product.route == "decoded" or blocks not in hopper.SCALINGS or squares_by_depth:
            warn_of_loop(device, "the grouped FP8 kernel does not take this recipe's formats or scale blocks")
        elif (kernel := hopper.kernel_for(variant, device, disagreement)) is not None or is_rehearsal():
            return _in_one_launch(variant, kernel, groups, a, b, bias, shape)
    return WithPeaks(from_torch(shape, product.out_dtype, _one_by_one, product, groups, a, b, bias, shape))


@replayable_op
def fp8_matmul_by_rows(
    product: Product,
    groups: Groups,
    a: Tensor,
    a_scale_inv: Tensor,
    b: Tensor,
    b_scale_inv: Tensor,
    bias: Tensor | None,
    rows: int,
    cols: int,
) -> Tensor:
    """Each group's slabs of `a` times its `b.T`, plus its bias, as packed rows. A row in no group is left unset."""
    return _multiply(product, groups, Matrix(a, a_scale_inv), Matrix(b, b_scale_inv), bias, (rows, cols)).values


def fp8_matmul_by_rows_with_peaks(
    product: Product, groups: Groups, a: Matrix, b: Matrix, bias: Tensor | None, rows: int, cols: int
) -> WithPeaks:
    """Only the Hopper kernel finds them, and as for one matrix, not under a dispatch mode."""
    if dispatch_mode_count():
        return WithPeaks(fp8_matmul_by_rows(product, groups, *a, *b, bias, rows, cols))
    return _multiply(product, groups, a, b, bias, (rows, cols), peaks=True)


@replayable_op
def fp8_matmul_by_depth(
    product: Product,
    groups: Groups,
    a: Tensor,
    a_scale_inv: Tensor,
    b: Tensor,
    b_scale_inv: Tensor,
    rows: int,
    cols: int,
) -> Tensor:
    """For each group, the first rows x cols of `a @ b.T` over its transposed slabs; zeros if it has none."""
    shape = groups.bounds.shape[0], rows, cols
    return _multiply(product, groups, Matrix(a, a_scale_inv), Matrix(b, b_scale_inv), None, shape).values
