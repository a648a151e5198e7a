"""Launches a Triton kernel without the per-call work of `kernel[grid]`."""

from typing import Any

import torch
import triton
from triton.backends.compiler import BaseBackend

from te_norms.runtime.recorder import RECORDING, Recorder

# Releases whose binder and launcher the direct route is tested against. Any other goes through `kernel[grid]`.
DIRECT_LAUNCH_RELEASES = ("3.6",)
DIRECT = (
    ".".join(triton.__version__.split(".")[:2]) in DIRECT_LAUNCH_RELEASES
    and not triton.knobs.runtime.interpret
    and not torch.version.hip  # ROCm also specialises on the size of each allocation
)


def specialization(arguments: tuple[Any, ...]) -> Any:
    """All that Triton compiles into a kernel from its run-time arguments: types, `None`s, alignment, integer classes.

    Triton's own binder computes it, because a term missed here would silently run the wrong binary.
    """
    return triton._C.libtriton.native_specialize_impl(BaseBackend, arguments, False, True, True)


def launch_settings(compiled: Any) -> tuple[Any, ...]:
    """What Triton's C launcher takes between the stream and the kernel's arguments: no scratch memory or hooks."""
    flags = compiled.run.launch_cooperative_grid, compiled.run.launch_pdl
    return compiled.function, *flags, None, None, compiled.packed_metadata, None, None, None


class Record:
    """A NamedTuple of constants as one opaque object: Triton would take the tuple apart, and fail on its strings."""

    def __init__(self, fields: Any) -> None:
        self._text = repr(fields)
        for name, value in fields._asdict().items():
            # The compiler wants these wrapped, and the interpreter bare.
            wrap = type(value) in (str, int) and not triton.knobs.runtime.interpret
            setattr(self, name, triton.language.constexpr(value) if wrap else value)

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


class Launch:
    """A kernel with its compile-time arguments, which come last in its signature."""

    __slots__ = ("_compiled", "constants", "kernel", "options")

    def __init__(self, kernel: Any, constants: tuple[Any, ...], warps: int, registers: int | None = None) -> None:
        self.kernel = kernel
        self.options = {"num_warps": warps} | ({"maxnreg": registers} if registers else {})
        self.constants = tuple(Record(value) if isinstance(value, tuple) else value for value in constants)
        self._compiled: dict[Any, Any] = {}

    def __call__(self, programs: int, device: torch.device, arguments: tuple[Any, ...]) -> None:
        if RECORDING.recorder is not None:
            self._record(RECORDING.recorder, programs, device, arguments)
        else:
            self.run(programs, device, arguments)

    def _record(self, recorder: Recorder, programs: int, device: torch.device, arguments: tuple[Any, ...]) -> None:
        with torch._C.DisableTorchFunction():
            compiled = self.run(programs, device, arguments)
        if compiled is None or compiled.run.global_scratch_size or compiled.run.profile_scratch_size:
            recorder.add_call(self, (programs, device, arguments), {})
            return
        values = *launch_settings(compiled), *arguments, *self.constants
        recorder.add_address_call(compiled.run.launch, (programs, 1, 1), values)

    def run(self, programs: int, device: torch.device, arguments: tuple[Any, ...]) -> Any:
        """Launches, and returns the compiled kernel if it may be launched directly."""
        index = device.index
        if device.type == "cuda" and index != torch._C._cuda_getDevice():
            with torch.cuda.device(index):
                return self.run(programs, device, arguments)
        if device.type != "cuda" or not DIRECT:
            self._through_triton(programs, arguments)
            return None
        key = index, specialization(arguments)
        compiled = self._compiled.get(key)
        if compiled is None:
            compiled = self._compiled[key] = self._through_triton(programs, arguments)
        else:
            handles = torch._C._cuda_getCurrentRawStream(index), compiled.function, compiled.packed_metadata
            compiled.run(programs, 1, 1, *handles, None, None, None, *arguments, *self.constants)
        return compiled

    def _through_triton(self, programs: int, arguments: tuple[Any, ...]) -> Any:
        return self.kernel[(programs,)](*arguments, *self.constants, **self.options)
