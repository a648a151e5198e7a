"""`te-norms doctor`."""

import argparse
import importlib.metadata
import platform

import torch

from te_norms import __version__
from te_norms.gemm import cublas, hopper
from te_norms.gemm.availability import current_capabilities, support_for
from te_norms.gemm.problem import Variant
from te_norms.quantization.formats import E4M3
from te_norms.quantization.recipes import RECIPES
from te_norms.quantization.spec import TENSOR
from te_norms.runtime.device import Capabilities, target_capabilities
from te_norms.runtime.internals import MISSING

TARGETS = ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx90a", "gfx942", "gfx950", "gfx1200", "gfx1201")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", choices=TARGETS, help="describe this GPU architecture instead of the one here")


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _launch_route(device: torch.device) -> str:
    """Checked now, whatever the release."""
    import triton

    from te_norms.runtime import compiler

    if cause := compiler.launch_obstacle(device) or compiler.probe_direct_launch(device):
        return f"through Triton, because {cause}"
    release = "" if compiler.IS_TESTED_RELEASE else f"; te_norms has not been tested on Triton {triton.__version__}"
    return f"direct, through the CUDA driver (checked just now{release})"


def _gemm_route(device: torch.device, able: Capabilities) -> str:
    if not able.fp8_gemm:
        return "none, as the device has no FP8 units"
    if not able.block_gemm:
        return "torch._scaled_mm, because direct GEMMs need Hopper and CUDA 12.9"
    if cublas.library() is None:
        return "torch._scaled_mm, because cuBLASLt cannot be loaded"
    if not able.kernels:
        return "cuBLASLt, because our kernel needs Triton"
    from te_norms.runtime.compiler import launch_obstacle

    variant = Variant((E4M3, E4M3, torch.bfloat16), (TENSOR, TENSOR), bias=False, fast_accumulation=True)
    if isinstance(cause := launch_obstacle(device) or hopper.build(variant, device, check=hopper.disagreement), str):
        return f"cuBLASLt, because our kernel cannot be used: {cause}"
    return "our kernel (checked just now) and cuBLASLt, chosen by size"


def run(arguments: argparse.Namespace) -> int:
    device = target_capabilities(arguments.target) if arguments.target else current_capabilities()
    name = f"{torch.cuda.get_device_name()}, " if torch.cuda.is_available() and not arguments.target else ""
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    facts = {
        "te_norms": __version__,
        "Python": platform.python_version(),
        "torch": torch.__version__ + (f" ({runtime})" if torch.version.hip or torch.version.cuda else ""),
        "Triton": _version("triton"),
        "device": name + device.target,
        "ops": "fused Triton kernels" if device.kernels else "PyTorch path",
        "formats": "E4M3 and E5M2, " + ("FNUZ" if device.fnuz else "OCP"),
    }
    if torch.cuda.is_available() and not arguments.target:
        gpu = torch.device("cuda", torch.cuda.current_device())
        facts |= {"launches": _launch_route(gpu)} if device.kernels else {}
        facts["FP8 GEMMs"] = _gemm_route(gpu, device)
    for label, value in facts.items():
        print(f"{label:<10} {value}")
    for path, loss in MISSING.items():
        print(f"{'missing':<10} {path.replace(':', '.')}, so {loss}")
    print(f"\n{'recipe':<10} GEMMs")
    for recipe in RECIPES:
        support, cause = support_for(recipe, device)
        note = "onto per-row scales" if support == "folded" else cause and f"because {cause}"
        print(f"{recipe:<10} {support} {note}".rstrip())
    return 0
