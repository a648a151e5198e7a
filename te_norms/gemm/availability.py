"""How each recipe runs on a device, and Transformer Engine's questions about that.

Every recipe runs everywhere. "Available" means that its GEMMs run on the FP8 units of the current GPU.
"""

import torch

from te_norms.gemm.routes import obstacle_for, route_for
from te_norms.quantization.recipes import Recipe, as_recipe
from te_norms.runtime.device import Capabilities, capabilities

Answer = bool | tuple[bool, str]


def current_capabilities() -> Capabilities:
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    return capabilities(device)


def support_for(recipe: Recipe | str, device: Capabilities) -> tuple[str, str]:
    """`"native"`, `"folded"` or `"emulated"`, and the reason for the last."""
    scheme = as_recipe(recipe)._scheme
    x, weight = scheme.input.on(device), scheme.weight.on(device)
    route = route_for(x, weight, device, scheme.exact)
    if route != "decoded":
        return "folded" if route == "folded" else "native", ""
    return "emulated", obstacle_for(x, weight, device) or "the recipe asks for the exact route"


def _answer(recipe: str, return_reason: bool) -> Answer:
    device = current_capabilities()
    support, cause = support_for(recipe, device)
    reason = f"{recipe} scaling is emulated on {device.target} because {cause}" if cause else ""
    return (support != "emulated", reason) if return_reason else support != "emulated"


def is_fp8_available(return_reason: bool = False) -> Answer:
    """For delayed, current and per-row scaling."""
    return _answer("current", return_reason)


def is_fp8_block_scaling_available(return_reason: bool = False) -> Answer:
    return _answer("blockwise", return_reason)


def is_mxfp8_available(return_reason: bool = False) -> Answer:
    """True for the folded route too."""
    return _answer("mxfp8", return_reason)


def is_nvfp4_available(return_reason: bool = False) -> Answer:
    return (False, "te_norms has no NVFP4 recipe") if return_reason else False


def get_device_compute_capability() -> tuple[int, int]:
    """Of the current GPU."""
    if not torch.cuda.is_available():
        raise RuntimeError("get_device_compute_capability needs a GPU, and torch finds none")
    return torch.cuda.get_device_capability()


def is_bf16_available(return_reason: bool = False) -> Answer:
    """Whether the current GPU has bf16 units."""
    reason = ""
    if not torch.cuda.is_available():
        reason = "there is no GPU"
    elif (capability := get_device_compute_capability()) < (8, 0):
        reason = "bf16 needs compute capability 8.0 or more, and the GPU has {}.{}".format(*capability)
    return (not reason, reason) if return_reason else not reason
