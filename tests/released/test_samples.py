"""What earlier releases saved must load whole, and train on as it would have."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch

import te_norms as te
from tests.conversion.mixtures import experts_of, mixture
from tests.conversion.models import tiny
from tests.released import samples

VERSIONS = sorted((Path(__file__).parent.parent / "data").glob("saved_v*"))
pytestmark = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)


def load(folder, name):
    stock = tiny("llama", num_hidden_layers=1) if name == "llama" else None
    saved = torch.load(folder / f"{name}.pt", weights_only=False)
    if stock is not None:
        # transformers cannot run its own older pickles, so its newer attributes come from a new model.
        for old, new in zip((saved.config, *saved.modules()), (stock.config, *stock.modules()), strict=True):
            vars(old).update(vars(new) | vars(old))
    return saved


def losses(folder, name):
    """Another processor sums in another order, which can move an FP8 code by a step."""
    return pytest.approx(json.loads((folder / "losses.json").read_text())[name], rel=2e-3)


def scaling_states(model):
    return [module._scaling for module in model.modules() if getattr(module, "_scaling", None) is not None]


@pytest.mark.parametrize("name", samples.MODELS)
def test_a_whole_model_trains_on(folder, name):
    model = load(folder, name)
    twin = copy.deepcopy(model)
    before = [state.history.clone() for state in scaling_states(model) if state.allocated]
    assert before and any(history.any() for history in before)
    ours = samples.train_on(model, range(3, 6))
    assert ours == losses(folder, name)
    assert ours == samples.train_on(twin, range(3, 6))
    after = [state.history for state in scaling_states(model) if state.allocated]
    assert all(torch.equal(new[:, 0], old[:, -1]) for new, old in zip(after, before, strict=True))


@pytest.mark.parametrize("name", ["encoder", "llama"])
def test_a_converted_model_reverts(folder, name):
    model, fresh = load(folder, name), samples.MODELS[name]()
    te.revert(model)
    te.revert(fresh)
    fresh.load_state_dict(model.state_dict())
    assert samples.loss_of(model, 0) == samples.loss_of(fresh, 0)
    for module, original in zip(model.modules(), fresh.modules(), strict=True):
        assert type(module) is type(original)
        if type(module).__module__.startswith("torch."):
            assert vars(module).keys() == vars(original).keys()


def test_every_public_function_and_class_keeps_its_path_and_its_pickle(folder):
    saved, now = load(folder, "objects")["public names"], samples.public_names()
    assert len(saved) > 80 and all(now[name] is value for name, value in saved.items())


def test_other_objects_load(folder):
    saved = load(folder, "objects")
    again = te.MXFP8Quantizer(te.DType.kFloat8E5M2, scale_rounding="floor")(saved["x"]).dequantize()
    assert torch.equal(saved["quantized"].dequantize(), again)
    assert torch.equal(saved["quantizer"](saved["x"]).dequantize(), again)
    layer, recipe = te.Linear(64, 16, device="cpu"), te.recipe.Float8BlockScaling(use_f32_scales=True)
    errors = te.compare(layer, saved["x"], {"saved": saved["recipe"], "new": recipe})
    assert errors["saved"] == errors["new"]
    with pytest.raises(RuntimeError, match="tp_size=2 and no group"):
        saved["shard"](saved["x"][:, :16])
    assert 0 < saved["comparison"]["current"].output_error < 0.1
    assert saved["statistics"]["input"].amax == saved["x"].abs().max()
    assert saved["report"]["0"].action == "cast"
    if folder.name not in ("saved_v1", "saved_v2"):
        transformer, rope, y = saved["transformer"]
        torch.testing.assert_close(transformer(saved["x"][None], rotary_pos_emb=rope(4)), y)
    if folder.name not in ("saved_v1", "saved_v2", "saved_v3"):
        for module, arguments, y in (saved["experts"], saved["grouped"]):
            assert (module(*arguments) - y).norm() < 5e-3 * y.norm()


@pytest.mark.filterwarnings("error::te_norms.SlowPathWarning")
def test_converted_experts_stay_in_fp8(folder):
    if not (folder / "converted_experts.pt").exists():
        pytest.skip("this version had no experts")
    pytest.importorskip("transformers", "5.17")
    module, arguments, y = load(folder, "converted_experts")
    vars(module).update(vars(experts_of(mixture("gpt_oss"))) | vars(module))  # as in `load`
    module = copy.deepcopy(module)  # which probes it again
    assert (module(*arguments) - y).norm() < 5e-3 * y.norm()


def test_stored_weights_and_adapters_load(folder):
    if not (folder / "stored_lora.pt").exists():
        pytest.skip("this version stored no weights in FP8")
    pytest.importorskip("peft")
    saved, state, loss = load(folder, "stored_lora")
    fresh = samples.stored_lora()[0]
    for old, new in zip(saved.modules(), fresh.modules(), strict=True):  # PEFT's newer attributes, as in `load`
        vars(old).update(vars(new) | vars(old))
    fresh.load_state_dict(state)
    assert [samples.loss_of(each, 0).item() for each in (saved, fresh)] == pytest.approx([loss] * 2, rel=2e-3)
    merged = saved.linear2.weight.clone()
    saved.linear2.unmerge()
    assert saved.linear2.weight.codes.dtype == torch.float8_e4m3fn and not torch.equal(saved.linear2.weight, merged)


def test_the_training_command_resumes(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder / "train", "saved")
    assert samples.run_train("saved", "--resume") == losses(folder, "train")
    assert [path.name for path in Path("saved").glob("*/*")] == ["step-6"]
