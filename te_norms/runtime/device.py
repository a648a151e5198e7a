"""What each device can do, and the choice between the Triton kernels and the PyTorch path."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from te_norms.runtime.internals import FakeTensor, function_modes, stream_of_gpu
from te_norms.runtime.slow_paths import SlowPathWarning as SlowPathWarning  # version 1 pickles look for it here
from te_norms.runtime.slow_paths import warn_once

BACKENDS = ("auto", "torch", "triton")
_AMD_WITH_FP8 = ("gfx942", "gfx950", "gfx1200", "gfx1201", "gfx1250")  # those on which torch runs an FP8 GEMM


class Capabilities(NamedTuple):
    target: str  # "cpu", "sm_90", "gfx942", ...
    kernels: bool = False
    native_cast: bool = False  # Triton's cast to OCP FP8 rounds once and saturates
    fp8_gemm: bool = False  # scales for a whole tensor or for each row
    block_gemm: bool = False  # 1x128 and 128x128 scales
    mx_gemm: bool = False
    fnuz: bool = False  # the FP8 units take AMD's FNUZ formats
    multiprocessors: int = 4


def target_capabilities(target: str, multiprocessors: int = 4) -> Capabilities:
    """The capabilities of a GPU architecture, named as its compiler names it."""
    if target.startswith("gfx"):
        return Capabilities(
            target,
            kernels=True,
            fp8_gemm=target in _AMD_WITH_FP8,
            fnuz=target == "gfx942",
            multiprocessors=multiprocessors,
        )
    version = int(target.removeprefix("sm_"))
    return Capabilities(
        target,
        kernels=version >= 80,
        native_cast=version >= 90,  # on sm_89 Triton goes through fp16 and so rounds twice
        fp8_gemm=version >= 89,
        block_gemm=version == 90,
        mx_gemm=version >= 100,
        multiprocessors=multiprocessors,
    )


_backend = "auto"
_assumed: Capabilities | None = None


@functools.cache
def capabilities(device: torch.device) -> Capabilities:
    if _assumed is not None:
        return _assumed
    if device.type != "cuda" or not torch.cuda.is_available():
        if _backend == "triton" and (device.type != "cpu" or os.environ.get("TRITON_INTERPRET") != "1"):
            raise RuntimeError(f"the triton backend needs a CUDA tensor or TRITON_INTERPRET=1, got one on {device}")
        return Capabilities(device.type, kernels=_backend == "triton", native_cast=True)

    properties = torch.cuda.get_device_properties(device)
    target = properties.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    found = target_capabilities(target, properties.multi_processor_count)
    if found.block_gemm and tuple(map(int, str(torch.version.cuda).split(".")[:2])) < (12, 9):
        found = found._replace(block_gemm=False)
    if _backend == "torch":
        return found._replace(kernels=False)
    if not found.kernels or importlib.util.find_spec("triton") is None:
        cause = "Triton is not installed" if found.kernels else f"Triton does not support {target}"
        if _backend == "triton":
            raise RuntimeError(f"the triton backend is unavailable: {cause}")
        warn_once(f"{cause}, so te_norms uses its unfused PyTorch path on {properties.name}")
        return found._replace(kernels=False)
    return found


@contextlib.contextmanager
def _overriding(backend: str, assumed: Capabilities | None) -> Iterator[None]:
    global _backend, _assumed
    previous = _backend, _assumed
    _backend, _assumed = backend, assumed
    capabilities.cache_clear()
    try:
        yield
    finally:
        _backend, _assumed = previous
        capabilities.cache_clear()


def use_backend(name: str) -> contextlib.AbstractContextManager[None]:
    """A context in which ops run on `"torch"`, on `"triton"`, or on `"auto"`: the kernels wherever they can run."""
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {name!r}")
    return _overriding(name, _assumed)


def assume_capabilities(assumed: Capabilities) -> contextlib.AbstractContextManager[None]:
    """A context in which every device passes for `assumed`, to check the code of hardware that is not present."""
    return _overriding(_backend, assumed)


def holds_data(x: Tensor) -> bool:
    return not (x.is_meta or isinstance(x, FakeTensor))


def runs_kernels(x: Tensor) -> bool:
    """Whether an op on `x` launches kernels. Empty tensors take the PyTorch path, which gives their scales and sums."""
    return holds_data(x) and x.numel() > 0 and capabilities(x.device).kernels


def current_stream(device: torch.device) -> int:
    """The driver's handle of it; 0 off a GPU."""
    return stream_of_gpu(device.index) if device.type == "cuda" else 0


def made_current(device: torch.device) -> contextlib.AbstractContextManager[None]:
    return torch.cuda.device(device.index if device.type == "cuda" else -1)  # -1 changes nothing


def capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def default_device() -> torch.device:
    """Where new parameters go: the device of an enclosing `with torch.device(...)`, else CUDA if present."""
    chosen = torch.get_default_device()
    if chosen.type != "cpu" or any(type(mode).__name__ == "DeviceContext" for mode in function_modes()):
        return chosen
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
