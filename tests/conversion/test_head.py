"""The loss of a converted causal language model, and its fused head."""

import copy
import inspect
import pickle

import pytest
import torch

import te_norms as te
from te_norms.runtime.slow_paths import warn_once
from tests.conversion.models import assert_equal, relative_error, step, tiny, tokens
from tests.conversion.test_ecosystem import mesh, with_lora  # noqa: F401
from tests.conversion.test_wrapped_forwards import accelerator  # noqa: F401
from tests.support.replicas import on_one_replica


def one_layer(family, *args, **changes):
    return tiny(family, *args, num_hidden_layers=1, **changes)


def trained(model, **arguments):
    torch.manual_seed(0)
    ids = tokens(model.device)
    out = model(ids, **{"labels": ids.masked_fill(ids < 9, -100), "use_cache": False} | arguments)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return out.logits, (out.loss, torch.autograd.grad(out.loss, trainable, allow_unused=True))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_the_default_loss_saves_no_fp32_logits(default_device):
    model, saved = one_layer("llama", default_device, torch.bfloat16), []
    te.convert(model, None)
    ids = tokens(default_device)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append((t.numel(), t.dtype)) or t, lambda t: t):
        out = model(ids, labels=ids)
    assert {dtype for size, dtype in saved if size == out.logits.numel()} == {torch.bfloat16}
    te.revert(model)
    assert_close(out.loss, model.loss_function(out.logits, ids, 61))


@pytest.mark.parametrize("fuse_head", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2", "granite", "cohere", "mixtral"])
def test_the_loss_is_the_models_own(family, fuse_head, default_device):
    model = one_layer(family, default_device, **({"final_logit_softcapping": 0.5} if family == "gemma2" else {}))
    count = torch.tensor(40, device=default_device)
    calls = [{}, {"num_items_in_batch": count}, {"shift_labels": tokens(default_device, 1), "num_items_in_batch": 7}]
    expected = [trained(model, **arguments)[1] for arguments in calls]
    assert te.convert(model, None, fuse_head=fuse_head)["loss_function"].action == ("fused" if fuse_head else "swapped")
    for arguments, wanted in zip(calls, expected, strict=True):
        logits, actual = trained(model, **arguments)
        assert (logits is None) == fuse_head
        assert_close(actual, wanted)
    assert trained(model.eval())[0] is not None and model.train()(tokens(default_device)).logits is not None


@pytest.mark.parametrize("recipe", ["current", "delayed"])
def test_include_head_runs_it_in_fp8(recipe, default_device):
    model = one_layer("llama", default_device)
    expected = step(model) | {"logits": trained(model, labels=tokens(default_device))[1][0].detach()}
    te.convert(model, recipe, skip="model", fuse_head=True, include_head=True)
    for _ in range(2):
        assert 1e-3 < relative_error(step(model), expected) < 0.2
    assert model.eval()(tokens(default_device)).logits.isfinite().all()


def test_a_fused_head_survives_copies_and_reverts():
    model = one_layer("llama")
    before, signature = set(vars(model)), inspect.signature(model.forward)
    te.convert(model, fuse_head=True)
    assert inspect.signature(model.forward) == signature
    twins, expected = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))], step(model)
    assert_equal(step(model, call=on_one_replica(model)), expected)
    assert model(tokens(), labels=tokens(), return_dict=False)[1] is None
    with pytest.raises(ValueError, match="9 labels for 18 rows"):
        model(tokens(), labels=tokens()[0])
    assert type(model.lm_head) is torch.nn.Linear
    te.revert(model)
    assert set(vars(model)) == before
    assert_equal([step(twin) for twin in twins], [expected] * 2)


@pytest.mark.parametrize("change", ["hook", "lora", "other logits", "other loss"])
def test_a_head_that_cannot_be_fused_stays_right_and_warns(change):
    def changed(model):
        if change == "hook":
            model.lm_head.register_forward_hook(lambda _, __, out: out.flip(-1))
        elif change == "lora":
            with_lora(model, target_modules=["lm_head"])
        elif change == "other logits":
            model.config.__dict__["logits_scaling"] = torch.linspace(1, 2, 61)
        else:
            model.loss_function = lambda logits, **_: logits.square().mean()
        return model

    model = one_layer("granite")
    te.convert(model, None, fuse_head=True)
    warn_once.cache_clear()
    with pytest.warns(te.SlowPathWarning, match="not fused"):
        assert_close(trained(changed(model)), trained(changed(one_layer("granite"))))


def test_a_wish_for_a_fused_head_that_cannot_be_met_warns():
    with pytest.warns(te.SlowPathWarning, match="no language model"):
        te.convert(torch.nn.Linear(8, 8), fuse_head=True)
    model = with_lora(one_layer("granite"), target_modules=["lm_head"])
    with pytest.warns(te.SlowPathWarning, match="its head is wrapped"):
        te.convert(model, fuse_head=True)


def test_it_is_fused_under_lora():
    model = with_lora(one_layer("llama"))
    _, expected = trained(model)
    te.convert(model, None, fuse_head=True)
    logits, actual = trained(model)
    assert logits is None
    assert_close(actual, expected)


def test_the_whole_model_compiles():
    torch._dynamo.reset()
    model = one_layer("gemma2", final_logit_softcapping=0.5)
    te.convert(model, "current", skip="layers", fuse_head=True, include_head=True)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert relative_error(step(model, call=compiled), step(model)) < 1e-5
    arguments = torch.randn(2, 9, 61), tokens(), 61
    assert_close(
        torch.compile(model.loss_function, backend="eager", fullgraph=True)(*arguments), model.loss_function(*arguments)
    )


def test_it_is_fused_under_fsdp2(mesh):  # noqa: F811
    from torch.distributed.fsdp import fully_shard

    model, sharded = one_layer("llama"), one_layer("llama")
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=mesh)
    for each in (model, sharded):
        te.convert(each, fuse_head=True, include_head=True)
    assert_equal({name: t if name == "logits" else t.full_tensor() for name, t in step(sharded).items()}, step(model))


def test_accelerate_wraps_and_unwraps_it(accelerator):  # noqa: F811
    model = one_layer("llama")
    te.convert(model, fuse_head=True)
    expected = step(model)
    assert trained(accelerator.prepare(model))[0] is None
    assert_equal(step(accelerator.unwrap_model(model, keep_fp32_wrapper=False)), expected)
    te.revert(model)
    assert_equal(step(model), step(one_layer("llama")))
