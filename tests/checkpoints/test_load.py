import contextlib
import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import te_norms as te
from te_norms.quantization.weight import FP8Weight
from te_norms.runtime.device import capabilities
from te_norms.runtime.slow_paths import warn_once
from tests.checkpoints.models import (
    FORMATS,
    IDS,
    Q,
    all_same,
    bytes_in,
    decode,
    foreign,
    rewrite,
    same,
    stacked,
    tensors_in,
    tiny,
    transformers,
)

pytestmark = pytest.mark.filterwarnings("ignore:the checkpoint gets no tokenizer")
TENSOR, ROW, BLOCK = (None, None), (1, None), (128, 128)
EXPERT = "model.layers.0.mlp.experts.7.up_proj.weight"


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float"} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
SPELLINGS = {
    "blocks": ("blockwise", BLOCKS, BLOCK, "_scale_inv", torch.float32),
    "exponents": ("blockwise", BLOCKS | {"scale_fmt": "ue8m0"}, BLOCK, "_scale_inv", torch.uint8),
    "transformers' tensor": ("current", BLOCKS | {"weight_block_size": None}, TENSOR, "_scale_inv", torch.float32),
    "vLLM's tensor": ("current", {"quant_method": "fp8"}, TENSOR, "_scale", torch.float32),
    "mx": ("mxfp8", {"quant_method": "mxfp8", "weight_block_size": [1, 32]}, (1, 32), "_scale_inv", torch.uint8),
    "channel": ("rowwise", compressed(strategy="channel"), ROW, "_scale", torch.bfloat16),
    "block": ("blockwise", compressed(strategy="block", block_structure=[128, 128]), BLOCK, "_scale", torch.bfloat16),
    "tensor": ("current", compressed(strategy="tensor"), TENSOR, "_scale", torch.bfloat16),
}


def values_of(model):
    named = model.named_parameters()
    return {name: (p.dequantize(torch.float32) if isinstance(p, FP8Weight) else p.float()).cpu() for name, p in named}


@pytest.mark.filterwarnings("error::te_norms.SlowPathWarning")
@pytest.mark.parametrize("spelling, kind", [*((each, "qwen3_moe") for each in SPELLINGS), ("vLLM's tensor", "llama")])
def test_other_writers_checkpoints_load_and_run(spelling, kind, tmp_path, default_device):
    recipe, quantization, block, suffix, scale_dtype = SPELLINGS[spelling]
    if (kind, recipe) == ("qwen3_moe", "current"):
        recipe = "rowwise"  # an expert's gate and up have a scale each, and are one matrix
    written = foreign(tiny(kind), tmp_path, quantization, block, suffix, scale_dtype)
    model = te.load_pretrained(tmp_path, device=default_device)
    assert all_same(values_of(model), stacked(decode(written, block, suffix)))
    for name, parameter in model.named_parameters():
        assert (isinstance(parameter, FP8Weight), parameter.requires_grad) == ("_proj" in name, "_proj" not in name)
    assert model.dtype == torch.bfloat16 and not any(module.training for module in model.modules())

    able = capabilities(model.device)
    folds = spelling == "mx" and able.fp8_gemm and not able.mx_gemm
    warn_once.cache_clear()
    with pytest.warns(te.SlowPathWarning, match="only Blackwell") if folds else contextlib.nullcontext():
        logits = model(IDS.to(default_device)).logits
    te.set_recipe(model, recipe)
    assert torch.equal(logits, model(IDS.to(default_device)).logits)
    if spelling != "mx":
        state = te.fp8_state_dict(model)
        assert all(same(state[name].cpu(), t) for name, t in written.items() if not name.endswith(suffix))


def test_without_a_recipe_it_computes_what_the_decoded_model_does(tmp_path):
    stock = tiny("qwen3_moe", dtype=torch.float32, tie_word_embeddings=True)
    written = foreign(stock, tmp_path, BLOCKS, BLOCK, "_scale_inv")
    stock.load_state_dict(stacked(decode(written, BLOCK, "_scale_inv")), strict=False)
    model = te.load_pretrained(tmp_path, recipe=None)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(model(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind, skip", [("llama", "down_proj"), ("qwen3_moe", "o_proj"), ("mixtral", None)])
def test_load_then_export_gives_the_same_files(kind, skip, format, tmp_path):
    model = tiny(kind, tie_word_embeddings=kind == "llama")
    te.convert(model, skip=skip)
    te.export(model, tmp_path / "first", format, max_shard_size="150KB")
    (tmp_path / "first" / "tokenizer.json").write_text("words")
    te.export(te.load_pretrained(tmp_path / "first"), tmp_path / "second", max_shard_size="150KB")
    assert bytes_in(tmp_path / "first") == bytes_in(tmp_path / "second")


def test_partial_blocks_come_back_as_they_were(tmp_path):
    written = foreign(tiny(width=192), tmp_path, BLOCKS, BLOCK, "_scale_inv")
    with pytest.warns(UserWarning, match="keeps its bytes"):
        assert all_same(te.fp8_state_dict(te.load_pretrained(tmp_path)), written)


def test_no_weight_is_ever_in_high_precision(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a mode sees only its own thread
    te.export(tiny("qwen3_moe"), tmp_path)
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            if type(out) is torch.Tensor and not out.is_meta and out.element_size() > 1:
                sizes.append(out.untyped_storage().nbytes() // out.element_size())
            return out

    with Watch():
        te.load_pretrained(tmp_path)
    assert max(sizes) < 128 * 128  # the smallest matrix in FP8


def test_keywords(tmp_path):
    stock = tiny()
    stock.generation_config.max_new_tokens = 3
    te.export(stock, tmp_path / "inner")
    options = {"subfolder": "inner", "attn_implementation": "eager", "use_cache": False, "device_map": {"": "cpu"}}
    model = te.load_pretrained(str(tmp_path), dtype="float32", recipe="blockwise", **options)
    assert {p.dtype for p in model.parameters()} == {torch.float32}
    assert model.config._attn_implementation == "eager" and not model.config.use_cache
    assert model.generate(IDS, eos_token_id=None).shape == (2, 11)
    for error, match, bad in [
        (TypeError, "'load_in_4bit'", {"load_in_4bit": True}),
        (TypeError, "'quantization_config'", {"quantization_config": {}}),
        (TypeError, "dtype must be", {"dtype": torch.int8}),
        (ValueError, "one device", {"device_map": {"model": "cpu", "lm_head": "disk"}}),
        (ValueError, "not both", {"device": "cpu", "device_map": "cpu"}),
        (ValueError, "fastest", {"recipe": "fastest"}),
        (ValueError, "no revision 'v2'", {"revision": "v2"}),
    ]:
        with pytest.raises(error, match=match):
            te.load_pretrained(tmp_path / "inner", **bad)
    with pytest.raises(FileNotFoundError, match="no folder"):
        te.load_pretrained(tmp_path / "absent")
    stock.save_pretrained(tmp_path / "plain")
    with pytest.raises(ValueError, match="has no FP8 weights"):
        te.load_pretrained(tmp_path / "plain")


def test_a_name_on_the_hub(tmp_path):
    repository = tmp_path / "models--someone--tiny"
    te.export(tiny(), repository / "snapshots" / ("0" * 40), max_shard_size="100KB")
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text("0" * 40)
    options = {"cache_dir": tmp_path, "local_files_only": True}
    assert te.load_pretrained("someone/tiny", revision="v2", **options).name_or_path == "someone/tiny"
    with pytest.raises(FileNotFoundError, match="'someone/tiny' is no folder, and the hub did not give it"):
        te.load_pretrained("someone/tiny", **options)


def test_what_is_not_used_as_stored_warns(tmp_path):
    written = foreign(tiny(), tmp_path, {"quant_method": "fp8"}, TENSOR, "_scale", also=["lm_head.weight"])
    rewrite(tmp_path, written | {Q.replace("weight", "input_scale"): torch.ones(()), "draft.weight": torch.ones(2)})
    with pytest.warns(UserWarning) as caught:
        model = te.load_pretrained(tmp_path)
    static, unused, head = (str(warning.message) for warning in caught)
    assert "q_proj.input_scale" in static and "draft.weight" in unused and "'lm_head.weight' from FP8" in head
    assert type(model.lm_head.weight) is torch.nn.Parameter
    assert same(model.lm_head.weight, decode(written, TENSOR, "_scale")["lm_head.weight"].bfloat16())


def test_a_head_that_differs_from_its_embedding_is_not_tied(tmp_path):
    written = foreign(tiny(), tmp_path, BLOCKS, BLOCK, "_scale_inv")
    rewrite(tmp_path, written, tie_word_embeddings=True)
    assert same(te.load_pretrained(tmp_path).lm_head.weight, written["lm_head.weight"])


def with_nan(codes):
    codes = codes.clone()
    codes.view(torch.uint8)[5, 5] = 0xFF
    return codes


@pytest.mark.parametrize(
    "name, change, match",
    [
        (EXPERT + "_scale_inv", None, "7.up_proj.weight' is in FP8, and its scales are missing"),
        (EXPERT + "_scale_inv", lambda t: t.repeat(1, 2), r"7.up_proj.weight_scale_inv' has shape \(1, 2\).*\(1, 1\)"),
        (EXPERT + "_scale_inv", lambda t: t * torch.inf, "7.up_proj.weight' has scales that are negative or not"),
        (EXPERT + "_scale_inv", lambda t: t.int(), "scales of '.*7.up_proj.weight' must be floats"),
        (EXPERT, with_nan, "7.up_proj.weight' has values that are not finite"),
        (EXPERT, lambda t: t[:64].clone(), r"7.up_proj.weight' has shape \(64, 128\)"),
        (EXPERT, lambda t: t.float().to(torch.float8_e5m2), "format of '.*7.up_proj.weight' is unknown.*e5m2"),
        (EXPERT, lambda t: t.bfloat16(), "7.up_proj.weight' has the scales .* but is torch.bfloat16"),
        (EXPERT, None, "lacks '.*7.up_proj.weight'"),
        ("model.norm.weight", None, "lacks 'model.norm.weight'"),
        ("model.norm.weight", lambda t: t * torch.nan, "'model.norm.weight' has values that are not finite"),
    ],
)
def test_a_bad_tensor_is_named(name, change, match, tmp_path):
    written = foreign(tiny("qwen3_moe"), tmp_path, BLOCKS, BLOCK, "_scale_inv")
    tensor = written.pop(name)
    rewrite(tmp_path, written | ({} if change is None else {name: change(tensor)}))
    with pytest.raises(ValueError, match=match):
        te.load_pretrained(tmp_path)


def test_an_unknown_format_is_named(tmp_path):
    written = foreign(tiny(), tmp_path, BLOCKS, BLOCK, "_scale_inv")
    for quantization, match in [
        ({"quant_method": "awq"}, "'awq'"),
        (BLOCKS | {"weight_block_size": [64, 64]}, r"\[64, 64\]"),
        (compressed(num_bits=4, type="int"), "4-bit int"),
        (compressed(symmetric=False), "zero points"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "rotates"),
        (None, "no quantization_config"),
    ]:
        rewrite(tmp_path, written, quantization_config=quantization)
        with pytest.raises(ValueError, match=f"the format of '.*_proj.weight'.* is unknown: .*{match}"):
            te.load_pretrained(tmp_path)


def test_a_truncated_or_missing_shard_names_a_tensor(tmp_path):
    te.export(tiny(), tmp_path, max_shard_size=1)
    shard = tmp_path / json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"][Q]
    whole = shard.read_bytes()
    for length in (len(whole) - 1, 20, 0):
        shard.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"(?=.*{shard.name}.* truncated)(?=.*'{Q}')"):
            te.load_pretrained(tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=f"should hold '{Q}', is missing"):
        te.load_pretrained(tmp_path)


@pytest.mark.parametrize("format", FORMATS)
def test_save_pretrained_writes_what_stock_transformers_reads_right(format, tmp_path):
    te.export(tiny("qwen3_moe"), tmp_path / "fp8", format)
    model = te.load_pretrained(tmp_path / "fp8")
    model.save_pretrained(tmp_path / "own")
    model.save_pretrained(tmp_path / "given", True, model.state_dict())
    expected = {name: t.bfloat16() for name, t in decode(tensors_in(tmp_path / "fp8"), *FORMATS[format]).items()}
    assert all_same(tensors_in(tmp_path / "own"), expected) and all_same(tensors_in(tmp_path / "given"), expected)
    assert all_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "own").state_dict(), stacked(expected))
    assert isinstance(model.get_parameter(Q), FP8Weight)
