"""References and probes that the op tests share."""

import contextlib
from unittest import mock

import torch

import te_norms as te
from te_norms.runtime.replay import without_replays

E4M3 = torch.float8_e4m3fn
# Relative to the result's norm: one rounding to the dtype, or a few fp32 ones.
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 2**-8, torch.float16: 2**-10}
QUANTIZERS = {
    "delayed": lambda device: te.Float8Quantizer(
        torch.full((1,), 8.0, device=device), torch.zeros(1, device=device), E4M3
    ),
    "current": lambda device: te.Float8CurrentScalingQuantizer(E4M3),
    "rowwise": lambda device: te.Float8RowwiseQuantizer(E4M3),
    "1x128": lambda device: te.Float8BlockQuantizer(E4M3, block_scaling_dim=1),
    "128x128": lambda device: te.Float8BlockQuantizer(E4M3),
    "mxfp8": lambda device: te.MXFP8Quantizer(E4M3),
}
LAYOUTS = ("packed", "row_slice", "column_step", "transposed")


def leaf(*shape, device, dtype=torch.float32):
    return torch.randn(shape).to(device, dtype).requires_grad_()


def doubles(*tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def laid_out(x, layout):
    """A view with the values of `x`, and the buffer around it, which is NaN elsewhere."""
    leading, width = x.shape[:-1], x.shape[-1]
    if layout == "transposed":
        buffer = x.new_full(x.shape[::-1], torch.nan)
        view = buffer.permute(*reversed(range(x.dim())))
    else:
        extra, columns = {
            "packed": (0, slice(None)),
            "row_slice": (48, slice(16, 16 + width)),
            "column_step": (width, slice(None, None, 2)),
        }[layout]
        buffer = x.new_full((*leading, width + extra), torch.nan)
        view = buffer[..., columns]
    return view.copy_(x), buffer


def assert_near(actual, expected, tolerance, floor=0.0):
    """`floor` is the size of the terms, for a result in which they may cancel."""
    assert actual.shape == expected.shape
    error, size = (actual.double() - expected.double()).norm().item(), expected.double().norm().item()
    assert error <= tolerance * max(size, floor), f"error {error:.3g} in a result of norm {size:.3g}"


def assert_same_bytes(fused, separate, moved=0.0):
    """`moved` is the share of codes that a last-bit difference in the statistics may move."""
    for name in ("data", "data_t"):
        ours, theirs = (getattr(q, name).view(torch.uint8).int() for q in (fused, separate))
        assert (ours - theirs).abs().max() <= 1 and (ours != theirs).float().mean() <= moved, name
    for name in ("scale_inv", "scale_inv_t"):
        assert torch.equal(getattr(fused, name).float(), getattr(separate, name).float()), name


def rms(x, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


@contextlib.contextmanager
def launches():
    """Collects the name of each kernel that te_norms launches."""
    from te_norms.runtime.launch import Launch

    names, launch = [], Launch.__call__

    def recording(self, *arguments):
        names.append(self.kernel.__name__.removesuffix("_kernel"))
        launch(self, *arguments)

    with mock.patch.object(Launch, "__call__", recording), without_replays():
        yield names
