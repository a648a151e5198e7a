"""A layer's input gradient, taken on through the activation before that layer.

Under delayed and blockwise scaling one Hopper kernel does both, and the gradient between them never reaches memory. The
results are those of the two ops, bit for bit. This is no op itself: under a dispatch mode, those two run.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from te_norms.activations.dispatch import activation_backward, allocate_gradients
from te_norms.activations.types import Activation, ActivationGradients
from te_norms.gemm import direct, hopper, matmul
from te_norms.gemm.problem import Ending, Problem, Target, Variant
from te_norms.gemm.routes import Product, padding_for
from te_norms.quantization.cast import cast
from te_norms.quantization.outputs import Matrix, Request
from te_norms.quantization.sink import PAIRWISE_ROWS, store_format
from te_norms.quantization.slots import Slot
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, Spec
from te_norms.runtime.device import Capabilities, capabilities, holds_data
from te_norms.runtime.driver import Function
from te_norms.runtime.internals import dispatch_mode_count
from te_norms.runtime.layouts import leaves
from te_norms.runtime.ops import lazy_module
from te_norms.runtime.replay import is_rehearsal
from te_norms.runtime.shapes import aligned, ceil_div, with_own_memory
from te_norms.runtime.sizes import derived
from te_norms.runtime.steps import empty, launched_together

_reduce = lazy_module("te_norms.runtime.reduce")

_MOST_ROWS = 2**26  # the offsets within a tile of a transposed result have 32 bits
_CHECK_ROWS, _CHECK_DEPTH = 300, 272


class Chain(NamedTuple):
    """A product, and the options of the `activation_backward` that takes it as its gradient."""

    product: Product
    act: Activation
    request: Request
    rebuild: Request


class _Tensors(NamedTuple):
    a: Matrix
    b: Matrix
    x: Tensor
    rebuild_scale: Tensor | None
    slot: Slot


def _in_two_steps(chain: Chain, tensors: _Tensors) -> ActivationGradients:
    a, b, x, rebuild_scale, slot = tensors
    dy = matmul.fp8_matmul(chain.product, *a, *b, None, x.shape[0], x.shape[1] // (1 + chain.act.gated))
    return activation_backward(*chain[1:], dy, x, None, None, rebuild_scale, *slot)


def _problem(variant: Variant, tensors: _Tensors) -> Problem:
    rows, depth = tensors.a.data.shape
    return Problem(rows, tensors.b.data.shape[0], depth, variant, tokens=tensors.x.shape[0])


def _in_one_launch(chain: Chain, variant: Variant, kernel: Function | None, tensors: _Tensors) -> ActivationGradients:
    (product, act, request, rebuild), (a, b, x, rebuild_scale, slot) = chain, tensors
    problem = _, cols, depth, *_ = _problem(variant, tensors)
    left = matmul.as_gemm_reads(matmul.Operand(product.a, *a), depth, request.pad)
    right = matmul.as_gemm_reads(matmul.Operand(product.b, *b), depth, request.pad)
    dx, y = grads = allocate_gradients(act, request, rebuild, x.shape[:-1], cols, x.device)
    partials = None
    if dx.column_sums is not None:
        partials = empty((1, ceil_div(x.shape[0], PAIRWISE_ROWS), x.shape[1]), torch.float32, x.device)
    target = Target(dx.data, dx.scale_inv, dx.data_t, dx.scale_inv_t, slot.scale, slot.amax, partials)
    rebuilt = Target(None, y.scale_inv, y.data_t, y.scale_inv_t, rebuild_scale)
    if kernel is not None:  # a recording goes on while it compiles
        operands = *map(with_own_memory, (*left[1:], *right[1:])), None
        direct.launch(problem, kernel, operands, None, (aligned(x), None, None, *target, *rebuilt))
    if partials is not None:
        _reduce().sum_partials(partials, (dx.column_sums,))
    return grads


def disagreement(chain: Chain, variant: Variant, kernel: Function, device: torch.device) -> str | None:
    """Takes small random matrices through `kernel`, and through the two ops. Returns how the results differ."""
    rows, depth, generator = _CHECK_ROWS, _CHECK_DEPTH, torch.Generator().manual_seed(0)
    cols = hopper.COLS * capabilities(device).multiprocessors  # so that each program takes a second tile

    def drawn(*shape: int) -> Tensor:
        """Small integers, so that every order of summing gives the same result."""
        return torch.randint(-2, 3, shape, generator=generator, device="cpu").to(device, variant.dtypes[2])

    def operand(spec: Spec, lines: int) -> Matrix:
        request = Request(torch.float32, spec=spec._replace(rule="pow2"), rowwise=True, pad=padding_for(spec))
        return Matrix(*cast(request, drawn(lines, depth), None, None)[1:3])

    a, b, x = operand(chain.product.a, rows), operand(chain.product.b, cols), drawn(rows, cols * (1 + chain.act.gated))
    scale, results = torch.full((1,), 0.75, dtype=torch.float32, device=device), []
    for run in (functools.partial(_in_two_steps, chain), functools.partial(_in_one_launch, chain, variant, kernel)):
        slot = Slot(scale, torch.zeros_like(scale)) if chain.product.route == "tensor" else Slot()
        with launched_together("sums"):  # or a backward pass around this would hold them back
            grads = run(_Tensors(a, b, x, slot.scale, slot))
        results.append([each for each in leaves((grads, slot)) if each is not None])
    agree = all(torch.equal(first.float(), second.float()) for first, second in zip(*results, strict=True))
    return None if agree else "its result differs from that of the activation's own kernel"


def can_be_one_kernel(chain: Chain, delayed: bool) -> bool:
    """Given sizes that suit. Each scale must be known, or have its block inside a tile."""
    product, act, request, rebuild = chain
    only_casts = (request.rowwise or request.columnwise) and not (request.dense or rebuild.dense)
    if act.interleaved or product.out_dtype.itemsize != 2 or not only_casts:
        return False
    if product.route == "tensor":
        return delayed and not request.scale_may_be_unset
    in_strips = all(each.spec is None or each.spec.block == BLOCK_1D for each in (request, rebuild))
    # Under such scales, the activation's own kernel sums a bias's gradient in an order that an ending cannot keep.
    return product.route == "block" and product.b.block == BLOCK_2D and in_strips and request.sum_dtype is None


@functools.cache
def _variant(chain: Chain, records: bool, device: Capabilities) -> Variant:
    product, act, request, rebuild = chain
    ending = Ending(act, store_format(request, records, device), store_format(rebuild, False, device))
    dtypes, blocks = (product.a.dtype, product.b.dtype, product.out_dtype), (product.a.block, product.b.block)
    return Variant(dtypes, blocks, False, product.fast_accumulation, ending=ending)


def gradient_through_activation(
    chain: Chain, a: Matrix, b: Matrix, x: Tensor, rebuild_scale: Tensor | None, slot: Slot
) -> ActivationGradients:
    """`activation_backward` of the matrix `x`, whose gradient is `a @ b.T`. The chain `can_be_one_kernel`."""
    product, act, device = chain.product, chain.act, x.device
    tensors, width = _Tensors(a, b, x, rebuild_scale, slot), x.shape[1] // (1 + act.gated)
    is_eager = not dispatch_mode_count() and holds_data(x) and matmul.is_direct(device)
    has_scales = product.route != "tensor" or (slot.scale is not None and slot.amax is not None)
    fits = a.data.numel() and width % hopper.COLS == 0 and x.shape[0] <= _MOST_ROWS
    if is_eager and has_scales and fits and x.dtype == product.out_dtype:  # a saved-tensor hook may change that
        able = capabilities(device)
        variant = _variant(chain, slot.amax is not None, able)
        kernel = hopper.kernel_for(variant, device, functools.partial(disagreement, chain))
        if is_rehearsal():  # both ways compile now, since the next token count may take the other
            _in_one_launch(chain, variant, kernel, tensors)
        elif kernel is not None and derived(direct.suits_own_kernel, _problem(variant, tensors), able.multiprocessors):
            return _in_one_launch(chain, variant, kernel, tensors)
    return _in_two_steps(chain, tensors)
