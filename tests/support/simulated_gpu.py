"""The CUDA driver and Hopper's GEMMs, simulated on the CPU, so that launches from bare addresses run without a GPU.

Kernels run in Triton's interpreter, from the bytes that the real launch code passes.
"""

import contextlib
import ctypes
import math
import struct
from unittest import mock

import torch

from te_norms.activations import torch_path
from te_norms.gemm import cublas, direct, grouped, hopper, matmul
from te_norms.gemm.problem import Problem, Target
from te_norms.quantization import reference
from te_norms.quantization.formats import E4M3, E5M2
from te_norms.quantization.groups import BAND_FIELDS, BOUND_FIELDS, SLAB
from te_norms.quantization.outputs import Outputs, Request, allocate, write_outputs
from te_norms.quantization.peaks import peaks_of, peaks_shape
from te_norms.quantization.sink import PAIRWISE_ROWS
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, TENSOR, Spec
from te_norms.runtime import building, compiler, driver, launch
from te_norms.runtime.device import assume_capabilities, target_capabilities
from te_norms.runtime.replay import forget_recordings
from te_norms.runtime.shapes import ceil_div, round_up


def at_address(address, dtype, *shape):
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape or (1,))


class Driver:
    def __init__(self):
        self.kernels, self.launched = [None], []

    def load(self, name, codes, run):
        self.kernels.append((name, codes, run))
        return driver.Function(len(self.kernels) - 1, name, 128, 0, codes, 2)

    def cuModuleLoadData(self, module, number):
        module._obj.value = number

    def cuModuleGetFunction(self, function, module, _name):
        function._obj.value = module.value

    def cuMemsetD16Async(self, address, bits, count, _stream):
        at_address(address.value, torch.int16, count.value).fill_(bits.value)

    def cuDriverGetVersion(self, _version):
        pass

    def cuTensorMapEncodeTiled(self, words, _dtype, _rank, address, *_geometry):
        assert ctypes.addressof(words) % 64 == 0 and address.value % 16 == 0
        words[0] = address.value

    def cuLaunchKernelEx(self, config, function, pointers, _extra):
        name, codes, run = self.kernels[function.value]
        sources = zip(codes, pointers, strict=False)
        values = [
            value for code, at in sources for value in struct.unpack(code, ctypes.string_at(at, struct.calcsize(code)))
        ]
        self.launched.append(name)
        run(struct.unpack_from("I", config)[0], values)


def _arguments(example, values):
    if isinstance(example, tuple):
        return tuple.__new__(type(example), [_arguments(item, values) for item in example])
    if isinstance(example, compiler.Pointer):
        address = next(values)
        assert (address % 16 == 0) == example.aligned
        return at_address(address, example.dtype)
    return example if example in (None, 1) else next(values)


def _multiply(problem, a, a_scale, b, b_scale, bias, out, factors=(), peaks=0):
    rows, cols, depth, variant, out_stride = problem[:5]

    def values(data, scales, lines, dtype, block):
        shape = Spec(dtype, block).scale_shape(lines, depth)
        if block == BLOCK_1D:
            scale_inv = at_address(scales, torch.float32, *shape[::-1]).T
        else:
            scale_inv = at_address(
                scales, torch.float32, *((shape[0], -(-shape[1] // 4) * 4) if block == BLOCK_2D else shape)
            )
        return reference.dequantize(at_address(data, dtype, lines, depth), scale_inv, block)

    left = values(a, a_scale, rows, variant.dtypes[0], variant.blocks[0])
    right = values(b, b_scale, cols, variant.dtypes[1], variant.blocks[1])
    added = at_address(bias, variant.dtypes[2], cols) if variant.bias else 0
    total = left @ right.T + added
    if factors:
        total[: len(factors[0]), : len(factors[1])] += factors[0].float() @ factors[1].float().T
    memory = at_address(out, variant.dtypes[2], (rows - 1) * (out_stride or cols) + cols)
    memory.as_strided((rows, cols), (out_stride or cols, 1)).copy_(total)
    if peaks:
        at_address(peaks, variant.dtypes[2], *peaks_shape(rows, cols)).copy_(peaks_of(total))


def _write_target(values, fmt, target):
    spec = Spec(E4M3 if fmt.mantissa_bits == 3 else E5M2, (fmt.block_rows, fmt.block_cols), fmt.rule)
    request = Request(getattr(torch, fmt.dtype), False, spec, fmt.rowwise, fmt.columnwise, fmt.pad)
    out = Outputs(
        None,
        *[
            like
            if like is None
            else at_address(address, like.dtype, like.numel()).as_strided(like.shape, like.stride())
            for address, like in zip(target[:4], allocate(request, values.shape, values.device)[1:5], strict=True)
        ],
    )
    state = [at_address(address, torch.float32) if address else None for address in (target.given_scale, target.amax)]
    write_outputs(values, request._replace(ends_step=fmt.least_amax_bits > 0), out, *state)
    if fmt.sums:
        sums = torch.stack([part.float().sum(0) for part in values.to(request.dtype).split(PAIRWISE_ROWS)])
        at_address(target.partial_sums, torch.float32, *sums.shape).copy_(sums)


def _multiply_to_ending(problem, operands, x, addresses):
    (act, *formats), count = problem.variant.ending, len(Target._fields)
    dy = torch.empty(problem.rows, problem.cols, dtype=x.dtype)
    _multiply(problem, *operands, dy.data_ptr())
    results = torch_path.backward(act, dy[: len(x)], x, None, None), torch_path.forward(act, x, None, None)
    for values, fmt, own in zip(results, formats, (addresses[:count], addresses[count:]), strict=True):
        _write_target(values, fmt, Target(*own))


def _multiply_groups(variant, a, a_scale, b, b_scale, bias, out, peaks, sizes, table):
    """With whole-tensor scales. `out` has all rows."""
    assert variant.blocks == (TENSOR, TENSOR)
    (a_dtype, b_dtype, dtype), (first, cols, last) = variant.dtypes, sizes

    def scale(group):
        return at_address(a_scale + 4 * group, torch.float32) * at_address(b_scale + 4 * group, torch.float32)

    def slabs(address, dtype, start, count, *shape):
        return at_address(address + start * math.prod(shape), dtype, count, *shape).float()

    if variant.grouping == "depth":
        for group, (_, rows, slab) in enumerate(at_address(table, torch.int32, last, BOUND_FIELDS).tolist()):
            result = out.view(last, first, cols)[group].zero_()
            if rows:
                left = slabs(a, a_dtype, slab, ceil_div(rows, SLAB), round_up(first, SLAB), SLAB)
                right = slabs(b, b_dtype, slab, ceil_div(rows, SLAB), round_up(cols, SLAB), SLAB)
                result.copy_((left @ right.mT).sum(0)[:first, :cols] * scale(group))
        return
    for row, rows, group, slab, _ in at_address(table, torch.int32, first + 1, BAND_FIELDS).tolist():
        if rows:
            left = slabs(a, a_dtype, slab, ceil_div(rows, SLAB), SLAB, last).flatten(0, 1)[:rows]
            total = left @ slabs(b, b_dtype, group, 1, round_up(cols, SLAB), last)[0, :cols].T * scale(group)
            out[row : row + rows] = total + (at_address(bias, dtype, group + 1, cols)[group] if bias else 0)
    if peaks:
        at_address(peaks, dtype, *peaks_shape(*out.shape))[:, : len(out)] = peaks_of(out)


@contextlib.contextmanager
def simulated_hopper():
    """Yields the driver, whose `launched` has the name of each kernel."""
    simulated = Driver()

    def build_kernel(kernel, examples):
        def run(programs, values):
            kernel._through_triton(programs, torch.device("cpu"), _arguments(examples, iter(values)))

        return simulated.load(kernel.kernel.__name__, list(launch._codes(examples)), run)

    def build_gemm(variant, _device, _check):
        def run(_programs, values):
            maps = [index for index, value in enumerate(values) if isinstance(value, bytes)]
            a, b, out = [values[index - 1] for index in maps[:3]]
            factors = [
                at_address(values[index - 1], variant.dtypes[2], *values[index + 1 : index + 3])
                for index in (maps[-2:] if variant.low_rank else ())
            ]
            end = len(values) - (2 * len(Target._fields) if variant.ending else 0)
            a_scale, b_scale, bias, peaks, counter, *sizes, table = values[end - 9 : end]
            assert not counter or at_address(counter, torch.int32).add_(1).item() == 1
            operands = a, a_scale, b, b_scale, bias
            if variant.ending:
                x = at_address(values[maps[-1] - 1], variant.dtypes[2], *values[maps[-1] + 1 : maps[-1] + 3])
                _multiply_to_ending(Problem(*sizes, variant), operands, x, values[end:])
            elif variant.grouping == "none":
                _multiply(Problem(*sizes, variant, values[maps[2] + 3]), *operands, out, factors, peaks)
            else:
                windows, height, cols = values[maps[2] + 1 : maps[2] + 4]
                result = at_address(
                    out + height * cols * variant.dtypes[2].itemsize, variant.dtypes[2], windows - 1, cols
                )
                _multiply_groups(variant, *operands, result, peaks, sizes, table)

        return simulated.load("hopper_gemm_kernel", hopper.parameter_codes(variant), run)

    class Cublas:
        workspace_bytes, counter_bytes = 512, 0

        def __init__(self, problem, _device):
            self.problem = problem

        def launch(self, _stream, *addresses):
            simulated.launched.append("cublas")
            at_address(addresses[6], torch.uint8, self.workspace_bytes).fill_(255)
            _multiply(self.problem, *addresses[:6])

    patches = [
        (driver, "library", lambda: simulated),
        (driver, "ensure_context", lambda: None),
        (compiler, "launch_obstacle", lambda _: None),
        (building, "_functions", {}),
        (launch.Launch, "_build", build_kernel),
        (hopper, "build", build_gemm),
        (cublas, "Gemm", Cublas),
        (matmul, "is_direct", lambda _: True),
        (direct, "_BRIEF", 2**21),  # so that some of the small products here take a counter
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        stack.enter_context(assume_capabilities(target_capabilities("sm_90", 1)))
        for forget in (forget_recordings, direct.gemm_for.cache_clear, grouped._gemm_for.cache_clear):
            forget()
            stack.callback(forget)
        yield simulated
