"""Compiles the Hopper GEMM for a variant, and launches it from addresses."""

import functools
from typing import Any, NamedTuple

import torch

from te_norms.gemm import cublas
from te_norms.gemm.problem import Problem, Variant
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, ROW, TENSOR
from te_norms.runtime import driver
from te_norms.runtime.building import built
from te_norms.runtime.device import capabilities, current_stream
from te_norms.runtime.ops import lazy_module
from te_norms.runtime.shapes import ceil_div
from te_norms.runtime.slow_paths import summary, warn_once

_compiler, _gluon = lazy_module("te_norms.runtime.compiler"), lazy_module("te_norms.runtime.gluon")
_kernel = lazy_module("te_norms.gemm.hopper_kernel")

ROWS, COLS, STEP, HALF = 256, 128, 128, 64  # a tile; the depth of one stage; the rows of one tensor-core product
SCALINGS = {
    (TENSOR, TENSOR): "tensor",
    (ROW, ROW): "row",
    (BLOCK_1D, BLOCK_2D): "squares",
    (BLOCK_1D, BLOCK_1D): "strips",
}
_REGISTERS = 168  # for each of 384 threads; the kernel then moves most of the copying warps' to the others
_CHECK_SIZES = 640, 384, 1024  # several tiles, one of them ragged, and enough depth to go round the ring


class Mode(NamedTuple):
    scaling: str
    fast_accumulation: bool
    bias: bool


class _Copied(NamedTuple):
    """A tensor that the bulk copy engine moves, a box at a time."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int

    @property
    def strides(self) -> tuple[int, ...]:
        return *self.shape[1:], 1


def tile_count(problem: Problem) -> int:
    return ceil_div(problem.rows, ROWS) * ceil_div(problem.cols, COLS)


def _copied(problem: Problem) -> list[_Copied | None]:
    """a, b and the result; then the scales of a and of b, if they are 1x128."""
    rows, cols, depth, ((a_dtype, b_dtype, out_dtype), (a_block, b_block), *_) = problem
    staged_bytes = 128 if a_block == BLOCK_1D else 256  # of each result row: all the shared memory that the ring leaves
    return [
        _Copied(a_dtype, (rows, depth), (ROWS, STEP), 128),
        _Copied(b_dtype, (cols, depth), (COLS, STEP), 128),
        _Copied(out_dtype, (rows, cols), (HALF, staged_bytes // out_dtype.itemsize), 128),
        _Copied(torch.float32, (rows * (depth // STEP),), (ROWS,), 0) if a_block == BLOCK_1D else None,
        _Copied(torch.float32, (cols * (depth // STEP),), (COLS,), 0) if b_block == BLOCK_1D else None,
    ]


def parameter_codes(variant: Variant) -> list[str]:
    """Each descriptor is a tensor map, its sizes and its strides. Four pointers and the three sizes follow."""
    ranks = [len(each.shape) for each in _copied(Problem(*_CHECK_SIZES, variant)) if each is not None]
    return [*(code for rank in ranks for code in (driver.TENSOR_MAP, *"i" * rank, *"q" * rank)), *"QQQQiii"]


def compile_for(variant: Variant) -> Any:
    compiler, gluon = _compiler(), _gluon()

    def example(copied: _Copied) -> Any:
        layout = gluon.gl.NVMMASharedLayout(copied.swizzle_bytes, copied.dtype.itemsize * 8, len(copied.shape))
        sizes = map(list, (copied.shape, copied.strides, copied.box))
        return gluon.TensorDescriptor(compiler.pointer_to(copied.dtype, True), *sizes, layout)

    descriptors = [each and example(each) for each in _copied(Problem(*_CHECK_SIZES, variant))]
    pointed_at = torch.float32, torch.float32, variant.dtypes[2], torch.int32
    mode = compiler.Record(Mode(SCALINGS[variant.blocks], variant.fast_accumulation, variant.bias))
    examples = [*descriptors, *(compiler.pointer_to(dtype, True) for dtype in pointed_at), *_CHECK_SIZES, mode]
    return compiler.compile_kernel(_kernel().hopper_gemm_kernel, examples, {"num_warps": 4, "maxnreg": _REGISTERS})


def _staged_box(copied: _Copied) -> tuple[int, ...]:
    """A swizzled box is moved in pieces as wide as the swizzle."""
    return (*copied.box[:-1], copied.swizzle_bytes // copied.dtype.itemsize or copied.box[-1])


@functools.lru_cache(maxsize=4096)
def _descriptor(copied: _Copied) -> tuple[Any, ...]:
    """The parameters that follow its address."""
    encoded = driver.tensor_map(copied.dtype, copied.shape, _staged_box(copied), copied.swizzle_bytes)
    return encoded, *copied.shape, *copied.strides


class Gemm:
    """With `counted`, programs take their next tile from a counter, so that none waits for one that started late."""

    __slots__ = ("_descriptors", "_kernel", "_programs", "_sizes", "counter_bytes")
    workspace_bytes = 0

    def __init__(self, problem: Problem, kernel: driver.Function, multiprocessors: int, counted: bool) -> None:
        self.counter_bytes, self._kernel, self._sizes = 4 * counted, kernel, problem[:3]
        self._programs = min(multiprocessors, tile_count(problem))
        self._descriptors = [() if each is None else _descriptor(each) for each in _copied(problem)]

    def launch(
        self,
        stream: int,
        a: int,
        a_scale: int,
        b: int,
        b_scale: int,
        bias: int,
        out: int,
        _workspace: int,
        counter: int,
    ) -> None:
        of_a, of_b, of_out, of_a_strips, of_b_strips = self._descriptors
        strips = (of_a_strips and (a_scale, *of_a_strips)) + (of_b_strips and (b_scale, *of_b_strips))
        self._kernel.launch(
            stream, self._programs, a, *of_a, b, *of_b, out, *of_out, *strips,
            a_scale, b_scale, bias, counter if self.counter_bytes else 0, *self._sizes,
        )  # fmt: skip


def disagreement(variant: Variant, kernel: driver.Function, device: torch.device) -> str | None:
    """Multiplies small random matrices with `kernel` and with cuBLASLt. Returns how they differ, if they do."""
    problem, generator = Problem(*_CHECK_SIZES, variant), torch.Generator().manual_seed(0)
    rows, cols, depth = _CHECK_SIZES

    def drawn(count: int, dtype: torch.dtype, low: int) -> torch.Tensor:
        """Small integers, so that every order of summing gives the same result."""
        return torch.randint(low, 3, (count,), generator=generator, device="cpu").float().to(dtype).to(device)

    a, b = drawn(rows * depth, variant.dtypes[0], -2), drawn(cols * depth, variant.dtypes[1], -2)
    a_scale, b_scale = (drawn(lines * depth // STEP, torch.float32, 1) for lines in (rows, cols))
    operands, results = (a, a_scale, b, b_scale, drawn(cols, variant.dtypes[2], -2)), []
    for gemm in (cublas.Gemm(problem, device), Gemm(problem, kernel, 2, False), Gemm(problem, kernel, 2, True)):
        out = torch.full((rows, cols), torch.nan, dtype=variant.dtypes[2], device=device)
        scratch = torch.zeros(gemm.workspace_bytes + 4, dtype=torch.uint8, device=device)
        gemm.launch(current_stream(device), *[each.data_ptr() for each in (*operands, out, scratch, scratch)])
        results.append(out.float())
    # The two may add the bias before or after rounding.
    agree = all(bool(((out - results[0]).abs() <= 2**-6 * (results[0].abs() + 2)).all()) for out in results[1:])
    return None if agree else "its result differs from cuBLASLt's"


def build(variant: Variant, device: torch.device, check: bool) -> driver.Function | str:
    """The kernel, or why it cannot be used."""
    try:
        kernel = _compiler().load(compile_for(variant), parameter_codes(variant))
        driver.check_tensor_maps()
        return (check and disagreement(variant, kernel, device)) or kernel
    except Exception as error:
        return summary(error)


def _slower_because(cause: str) -> str:
    return f"FP8 GEMMs go to cuBLASLt, which is slower for some, as the Hopper kernel cannot be used: {cause}"


def _build_or_warning(variant: Variant, device: torch.device) -> driver.Function | str:
    result = build(variant, device, not _compiler().IS_TESTED_RELEASE)
    return _slower_because(result) if isinstance(result, str) else result


def kernel_for(variant: Variant, device: torch.device) -> driver.Function | None:
    if variant.blocks not in SCALINGS or not capabilities(device).kernels:
        return None
    if (obstacle := _compiler().launch_obstacle(device)) is not None:
        warn_once(_slower_because(obstacle))
        return None
    return built((variant, device), device, _build_or_warning, variant, device)
