"""Which GEMM multiplies two FP8 matrices on a device.

| route | GEMM |
|---|---|
| `tensor`, `row`, `block`, `mx` | on the FP8 units, with those scales: `direct.py` on Hopper, else torch's |
| `folded` | the `row` GEMM, after each row's MX blocks are shifted onto its largest exponent |
| `decoded` | a high-precision GEMM of the decoded values |
"""

from typing import NamedTuple

import torch

from te_norms.quantization.formats import ENCODINGS
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, MX_BLOCK, ROW, TENSOR, WHOLE, Spec
from te_norms.runtime.device import Capabilities
from te_norms.runtime.options import encodable
from te_norms.runtime.slow_paths import warn_once

_BLOCK_NAMES = {TENSOR: "per-tensor", ROW: "per-row", BLOCK_1D: "1x128", BLOCK_2D: "128x128", MX_BLOCK: "MXFP8"}


@encodable
class Product(NamedTuple):
    """`a @ b.T`."""

    a: Spec
    b: Spec
    route: str
    out_dtype: torch.dtype
    fast_accumulation: bool = False


def padding_for(spec: Spec) -> int:
    """Both sizes of an operand are padded to a multiple of this."""
    return 128 if spec.swizzled or spec.block[1] == 128 else max(spec.block[1], 16)


def folded(spec: Spec) -> Spec:
    """The row scaling that MX blocks fold onto: the `ceil` exponent of a row's amax is the largest of its blocks'."""
    return Spec(spec.dtype, ROW, "ceil")


def obstacle_for(a: Spec, b: Spec, device: Capabilities) -> str | None:
    """Why the FP8 units cannot take this pair, if they cannot."""
    formats = ENCODINGS[a.dtype], ENCODINGS[b.dtype]
    if not device.fp8_gemm:
        return "it has no FP8 units"
    if any(encoding.fnuz != device.fnuz for encoding in formats):
        return f"its FP8 units do not take {a.dtype} by {b.dtype}"
    if all(encoding.mantissa_bits == 2 for encoding in formats):
        return "torch has no E5M2 by E5M2 GEMM"
    widths = {a.block[1], b.block[1]}
    if widths == {128}:
        supported = device.block_gemm and BLOCK_1D in (a.block, b.block)
    else:
        supported = widths <= {WHOLE, MX_BLOCK[1]}
    return None if supported else f"torch has no {_BLOCK_NAMES[a.block]} by {_BLOCK_NAMES[b.block]} GEMM for it"


def route_for(a: Spec, b: Spec, device: Capabilities, exact: bool = False) -> str:
    """`exact` refuses to fold."""
    if obstacle_for(a, b, device):
        return "decoded"
    if a.block == b.block == MX_BLOCK and device.mx_gemm:
        return "mx"
    if MX_BLOCK in (a.block, b.block):
        return "decoded" if exact else "folded"
    if a.block[1] == 128:
        return "block"
    return "tensor" if a.block == b.block == TENSOR else "row"


def plan_product(
    a: Spec, b: Spec, out_dtype: torch.dtype, device: Capabilities, fast_accumulation: bool = False, exact: bool = False
) -> Product:
    """Chooses the route, and says once if that means emulation on a GPU."""
    obstacle = obstacle_for(a, b, device)
    if obstacle and device.target.startswith(("sm_", "gfx")):
        warn_once(
            f"FP8 is emulated on {device.target} because {obstacle}: the operands are decoded and multiplied "
            "in high precision, which is slower than bf16"
        )
    return Product(a, b, route_for(a, b, device, exact), out_dtype, fast_accumulation)
