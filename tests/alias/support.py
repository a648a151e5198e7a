import collections
import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch

from te_norms.gemm import stage
from te_norms.modules.block import layer
from te_norms.runtime.internals import tree_flatten
from te_norms.runtime.replay import without_replays

ROOT = Path(__file__).resolve().parents[2]


@contextlib.contextmanager
def fp8_gemms():
    """Counts the layers' GEMMs that had two FP8 operands, by route. "decoded" is the emulation."""
    routes = collections.Counter()

    def counting(multiply):
        def count(product, *arguments):
            operands = [each for each in tree_flatten(arguments)[0] if torch.is_tensor(each) and each.itemsize == 1]
            result = multiply(product, *arguments)
            routes[getattr(product, "product", product).route] += result is not None and len(operands) >= 2
            return result

        return count

    names = "fp8_matmul", "fp8_matmul_parts", "fp8_matmul_with_peaks"
    with mock.patch.multiple(stage, **{name: counting(getattr(stage, name)) for name in names}), without_replays():
        with mock.patch.object(layer, "gradient_through_activation", counting(layer.gradient_through_activation)):
            yield routes


def run_python(*arguments, cwd):
    inherited = [os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    path = os.pathsep.join([str(ROOT), *inherited])
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def install_real_engine(folder):
    """A package that stands for an installed Transformer Engine."""
    (folder / "transformer_engine" / "jax").mkdir(parents=True)
    (folder / "transformer_engine" / "__init__.py").write_text("__version__ = '1.0'")
    (folder / "transformer_engine" / "jax" / "__init__.py").touch()
    (folder / "transformer_engine-1.0.dist-info").mkdir()
    (folder / "transformer_engine-1.0.dist-info" / "METADATA").write_text("Name: transformer_engine\nVersion: 1.0\n")
    return folder
