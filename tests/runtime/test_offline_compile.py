import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# Beside delayed scaling, each GPU gets the recipes for which it runs code of its own.
TARGETS = {
    "sm_80": [],
    "sm_89": [],
    "sm_90": ["rowwise", "blockwise"],
    "sm_100": ["mxfp8"],
    "gfx942": ["rowwise"],
    "gfx950": [],
}


def kernels_in_the_source():
    files = [path for folder in ("te_norms", "quantization") for path in (ROOT / folder).rglob("*.py")]
    return {name for path in files for name in re.findall(r"@triton\.jit.*\ndef (\w+_kernel)\(", path.read_text())}


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles(target):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.runtime.offline_compile", target, "delayed", *TARGETS[target]]
    done = subprocess.run(
        command, cwd=ROOT, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert set(done.stdout.split()) - {"hopper_gemm_kernel"} == kernels_in_the_source()
