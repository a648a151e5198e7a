import copy
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import te_norms as te
from te_norms.modules.tools.checkpoints import exporting
from te_norms.quantization import reference
from te_norms.quantization.spec import BLOCK_2D, ROW, Spec
from tests.checkpoints.models import (
    FORMATS,
    Q,
    all_same,
    bytes_in,
    config_in,
    decode,
    same,
    stacked,
    tensors_in,
    tiny,
    transformers,
)

SPECS = {"fp8": Spec(torch.float8_e4m3fn, BLOCK_2D), "compressed-tensors": Spec(torch.float8_e4m3fn, ROW)}


def as_cast(model, format, skipped=()):
    """The model's state in fp32, with its projections through the reference quantizer."""
    state = {name: t.float() for name, t in model.state_dict().items()}
    for name, t in state.items():
        if "_proj" in name and not any(part in name for part in skipped):
            rows = t.flatten(0, -2)
            state[name] = reference.dequantize(*reference.quantize(rows, SPECS[format]), SPECS[format].block).view_as(t)
    return state


def test_stock_transformers_loads_the_weights_that_we_cast(tmp_path):
    pytest.importorskip("accelerate")
    expected = {}
    for format in FORMATS if importlib.util.find_spec("compressed_tensors") else ["fp8"]:
        models = {
            "tied": (tiny(tie_word_embeddings=True), ["o_proj"]),
            "experts": (tiny("qwen3_moe"), []),
            "plain_experts": (tiny("qwen3_moe"), ["experts"]),
            "renamed": (tiny("mixtral"), []),
            "narrow": (tiny(width=128 if format == "fp8" else 192), []),
        }
        for name, (model, skip) in models.items():
            folder = tmp_path / f"{name}-{format}"
            expected[folder] = as_cast(model, format, skip)
            if skip:
                te.convert(model, skip=skip)
            assert te.export(model, folder, format, max_shard_size="200KB") == format
    loader = subprocess.run(
        [sys.executable, Path(__file__).with_name("stock_loader.py"), *expected], capture_output=True, text=True
    )
    assert loader.returncode == 0, loader.stderr[-3000:]
    for folder, state in expected.items():
        loaded = torch.load(f"{folder}.pt")
        if transformers.__version__.startswith("5.17.") and folder.name.endswith("compressed-tensors"):
            state |= {name: t.bfloat16().float() for name, t in state.items() if ".experts." in name}  # as it decodes
        assert [name for name in state if not same(loaded[name], state[name])] == [], folder.name


def test_the_configuration_is_the_formats_own_preset(tmp_path):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    te.export(tiny(), tmp_path, "compressed-tensors")
    config = quantization.QuantizationConfig.model_validate(config_in(tmp_path)["quantization_config"])
    preset = quantization.preset_name_to_scheme("FP8_DYNAMIC", ["Linear"])
    (group,) = config.config_groups.values()
    assert (group.weights, group.input_activations) == (preset.weights, preset.input_activations)


@pytest.mark.parametrize("format", FORMATS)
def test_the_state_dict_is_what_the_shards_hold(format, tmp_path, default_device):
    model = tiny("qwen3_moe")
    expected, before = as_cast(model, format), copy.deepcopy(model.state_dict())
    te.export(model.to(default_device), tmp_path, format, max_shard_size=100_000)
    state, written = te.fp8_state_dict(model, format), tensors_in(tmp_path)
    assert all(t.device == default_device and type(t) is torch.Tensor for t in state.values())
    assert all_same({name: t.cpu() for name, t in state.items()}, written)
    assert all_same(stacked(decode(written, *FORMATS[format])), expected)
    assert all_same(model.cpu().state_dict(), before) and not hasattr(model.config, "quantization_config")

    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    places, scale = index["weight_map"], FORMATS[format][1]
    assert places.keys() == written.keys() and len(set(places.values())) > 3
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in written.values())
    assert all(places[name] == places[name.removesuffix(scale)] for name in places)


def test_what_stays_in_high_precision_is_listed(tmp_path):
    model = tiny("qwen3_moe", tie_word_embeddings=True)
    te.convert(model, skip="o_proj", include_head=True)
    plain = ["lm_head", "model.embed_tokens", "model.layers.0.mlp.gate", "model.layers.0.self_attn.o_proj"]
    for format, keys in (("fp8", ["modules_to_not_convert", "ignored_layers"]), ("compressed-tensors", ["ignore"])):
        te.export(torch.compile(model), tmp_path / format, format)
        assert [config_in(tmp_path / format)["quantization_config"][key] for key in keys] == [plain] * len(keys)
        written = tensors_in(tmp_path / format)
        assert "lm_head.weight" not in written
        assert all(same(written[f"{name}.weight"], model.get_submodule(name).weight) for name in plain[1:])


def test_a_skip_that_servers_refuse_warns():
    model = tiny()
    te.convert(model, skip="k_proj")
    with pytest.warns(UserWarning, match="k_proj.*only partly in FP8"):
        te.fp8_state_dict(model)


def test_experts_that_files_hold_stacked_stay_in_high_precision(tmp_path):
    model = tiny("gpt_oss")
    with pytest.warns(UserWarning, match="gate_up_proj.*written in high precision"):
        te.export(model, tmp_path)
    name = "model.layers.0.mlp.experts.gate_up_proj"
    assert same(tensors_in(tmp_path)[name], model.get_parameter(name))
    assert "model.layers.0.mlp.experts" in config_in(tmp_path)["quantization_config"]["ignored_layers"]


def test_llama_4_gets_only_the_format_that_transformers_loads_for_it():
    model = tiny("llama4_text", num_local_experts=2, intermediate_size_mlp=128)
    with pytest.warns(UserWarning, match="experts.gate_up_proj.*written in high precision"):
        assert Q + "_scale_inv" in te.fp8_state_dict(model)
        with pytest.raises(ValueError, match=r"Llama4TextExperts.*use 'fp8'"):
            te.fp8_state_dict(model, "compressed-tensors")


def test_the_default_format_follows_the_sizes(tmp_path):
    assert te.export(tiny(), tmp_path / "whole") == "fp8"
    assert te.export(tiny(width=192), tmp_path / "narrow") == "compressed-tensors"
    with pytest.raises(ValueError, match=r"q_proj.weight' has shape \(192, 192\).*'compressed-tensors'"):
        te.export(tiny(width=192), tmp_path / "refused", "fp8")
    # The stack's 128 rows are two matrices of 64.
    assert te.export(tiny("qwen3_moe", moe_intermediate_size=64), tmp_path / "experts") == "compressed-tensors"


@pytest.mark.parametrize(
    "recipe, format", [("current", "fp8"), ("rowwise", "compressed-tensors"), ("blockwise", "fp8")]
)
def test_stored_weights_keep_their_values(recipe, format, tmp_path, recwarn):
    model = tiny("qwen3_moe").requires_grad_(False)
    te.convert(model, recipe)
    te.quantize_weights(model)
    assert te.export(model, tmp_path) == format
    written = stacked(decode(tensors_in(tmp_path), *FORMATS[format]))
    for name in (Q, "model.layers.0.mlp.experts.gate_up_proj"):
        assert same(written[name], model.get_parameter(name).dequantize(torch.float32))
    assert not recwarn.list


def test_stored_weights_that_do_not_fit_are_rounded_again_with_a_warning():
    model = tiny(width=192).requires_grad_(False)
    te.convert(model, "blockwise")
    te.quantize_weights(model)
    with pytest.warns(UserWarning, match="rounded a second time"):
        state = te.fp8_state_dict(model)
    codes, _ = reference.quantize(model.get_parameter(Q).dequantize(torch.float32), SPECS["compressed-tensors"])
    assert same(state[Q], codes)
    with pytest.warns(UserWarning, match="keeps its bytes"):
        assert same(te.fp8_state_dict(model, "fp8")[Q], model.get_parameter(Q).codes)


def test_the_tokenizer_and_the_generation_settings_come_along(tmp_path):
    tiny().save_pretrained(tmp_path / "source")
    (tmp_path / "source" / "tokenizer.json").write_text("words")
    (tmp_path / "source" / "optimizer.pt").write_text("not for a server")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source")
    model.generation_config.temperature = 0.5  # without `do_sample`, as in many published models
    te.export(model, tmp_path / "out")
    files = bytes_in(tmp_path / "out")
    assert files.keys() == {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert files["tokenizer.json"] == b"words" and json.loads(files["generation_config.json"])["temperature"] == 0.5
    assert len({path.stat().st_mode for path in (tmp_path / "out").iterdir()}) == 1
    (tmp_path / "source" / "tokenizer.json").unlink()
    with pytest.warns(UserWarning, match="gets no tokenizer"):
        te.export(model, tmp_path / "bare")


def test_an_export_overwrites_nothing_and_leaves_no_half(tmp_path, monkeypatch):
    model = tiny()
    model.save_pretrained(tmp_path / "source")
    before = bytes_in(tmp_path / "source")
    for taken in (tmp_path / "source", tmp_path / "source" / "config.json"):
        with pytest.raises(FileExistsError, match="overwrites nothing"):
            te.export(model, taken)
    assert bytes_in(tmp_path / "source") == before

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(exporting, "copy_tokenizer", interrupt)
        te.export(model, tmp_path / "out")
    model.lm_head.weight.data[3, 3] = torch.inf  # the last tensor, after some shards
    with pytest.raises(ValueError, match=r"'lm_head\.weight' has values that are not finite"):
        te.export(model, tmp_path / "out", max_shard_size=1000)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_bad_arguments_and_models_are_refused(tmp_path):
    def refused(error, match, model, *args, **kwargs):
        with pytest.raises(error, match=match):
            te.export(model, tmp_path / "out", *args, **kwargs)

    refused(ValueError, "unknown format 'gguf'.*'fp8' and 'compressed-tensors'", tiny(), "gguf")
    refused(ValueError, "max_shard_size.*'large'", tiny(), max_shard_size="large")
    refused(TypeError, "model of transformers, got Linear", te.Linear(16, 16))
    refused(ValueError, "embed_tokens.weight' has no data", tiny().to("meta"))
    refused(ValueError, "no weight of GPT2LMHeadModel.*c_attn", tiny("gpt2", bos_token_id=0, eos_token_id=0))
    model = tiny()
    model.value_head = torch.nn.Linear(128, 1)
    refused(ValueError, "has no 'value_head.weight'", model)
    model = tiny()
    model.config.intermediate_size = 128
    refused(ValueError, r"gate_proj.weight' has shape \(256, 128\)", model)
    model.config.quantization_config = {"quant_method": "awq"}
    refused(ValueError, "another library", model)
    assert not any(tmp_path.iterdir())


def test_two_ranks_under_fsdp_write_what_one_process_does(tmp_path):
    pytest.importorskip("peft")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.checkpoints.two_ranks", tmp_path]
    ranks = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert ranks.returncode == 0, ranks.stderr[-3000:]
