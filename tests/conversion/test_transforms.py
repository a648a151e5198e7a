"""Under a transform or a tracer that the kernels cannot serve, a converted model warns and gives the stock results."""

import functools

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import te_norms as te
from te_norms.runtime.slow_paths import warn_once
from tests.conversion.models import assert_equal, tiny

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")


class FirstResult(nn.Module):
    """A GPT-2 layer, which has every kind of converted module, as a function of one tensor."""

    def __init__(self):
        super().__init__()
        self.layer = tiny("gpt2", num_hidden_layers=1, attn_implementation="eager").eval().transformer.h[0]

    def forward(self, x):
        out = self.layer(x)
        return out[0] if isinstance(out, tuple) else out


def plain():
    torch.manual_seed(0)
    return nn.Sequential(nn.LayerNorm(48), nn.Linear(48, 48), nn.RMSNorm(48))


def gated():
    layer = tiny("llama", num_hidden_layers=1).model.layers[0]
    return nn.Sequential(layer.input_layernorm, layer.mlp)


def loss_of(model, x):
    return model(x).sin().sum()


def per_sample_gradients(model, x):
    def loss(parameters, sample):
        return func.functional_call(model, parameters, sample[None]).sin().sum()

    return func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


def dual_input(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))))


def dual_weight(model, x):
    """The norm before this weight sees no tangent."""
    name, weight = next((name, p) for name, p in model.named_parameters() if p.dim() == 2)
    with forward_ad.dual_level():
        out = func.functional_call(model, {name: forward_ad.make_dual(weight, weight.cos())}, x)
        return tuple(forward_ad.unpack_dual(out))


TRANSFORMS = {
    "grad": lambda model, x: func.grad(functools.partial(loss_of, model))(x),
    "vmap": lambda model, x: func.vmap(model)(x[:, None]),
    "jvp": lambda model, x: func.jvp(model, (x,), (x.cos(),)),
    "jacrev": lambda model, x: func.jacrev(model)(x[:1, :1]),
    "per-sample gradients": per_sample_gradients,
    "dual input": dual_input,
    "dual weight": dual_weight,
    "jit.trace": lambda model, x: torch.jit.trace(model, x)(x.cos()),
}


def check_fallback(build, run, recipe, device, cause):
    original, model, x = build().to(device), build().to(device), torch.randn(2, 3, 48, device=device)
    te.convert(model, recipe)
    warn_once.cache_clear()
    with pytest.warns(te.SlowPathWarning, match=f"{cause}.*original forward"):
        actual = run(model, x)
    assert_equal(actual, run(original, x))
    assert ((model(x) - original(x)).abs().max() > 1e-3) == (recipe is not None)  # FP8 is back afterwards


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(("build", "recipe"), [(plain, None), (gated, "delayed"), (FirstResult, "current")])
def test_transforms(name, build, recipe, default_device):
    cause = "forward-mode" if "dual" in name else "jit.trace" if "jit" in name else "torch.func"
    check_fallback(build, TRANSFORMS[name], recipe, default_device, cause)


@pytest.mark.parametrize("build", [plain, gated, lambda: plain()[1], lambda: gated()[1]])
def test_symbolic_tracing(build, default_device):
    check_fallback(build, lambda model, x: torch.fx.symbolic_trace(model)(x), "delayed", default_device, "torch.fx")


def test_symbolic_tracing_keeps_torchs_encoder_layer_whole():
    model, x = nn.Sequential(nn.TransformerEncoderLayer(48, 2, 64, 0.0)), torch.randn(2, 3, 48)
    te.convert(model)
    assert_equal(torch.fx.symbolic_trace(model)(x), model(x))


def on_nested(layout, model, x):
    x = x.clone().requires_grad_()
    out = torch.cat(model(torch.nested.as_nested_tensor([x[0], x[1, :2]], layout=layout)).unbind())
    return out, torch.autograd.grad(out.sin().sum(), (x, *model.parameters()))


@pytest.mark.parametrize(
    ("build", "run"),
    [
        (plain, functools.partial(on_nested, torch.jagged)),
        (lambda: gated()[1], functools.partial(on_nested, torch.jagged)),
        (lambda: plain()[:2], functools.partial(on_nested, torch.strided)),
        # One value in each row and column, since a GPU sums a sparse product in no fixed order.
        (lambda: plain()[1], lambda model, x: model(x[0].triu().tril().to_sparse())),
    ],
)
def test_nested_and_sparse_tensors(build, run, default_device):
    check_fallback(build, run, "current", default_device, "not a plain")


@pytest.mark.filterwarnings("error:.*original forward")
@pytest.mark.parametrize(
    "trace",
    [lambda model, x: torch.export.export(model, (x,)).module(), lambda model, x: make_fx(model)(x)],
    ids=["export", "make_fx"],
)
def test_export_and_make_fx_keep_fp8(trace):
    model, x = gated(), torch.randn(2, 3, 48)
    te.convert(model, "current")
    warn_once.cache_clear()
    assert_equal(trace(model, x)(x.cos()), model(x.cos()))


def test_scripting_is_refused_clearly():
    model = plain()
    te.convert(model)
    with pytest.raises(NotImplementedError, match=r"call te_norms\.revert"):
        torch.jit.script(model)
