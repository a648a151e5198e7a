"""The libraries that are timed beside te_norms, and the description of the machine."""

import importlib
import importlib.metadata
import os
import platform
from collections.abc import Sequence
from typing import Any

import torch

from te_norms import __version__
from te_norms.alias import is_aliased
from te_norms.runtime.slow_paths import summary

PEERS = {
    "te": "transformer_engine.pytorch",
    "torchao": "torchao.float8",
    "liger": "liger_kernel.ops",
    "compile": "torch._inductor.compile_fx",
}
_MODULES = PEERS | {"transformers": "transformers.models.llama.modeling_llama", "peft": "peft"}
_DISTRIBUTIONS = ("triton", "transformer-engine", "torchao", "liger-kernel", "transformers", "peft")


def _import_failure(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # a peer with a binary part fails in many ways
        return summary(error)
    return "it is te_norms' alias here" if module == PEERS["te"] and is_aliased() else None


def load(wanted: Sequence[str]) -> tuple[tuple[str, ...], list[str]]:
    """The peers that can be imported, and a note for each of the others."""
    failures = {peer: _import_failure(_MODULES[peer]) for peer in wanted}
    notes = [f"{peer} is left out: {failure}" for peer, failure in failures.items() if failure]
    return tuple(peer for peer, failure in failures.items() if not failure), notes


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def environment(device: torch.device) -> dict[str, Any]:
    found = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "cpus": os.cpu_count(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "te-norms": __version__,
        **{name: _version(name) for name in _DISTRIBUTIONS},
    }
    return {name: value for name, value in found.items() if value is not None}
