"""Gluon, under the same names on every release of Triton. It is experimental, and renames things."""

from triton.experimental.gluon import jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language import condition

__all__ = [
    "TensorDescriptor",
    "barrier",
    "condition",
    "gl",
    "hopper",
    "jit",
    "mbarrier",
    "reinterpreted",
    "tma",
    "tma_load",
    "tma_store",
]

# Renamed since 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_RENAMED_VIEW = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))


@jit
def reinterpreted(buffers: gl.tensor, like: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    """The same shared memory, with the dtype and the layout of `like`: other buffers, or a descriptor."""
    if _RENAMED_VIEW:
        return buffers.reinterpret(like.dtype, SHAPE, like.layout)
    else:
        return buffers._reinterpret(like.dtype, SHAPE, like.layout)
