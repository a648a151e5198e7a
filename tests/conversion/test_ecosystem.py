"""What people do with a Hugging Face model keeps working once it is converted."""

import copy
import functools
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import torch.distributed as dist

import te_norms as te
from tests.conversion.models import FAMILIES, assert_equal, relative_error, step, tiny, tokens
from tests.conversion.test_families import Casts
from tests.support.replicas import on_one_replica, replicate

LOAD_WITHOUT_TE_NORMS = """
import pathlib, sys
sys.modules["te_norms"] = None
import torch, transformers
for folder in pathlib.Path(sys.argv[1]).iterdir():
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), (folder, info)
    ids, logits = torch.load(folder / "expected.pt")
    torch.testing.assert_close(model(ids).logits, logits, rtol=0, atol=1e-5)
    print(folder.name)
"""


def test_saved_models_load_without_te_norms(tmp_path):
    for family in FAMILIES:
        model = tiny(family)
        keys = list(model.state_dict())
        te.convert(model, "delayed")
        step(model)
        assert list(model.state_dict()) == keys
        model.save_pretrained(tmp_path / family)
        with te.autocast(enabled=False), torch.no_grad():
            torch.save((tokens(), model.eval()(tokens()).logits), tmp_path / family / "expected.pt")
    done = subprocess.run([sys.executable, "-c", LOAD_WITHOUT_TE_NORMS, tmp_path], capture_output=True, text=True)
    assert sorted(done.stdout.split()) == sorted(FAMILIES), done.stderr


def test_parameters_tying_and_classes_stay():
    model = tiny("llama")
    parameters, layer_class = list(model.named_parameters()), type(model.model.layers[0])
    te.convert(model, include_head=True)
    assert [(name, id(p)) for name, p in model.named_parameters()] == [(name, id(p)) for name, p in parameters]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert type(model.model.layers[0]) is layer_class
    assert isinstance(model.model.layers[0].mlp.up_proj, torch.nn.Linear)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_converted_and_independent(clone):
    model = tiny("gpt2")
    te.convert(model, "delayed")
    twin = clone(model)
    expected = [step(model, seed) for seed in range(2)]
    te.revert(model)
    assert_equal([step(twin, seed) for seed in range(2)], expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_with_a_cache_and_hidden_states(family):
    model = tiny(family).eval()
    ids = tokens()
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    options = {"output_logits": True, "output_hidden_states": True, "return_dict_in_generate": True}
    generate = functools.partial(model.generate, ids, attention_mask=mask, max_new_tokens=3, do_sample=False, **options)
    expected = generate()
    te.convert(model, None)
    actual = generate()
    assert actual.hidden_states[-1][0].shape[1] == 1  # the cache was used
    for field in ("logits", "hidden_states"):
        torch.testing.assert_close(actual[field], expected[field], rtol=1e-5, atol=1e-5)
    te.convert(model, "delayed")
    with torch.inference_mode():
        first = generate().logits[0]
    assert 0 < (first - expected.logits[0]).norm() < 0.2 * first.norm()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox"])
def test_gradient_checkpointing_recomputes_the_same_bytes(family, reentrant):
    model, checkpointed = tiny(family), tiny(family)
    for each in (model, checkpointed):
        te.convert(each, "delayed")
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for seed in range(2):
        with Casts() as casts:
            actual = step(checkpointed, seed)
        assert casts.seen["activation_forward", True, False] == 4  # twice in each layer
        assert_equal(actual, step(model, seed))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recompute_remembers_an_autocast_that_has_exited(reentrant):
    gradients = []
    for checkpointing in (False, True):
        model = tiny("llama")
        te.convert(model, None)
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with te.autocast(recipe="mxfp8"):
            loss = model(tokens(), labels=tokens()).loss
        loss.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert_equal(*gradients)


@pytest.mark.parametrize(("family", "recipe"), [("llama", "delayed"), ("gpt2", "current")])
def test_compiled_layers_share_one_graph_and_equal_eager(family, recipe):
    torch._dynamo.reset()
    model, compiled, graphs = tiny(family), tiny(family), []
    reverted = torch.nn.Linear(4, 4)  # tracing readies every live module's scaling state, and this one has none
    te.convert(reverted, recipe)
    te.revert(reverted)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for each in (model, compiled):
        te.convert(each.eval(), recipe)
    for layer in compiled.modules():
        if hasattr(layer, "mlp"):
            layer.compile(backend=backend, fullgraph=True)
    for seed in range(3):
        ours, theirs = step(compiled, seed), step(model, seed)
        assert_equal(ours["logits"], theirs["logits"])
        assert relative_error(ours, theirs) < 1e-5
    assert len(graphs) == 1


@pytest.mark.gpu
def test_inductor_compiles_a_layer():
    torch._dynamo.reset()
    model = tiny("llama", "cuda", torch.bfloat16)
    expected = step(model)
    te.convert(model, "current")
    for layer in model.model.layers:
        layer.compile(fullgraph=True)
    assert 0.02 < relative_error(step(model), expected) < 0.2


@pytest.mark.parametrize(("family", "recipe"), [("llama", "delayed"), ("gpt2", "mxfp8"), ("gpt_neox", "current")])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_data_parallel_replica_runs_fused_under_its_callers_recipe(family, recipe, recompute):
    model = tiny(family)
    te.convert(model, None)
    if recompute:
        model.gradient_checkpointing_enable()
    twin = copy.deepcopy(model)
    for seed in range(3):
        with te.autocast(recipe=recipe):
            assert_equal(step(twin, seed, on_one_replica(twin)), step(model, seed))


def test_a_replica_runs_its_own_weights_and_frees_them():
    model = tiny("llama")
    te.convert(model)
    replica = replicate(pickle.loads(pickle.dumps(model)))
    for each in (model, replica):
        each.model.layers[0].mlp.up_proj.weight.data.mul_(2)
    assert_equal(replica(tokens()).logits, model(tokens()).logits)
    weight = weakref.ref(replica.model.layers[0].mlp.up_proj.weight)
    gc.disable()
    try:
        del replica, each
        assert weight() is None
    finally:
        gc.enable()


def test_trainer_lowers_the_loss_and_decays_the_same_parameters(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    model = tiny("gpt2")
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=4, learning_rate=3e-3, use_cpu=True, save_steps=4, report_to=[], disable_tqdm=True
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in tokens()]
    decayed = transformers.Trainer(model, arguments).get_decay_parameter_names(model)
    te.convert(model, "delayed")
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    assert trainer.get_decay_parameter_names(model) == decayed
    before = trainer.evaluate(rows)["eval_loss"]
    trainer.train()
    assert trainer.evaluate(rows)["eval_loss"] < before - 0.3


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("convert_first", [True, False])
def test_fsdp2(mesh, convert_first):
    from torch.distributed.fsdp import fully_shard

    model, sharded = tiny("llama"), tiny("llama")
    te.convert(model, "delayed")
    if convert_first:
        te.convert(sharded, "delayed")
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=mesh)
    if not convert_first:
        assert te.convert(sharded, "delayed")["model.layers.0"].action == "fused"
    for seed in range(2):
        actual = {name: t if name == "logits" else t.full_tensor() for name, t in step(sharded, seed).items()}
        assert_equal(actual, step(model, seed))


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    options = {"target_modules": "all-linear", "fan_in_fan_out": model.config.model_type == "gpt2"} | options
    return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=4, init_lora_weights=False, **options))


@pytest.mark.parametrize("convert_first", [True, False])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_trains_and_merges(family, convert_first):
    reference, model = with_lora(tiny(family)), tiny(family)
    expected = step(reference)
    if convert_first:
        te.convert(model, None)
    model = with_lora(model)
    if not convert_first:
        te.convert(model, None)
    assert all(type(m) is torch.nn.Linear for name, m in model.named_modules() if name.endswith("lora_A.default"))
    torch.testing.assert_close(step(model), expected, rtol=0, atol=1e-5)

    te.set_recipe(model, "rowwise")
    with Casts() as casts:
        actual = step(model)
    assert casts.seen["norm_forward", True, True] == 4  # both precisions in one pass
    assert relative_error(actual, expected) < 0.2
    assert len(actual) > 16 and all(gradient.any() for gradient in actual.values())

    merged, unmerged = model.merge_and_unload().eval(), reference.eval()(tokens()).logits
    assert 0 < (merged(tokens()).logits - unmerged).norm() < 0.2 * unmerged.norm()
    te.revert(merged)
    torch.testing.assert_close(merged(tokens()).logits, unmerged, rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*is not fused")
def test_unfused_lora_reads_the_shared_cast_and_compiles():
    torch._dynamo.reset()
    model = with_lora(tiny("llama", num_hidden_layers=1), target_modules=["q_proj", "v_proj"])
    model.base_model.model.model.layers[0].self_attn.q_proj.lora_A.default.register_forward_hook(lambda *_: None)
    te.convert(model, "current")
    with Casts() as casts:
        model(tokens())
    assert casts.seen["cast", True, False] == 6  # the input of o_proj, and the weights but for gate and up
    expected = step(model)
    model.base_model.model.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert relative_error(step(model), expected) < 1e-5
