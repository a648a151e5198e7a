"""Exact tests of whether tensors share memory. NumPy solves them from addresses and strides, and reads no element."""

from types import SimpleNamespace

import numpy as np
from torch import Tensor


def _layout(x: Tensor) -> np.ndarray:
    size = x.element_size()
    strides = tuple(stride * size for stride in x.stride())
    interface = {"version": 3, "data": (x.data_ptr(), True), "shape": tuple(x.shape), "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"typestr": f"<u{size}"}))


def overlap(a: Tensor, b: Tensor) -> bool:
    """For tensors on one device that are not empty."""
    if a.is_contiguous() and b.is_contiguous():
        return -b.nbytes < b.data_ptr() - a.data_ptr() < a.nbytes
    return np.shares_memory(_layout(a), _layout(b))


def overlaps_itself(x: Tensor) -> bool:
    if x.is_contiguous():
        return False
    # Two elements at one address first differ in some dimension, and can be shifted to its start.
    layout = _layout(x)
    parts = (layout[(0,) * dim + (...,)] for dim in range(x.dim()))
    return any(np.shares_memory(part[:1], part[1:]) for part in parts)
