"""`te-norms doctor`."""

import argparse
import importlib.metadata
import platform

import torch

from te_norms.gemm.availability import current_capabilities, support_for
from te_norms.quantization.recipes import RECIPES
from te_norms.runtime.device import target_capabilities

TARGETS = ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx90a", "gfx942", "gfx950")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", choices=TARGETS, help="describe this GPU architecture instead of the one here")


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def run(arguments: argparse.Namespace) -> int:
    device = target_capabilities(arguments.target) if arguments.target else current_capabilities()
    name = f"{torch.cuda.get_device_name()}, " if torch.cuda.is_available() and not arguments.target else ""
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    facts = {
        "te_norms": _version("te-norms"),
        "Python": platform.python_version(),
        "torch": torch.__version__ + (f" ({runtime})" if torch.version.hip or torch.version.cuda else ""),
        "Triton": _version("triton"),
        "device": name + device.target,
        "ops": "fused Triton kernels" if device.kernels else "PyTorch path",
        "formats": "E4M3 and E5M2, " + ("FNUZ" if device.fnuz else "OCP"),
    }
    for label, value in facts.items():
        print(f"{label:<10} {value}")
    print(f"\n{'recipe':<10} GEMMs")
    for recipe in RECIPES:
        support, cause = support_for(recipe, device)
        note = "onto per-row scales" if support == "folded" else cause and f"because {cause}"
        print(f"{recipe:<10} {support} {note}".rstrip())
    return 0
