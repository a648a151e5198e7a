"""Private names of torch and Triton stay inside `runtime`, and losing one of torch's never breaks the import."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SOURCES = [path for folder in ("te_norms", "quantization", "modules") for path in (ROOT / folder).rglob("*.py")]
# Attributes of torch's objects, which a search by package cannot find.
PRIVATE_ATTRIBUTES = {"_version", "_base", "_schema", "_opname", "_sequence_nr", "_execution_engine"}
# The interpreter's corrections are patches of Triton, and only tests import them.
EXEMPT = {"te_norms/runtime/internals.py", "te_norms/runtime/interpreter.py"}


def is_private(dotted):
    root, *parts = dotted.split(".")
    return root in ("torch", "triton") and any(
        (root, part) == ("triton", "experimental") or (part.startswith("_") and not part.endswith("__"))
        for part in parts
    )


def private_names(source):
    tree, aliases, found = ast.parse(source), {}, set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            aliases |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            found.add(f"{aliases.get(root, root)}.{rest}")
            if node.attr in PRIVATE_ATTRIBUTES or (node.attr.startswith("_") and node.attr.endswith("_hooks")):
                found.add(f"torch.{node.attr}")
    return {name for name in found | set(aliases.values()) if is_private(name)}


@pytest.mark.parametrize(
    "source",
    [
        "import torch\ntorch._C._foo()",
        "import torch.utils._pytree as tree",
        "from torch.overrides import _stack",
        "import torch.distributed as dist\ndist.c10d._resolve",
        "from triton.experimental import gluon",
        "tensor._version",
        "module._forward_hooks",
    ],
)
def test_the_search_finds_each_form(source):
    assert private_names(source)


def test_private_names_stay_in_the_adapters():
    found = {path.relative_to(ROOT).as_posix(): private_names(path.read_text()) for path in SOURCES}
    assert {path for path, names in found.items() if names} <= EXEMPT | {"te_norms/runtime/gluon.py"}, found


TRAINING = """
import json, pkgutil, re, sys, warnings
import torch
import torch.utils.checkpoint

def resolve(path, real=pkgutil.resolve_name):
    if path.startswith("torch") and re.search(sys.argv[1], path):
        raise AttributeError(path)
    return real(path)

pkgutil.resolve_name = resolve
import te_norms as te
from te_norms.runtime.internals import MISSING
from te_norms.testing import enable_interpreter

enable_interpreter()
torch.manual_seed(0)
ops = te.ops.Sequential(te.ops.RMSNorm(16, device="cpu"), te.ops.Linear(16, 16, device="cpu"))
model, x = torch.nn.Sequential(te.LayerNormMLP(16, 16, device="cpu"), ops), torch.randn(4, 16)
with warnings.catch_warnings(record=True) as caught, te.use_backend("triton"):
    warnings.simplefilter("always")
    for recipe in ("delayed", "delayed", "current"):
        model.zero_grad()
        with te.autocast(recipe=recipe):
            loss = model(x).square().sum()
        loss.backward()
messages = [str(each.message) for each in caught if each.category is te.SlowPathWarning]
print(json.dumps([torch.cat([p.grad.flatten() for p in model.parameters()]).tolist(), messages, list(MISSING)]))
"""


def train_without(pattern):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", TRAINING, pattern], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def test_training_goes_on_without_any_of_them():
    pytest.importorskip("triton")
    expected, messages, missing = train_without("^$")
    assert (messages, missing) == ([], [])
    # Without the count of dispatch modes nothing is replayed, so a second run keeps that one.
    for pattern in (".", "^(?!.*_len_torch_dispatch_stack)"):
        gradients, messages, missing = train_without(pattern)
        assert gradients == pytest.approx(expected, rel=1e-4, abs=1e-6)
        assert len(missing) > 20 and messages and len(messages) == len(set(messages))
