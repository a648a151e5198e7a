"""Has Triton compile kernels, and loads them for the driver. All that depends on Triton's release is here.

Of a compiled kernel only the binary, its PTX and a few figures are used. The PTX must declare the parameters that a
launch will pass, so a release that changes them costs the direct route and never a wrong result.
"""

import contextlib
import functools
import inspect
import re
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from te_norms.runtime import driver
from te_norms.runtime.device import current_stream
from te_norms.runtime.internals import function_modes_disabled
from te_norms.runtime.slow_paths import summary

# Triton's first compilation imports Gluon, as does the GEMM's. Its imports are circular, so two threads could deadlock.
with contextlib.suppress(Exception):  # the GEMM gives the warning
    from te_norms.runtime import gluon  # noqa: F401

TESTED_RELEASES = ("3.6", "3.7", "3.8", "3.9")
IS_TESTED_RELEASE = ".".join(triton.__version__.split(".")[:2]) in TESTED_RELEASES
INTERPRETED = bool(triton.knobs.runtime.interpret)
OPTIONS = {"enable_fp_fusion": True}  # Triton 3.10 turns it off by default, which would change results
_SPECIAL_LAUNCHES = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl")
# Python 3.11 can raise this when a thread is interrupted in `ast.parse` by another.
_PARSERS_COLLIDED, _RETRIES = "AST constructor recursion depth mismatch", 3
_SET_UP = threading.Lock()
_SCRATCH_POINTERS = 2  # Triton appends these to every kernel's parameters


class Record:
    """A NamedTuple of constants as one opaque object: Triton would take the tuple apart, and fail on its strings."""

    def __init__(self, fields: Any) -> None:
        self._text = repr(fields)
        for name, value in fields._asdict().items():
            if hasattr(value, "_fields"):
                value = Record(value)
            # The compiler wants these wrapped, and the interpreter bare.
            wrap = type(value) in (str, int, Record) and not INTERPRETED
            setattr(self, name, tl.constexpr(value) if wrap else value)

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


class Pointer:
    """Stands for every tensor of a dtype and an alignment. It has as much of a tensor as Triton asks for."""

    def __init__(self, dtype: torch.dtype, aligned: bool) -> None:
        self.dtype, self.aligned = dtype, aligned

    def data_ptr(self) -> int:
        return 16 if self.aligned else 16 + self.dtype.itemsize


pointer_to = functools.cache(Pointer)


def unspecialized_parameters(kernel: Any) -> list[bool]:
    """Whether each parameter is listed as `do_not_specialize`."""
    options = kernel.kwargs if hasattr(kernel, "kwargs") else vars(kernel)  # the interpreter keeps them apart
    return [name in (options.get("do_not_specialize") or ()) for name in inspect.signature(kernel.fn).parameters]


def parameter_sizes(ptx: str) -> list[int]:
    """In bytes, as the kernel's entry declares them."""
    declared = ptx[ptx.index(".entry") :].partition(")")[0]
    found = re.findall(r"\.param\b[^,]*?\.[bsuf](\d+)\b[^,\[]*(?:\[(\d+)\])?", declared)
    return [int(bits) // 8 * int(count or 1) for bits, count in found]


def compile_kernel(kernel: Any, examples: Sequence[Any], options: dict[str, Any]) -> Any:
    """Safe to call from several threads."""
    # The first look into this cache sets the kernel up, which two threads must not do at once.
    with _SET_UP, contextlib.suppress(AttributeError):
        kernel.device_caches[triton.runtime.driver.active.get_current_device()]
    for _ in range(_RETRIES):
        try:
            return kernel.warmup(*examples, grid=(1,), **OPTIONS, **options)
        except Exception as error:
            if _PARSERS_COLLIDED not in summary(error):
                raise
    return kernel.warmup(*examples, grid=(1,), **OPTIONS, **options)


def load(compiled: Any, codes: Sequence[str]) -> driver.Function:
    """Raises unless a plain launch with parameters of these `struct` codes is all that the kernel needs."""
    facts = compiled.metadata
    passed = [struct.calcsize("<" + code) for code in codes] + [8] * _SCRATCH_POINTERS
    if (declared := parameter_sizes(compiled.asm["ptx"])) != passed:
        raise ValueError(f"{facts.name} takes parameters of {declared} bytes, where {passed} were expected")
    if facts.num_ctas != 1 or any(getattr(facts, name) for name in _SPECIAL_LAUNCHES):
        raise ValueError(f"{facts.name} needs scratch memory or launch attributes")
    cubin, threads = compiled.asm["cubin"], 32 * facts.num_warps
    return driver.Function(cubin, facts.name, threads, facts.shared, codes, _SCRATCH_POINTERS)


class _ProbeArguments(NamedTuple):
    absent: None
    one: int
    small: int
    large: int
    factor: float


@triton.jit
def _probe(out: tl.tensor, given: tl.tuple) -> None:
    lane = tl.program_id(0) * 256 + tl.arange(0, 256)
    values = (lane * given.small + given.one + given.large % 1000).to(tl.float32) * given.factor
    tl.store(out + lane, values - tl.max(values, 0))  # the maximum goes through shared memory


def probe_direct_launch(device: torch.device) -> str | None:
    """Runs a kernel through Triton and then directly. Returns what went wrong, if anything did."""
    given = _ProbeArguments(None, 1, 3, 2**40 + 7, 0.5)
    try:
        with torch.cuda.device(device):
            expected, actual = (torch.zeros(512, dtype=torch.float32, device=device) for _ in range(2))
            function = load(_probe[(2,)](expected, given, **OPTIONS), "Qiqf")
            function.launch(current_stream(device), 2, actual.data_ptr(), *given[2:])
    except Exception as error:
        return summary(error)
    return None if torch.equal(actual, expected) else "a test kernel gave another result than through Triton"


@functools.cache
def launch_obstacle(device: torch.device) -> str | None:
    """Why kernels on `device` must be launched through Triton, if they must."""
    if INTERPRETED or device.type != "cuda":
        return "they run in Triton's interpreter"
    if torch.version.hip:
        return "direct launches need NVIDIA's driver"
    if IS_TESTED_RELEASE:
        return None
    with function_modes_disabled():  # a recording may be under way
        failure = probe_direct_launch(device)
    return failure and f"a direct launch failed its check on Triton {triton.__version__} ({failure})"
