"""The modules against float64 autograd, and on the inputs that broke other libraries."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import te_norms as te
from tests.support import RECIPES, relative_error
from tests.support.ops import launches

KINDS = ("Linear", "LayerNormLinear", "LayerNormMLP")
# Each FP8 operand carries 2.7% of noise (E5M2: 5.3%), and a gradient passes through up to six.
FP8_ERROR = 0.14


def build(kind, device, width=48, out=32, **options):
    module = getattr(te, kind)(width, out, device=device, **options)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * (0.2 if parameter.dim() == 1 else width**-0.5))
    return module


def in_float64(module, x, residual=None):
    """The module's results in order, and the float64 twins of its parameters."""
    p = {name: value.detach().double().requires_grad_() for name, value in module.named_parameters()}
    y = h = x if residual is None else x + residual
    extras = []
    if "layer_norm_weight" in p:
        gain = p["layer_norm_weight"] + module.zero_centered_gamma
        if "layer_norm_bias" in p:
            y = F.layer_norm(h, h.shape[-1:], gain, p["layer_norm_bias"], module.eps)
        else:
            y = F.rms_norm(h, h.shape[-1:], gain, module.eps)
        extras = [y] * module.return_layernorm_output + [h] * (residual is not None)
    if "fc1_weight" in p:
        y = F.linear(y, p["fc1_weight"], p.get("fc1_bias"))
        y = (
            F.gelu(y, approximate="tanh")
            if module.activation == "gelu"
            else F.silu(y.chunk(2, -1)[0]) * y.chunk(2, -1)[1]
        )
        return [F.linear(y, p["fc2_weight"], p.get("fc2_bias")), *extras], p
    weight = torch.cat([p[name] for name in module.weight_names])
    bias = torch.cat([p[name] for name in module.bias_names]) if module.use_bias else None
    return [F.linear(y, weight, bias), *extras], p


def worst_error(module, recipe, x, residual=None, used=None):
    inputs = [t for t in (x, residual) if t is not None]
    twins = [t.detach().double().requires_grad_() for t in inputs]
    expected, parameters = in_float64(module, *twins)
    with te.autocast(enabled=recipe is not None, recipe=recipe):
        actual = module(x) if residual is None else module(x, residual=residual)
    actual = actual if isinstance(actual, tuple) else (actual,)
    assert [t.shape for t in actual] == [t.shape for t in expected]
    errors = list(map(relative_error, actual, expected))

    used = [i for i in used or range(len(actual)) if actual[i].requires_grad]
    pairs = zip([*inputs, *module.parameters()], [*twins, *parameters.values()], strict=True)
    leaves, twin_leaves = zip(*[pair for pair in pairs if pair[0].requires_grad], strict=True)
    seeds = [torch.randn_like(actual[i]) for i in used]
    ours = torch.autograd.grad([actual[i] for i in used], leaves, seeds, materialize_grads=True) if used else ()
    theirs = (
        torch.autograd.grad([expected[i] for i in used], twin_leaves, seeds, materialize_grads=True) if used else ()
    )
    assert all(grad.dtype == leaf.dtype for grad, leaf in zip(ours, leaves, strict=False))
    return max(errors + list(map(relative_error, ours, theirs)))


def randn(*shape, device, dtype=torch.float32):
    return torch.randn(*shape, device=device, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("recipe", [None, *RECIPES])
@pytest.mark.parametrize("kind", KINDS)
def test_matches_float64_at_unaligned_sizes(device, kind, recipe):
    options = {"activation": "swiglu", "normalization": "RMSNorm"} if kind == "LayerNormMLP" else {}
    module = build(kind, device, 72, 40, params_dtype=torch.bfloat16, **options)
    x, residual = (randn(3, 7, 72, device=device, dtype=torch.bfloat16) for _ in range(2))
    for _ in range(3 if recipe == "delayed" else 1):
        assert worst_error(module, recipe, x, None if kind == "Linear" else residual) < (FP8_ERROR if recipe else 0.01)


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
@pytest.mark.parametrize(
    "recipe",
    [
        *RECIPES,
        te.recipe.MXFP8BlockScaling(route="exact"),
        te.recipe.MXFP8BlockScaling(scale_rounding="floor"),
        te.recipe.Float8BlockScaling(use_f32_scales=True, fp8_format=te.recipe.Format.HYBRID),
    ],
    ids=[*RECIPES, "mxfp8-exact", "mxfp8-floor", "blockwise-hybrid"],
)
def test_matches_float64_at_aligned_sizes(default_device, recipe, activation):
    module = build("LayerNormMLP", default_device, 256, 384, activation=activation, params_dtype=torch.bfloat16)
    x, residual = (randn(256, 256, device=default_device, dtype=torch.bfloat16) for _ in range(2))
    for _ in range(5):  # enough for delayed scales to settle
        assert worst_error(module, recipe, x, residual) < FP8_ERROR


@pytest.mark.parametrize(("rows", "width"), [(1, 9), (8, 769)])
@pytest.mark.parametrize("recipe", ["current", "mxfp8"])
def test_tiles_that_are_mostly_padding(kernel_device, recipe, rows, width):
    module, x = (
        build("LayerNormLinear", kernel_device, width, 17, normalization="RMSNorm"),
        randn(rows, width, device=kernel_device),
    )
    results = []
    for backend in (contextlib.nullcontext(), te.use_backend("torch")):
        with backend, te.autocast(recipe=recipe):
            y = module(x)
            results.append((y, *torch.autograd.grad(y.square().sum(), (x, *module.parameters()))))
    assert max(map(relative_error, *results)) < 0.01  # a code may move by one step


@given(data=st.data())
def test_options_in_fp32(data):
    kind = data.draw(st.sampled_from(KINDS[1:]))
    flags = ["bias", "zero_centered_gamma", "return_layernorm_output"] + ["checkpoint"] * (kind == "LayerNormMLP")
    options = {flag: data.draw(st.booleans(), label=flag) for flag in flags}
    options["normalization"] = data.draw(st.sampled_from(["LayerNorm", "RMSNorm"]))
    if kind == "LayerNormLinear":
        options["parameters_split"] = data.draw(st.sampled_from([None, ("q", "k_"), {"q": 30, "v": 2}]))
    leading = data.draw(st.sampled_from([(), (1,), (52, 7), (2, 3, 5)]))
    module = build(kind, "cpu", **options)
    assert worst_error(module, None, randn(*leading, 48, device="cpu"), randn(*leading, 48, device="cpu")) < 1e-5


@pytest.mark.parametrize("recipe", [None, "current"])
@pytest.mark.parametrize("checkpoint", [False, True])
def test_any_outputs_used_and_any_inputs_frozen(recipe, checkpoint):
    module = build("LayerNormMLP", "cpu", return_layernorm_output=True, checkpoint=checkpoint)
    x, residual = randn(24, 48, device="cpu"), randn(24, 48, device="cpu")
    leaves = [x, residual, *module.parameters()]
    subsets = [{i} for i in range(8)] + [set(range(8)) - {i} for i in range(8)]

    def gradients(trainable, used):
        for index, leaf in enumerate(leaves):
            leaf.requires_grad_(index in trainable).grad = None
        with te.autocast(enabled=recipe is not None, recipe=recipe):
            results = module(x, residual=residual)
        sum(results[i].square().sum() for i in used).backward()
        return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]

    for used in ([0], [1], [2], [0, 2], [0, 1, 2]):
        unfrozen = gradients(range(8), used)
        assert worst_error(module, None, x, residual, used) < 1e-5
        for trainable in subsets:
            actual = gradients(trainable, used)
            assert all(torch.equal(actual[i], unfrozen[i] * (i in trainable)) for i in range(8)), (trainable, used)


def saved_elements(module, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t), te.autocast():
        module(x)
    return sorted(size for size in sizes if size > 64)


def test_saves_only_what_backward_needs():
    linear, mlp, x = build("Linear", "cpu"), build("LayerNormMLP", "cpu"), randn(16, 48, device="cpu")
    assert saved_elements(linear, x.detach()) == [16 * 48]
    assert saved_elements(linear.requires_grad_(False), x) == [32 * 48]
    assert saved_elements(mlp, x) == [16 * 32, 16 * 48, 32 * 48, 32 * 48]


def test_fc1_output_saved_in_fp8(device):
    module = build("LayerNormMLP", device, save_fc1_output_in_fp8=True)
    assert worst_error(module, "current", randn(32, 48, device=device)) < FP8_ERROR


@pytest.mark.parametrize("recipe", RECIPES)
def test_padding_changes_nothing(default_device, recipe):
    module, x = build("Linear", default_device, 72, 40), randn(7, 72, device=default_device)
    results = []
    for rows in (x, F.pad(x, (0, 0, 0, 121))):
        with te.autocast(recipe=recipe):
            y = module(rows)[:7]
        results.append((y, *torch.autograd.grad(y.square().sum(), (x, *module.parameters()))))
    assert max(map(relative_error, *results)) < 1e-6


@pytest.mark.parametrize("recipe", [None, *RECIPES])
@pytest.mark.parametrize("kind", KINDS)
def test_empty_batch(device, kind, recipe):
    module, x = build(kind, device), randn(3, 0, 48, device=device)
    with te.autocast(enabled=recipe is not None, recipe=recipe):
        y = module(x)
    y.sum().backward()
    te.update_scales(module)
    assert y.shape[:2] == (3, 0) and x.grad.shape == x.shape
    assert all(not parameter.grad.any() for parameter in module.parameters())
    assert all(value.isfinite().all() for value in module.state_dict().values())


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 0.0, 1e-38])
def test_hostile_steps_show_and_leave_no_trace(default_device, recipe, poison):
    module = build("LayerNormMLP", default_device, bias=False, normalization="RMSNorm")
    clean = torch.randn(32, 48, device=default_device)
    hostile = (
        torch.full_like(clean, poison) if poison < 1 else clean.index_fill(1, torch.tensor(3).to(clean.device), poison)
    )
    for x, dy in [(hostile, hostile)] if poison < 1 else [(hostile, clean), (clean, hostile)]:
        x = x.clone().requires_grad_()
        with te.autocast(recipe=recipe):
            y = module(x)
        grads = torch.autograd.grad(y, (x, *module.parameters()), dy)
        assert [bool(grad.isfinite().all()) for grad in grads] == [poison < 1] * 4
        assert worst_error(module, recipe, clean.clone().requires_grad_()) < FP8_ERROR


def test_layouts_and_gradient_ownership(device):
    module = build("LayerNormMLP", device)
    storage = randn(48, 64, device=device)
    x, residual, dy = storage.T[1:33], storage[:32, 3:51], torch.randn(48, 32, device=device).T
    kept, results = dy.clone(), []
    for inputs in ((x, residual), (x.contiguous(), residual.contiguous())):
        with te.autocast():
            y, h = module(inputs[0], residual=inputs[1])
        results.append((y, h, *torch.autograd.grad((y.sum(), h), (storage, *module.parameters()), (None, dy))))
    assert max(map(relative_error, *results)) < 1e-6
    assert torch.equal(dy, kept)


def test_in_place_changes_to_results():
    module, x = build("LayerNormMLP", "cpu"), randn(3, 5, 48, device="cpu")
    y, _ = module(x, residual=x)
    (expected,) = torch.autograd.grad(y.sum() * 2, x, retain_graph=True)
    assert torch.equal(torch.autograd.grad(y.mul_(2).sum(), x)[0], expected)
    y, h = module(x, residual=x)
    h.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("kind", [*KINDS, "LayerNorm"])
@pytest.mark.parametrize("recipe", [None, "current"])
def test_mixed_dtypes(default_device, kind, recipe):
    module = te.LayerNorm(48, device=default_device) if kind == "LayerNorm" else build(kind, default_device)
    for x_dtype, cast_to in ((torch.float16, None), (torch.float32, torch.bfloat16)):
        x = randn(16, 48, device=default_device, dtype=x_dtype)
        with (
            torch.autocast(x.device.type, cast_to, cast_to is not None),
            te.autocast(recipe is not None, recipe=recipe),
        ):
            y = module(x)
        assert y.dtype == (cast_to or x_dtype)
        assert relative_error(y, module(x.float())) < (FP8_ERROR if recipe else 0.01)
        leaves = (x, *module.parameters())
        assert [grad.dtype for grad in torch.autograd.grad(y.sum(), leaves)] == [leaf.dtype for leaf in leaves]


def test_return_order():
    x = randn(4, 48, device="cpu")
    for kind in KINDS[1:]:
        module = build(kind, "cpu", return_bias=True, return_layernorm_output=True)
        y, bias, normed, h = module(x, return_residual=True)
        module.return_bias = module.return_layernorm_output = False
        torch.testing.assert_close(y + bias, module(x))
        torch.testing.assert_close(normed, F.layer_norm(x, (48,), module.layer_norm_weight, module.layer_norm_bias))
        assert torch.equal(h, x)
    absent = [build(kind, "cpu", bias=False, return_bias=True)(x)[1] for kind in KINDS]
    assert absent[0] is absent[2] is None and absent[1].numel() == 0


def test_initialisation():
    mlp = te.LayerNormMLP(256, 256, zero_centered_gamma=True, init_method=torch.nn.init.ones_, device="cpu")
    assert not mlp.layer_norm_weight.any() and not mlp.fc1_bias.any() and (mlp.fc1_weight == 1).all()
    assert mlp.fc2_weight.std().item() == pytest.approx(0.023, rel=0.02)
    with torch.device("meta"):
        assert te.Linear(4, 4).weight.is_meta
    assert te.RMSNorm(4).weight.is_cuda == torch.cuda.is_available()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"inp": torch.zeros(4, 32)}, ValueError, r"\(32, 48\).*32 features"),
        ({"inp": torch.zeros(4, 48), "residual": torch.zeros(5, 48)}, ValueError, r"\(5, 48\).*\(4, 48\)"),
        ({"inp": torch.zeros(4, 48, dtype=torch.int32)}, TypeError, "int32"),
        ({"inp": torch.zeros(4, 48, device="meta")}, ValueError, "cpu.*meta"),
    ],
)
def test_bad_input_changes_no_state(arguments, error, message):
    module = build("LayerNormMLP", "cpu")
    keys = list(module.state_dict())
    with te.autocast(recipe="delayed"), pytest.raises(error, match=message):
        module(**arguments)
    assert list(module.state_dict()) == keys


@pytest.mark.parametrize(
    "options",
    [{"ub_overlap_ag": True}, {"activation": "tanh"}, {"normalization": "BatchNorm"}, {"eps": -1.0}, {"colour": 1}],
)
def test_bad_arguments_are_named(options):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=next(iter(options))):
        te.LayerNormMLP(16, 16, device="cpu", **options)


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("current", {"cast": 4, "activation_backward": 2, "sum_partials": 1}),
        ("blockwise", {"cast": 2, "activation_backward": 1, "sum_partials": 1}),
    ],
)
def test_weights_and_reductions_share_their_launches(kernel_device, recipe, expected):
    module, x = te.LayerNormMLP(32, 48, device=kernel_device), torch.randn(8, 32, device=kernel_device)
    with launches() as names, te.autocast(recipe=recipe):
        module(x).sum().backward()
    assert {name: names.count(name) for name in expected} == expected
