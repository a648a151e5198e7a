"""Converted experts compute what transformers' do, and work with all that other converted modules work with."""

import copy
import inspect
import pickle

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import te_norms as te
from te_norms.modules.conversion.converted_experts import ConvertedExperts
from tests.conversion.mixtures import EXPERTS, MIXTURES, experts_of, interface, mixture, results, routed, worst_error
from tests.conversion.models import RECIPES, assert_equal, relative_error, step, tokens
from tests.conversion.test_ecosystem import mesh, with_lora  # noqa: F401
from tests.conversion.test_families import Casts

NAME = "model.layers.0.mlp.experts"


def converted_pair(family, recipe, *where):
    """Stock experts, and the same ones converted."""
    stock = experts_of(mixture(family, *where))
    te.convert(converted := copy.deepcopy(stock), recipe)
    assert isinstance(converted, ConvertedExperts)
    return stock, converted


@pytest.mark.parametrize("family", MIXTURES)
def test_without_a_recipe_nothing_changes(family):
    model = mixture(family)
    expected, before = step(model), (repr(model), set(vars(experts_of(model))))
    assert te.convert(model, None)[NAME].action == "fused"
    torch.testing.assert_close(step(model), expected, rtol=1e-4, atol=1e-5)

    report = te.convert(model, "current", include_head=True)
    left = {entry.reason for entry in report.entries if entry.action == "left alone"}
    assert left == {"a router, which is never cast"}
    assert 0.98 < report.fp8_share < 1
    te.revert(model)
    assert (repr(model), set(vars(experts_of(model)))) == before
    assert_equal(step(model), expected)


def test_attention_stays_a_block_and_a_shared_expert_is_an_mlp():
    te.convert(model := mixture("qwen3_moe"))
    with Casts() as casts:
        step(model)
    assert {"heads_backward", "grouped_activation_backward"} <= {name for name, in_fp8, _ in casts.seen if in_fp8}
    assert te.convert(mixture("deepseek_v3"))["model.layers.0.mlp.shared_experts"].action == "fused"


@pytest.mark.parametrize("recipe", [None, *RECIPES])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_every_gradient_under_every_recipe(family, recipe, default_device):
    stock, converted = converted_pair(family, recipe, default_device, torch.bfloat16)
    actual = results(converted, *routed(default_device, torch.bfloat16, tokens=70))
    assert actual[0].dtype == torch.bfloat16
    error = worst_error(actual, results(stock.float(), *routed(default_device, tokens=70)))
    assert error < 0.02 if recipe is None else 0.02 < error < 0.15


@pytest.mark.gpu
def test_the_kernels_clamp_an_interleaved_gate(kernel_device):
    stock, converted = converted_pair("gpt_oss", None, kernel_device)
    arguments = routed(kernel_device, size=10)
    assert worst_error(results(converted, *arguments), results(stock, *arguments)) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_any_index_past_the_last_expert_is_skipped(family, default_device):
    stock, converted = converted_pair(family, None, default_device)
    x, index, weights = routed(default_device)
    marked = index.clone()
    marked[0], marked[3, 1], marked[5, 0] = EXPERTS, EXPERTS + 1, 2**40
    kept = marked < EXPERTS
    expected = results(stock, x, index, (weights * kept).detach().requires_grad_())
    expected[2] *= kept
    assert worst_error(results(converted, x, marked, weights), expected) < 1e-4


def test_calls_take_the_originals_keywords_and_give_its_dtype():
    stock, converted = converted_pair("gpt_oss", "current")
    x, index, weights = routed()
    assert inspect.signature(converted.forward) == inspect.signature(stock.forward)
    assert_equal(converted(x, routing_weights=weights, router_indices=index), converted(x, index, weights))
    with torch.autocast("cpu", torch.bfloat16):
        assert converted(x, index, weights).dtype == stock(x, index, weights).dtype == torch.float32
    with pytest.raises(TypeError, match="unexpected keyword"):
        converted(x, index, factors=weights)
    with pytest.raises(TypeError, match="int32 or int64"):
        converted(x, index.float(), weights)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("gpt_oss", lambda experts: setattr(experts, "limit", 0.5), "`limit` of a converted module has changed"),
        ("mixtral", lambda experts: setattr(experts, "act_fn", torch.nn.ReLU()), "replaced or has hooks"),
    ],
)
def test_a_later_change_is_noticed(family, change, message, monkeypatch):
    (stock, converted), arguments, seen = converted_pair(family, "current"), routed(), []
    monkeypatch.setattr("te_norms.runtime.notices.warn_once", seen.append)
    change(stock), change(converted)
    assert_equal(converted(*arguments), stock(*arguments))
    assert message in seen[0]
    te.convert(converted, None)
    assert worst_error(results(converted, *arguments), results(stock, *arguments)) < 1e-4 and len(seen) == 1


def test_a_hook_on_the_activation_runs_but_a_flop_counter_leaves_fp8_on(monkeypatch):
    (stock, converted), arguments, seen = converted_pair("mixtral", "current"), routed(), []
    monkeypatch.setattr("te_norms.runtime.notices.warn_once", seen.append)
    with FlopCounterMode(display=False):
        counted = converted(*arguments)
    assert_equal(counted, converted(*arguments))
    for experts in (stock, converted):
        experts.act_fn.register_forward_hook(lambda module, args, result: result + 1)
    assert_equal(converted(*arguments), stock(*arguments))
    assert len(seen) == 1 and "has hooks" in seen[0]


def test_a_saved_model_whose_class_has_changed_runs_that_class(monkeypatch):
    (stock, converted), arguments, seen = converted_pair("mixtral", "current"), routed(), []
    monkeypatch.setattr("te_norms.runtime.notices.warn_once", seen.append)
    monkeypatch.setattr(type(stock), "_apply_gate", lambda self, hidden: hidden.chunk(2, -1)[0])
    assert_equal(pickle.loads(pickle.dumps(converted))(*arguments), stock(*arguments))
    assert "compute something else now" in seen[0]


@pytest.mark.filterwarnings("ignore:.*original forward")
def test_float64_and_transforms_run_the_original():
    stock, converted = converted_pair("mixtral", "current")
    x, index, weights = routed()
    assert_equal(*[torch.func.grad(lambda x, m=m: m(x, index, weights).sum())(x) for m in (converted, stock)])
    assert_equal(converted.double()(x.double(), index, weights), stock.double()(x.double(), index, weights))


def test_skip_is_by_module_and_the_interface_still_serves_the_skipped():
    model = mixture("qwen3_moe", num_hidden_layers=2)
    te.convert(model)
    report = te.convert(model, skip="layers.0.mlp.experts")
    assert report[NAME].reason == "skipped on request" and report[NAME.replace("0", "1")].too_small
    model.set_experts_implementation("batched_mm")
    with te.monitor(model) as monitor:
        step(model)
    assert {name.partition(".mlp")[0] for name in monitor.stats() if "experts" in name} == {"model.layers.1"}
    assert te.convert(model, skip_small=True)[NAME].reason == "too small to gain from FP8"
    assert "FP8" not in repr(model)


def test_experts_of_a_real_size_gain():
    transformers, _ = pytest.importorskip("transformers"), interface()
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(num_hidden_layers=1))
    assert te.convert(model, skip_small=True)[NAME].action == "fused"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_scales(clone):
    te.convert(model := mixture("gpt_oss"), "delayed")
    step(model)
    twin = clone(model)
    expected = [step(model, seed) for seed in (1, 2)]
    te.revert(model)
    assert_equal([step(twin, seed) for seed in (1, 2)], expected)


def test_a_saved_model_is_the_stock_one(tmp_path):
    stock, model = mixture("mixtral"), mixture("mixtral")
    te.convert(model, "delayed")
    step(model)
    assert_equal(model.state_dict(), stock.state_dict())
    for name, each in (("stock", stock), ("converted", model)):
        each.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "converted" / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_the_same_bytes(reentrant):
    model, checkpointed = mixture("qwen3_moe"), mixture("qwen3_moe")
    for each in (model, checkpointed):
        te.convert(each, "delayed")
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for seed in range(2):
        assert_equal(step(checkpointed, seed), step(model, seed))


@pytest.mark.parametrize(
    ("family", "recipe"), [("qwen3_moe", "current"), pytest.param("gpt_oss", "delayed", marks=pytest.mark.gpu)]
)
def test_it_compiles_without_a_break(family, recipe, default_device):
    torch._dynamo.reset()
    where = default_device, torch.bfloat16
    _, eager = converted_pair(family, recipe, *where)
    (compiled := copy.deepcopy(eager)).compile(backend="aot_eager", fullgraph=True)
    for size in (1, 2):
        assert_equal(*[results(each, *routed(*where, size=size)) for each in (compiled, eager)])


@pytest.mark.parametrize("convert_first", [True, False])
def test_fsdp2(mesh, convert_first):  # noqa: F811
    from torch.distributed.fsdp import fully_shard

    model, sharded = mixture("gpt_oss"), mixture("gpt_oss")
    te.convert(model, "delayed")
    if convert_first:
        te.convert(sharded, "delayed")
        fully_shard(experts_of(sharded), mesh=mesh)
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=mesh)
    if not convert_first:
        assert te.convert(sharded, "delayed")[NAME].action == "fused"
    for seed in range(2):
        actual = {name: t if name == "logits" else t.full_tensor() for name, t in step(sharded, seed).items()}
        assert_equal(actual, step(model, seed))


def test_experts_that_are_split_over_ranks_are_left_alone(mesh):  # noqa: F811
    from torch.distributed.tensor import Shard, distribute_tensor

    experts = experts_of(model := mixture("mixtral"))
    experts.down_proj = torch.nn.Parameter(distribute_tensor(experts.down_proj.detach(), mesh, [Shard(0)]))
    assert te.convert(model)[NAME].reason == "its parameters are split over ranks"


@pytest.mark.parametrize("convert_first", [True, False])
def test_lora_on_the_stacked_weights(convert_first):
    options = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    expected, model = step(with_lora(mixture("qwen3_moe"), **options)), mixture("qwen3_moe")
    if convert_first:
        te.convert(model, None)
    model = with_lora(model, **options)
    if not convert_first:
        te.convert(model, None)
    torch.testing.assert_close(step(model), expected, rtol=1e-4, atol=1e-5)
    te.set_recipe(model, "delayed")
    with te.monitor(model) as monitor:
        assert 0 < relative_error(step(model), expected) < 0.5
    assert sum("experts" in name for name in monitor.stats()) == 6
    merged = model.merge_and_unload()
    te.revert(merged)
    torch.testing.assert_close(merged(tokens()).logits, expected["logits"], rtol=1e-4, atol=1e-5)
