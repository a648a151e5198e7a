"""What the interpreter remembers of one shape does not let a wrong one through."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def _add_ranges(out, LEFT: tl.constexpr, RIGHT: tl.constexpr):
    lanes = tl.arange(0, LEFT)
    tl.store(out + lanes, lanes + tl.arange(0, RIGHT))


def test_only_shapes_that_fit_are_broadcast(kernel_device):
    out = torch.zeros(4, dtype=torch.int32, device=kernel_device)
    for right, expected in ((4, [0, 2, 4, 6]), (1, [0, 1, 2, 3])):
        _add_ranges[(1,)](out, 4, right)
        assert out.tolist() == expected
    with pytest.raises(triton.TritonError, match="incompatible dimensions"):
        _add_ranges[(1,)](out, 4, 2)


def test_a_known_size_as_a_float_is_refused():
    assert tl.block_type(tl.float32, [4]).numel == 4
    with pytest.raises(TypeError, match="constexpr"):
        tl.block_type(tl.float32, [4.0])
