import torch

import te_norms as te
from te_norms.quantization.formats import E4M3
from te_norms.quantization.outputs import Request
from te_norms.quantization.spec import Spec
from te_norms.testing.float64 import NormReference
from te_norms.testing.memory import GuardedMemory
from te_norms.testing.properties.casting import Delayed, assert_quantized
from te_norms.testing.strategies import SCALINGS, make_quantizer

BF16 = torch.bfloat16
RECIPE_SCALINGS = dict(zip(("delayed", "current", "mxfp8", "1x128", "128x128", "rowwise"), SCALINGS[:6], strict=True))
# Each op takes an input and a vector of its width.
OPS = {
    "rms_norm": lambda x, vector, **keywords: te.rms_norm(x, vector, **keywords),
    "layer_norm": lambda x, vector, **keywords: te.layer_norm(x, vector, vector, **keywords),
    "swiglu": lambda x, vector, **keywords: te.activation(x, "swiglu", bias=vector, **keywords),
}


def randn(*shape, device, dtype=BF16):
    return torch.randn(shape, device=device, dtype=dtype)


def forward_and_backward(op, x, vector, dy=None):
    """`(y, dx, the vector's gradient)`; `dy` is cut to the width of `y`."""
    x, vector = x.detach().requires_grad_(), vector.detach().requires_grad_()
    y = OPS[op](x, vector)
    dy = torch.ones_like(y) if dy is None else dy[..., : y.shape[-1]]
    return y.detach(), *torch.autograd.grad(y, (x, vector), dy)


def check_norm_against_float64(x, centered, eps=1e-5, offset=0.0):
    weight, bias = (randn(x.shape[-1], device=x.device, dtype=x.dtype).requires_grad_() for _ in range(2))
    leaves, dy = (x.requires_grad_(), weight, bias)[: 2 + centered], torch.randn_like(x)
    with GuardedMemory():
        y = (te.layer_norm if centered else te.rms_norm)(*leaves, eps, weight_offset=offset)
        grads = torch.autograd.grad(y, leaves, dy)
    exact = NormReference(x.reshape(-1, x.shape[-1]), weight.float() + offset, bias * centered, eps, centered)
    exact.y.check(y, x.dtype, "y")
    for bounded, grad, name in zip(exact.gradients(dy), grads, ("dx", "dweight", "dbias"), strict=False):
        bounded.check(grad, x.dtype, name)


class NamedCast:
    """The E4M3 quantizer of a recipe, in both directions."""

    def __init__(self, name, device, scale=1.0):
        self.spec, self.delayed = Spec(E4M3, *RECIPE_SCALINGS[name]), Delayed()
        if name == "delayed":
            self.delayed = Delayed(torch.full((1,), scale, device=device), torch.zeros(1, device=device))
        self.quantizer = make_quantizer(self.spec, (True, True), *self.delayed[:2])

    def check(self, result, values):
        assert_quantized(result, values, Request(values.dtype, False, self.spec, True, True), self.delayed)
