"""Compiles the Hopper GEMM for a variant, and launches it from addresses."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from te_norms.gemm import cublas
from te_norms.gemm.problem import Ending, GroupedProblem, Problem, Target, Variant
from te_norms.quantization.formats import E4M3, E5M2
from te_norms.quantization.groups import SLAB, TILE_ROWS, most_units
from te_norms.quantization.peaks import peaks_of, peaks_shape
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, ROW, TENSOR
from te_norms.runtime import driver
from te_norms.runtime.building import built
from te_norms.runtime.device import capabilities, current_stream
from te_norms.runtime.ops import lazy_module
from te_norms.runtime.shapes import ceil_div, round_up
from te_norms.runtime.slow_paths import summary, warn_once

_compiler, _gluon = lazy_module("te_norms.runtime.compiler"), lazy_module("te_norms.runtime.gluon")
_kernel = lazy_module("te_norms.gemm.hopper_kernel")

ROWS, COLS, STEP, HALF = TILE_ROWS, 128, 128, 64  # a tile; the depth of a stage; the rows of a tensor-core product
WIDE_STEP = STEP // 2  # as many 16-bit columns fill a stage
SCALINGS = {
    (TENSOR, TENSOR): "tensor",
    (ROW, ROW): "row",
    (BLOCK_1D, BLOCK_2D): "squares",
    (BLOCK_1D, BLOCK_1D): "strips",
}
_REGISTERS = 168  # for each of 384 threads; the kernel then moves most of the copying warps' to the others
_CHECK_SIZES = 640, 384, 1024  # several tiles, one of them ragged, and enough depth to go round the ring
_CHECK_RANK = 72


class Mode(NamedTuple):
    scaling: str
    fast_accumulation: bool
    bias: bool
    grouping: str
    low_rank: bool
    peaks: bool
    ending: Ending | None


class _Copied(NamedTuple):
    """A tensor that the bulk copy engine moves, a box at a time."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int
    row_stride: int = 0  # if its rows are not packed

    @property
    def strides(self) -> tuple[int, ...]:
        return *[self.row_stride or self.shape[-1]] * (len(self.shape) - 1), 1


def windows(rows: int, cols: int) -> tuple[int, int, int]:
    """The shape under which a grouped result is stored: window `i` is the 64 rows that end before row `i`.

    A box that starts `n` rows before the end of a window is cut off there, so a store can stop at any row.
    """
    return rows + 1, HALF, cols


def tile_count(problem: Problem | GroupedProblem) -> int:
    """With groups, the most that there can be."""
    down = ceil_div(problem.rows, ROWS)
    if isinstance(problem, GroupedProblem):
        by_rows = problem.variant.grouping == "rows"
        down = most_units(problem.rows, problem.groups, ROWS) if by_rows else down * problem.groups
    return down * ceil_div(problem.cols, COLS)


def _copied(problem: Problem | GroupedProblem) -> list[_Copied | None]:
    """a, b and the result; then the scales of a and of b, if they are 1x128; then the low-rank factors, if any.

    An ending has no such result, and its activation's input takes the left factor's place.
    """
    rows, cols, depth, variant = problem[:4]
    (a_dtype, b_dtype, out_dtype), (a_block, b_block), grouping = variant.dtypes, variant.blocks, variant.grouping
    staged_bytes = 128 if a_block == BLOCK_1D else 256  # of each result row: all the shared memory that the ring leaves
    out = _Copied(out_dtype, (rows, cols), (HALF, staged_bytes // out_dtype.itemsize), 128)
    factors: list[_Copied | None] = [None, None]
    if isinstance(problem, Problem):
        out, (*heights, rank) = out._replace(row_stride=problem.out_stride), problem.low_rank
        if variant.low_rank:
            boxes = (ROWS, WIDE_STEP), (COLS, WIDE_STEP)
            factors = [_Copied(out_dtype, (height, rank), box, 128) for height, box in zip(heights, boxes, strict=True)]
        if variant.ending is not None:
            shape = problem.tokens, cols * (1 + variant.ending.activation.gated)
            factors[0] = _Copied(out_dtype, shape, (ROWS, WIDE_STEP), 128)
    else:
        by_rows, slabs = grouping == "rows", problem.slabs
        out = out._replace(shape=windows(rows if by_rows else rows * problem.groups, cols), box=(1, *out.box))
        rows = slabs * (SLAB if by_rows else round_up(rows, SLAB))
        cols = round_up(cols, SLAB) * (problem.groups if by_rows else slabs)
    a_piece = SLAB if grouping == "rows" else ROWS
    return [
        _Copied(a_dtype, (rows, depth), (ROWS, STEP), 128),
        _Copied(b_dtype, (cols, depth), (COLS, STEP), 128),
        out if variant.ending is None else None,
        _Copied(torch.float32, (rows * (depth // STEP),), (a_piece,), 0) if a_block == BLOCK_1D else None,
        _Copied(torch.float32, (cols * (depth // STEP),), (COLS,), 0) if b_block == BLOCK_1D else None,
        *factors,
    ]


def example_problem(variant: Variant) -> Problem | GroupedProblem:
    if variant.grouping == "none":
        return Problem(*_CHECK_SIZES, variant, 0, (*_CHECK_SIZES[:2], _CHECK_RANK), _CHECK_SIZES[0])
    return GroupedProblem(*_CHECK_SIZES, variant, 2, 6)


def parameter_codes(variant: Variant) -> list[str]:
    """A tensor map, sizes and strides for each descriptor. Then five pointers, three sizes, a table, any targets."""
    ranks = [len(each.shape) for each in _copied(example_problem(variant)) if each is not None]
    descriptors = [code for rank in ranks for code in (driver.TENSOR_MAP, *"i" * rank, *"q" * rank)]
    return [*descriptors, *"QQQQQiiiQ", *"Q" * (0 if variant.ending is None else 2 * len(Target._fields))]


def _example_target(dtype: torch.dtype) -> Target:
    codes, floats, in_state = map(_compiler().pointer_to, (dtype, torch.float32, torch.float32), (True, True, False))
    return Target(codes, floats, codes, floats, in_state, in_state, floats)


def compile_for(variant: Variant) -> Any:
    compiler, gluon = _compiler(), _gluon()

    def example(copied: _Copied) -> Any:
        layout = gluon.gl.NVMMASharedLayout(copied.swizzle_bytes, copied.dtype.itemsize * 8, len(copied.shape))
        sizes = map(list, (copied.shape, copied.strides, copied.box))
        return gluon.TensorDescriptor(compiler.pointer_to(copied.dtype, True), *sizes, layout)

    descriptors = [each and example(each) for each in _copied(example_problem(variant))]
    pointed_at = torch.float32, torch.float32, variant.dtypes[2], variant.dtypes[2], torch.int32, torch.int32
    *pointers, table = (compiler.pointer_to(dtype, True) for dtype in pointed_at)
    # Triton assumes that 16 divides a size if it divides the example. A count of rows or of groups can be any.
    sizes = _CHECK_SIZES if variant.grouping == "none" else (17, 16, 17)
    mode = Mode(SCALINGS[variant.blocks], variant.fast_accumulation, variant.bias, *variant[4:])
    formats = () if variant.ending is None else variant.ending[1:]
    targets = tuple(_example_target(E4M3 if each.mantissa_bits == 3 else E5M2) for each in formats)
    examples = [*descriptors, *pointers, *sizes, table, targets, compiler.Record(mode)]
    return compiler.compile_kernel(_kernel().hopper_gemm_kernel, examples, {"num_warps": 4, "maxnreg": _REGISTERS})


def _staged_box(copied: _Copied) -> tuple[int, ...]:
    """A swizzled box is moved in pieces as wide as the swizzle."""
    return (*copied.box[:-1], copied.swizzle_bytes // copied.dtype.itemsize or copied.box[-1])


@functools.lru_cache(maxsize=4096)
def _descriptor(copied: _Copied) -> tuple[Any, ...]:
    """The parameters that follow its address."""
    stride = copied.row_stride or copied.shape[-1]
    encoded = driver.tensor_map(copied.dtype, copied.shape, stride, _staged_box(copied), copied.swizzle_bytes)
    return encoded, *copied.shape, *copied.strides


def _sizes(problem: Problem | GroupedProblem) -> tuple[int, ...]:
    """As the kernel's `Schedule` takes them."""
    if not isinstance(problem, GroupedProblem):
        return problem[:3]
    if problem.variant.grouping == "rows":
        return most_units(problem.rows, problem.groups, ROWS), problem.cols, problem.depth
    return problem.rows, problem.cols, problem.groups


class Gemm:
    """With `counted`, programs take their next tile from a counter, so that none waits for one that started late."""

    __slots__ = ("_before_out", "_descriptors", "_kernel", "_programs", "_sizes", "counter_bytes")
    workspace_bytes = 0

    def __init__(
        self, problem: Problem | GroupedProblem, kernel: driver.Function, multiprocessors: int, counted: bool
    ) -> None:
        self.counter_bytes, self._kernel, self._sizes = 4 * counted, kernel, _sizes(problem)
        self._programs = min(multiprocessors, tile_count(problem))
        self._descriptors = [() if each is None else _descriptor(each) for each in _copied(problem)]
        window_bytes = HALF * problem.cols * problem.variant.dtypes[2].itemsize
        self._before_out = window_bytes if isinstance(problem, GroupedProblem) else 0  # the first window has no rows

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
        table: int = 0,
        left: int = 0,
        right: int = 0,
        peaks: int = 0,
        *targets: int,
    ) -> None:
        of_a, of_b, of_out, of_a_strips, of_b_strips, of_left, of_right = self._descriptors
        strips = (of_a_strips and (a_scale, *of_a_strips)) + (of_b_strips and (b_scale, *of_b_strips))
        result = of_out and (out - self._before_out, *of_out)
        factors = of_left and (left, *of_left) + (of_right and (right, *of_right))
        self._kernel.launch(
            stream, self._programs, a, *of_a, b, *of_b, *result, *strips, *factors,
            a_scale, b_scale, bias, peaks, counter if self.counter_bytes else 0, *self._sizes, table, *targets,
        )  # fmt: skip


def disagreement(variant: Variant, kernel: driver.Function, device: torch.device) -> str | None:
    """Multiplies small random matrices with `kernel` and with cuBLASLt. Returns how they differ, if they do."""
    problem, generator = example_problem(variant), torch.Generator().manual_seed(0)
    assert isinstance(problem, Problem)
    rows, cols, depth = _CHECK_SIZES

    def drawn(count: int, dtype: torch.dtype, low: int) -> torch.Tensor:
        """Small integers, so that every order of summing gives the same result."""
        return torch.randint(low, 3, (count,), generator=generator, device="cpu").float().to(dtype).to(device)

    a, b = drawn(rows * depth, variant.dtypes[0], -2), drawn(cols * depth, variant.dtypes[1], -2)
    a_scale, b_scale = (drawn(lines * depth // STEP, torch.float32, 1) for lines in (rows, cols))
    operands, results = (a, a_scale, b, b_scale, drawn(cols, variant.dtypes[2], -2)), list[torch.Tensor]()
    left, right = (drawn(lines * _CHECK_RANK, variant.dtypes[2], -2).view(lines, -1) for lines in (rows, cols))
    for gemm in (cublas.Gemm(problem, device), Gemm(problem, kernel, 2, False), Gemm(problem, kernel, 2, True)):
        out = torch.full((rows, cols), torch.nan, dtype=variant.dtypes[2], device=device)
        scratch = torch.zeros(gemm.workspace_bytes + 4, dtype=torch.uint8, device=device)
        peaks = out.new_zeros(peaks_shape(rows, cols))
        ours_only = (scratch, left, right, peaks) if results else ()
        gemm.launch(current_stream(device), *[t.data_ptr() for t in (*operands, out, scratch, scratch, *ours_only)])
        if ours_only and variant.peaks and not torch.equal(peaks, peaks_of(out)):
            return "its peaks differ from those of its result"
        results.append(out.float())
    # The two may add the bias, and the low-rank term, before or after rounding.
    added = left.float() @ right.float().T * variant.low_rank
    allowed = 2**-6 * (results[0].abs() + added.abs() + 2)
    agree = all(bool(((out - results[0] - added).abs() <= allowed).all()) for out in results[1:])
    return None if agree else "its result differs from cuBLASLt's"


Check = Callable[[Variant, driver.Function, torch.device], str | None]


def build(variant: Variant, device: torch.device, check: Check | None) -> driver.Function | str:
    """The kernel, or why it cannot be used."""
    try:
        kernel = _compiler().load(compile_for(variant), parameter_codes(variant))
        driver.check_tensor_maps()
        return (check and check(variant, kernel, device)) or kernel
    except Exception as error:
        return summary(error)


def _slower_because(variant: Variant, cause: str) -> str:
    instead = "go to cuBLASLt, which is slower for some" if variant.grouping == "none" else "run group by group"
    instead = instead if variant.ending is None else "leave an activation's backward to a pass of its own"
    return f"FP8 GEMMs {instead}, as the Hopper kernel cannot be used: {cause}"


def _build_or_warning(variant: Variant, device: torch.device, check: Check) -> driver.Function | str:
    result = build(variant, device, None if _compiler().IS_TESTED_RELEASE else check)
    return _slower_because(variant, result) if isinstance(result, str) else result


def kernel_for(variant: Variant, device: torch.device, check: Check = disagreement) -> driver.Function | None:
    """On a release of Triton that is not tested, it must pass `check` first."""
    if variant.blocks not in SCALINGS or not capabilities(device).kernels:
        return None
    if (obstacle := _compiler().launch_obstacle(device)) is not None:
        warn_once(_slower_because(variant, obstacle))
        return None
    return built((variant, device), device, _build_or_warning, variant, device, check)
