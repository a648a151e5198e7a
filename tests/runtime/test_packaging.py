"""What is installed, and what importing it does. `ci/run` checks the built wheel too."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def run_python(code):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True)


def test_the_listed_packages_are_those_on_disk():
    tomllib = pytest.importorskip("tomllib")
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    on_disk = [
        ".".join(Path(folder).relative_to(ROOT).parts)
        for folder, _, names in os.walk(ROOT / "te_norms", followlinks=True)
        if any(name.endswith(".py") for name in names)
    ]
    assert sorted(listed) == sorted(on_disk)


@pytest.mark.parametrize("name", ["modules", "quantization"])
def test_a_bare_name_is_refused(name):
    assert f"ImportError: import this package as te_norms.{name}" in run_python(f"import {name}").stderr


def test_importing_loads_no_triton_or_dtensor_and_starts_no_cuda():
    result = run_python(
        "import sys, torch, te_norms\n"
        "print('triton' in sys.modules, 'torch.distributed.tensor' in sys.modules, torch.cuda.is_initialized())\n"
        "import te_norms.testing.properties\n"
        "print('triton' in sys.modules)"
    )
    assert result.stdout.split() == ["False"] * 4, result.stderr


def test_fp8_runs_where_triton_cannot_be_imported():
    result = run_python(
        "import sys; sys.modules['triton'] = None\n"
        "import torch, te_norms as te\n"
        "mlp = te.LayerNormMLP(32, 64, device='cpu')\n"
        "te.set_recipe(mlp, 'current')\n"
        "mlp(torch.randn(8, 32)).sum().backward()\n"
        "print(mlp.fc1_weight.grad.norm().item())"
    )
    assert result.returncode == 0, result.stderr
    assert 0 < float(result.stdout) < float("inf")


def test_kernels_are_built_after_the_main_thread_has_ended():
    result = run_python(
        "import threading, torch\n"
        "from te_norms.runtime import building\n"
        "def work():\n"
        "    threading.main_thread().join()\n"
        "    building.build_all({0: building.Job(torch.device('cpu'), int, (7,))})\n"
        "    print(building._functions[0])\n"
        "threading.Thread(target=work).start()"
    )
    assert result.stdout.split() == ["7"], result.stderr


def test_compiling_threads_find_gluon_imported():
    """Two that imported it at once could deadlock, and the Hopper GEMM was then given up."""
    result = run_python(
        "import sys, te_norms.runtime.compiler\n"
        "before = set(sys.modules)\n"
        "import triton.compiler.code_generator, te_norms.gemm.hopper_kernel\n"
        "print([name for name in set(sys.modules) - before if name.startswith('triton.experimental')])"
    )
    assert result.stdout.split() == ["[]"], result.stderr
