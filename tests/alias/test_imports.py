"""What the alias serves, what it says of the rest, and how it shares a machine with the real Transformer Engine."""

import importlib
import importlib.metadata
import importlib.util
import io
import os
import pickle
import sys

import pytest
import torch
from packaging.version import Version

import te_norms as te
from te_norms.alias import alias_transformer_engine, is_aliased
from tests.alias.support import ROOT, install_real_engine, run_python

LACKS = "te_norms stands in for Transformer Engine in this process, and has no "


@pytest.mark.parametrize(
    "path, name",
    [
        ("pytorch", "Linear"),
        ("pytorch.attention", "RotaryPositionEmbedding"),
        ("pytorch.attention.rope", "apply_rotary_pos_emb"),
        ("pytorch.attention.multi_head_attention", "MultiheadAttention"),
        ("pytorch.distributed", "checkpoint"),
        ("pytorch.fp8", "fp8_autocast"),
        ("pytorch.graph", "make_graphed_callables"),
        ("pytorch.module", "LayerNormMLP"),
        ("pytorch.module.rmsnorm", "RMSNorm"),
        ("pytorch.quantization", "autocast"),
        ("pytorch.tensor.float8_tensor", "Float8Quantizer"),
        ("pytorch.transformer", "TransformerLayer"),
    ],
)
def test_a_path_gives_our_own_object(theirs, path, name):
    assert getattr(importlib.import_module(f"transformer_engine.{path}"), name) is getattr(te, name)


def test_every_way_of_importing(theirs):
    import transformer_engine
    import transformer_engine.pytorch.ops as ops
    from transformer_engine.common import recipe
    from transformer_engine.pytorch.fp8 import DelayedScaling

    assert transformer_engine.pytorch is theirs and theirs.ops is ops
    assert ops.Linear is te.ops.Linear and recipe.DelayedScaling is DelayedScaling is te.recipe.DelayedScaling
    names = {}
    exec("from transformer_engine.common.recipe import *", names)
    assert names.keys() - {"__builtins__"} == set(te.recipe.__all__)


def test_a_new_public_name_is_served_with_its_path(unaliased, monkeypatch):
    monkeypatch.setattr(te, "InferenceParams", object(), raising=False)
    monkeypatch.setattr(te, "__all__", [*te.__all__, "InferenceParams"])
    alias_transformer_engine()
    from transformer_engine.pytorch import InferenceParams
    from transformer_engine.pytorch.attention import inference

    assert InferenceParams is inference.InferenceParams is te.InferenceParams


@pytest.mark.parametrize(
    "code, error, missing",
    [
        ("from transformer_engine.pytorch import onnx_export", ImportError, ".pytorch.onnx_export"),
        ("from transformer_engine.pytorch.fp8 import autocast, RecipeState", ImportError, ".pytorch.fp8.RecipeState"),
        ("from transformer_engine.common.recipe import CustomRecipe", ImportError, ".common.recipe.CustomRecipe"),
        ("from transformer_engine.pytorch.cpp_extensions import gemm", ModuleNotFoundError, ".pytorch.cpp_extensions"),
        ("import transformer_engine.jax.flax", ModuleNotFoundError, ".jax"),
        ("import transformer_engine_torch", ModuleNotFoundError, "_torch"),
        ("__import__('importlib').import_module('transformer_engine.debug')", ModuleNotFoundError, ".debug"),
        ("import transformer_engine as t; t.pytorch.initialize_ub", AttributeError, ".pytorch.initialize_ub"),
    ],
)
def test_a_missing_name_says_why(theirs, monkeypatch, code, error, missing):
    monkeypatch.delitem(sys.modules, "transformer_engine_torch", raising=False)  # a test of the real one leaves it
    with pytest.raises(error) as raised:
        exec(code, {})
    assert str(raised.value) == f"{LACKS}transformer_engine{missing}"


def test_probes_get_their_answers(theirs):
    assert not hasattr(theirs, "onnx_export") and not hasattr(theirs.FP8GlobalStateManager, "global_amax_buffer")
    assert importlib.util.find_spec("transformer_engine.jax") is None
    assert importlib.util.find_spec("transformer_engine").name == "transformer_engine"
    assert importlib.util.find_spec("transformer_engine.pytorch.fp8").name == "transformer_engine.pytorch.fp8"
    version = sys.modules["transformer_engine"].__version__
    assert (
        version == importlib.metadata.version("transformer-engine") == importlib.metadata.version("transformer_engine")
    )
    assert Version(version) >= Version("2.20") and Version(version).local == "tenorms"


def process_state():
    return list(sys.path), list(sys.meta_path), dict(os.environ), sys.modules.get("transformer_engine")


def test_a_second_call_changes_nothing(theirs):
    before = process_state()
    alias_transformer_engine()
    assert process_state() == before


def test_it_refuses_after_the_real_engine_is_imported(unaliased, tmp_path):
    sys.path.insert(0, str(install_real_engine(tmp_path)))
    importlib.import_module("transformer_engine")
    before = process_state()
    with pytest.raises(RuntimeError, match="Transformer Engine is already imported"):
        alias_transformer_engine()
    assert process_state() == before and not is_aliased()


def test_it_wins_over_an_installed_engine_whose_import_failed(unaliased, tmp_path):
    sys.path.insert(0, str(install_real_engine(tmp_path)))
    (tmp_path / "transformer_engine" / "__init__.py").write_text("from . import jax; raise OSError('no library')")
    with pytest.raises(OSError, match="no library"):
        importlib.import_module("transformer_engine")
    alias_transformer_engine()
    assert is_aliased() and importlib.metadata.version("transformer_engine").endswith("+tenorms")
    with pytest.raises(ImportError, match=LACKS):
        importlib.import_module("transformer_engine.jax")


def test_a_child_process_inherits_it(unaliased, tmp_path):
    os.environ["PYTHONPATH"] = str(install_real_engine(tmp_path / "site"))
    alias_transformer_engine()
    code = """
import importlib.metadata, importlib.util, sys
print(bool(importlib.util.find_spec("transformer_engine")), importlib.metadata.version("transformer-engine"))
print("torch" in sys.modules)
from transformer_engine.pytorch.fp8 import fp8_autocast
import transformer_engine, te_norms
print(fp8_autocast is te_norms.fp8_autocast, transformer_engine.pytorch.Linear is te_norms.Linear)
"""
    version = sys.modules["transformer_engine"].__version__
    assert run_python("-c", code, cwd=tmp_path).split() == ["True", version, "False", "True", "True"]


class WithoutEngine(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("transformer_engine"), module
        return super().find_class(module, name)


def test_a_model_pickled_under_it_needs_no_alias(theirs):
    model = theirs.LayerNormMLP(16, 16, device="cpu")
    assert torch.equal(WithoutEngine(io.BytesIO(pickle.dumps(model))).load().fc1_weight, model.fc1_weight)


def test_the_real_engines_scaling_state_loads_as_without_it(unaliased):
    recorded = torch.load(ROOT / "tests" / "data" / "te_recorded.pt", weights_only=True)["modules"][0]
    pickled = next(run["extra_state"] for run in recorded["runs"] if run["scales"])

    def loaded():
        model = getattr(te, recorded["class"])(*recorded["args"], **recorded["kwargs"], device="cpu")
        model.load_state_dict(recorded["state_dict"] | {"_extra_state": pickled})
        return model.state_dict()["_extra_state"]

    expected = loaded()
    alias_transformer_engine()
    assert torch.equal(loaded(), expected)
