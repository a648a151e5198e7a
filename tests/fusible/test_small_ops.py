"""`BasicLinear`, `L2Normalization` and the ops without a kernel."""

import pytest
import torch

import te_norms as te
from te_norms import ops
from tests.fusible.test_sequential import step, unfused
from tests.support.ops import QUANTIZERS, TOLERANCE, assert_near, doubles, leaf
from tests.support.training import assert_same, compiled


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_l2_normalization(device, dtype):
    x = leaf(2, 3, 37, device=device, dtype=dtype)
    with torch.no_grad():
        x[0, 0], x[0, 1] = 0, x[0, 1] / 64  # rows in which eps matters
    (exact,), dy = doubles(x), torch.randn_like(x)
    y, expected = ops.L2Normalization(eps=1e-2)(x), exact * (exact.square().sum(-1, keepdim=True) + 1e-2).rsqrt()
    assert y.dtype == dtype
    assert_near(y, expected, TOLERANCE[dtype])
    assert_near(*torch.autograd.grad(y, x, dy), *torch.autograd.grad(expected, exact, dy.double()), TOLERANCE[dtype])


def block(device):
    def biased(inputs, outputs):
        bias = ops.Bias(outputs, device=device)
        torch.nn.init.normal_(bias.bias)
        return ops.BasicLinear(inputs, outputs, device=device), bias

    return ops.Sequential(
        ops.AddExtraInput(), ops.MakeExtraOutput(), ops.L2Normalization(), ops.Identity(), *biased(40, 48),
        ops.Bias(48, device=device), ops.SwiGLU(), *biased(24, 40), ops.ConstantScale(0.5), *biased(40, 16),
        ops.Reshape([-1, 4]), ops.Dropout(0.0),
    )  # fmt: skip


@pytest.mark.parametrize("recipe", [None, "rowwise"])
def test_they_fuse_with_the_same_results(recipe, default_device):
    model, inputs = block(default_device), [leaf(20, 40, device=default_device) for _ in range(2)]
    assert model.extra_repr().splitlines() == [
        "fused: AddExtraInput[0] + MakeExtraOutput[1] + L2Normalization[2] + BasicLinear[4] + Bias[5]",
        "fused: Bias[6] + SwiGLU[7] + BasicLinear[8] + Bias[9]",
        "fused: BasicLinear[11] + Bias[12]",
    ]
    te.set_recipe(model, recipe)
    twin = unfused(model)
    results = step(model, inputs, list(model.parameters()))
    assert results[0].shape == (80, 4)
    for ours, theirs in zip(results, step(twin, inputs, list(twin.parameters())), strict=True):
        assert_near(ours, theirs, 1e-3 if recipe else TOLERANCE[torch.float32])


def test_they_compile(default_device):
    model, x = block(default_device), leaf(20, 40, device=default_device)
    model = model[2:6] + model[-2:] + [ops.ConstantScale(2.0), ops.L2Normalization()]
    call, parameters = compiled(model, default_device, inductor=False, dynamic=True), list(model.parameters())
    assert_same(step(call, [x], parameters), step(model, [x], parameters))


def test_basic_linear_is_linear_without_a_bias(default_device):
    basic, full = ops.BasicLinear(40, 24, device=default_device), ops.Linear(40, 24, bias=False, device=default_device)
    basic.load_state_dict({"weight": full.weight, "_extra_state": torch.empty(0, dtype=torch.uint8)})
    assert list(basic.state_dict()) == ["weight"]
    x = leaf(20, 40, device=default_device)
    with te.autocast(recipe="delayed"):
        assert_same(step(basic, [x], [basic.weight]), step(full, [x], [full.weight]))
    assert list(basic.state_dict()) == ["weight", "_extra_state"]


def test_the_ops_without_a_kernel(default_device):
    x = leaf(64, 64, device=default_device)
    q, dropout = QUANTIZERS["rowwise"](x.device)(x), ops.Dropout(0.25)
    assert ops.Sequential(ops.Identity())(q) is q
    assert_same(ops.Reshape((2, -1))(q), q.dequantize().view(2, -1))
    assert_same(ops.ConstantScale(-3)(q), q.dequantize() * -3)
    y = dropout(x)
    assert 0.2 < (y == 0).float().mean() < 0.3
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], (y != 0) / 0.75)
    assert dropout.eval()(x) is x
    model = ops.Sequential(ops.Identity(), dropout, ops.L2Normalization())
    model.load_state_dict({f"{i}._extra_state": torch.empty(0, dtype=torch.uint8) for i in range(3)})


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ops.Dropout(1.5), ValueError, "p must be"),
        (lambda: ops.Reshape((-1, -1)), ValueError, "one may be -1"),
        (lambda: ops.Reshape((2.0,)), ValueError, "must hold sizes"),
        (lambda: ops.ConstantScale(torch.ones(())), ValueError, "finite number"),
        (lambda: ops.L2Normalization(eps=-1), ValueError, "eps"),
        (lambda: ops.L2Normalization(seq_length=0), ValueError, "seq_length"),
        (lambda: ops.BasicLinear(4, 4, tensor_parallel_mode="row"), NotImplementedError, "tensor_parallel_mode"),
        (lambda: ops.BasicLinear(4, 4, bias=True), TypeError, "bias"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()
