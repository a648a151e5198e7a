"""PEFT's adapters inside converted layers, over weights in high precision and in FP8."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn

import te_norms as te
from te_norms.modules.conversion import adapted, blocks
from te_norms.quantization.weight import FP8Weight
from te_norms.runtime.slow_paths import warn_once
from te_norms.testing.memory import GuardedMemory
from tests.conversion.mixtures import mixture
from tests.conversion.models import step, tiny, tokens
from tests.support import relative_error
from tests.support.training import assert_same, compiled

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error:.*(not fused|original forward)", "ignore:fan_in_fan_out")
BF16 = torch.bfloat16
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def config(**options):
    return peft.LoraConfig(
        **{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | options
    )


def with_lora(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(**options))


def stored(model, recipe="current", **options):
    model = with_lora(model, **options)
    te.convert(model, recipe)
    te.quantize_weights(model)
    return model


def decoded_twin(model):
    """PEFT's and transformers' own code, on the same values."""
    twin = copy.deepcopy(model)
    te.revert(twin)
    return twin


def assert_near(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert tensor.any() and relative_error(actual[name], tensor) < tolerance, name


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=tokens(next(model.parameters()).device)).logits


@contextlib.contextmanager
def counted_blocks():
    with mock.patch.object(blocks, "_run", wraps=blocks._run) as run:
        yield run


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        (
            "qwen2",
            {"target_modules": ["q_proj", "v_proj", "up_proj"], "rank_pattern": {"v_proj": 3}, "use_rslora": True},
        ),
        ("gpt2", {}),
        ("opt", {}),
    ],
)
def test_in_high_precision_it_is_pefts_own(family, options, default_device):
    model = stored(tiny(family, default_device), None, **options)
    with counted_blocks() as run:
        assert_near(step(model), step(decoded_twin(model)), 2e-5)
    assert run.call_count == {"gpt2": 2, "opt": 0}.get(family, 4)


def test_several_adapters_and_frozen_factors(default_device):
    model = stored(tiny("llama", default_device), None)
    model.add_adapter("other", config(r=2, target_modules=["k_proj", "down_proj"]))
    model.base_model.set_adapter(["default", "other"])
    for name, parameter in model.named_parameters():
        if "gate_proj.lora_A" in name or "up_proj.lora_A" in name or "down_proj.lora_B" in name:
            parameter.requires_grad_(False)
    twin = decoded_twin(model)
    assert_near(step(model), step(twin), 2e-5)
    with model.disable_adapter(), twin.disable_adapter():
        assert relative_error(logits(model), logits(twin)) < 2e-5


def lone_layer(device, dtype, sizes, recipe, **options):
    layer = stored(
        nn.Sequential(nn.Linear(*sizes, device=device, dtype=dtype)), recipe, target_modules=["0"], **options
    )
    return layer.base_model.model[0].to(dtype if dtype == torch.float16 else None)


def check_lone_layer(layer, x):
    """The base layer's FP8 products, plus the adapter's in float64."""
    dy = torch.randn(*x.shape[:-1], layer.out_features, device=x.device, dtype=x.dtype)
    factors = layer.lora_A.default.weight, layer.lora_B.default.weight
    y, base = layer(x), layer.base_layer(x)
    ours = y, *torch.autograd.grad(y, (x, *factors), dy)
    added = x.double() @ factors[0].double().T @ factors[1].double().T * layer.scaling["default"]
    expected = base + added, *torch.autograd.grad(base + added, (x, *factors), dy.double())
    for actual, exact in zip(ours, expected, strict=True):
        assert relative_error(actual, exact) < {torch.float32: 1e-5, torch.float16: 2**-9, BF16: 2**-7}[x.dtype]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16], ids=str)
@pytest.mark.parametrize("recipe", ["current", "rowwise", "blockwise", "mxfp8"])
def test_adapters_stay_in_high_precision(recipe, dtype, default_device):
    x = torch.randn(2, 7, 200, device=default_device, dtype=dtype)[..., ::2].requires_grad_()
    check_lone_layer(lone_layer(default_device, dtype, (100, 72), recipe), x)


@pytest.mark.parametrize("recipe", ["current", "rowwise", "blockwise"])
def test_hoppers_gemm_adds_the_second_product(recipe, kernel_device):
    from tests.support.simulated_gpu import simulated_hopper

    on_gpu = kernel_device.type == "cuda"
    cases = [(5, (128, 144), 4)] + [(1, (256, 16), 64), (2700, (656, 1000), 136), (8192, (1024, 2048), 16)] * on_gpu
    adds_apart = mock.patch("te_norms.gemm.matmul._add_product", side_effect=AssertionError)
    with contextlib.nullcontext() if on_gpu else simulated_hopper(), adds_apart:
        for count, sizes, rank in cases:
            layer = lone_layer(kernel_device, BF16, sizes, recipe, r=rank, lora_alpha=2 * rank)
            x = torch.randn(count, sizes[0], device=kernel_device, dtype=BF16, requires_grad=True)
            check_lone_layer(layer, x)
            with GuardedMemory() if on_gpu else contextlib.nullcontext():
                check_lone_layer(layer, x)


@pytest.mark.parametrize("recipe", ["current", "blockwise"])
def test_each_part_of_a_weight_gets_its_own_rows_of_the_adapter(recipe, kernel_device):
    from tests.support.simulated_gpu import simulated_hopper

    parts = {"q": 256, "k": 128, "v": 128}
    native = te.Linear(128, 512, parameters_split=parts, params_dtype=BF16, device=kernel_device)
    layer = stored(nn.Sequential(native), recipe, target_modules=["0"]).base_model.model[0]
    with simulated_hopper() if kernel_device.type == "cpu" else contextlib.nullcontext():
        for count in (3, 700) if kernel_device.type == "cuda" else (3,):
            check_lone_layer(layer, torch.randn(count, 128, device=kernel_device, dtype=BF16, requires_grad=True))


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_the_fused_layer_on_the_kernels_tracks_the_modules(recipe, kernel_device):
    """Within FP8's own error. An adapter in the wrong columns would be off by its whole size."""
    from tests.support.simulated_gpu import simulated_hopper

    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 128, "num_hidden_layers": 1}
    model = stored(tiny("qwen2", kernel_device, BF16, **sizes), recipe)
    with simulated_hopper() if kernel_device.type == "cpu" else contextlib.nullcontext():
        ours = step(model)
    assert_near(ours, step(decoded_twin(model)), 0.3)


@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_storing_checkpointing_and_compiling_change_nothing(recipe, default_device):
    model = with_lora(tiny("llama", default_device, num_hidden_layers=1))
    te.convert(model, recipe)
    twins = [copy.deepcopy(model) for _ in range(3)]
    for twin in twins:
        te.quantize_weights(twin)
    twins[1].gradient_checkpointing_enable({"use_reentrant": False})
    layer = twins[2].base_model.model.model.layers[0]
    layer.compile(fullgraph=True, backend="aot_eager")
    expected = step(model)
    assert_same((step(twins[0]), step(twins[1])), (expected, expected))
    torch.testing.assert_close(step(twins[2]), expected)


def test_a_compiled_lone_layer(default_device):
    layer = lone_layer(default_device, BF16, (64, 48), "current")
    x = torch.randn(5, 64, device=default_device, dtype=BF16, requires_grad=True)
    inputs = x, layer.lora_A.default.weight, layer.lora_B.default.weight
    results = [
        (y := call(x), *torch.autograd.grad(y.square().sum(), inputs)) for call in (layer, compiled(layer, x.device))
    ]
    torch.testing.assert_close(*results)
    assert not torch.autograd.grad(layer(x[:0]).sum(), inputs[1])[0].any()


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_layer_keeps_its_adapter_fused(strict):
    layer, x = lone_layer("cpu", BF16, (64, 48), "current"), torch.randn(5, 64, dtype=BF16)
    warn_once.cache_clear()
    program = torch.export.export(layer, (x,), strict=strict)
    assert torch.ops.aten.linear.default not in {node.target for node in program.graph.nodes}
    assert_same(program.module()(x.cos()), layer(x.cos()))


def test_under_autocast_fp32_adapters_get_fp32_gradients(default_device):
    model = stored(tiny("llama", default_device), None)
    with torch.autocast(default_device.type, BF16):
        ours, theirs = step(model), step(decoded_twin(model))
    assert_near(ours, theirs, 0.06)
    assert {tensor.dtype for name, tensor in ours.items() if "lora" in name} == {torch.float32}


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}], ids=str)
def test_what_cannot_be_fused_says_so_and_is_right(options):
    model = stored(tiny("qwen2"), None, target_modules=["q_proj"], **options)
    warn_once.cache_clear()
    with pytest.warns(te.SlowPathWarning, match="is not fused"):
        assert_near(step(model), step(decoded_twin(model)), 2e-5)


def test_dropout_runs_in_the_block_from_torchs_generator(default_device):
    model = stored(tiny("llama", default_device), lora_dropout=0.3)
    recomputed, without = copy.deepcopy(model), stored(tiny("llama", default_device))
    recomputed.gradient_checkpointing_enable({"use_reentrant": False})
    with counted_blocks() as run:
        first = step(model)
    assert run.call_count == 4
    assert_same((step(model), step(recomputed)), (first, first))
    ids = tokens(default_device)
    assert not torch.equal(model(input_ids=ids).logits, model(input_ids=ids).logits)
    assert_same(logits(model), logits(without))


def test_adapters_may_come_last_and_save_as_pefts(tmp_path):
    model = tiny("llama").requires_grad_(False)
    te.quantize_weights(model)
    plain, model = decoded_twin(model), with_lora(model)
    assert isinstance(model.base_model.model.model.layers[0].mlp.up_proj, adapted.ConvertedLora)
    model.save_pretrained(tmp_path)
    te.set_recipe(model, None)
    assert relative_error(logits(model), logits(peft.PeftModel.from_pretrained(plain, tmp_path))) < 2e-5


def test_what_peft_saves_whole_is_not_in_fp8(tmp_path):
    model = tiny("llama", tie_word_embeddings=False).requires_grad_(False)
    te.convert(model, None, include_head=True)
    te.quantize_weights(model)
    plain, model = decoded_twin(model), with_lora(model, target_modules=["lm_head"], modules_to_save=["down_proj"])
    assert not any(isinstance(each, FP8Weight) for each in model.parameters() if each.requires_grad)
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    assert relative_error(logits(model), logits(peft.PeftModel.from_pretrained(plain, tmp_path))) < 2e-5


def test_a_scaling_may_be_a_tensor_and_the_input_overwritten(default_device):
    layer = lone_layer(default_device, BF16, (16, 16), None)
    x, gradients = torch.randn(3, 16, device=default_device, dtype=BF16), []
    scaling = layer.scaling["default"] = torch.tensor(1.5, device=default_device, requires_grad=True)
    for call in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager"), decoded_twin(layer)):
        h = x.clone()
        h += call(h)
        gradients.append(torch.autograd.grad(h.sum(), call.scaling["default"])[0])
    assert scaling.grad is None and all(relative_error(each, gradients[-1]) < 0.05 for each in gradients)


def test_fp32_adapters_keep_their_range_in_an_fp16_model():
    layer = lone_layer("cpu", torch.float16, (16, 16), None)
    layer.lora_A.float(), layer.lora_B.float().default.weight.data.mul_(1e-4)
    x, dy = torch.randn(3, 16).half(), torch.full((3, 16), 2e-5).half()
    warn_once.cache_clear()
    with pytest.warns(te.SlowPathWarning, match="could underflow"):
        results = [torch.autograd.grad(m(x), m.lora_A.default.weight, dy) for m in (layer, decoded_twin(layer))]
    assert_same(*results)


def test_unmerging_after_a_load_starts_from_what_was_loaded():
    layer, other = (lone_layer("cpu", torch.float32, (64, 64), None) for _ in range(2))
    base = other.weight.clone()
    for each in (layer, other):
        each.merge()
    layer.load_state_dict(other.state_dict())
    layer.base_layer.weight.copy_(layer.weight + 1)
    layer.unmerge()
    assert relative_error(layer.weight, base + 1) < 0.1


def codes_of(model):
    return [each.codes.view(torch.uint8).clone() for each in model.parameters() if isinstance(each, FP8Weight)]


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("kind", ["converted", "native", "experts"])
def test_a_merge_keeps_a_small_adapter_and_can_be_undone(kind, safe):
    build = {
        "converted": lambda: nn.Sequential(nn.Linear(256, 256)),
        "native": lambda: nn.Sequential(te.Linear(256, 256, device="cpu")),
        "experts": lambda: mixture("qwen3_moe", hidden_size=128, moe_intermediate_size=128),
    }
    options = EXPERTS if kind == "experts" else {"target_modules": ["0"]}
    model = stored(build[kind](), lora_alpha=0.1 if kind == "experts" else 0.01, **options)
    twin, before = decoded_twin(model), codes_of(model)
    if kind == "native":
        twin.base_model.model[0].base_layer.weight = nn.Parameter(model.base_model.model[0].base_layer.weight.clone())
    old = {name: each.clone() for name, each in model.named_parameters() if isinstance(each, FP8Weight)}
    model.merge_adapter(safe_merge=safe)
    twin.merge_adapter()
    ours, exact = (
        torch.cat([(each.get_parameter(name) - weight).flatten() for name, weight in old.items()]).detach()
        for each in (model, twin)
    )
    assert exact.std() < 0.01 * min(weight.std() for weight in old.values())
    assert float(ours @ exact / exact.square().sum()) == pytest.approx(1, abs=0.1)
    model.unmerge_adapter()
    assert_same(codes_of(model), before)
    assert len(codes_of(model.merge_and_unload())) == len(before)


def test_a_merge_that_is_not_finite_changes_nothing():
    layer = lone_layer("cpu", torch.float32, (16, 16), "current")
    before = codes_of(layer)
    layer.lora_B.default.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        layer.merge()
    assert not layer.merged
    assert_same(codes_of(layer), before)


@pytest.mark.filterwarnings("ignore:.*one by one")
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_adapters_on_experts_are_not_rounded_away(family, default_device):
    model = stored(mixture(family, default_device), None, **EXPERTS)
    expected = step(decoded_twin(model))
    assert_near(step(model), expected, 2e-5)
    te.set_recipe(model.to(BF16), "blockwise")
    assert_near(step(model), expected, 0.35)
