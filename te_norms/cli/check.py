"""`te-norms check`: the core properties, on the local device."""

import argparse
import importlib.util
import sys
import time
import traceback
from typing import TYPE_CHECKING

import torch
from tqdm import tqdm

from te_norms.cli import UsageError
from te_norms.runtime.device import default_device, use_backend

if TYPE_CHECKING:
    from te_norms.testing.runner import Case

_NEEDED = ("hypothesis", "ml_dtypes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--profile",
        choices=("ci", "thorough"),
        default="ci",
        help="thorough has more cases, and more examples of each (default: ci)",
    )
    parser.add_argument("--seed", type=int, default=0, help="the same seed gives the same examples (default: 0)")
    parser.add_argument("--examples", type=int, help="of each case (default: the profile's)")
    parser.add_argument("--device", help="default: CUDA if there is one, else the CPU")
    parser.add_argument(
        "--backend",
        choices=("torch", "triton"),
        help="default: the kernels on a GPU; on the CPU the PyTorch path, then the kernels in Triton's interpreter",
    )
    parser.add_argument(
        "--only", metavar="TEXT", default="", help="run the case of this name, or else those whose names contain it"
    )
    parser.add_argument("--keep-going", action="store_true", help="do not stop at the first failure")


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or default_device())
    except RuntimeError:
        raise UsageError(f"--device must be cpu, cuda or cuda:N, got {name!r}") from None
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"--device must be cpu, cuda or cuda:N, got {name!r}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"there is no {device}: PyTorch sees {torch.cuda.device_count()} CUDA devices")
    return device


def _backends(chosen: str | None, device: torch.device) -> list[str]:
    if importlib.util.find_spec("triton") is None:
        if chosen == "triton":
            raise UsageError("--backend triton needs Triton, which is not installed")
        if chosen is None:
            print("Triton is not installed, so only the PyTorch path is checked.")
        return ["torch"]
    return [chosen] if chosen else ["triton"] if device.type == "cuda" else ["torch", "triton"]


def _title(backend: str, device: torch.device) -> str:
    place = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    if backend == "torch":
        return f"PyTorch path on {place}"
    return f"Kernels on {place}" if device.type == "cuda" else "Kernels in Triton's interpreter"


def _explain(error: Exception) -> str:
    """A failed comparison explains itself; anything else needs its traceback. Both end with the shrunk example."""
    notes = getattr(error, "__notes__", [])
    if isinstance(error, AssertionError) and str(error):
        return "\n".join([str(error), *notes])
    return "".join([*traceback.format_tb(error.__traceback__), "\n".join([repr(error), *notes])])


def _run_cases(cases: "list[Case]", backend: str, device: torch.device, arguments: argparse.Namespace) -> int:
    """Returns the number of cases that failed."""
    title, start = _title(backend, device), time.perf_counter()
    passed = failed = examples = 0
    with use_backend(backend), tqdm(cases, desc=title, unit="case", leave=False, disable=None) as progress:
        for case in progress:
            progress.set_postfix_str(case.name)
            try:
                examples += case.run(device, arguments.examples, arguments.seed)
                passed += 1
            except Exception as error:
                failed += 1
                again = (
                    f"te-norms check --profile {arguments.profile} --seed {arguments.seed} "
                    f"--examples {arguments.examples} --device {device} --backend {backend} --only {case.name}"
                )
                progress.write(f"\nFAILED {case.name}\n{_explain(error)}\nTo run it again: {again}\n", sys.stdout)
                if not arguments.keep_going:
                    break
    seconds = time.perf_counter() - start
    print(f"{title}: {passed} of {len(cases)} cases passed with {examples} examples, {failed} failed ({seconds:.0f} s)")
    return failed


def run(arguments: argparse.Namespace) -> int:
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        raise UsageError(f'it needs {" and ".join(missing)}: pip install "te-norms[test]"')
    from te_norms.testing import enable_interpreter
    from te_norms.testing.properties import cases_in
    from te_norms.testing.runner import PROFILES

    profile = PROFILES[arguments.profile]
    if arguments.examples is None:
        arguments.examples = profile.examples
    if arguments.examples < 1:
        raise UsageError(f"--examples must be at least 1, got {arguments.examples}")
    every = cases_in(profile)
    cases = [case for case in every if case.name == arguments.only]
    cases = cases or [case for case in every if arguments.only in case.name]
    if not cases:
        names = ", ".join(dict.fromkeys(case.name.partition("-")[0] for case in every))
        raise UsageError(f"no case's name contains {arguments.only!r}; the properties are {names}")
    device = _device(arguments.device)
    backends = _backends(arguments.backend, device)
    if device.type == "cpu" and "triton" in backends:
        enable_interpreter()

    failed = 0
    for backend in backends:
        if not failed or arguments.keep_going:
            failed += _run_cases(cases, backend, device, arguments)
    return 1 if failed else 0
