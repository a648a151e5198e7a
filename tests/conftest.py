"""Runs the kernels on the GPU if there is one, and otherwise in Triton's interpreter."""

import gc
import importlib.util
import os

import pytest
import torch
from hypothesis import settings

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
if HAS_TRITON and not HAS_GPU:
    from te_norms.runtime.interpreter import enable_interpreter

    enable_interpreter()
torch.set_num_threads(1)  # the tensors are small, and the suite runs in several processes

import te_norms as te  # noqa: E402
from te_norms.testing.runner import PROFILES, hypothesis_settings  # noqa: E402

PROFILE_NAME = os.environ.get("TE_NORMS_PROFILE", "ci")
if PROFILE_NAME not in PROFILES:
    raise pytest.UsageError(f"TE_NORMS_PROFILE must be one of {', '.join(PROFILES)}, got {PROFILE_NAME!r}")
PROFILE = PROFILES[PROFILE_NAME]
SEED = int(os.environ.get("TE_NORMS_SEED", "0"))

# For tests that use `@given` themselves.
settings.register_profile("te_norms", hypothesis_settings(max_examples=max(12, PROFILE.examples), derandomize=True))
settings.load_profile("te_norms")


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    counts = [count for report in reports for name, count in report.user_properties if name == "examples"]
    if counts:
        terminalreporter.write_line(f"{sum(counts)} examples passed in {len(counts)} cases (profile {PROFILE_NAME})")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """More workers than this would exhaust a GPU's memory."""
    return min(12, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())


def pytest_collection_modifyitems(items):
    """The longest first, or one worker ends the run alone."""
    items.sort(key=lambda item: item.path.name not in ("test_offline_compile.py", "test_gloo.py"))


def pytest_collection_finish(session):
    """Each full garbage collection would otherwise walk all that torch, transformers and the tests have imported."""
    gc.collect()
    gc.freeze()
    session.config.add_cleanup(gc.unfreeze)  # or Triton 3.9 reports leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_cached_graphs(request):
    """Graphs of earlier tests would count towards the recompile limit."""
    if request.path.parent.name in ("block", "compile", "quantization", "tools", "weights"):
        torch.compiler.reset()


@pytest.fixture(params=["torch", "kernels"])
def device(request):
    """Runs a test twice: on the PyTorch path on the CPU, and on the kernels."""
    if request.param == "torch":
        with te.use_backend("torch"):
            yield torch.device("cpu")
    else:
        yield request.getfixturevalue("kernel_device")


@pytest.fixture
def kernel_device():
    """Runs a test on the kernels alone."""
    if not HAS_TRITON:
        pytest.skip("needs Triton")
    with te.use_backend("triton" if not HAS_GPU else "auto"):
        yield torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def default_device():
    """Where a user's code would run: on the GPU's kernels if there is one, else on the CPU's PyTorch path."""
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
