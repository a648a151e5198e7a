"""`TransformerLayer` and `MultiheadAttention` in the ways that people run them."""

import contextlib
import copy
import io
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import te_norms as te
from te_norms.modules.attention import projection
from tests.attention import mixes
from tests.attention.reference import relative_error
from tests.parallel.common import randomized

INPUTS = mixes.drawn_inputs()


def layer_and_call(name, device, dtype=torch.float32, **changes):
    return randomized(mixes.build(te, name, device, dtype, **changes)), mixes.call_for(te, name, INPUTS, device, dtype)


def assert_same(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    assert max(mixes.errors(actual, expected).values()) <= tolerance


class Calling(torch.nn.Module):
    """The layer, called through `wrap`."""

    def __init__(self, layer, wrap):
        super().__init__()
        self._modules, self.call = layer._modules, [wrap(layer)]

    def forward(self, *args, **kwargs):
        return self.call[0](*args, **kwargs)


@pytest.mark.parametrize("name", ["llama", "interleaved", "qwen3", "bert", "bloom", "parallel", "decoder", "packed"])
def test_hooks_on_its_parts_take_effect_and_change_no_result(name, default_device):
    layer, call = layer_and_call(name, default_device)
    with mock.patch.object(projection, "split_heads", side_effect=projection.split_heads) as apart:
        expected = mixes.results_of(layer, *call)
    assert apart.call_count == (2 if name == "decoder" else 0)
    seen = set()
    for module in layer.modules():
        module.register_forward_hook(lambda module, *_: seen.add(module))
    assert_same(mixes.results_of(layer, *call), expected, 2e-6)
    assert seen == set(layer.modules())


@pytest.mark.parametrize("recipe", ["delayed", "current", "rowwise", "blockwise", "mxfp8"])
def test_casting_inside_the_rotation_changes_no_bit(recipe, default_device):
    runs = []
    for hooked in (False, True):
        torch.manual_seed(0)
        attention = te.MultiheadAttention(
            64, 2, 128, 0.0, input_layernorm=True, params_dtype=torch.bfloat16, bias=False
        )
        te.set_recipe(attention, recipe)
        if hooked:
            attention.layernorm_qkv.register_forward_hook(lambda *_: None)
        x = torch.randn(13, 3, 64, device=default_device, dtype=torch.bfloat16, requires_grad=True)
        call = {"rotary_pos_emb": te.RotaryPositionEmbedding(128)(13)}
        runs.append(mixes.results_of(attention, x, torch.randn_like(x), call, steps=2))
    assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize("frozen", ["all but the QK-norm", "the QK-norm", "the keys"])
def test_frozen_parameters_leave_the_other_gradients(frozen, device):
    attention = randomized(te.MultiheadAttention(16, 1, attention_dropout=0.0, qk_norm_type="LayerNorm", device=device))
    x, angles = torch.randn(5, 2, 16, device=device), te.RotaryPositionEmbedding(16, device=device)(5)
    attention(x, rotary_pos_emb=angles).square().sum().backward()
    for name, parameter in attention.named_parameters():
        is_norm = "_norm" in name
        trains = {
            "all but the QK-norm": is_norm,
            "the QK-norm": not is_norm,
            "the keys": "k_n" not in name and "key" not in name,
        }
        parameter.requires_grad_(trains[frozen])
    trained = [parameter for parameter in attention.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(attention(x, rotary_pos_emb=angles).square().sum(), trained)
    assert_close(gradients, tuple(parameter.grad for parameter in trained))


@pytest.mark.parametrize("used", [0, 1, 2])
def test_any_one_of_the_heads_may_be_all_that_is_used(used, default_device):
    attention = randomized(te.MultiheadAttention(16, 2, qk_norm_type="RMSNorm", input_layernorm=True))
    attention.core_attention.forward = lambda *layers, **_: layers[used].flatten(-2)
    x = torch.randn(5, 2, 16, device=default_device, requires_grad=True)
    projected = attention.layernorm_qkv(x).unflatten(-1, (3, 2, 8))[:, :, used]
    expected = attention.proj([attention.q_norm, attention.k_norm, torch.clone][used](projected).flatten(-2))
    leaves = x, attention.layernorm_qkv.key_weight, attention.layernorm_qkv.value_bias
    assert_close(*[torch.autograd.grad(y.square().sum(), leaves) for y in (attention(x), expected)])


@pytest.mark.parametrize("name", ["gpt", "bloom"])
def test_the_mlp_may_be_replaced_by_one_that_is_called_as_in_transformer_engine(name, default_device):
    layer, call = layer_and_call(name, default_device)
    expected, mlp = mixes.results_of(layer, *call), layer.layernorm_mlp
    mlp.return_bias = mlp.return_layernorm_output = True
    assert_same(mixes.results_of(layer, *call), expected, 2e-6)
    layer.layernorm_mlp = foreign = torch.nn.Module()
    foreign._parameters, foreign.forward = mlp._parameters, lambda inp, is_first_microbatch: mlp(inp)
    assert_same(mixes.results_of(layer, *call), expected, 2e-6)
    with pytest.warns(UserWarning, match="read only if") if name == "gpt" else contextlib.nullcontext():
        layer(call[0], encoder_output=call[0])


def test_queries_and_keys_may_have_their_own_angles(default_device):
    layer, (x, dy, call) = layer_and_call("qwen3", default_device)
    angles, expected = call["rotary_pos_emb"], mixes.results_of(layer, x, dy, call)
    assert_same(mixes.results_of(layer, x, dy, {"rotary_pos_emb": (angles, angles.clone())}), expected, 2e-6)
    assert relative_error(layer(x, rotary_pos_emb=(angles, angles[3:])), expected["y"]) > 0.01


def test_packed_sequences_with_gaps_are_each_their_own(default_device):
    layer, (x, _, call) = layer_and_call("packed", default_device)
    totals, starts = torch.tensor([[0, 5, 12], [0, 30, 60]], dtype=torch.int32, device=default_device)
    angles = call["rotary_pos_emb"][:7]
    out = layer(x, rotary_pos_emb=angles, cu_seqlens_q=totals, cu_seqlens_q_padded=starts)
    assert_close(out[30:37], layer(x[30:37], rotary_pos_emb=angles, cu_seqlens_q=totals[1:] - 5))


@pytest.mark.parametrize("name", ["llama", "bloom", "parallel", "decoder"])
def test_a_pair_adds_up_to_the_output(name, default_device):
    layer, (x, _, call) = layer_and_call(name, default_device)
    other = torch.randn_like(x, requires_grad=True)
    outputs = layer(x + other, **call), sum(layer(x, residual=other, **call))
    assert_close(*outputs)
    assert_close(*[torch.autograd.grad(y.square().sum(), (x, other)) for y in outputs], rtol=1e-4, atol=1e-4)
    with torch.autocast(default_device.type, torch.bfloat16):
        assert layer(x, **call).dtype == layer(x, return_residual=True, **call)[0].dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["gpt", "llama", "packed"])
def test_drop_path_drops_whole_sequences(name, default_device):
    layer, (x, _, call) = layer_and_call(name, default_device, drop_path_rate=0.5)
    layer.layernorm_mlp.fc2_weight.data.zero_(), layer.layernorm_mlp.fc2_bias.data.zero_()
    whole, fates = layer.eval()(x, **call) - x, set()
    split = {"gpt": lambda t: t.unbind(1), "llama": lambda t: t.unbind(0), "packed": lambda t: t.split([9, 32, 23])}[
        name
    ]
    for _ in range(6):
        for branch, undropped in zip(split(layer.train()(x, **call) - x), split(whole), strict=True):
            fates.add(bool(branch.any()))
            assert_close(branch, 2 * undropped * branch.any())
    assert fates == {False, True}


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputing_changes_no_bit(reentrant, default_device):
    runs = []
    for wrap in (lambda f: f, lambda f: lambda *a, **k: te.checkpoint(f, *a, use_reentrant=reentrant, **k)):
        torch.manual_seed(0)
        layer, call = layer_and_call("qwen3", default_device, hidden_dropout=0.1, attention_dropout=0.1)
        te.set_recipe(layer, "delayed")
        runs.append(mixes.results_of(Calling(layer, wrap), *call, steps=3))
    assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [("qwen3", "delayed")]
    + [
        pytest.param(name, None, marks=pytest.mark.gpu)
        for name in ("packed", "bert", "bloom", "parallel", "decoder", "padded decoder")
    ],
)
def test_compiles_without_a_break(name, recipe, default_device):
    torch.compiler.reset()
    layer, call = layer_and_call(name, default_device)
    twin, backend = copy.deepcopy(layer), "aot_eager" if recipe or default_device.type == "cpu" else "inductor"
    for each in (layer, twin):
        te.set_recipe(each, recipe)
    compiled = Calling(twin, lambda module: torch.compile(module, fullgraph=True, backend=backend))
    assert_same(mixes.results_of(compiled, *call, steps=2), mixes.results_of(layer, *call, steps=2), 1e-5)


def test_a_compiled_layer_takes_any_length(default_device):
    torch.compiler.reset()
    layer, (x, _, call) = layer_and_call("llama", default_device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    for length in (9, 17, 30):
        given = x[:, :length].detach().clone().requires_grad_()
        with torch.compiler.set_stance("default" if length == 9 else "fail_on_recompile"):
            assert_close(compiled(given, **call), layer(given, **call))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3", "packed", "bert"])
def test_runs_as_a_cuda_graph(name, default_device):
    layer, (x, dy, call) = layer_and_call(name, default_device, torch.bfloat16)
    te.set_recipe(layer, "current")
    graphed = te.make_graphed_callables(
        copy.deepcopy(layer), (torch.zeros_like(x).requires_grad_(),), sample_kwargs=call
    )
    assert_same(mixes.results_of(graphed, x, dy, call, steps=2), mixes.results_of(layer, x, dy, call), 1e-3)


def test_microbatches_accumulate_into_main_grad(default_device):
    layer, (x, dy, call) = layer_and_call("qwen3", default_device, fuse_wgrad_accumulation=True)
    plain = mixes.build(te, "qwen3", default_device)
    plain.load_state_dict(layer.state_dict())
    weight = layer.self_attention.layernorm_qkv.weight
    for parameter in layer.parameters():
        parameter.main_grad = torch.full_like(parameter, torch.nan)
    for first in (True, False):
        with te.autocast():
            (layer(x, is_first_microbatch=first, **call) + plain(x, **call)).backward(dy)
    assert weight.grad is None
    assert_close(weight.main_grad, plain.self_attention.layernorm_qkv.weight.grad)


def test_the_meta_device_pickles_and_the_monitor(default_device):
    layer = mixes.build(te, "sinks", "meta")
    for module in layer.modules():
        getattr(module, "reset_parameters", lambda: None)()
    saved = io.BytesIO()
    torch.save(layer, saved)
    loaded, call = (
        torch.load(io.BytesIO(saved.getvalue()), weights_only=False),
        layer_and_call("sinks", default_device)[1],
    )
    with te.monitor(loaded) as monitor:
        results = mixes.results_of(loaded, *call, te.autocast)
    assert_same(results, mixes.results_of(layer, *call, te.autocast), 1e-5)
    assert monitor.stats()["self_attention.layernorm_qkv.gradient"].amax > 0


@pytest.mark.parametrize("shape", [(0, 2), (3, 0), (1, 1)])
def test_hardly_any_tokens(shape, device):
    layer = mixes.build(te, "qwen3", device)
    x = torch.ones(*shape, mixes.HIDDEN, device=device, requires_grad=True)
    call = {"rotary_pos_emb": te.RotaryPositionEmbedding(16, device=device)(3)}
    results = mixes.results_of(layer, x, torch.ones_like(x), call, te.autocast)
    assert all(result.isfinite().all() and (x.numel() or not result.any()) for result in results.values())


def test_attention_returns_what_was_asked_for_in_order(default_device):
    attention = randomized(
        te.MultiheadAttention(16, 2, return_bias=True, input_layernorm=True, return_layernorm_output=True)
    )
    x = torch.randn(5, 2, 16, device=default_device)
    out, bias, normed, stream = attention(x, residual=x)
    projection = attention.layernorm_qkv
    assert out.shape == x.shape
    expected = te.layer_norm(2 * x, projection.layer_norm_weight, projection.layer_norm_bias)
    assert_close((bias, normed, stream), (attention.proj.bias, expected, 2 * x))


def test_lora_reaches_the_projections(default_device):
    peft = pytest.importorskip("peft")
    layer, (x, dy, call) = layer_and_call("llama", default_device)
    config = peft.LoraConfig(r=2, target_modules=["layernorm_qkv", "proj"], init_lora_weights=False)
    before, model = layer(x, **call), peft.get_peft_model(layer, config)
    out = model(x, **call)
    out.backward(dy)
    assert relative_error(out, before) > 0.01
    assert [bool(p.grad.any()) for p in model.parameters() if p.requires_grad] == [True] * 4
    assert relative_error(model.merge_and_unload()(x, **call), out) < 1e-5


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ({"inference_params": object()}, NotImplementedError, "inference_params"),
        ({"hidden_states": torch.ones(4, 64)}, ValueError, r"\(s, b, 64\).*\(4, 64\)"),
        ({"hidden_states": torch.ones(4, 2, 32)}, ValueError, r"\(s, b, 64\)"),
        ({"hidden_states": torch.ones(4, 2, 64, dtype=torch.int64)}, TypeError, "int64"),
        ({"rotary_pos_emb": torch.ones(3, 1, 1, 16)}, ValueError, "3 positions, and the sequences have 4"),
        ({"rotary_pos_emb": torch.ones(4, 1, 1, 32)}, ValueError, "even width of 16 at most, got 32"),
        ({"rotary_pos_emb": torch.ones(4, 16)}, ValueError, "positions, 1, 1, lanes"),
        ({"self_attn_mask_type": "padding", "attention_mask": torch.ones(2, 1, 1, 4)}, TypeError, "boolean"),
        ({"residual": torch.ones(4, 1, 64)}, ValueError, "residual"),
    ],
)
def test_a_bad_call_changes_no_state(call, error, words):
    layer = mixes.build(te, "gpt", "cpu")
    te.set_recipe(layer, "delayed")
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(error, match=words):
        layer(**{"hidden_states": torch.ones(4, 2, 64)} | call)
    assert_close(layer.state_dict(), before)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"ub_tp_comm_overlap": True}, NotImplementedError, "ub_tp_comm_overlap"),
        ({"parallel_attention_mlp": True, "output_layernorm": True}, ValueError, "parallel_attention_mlp"),
        ({"fuse_wgrad_accumulation": True}, ValueError, "fuse_qkv_params"),
        ({"tp_size": 2}, ValueError, "set_parallel_mode"),
        ({"tp_size": 4, "set_parallel_mode": True, "num_gqa_groups": 2}, ValueError, "num_gqa_groups is 2"),
        ({"hidden_dropout": 1.5}, ValueError, "hidden_dropout"),
        ({"qk_norm_type": "rms"}, ValueError, "qk_norm_type"),
        ({"self_attn_mask_type": "casual"}, ValueError, "casual"),
    ],
)
def test_bad_options(options, error, words):
    with pytest.raises(error, match=words):
        mixes.build(te, "gpt", "cpu", **options)
