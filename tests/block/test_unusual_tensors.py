"""Tensors whose values are not at their address, tensors under transforms, and parameters that change in mid-step."""

import copy

import pytest
import torch
from torch.autograd import forward_ad

import te_norms as te
from tests.support.training import assert_same

WIDTH = 32
FP8 = te.Float8RowwiseQuantizer(torch.float8_e4m3fn)


class Function(torch.nn.Module):
    def __init__(self, function, device):
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(torch.randn(WIDTH, device=device))

    def forward(self, x):
        return self.function(x, self.weight)


def bound(module):
    te.set_recipe(module, "current")
    return module


MODULES = {
    "RMSNorm": lambda device: te.RMSNorm(WIDTH, device=device),
    "LayerNorm": lambda device: te.LayerNorm(WIDTH, device=device),
    "PolyNorm": lambda device: te.PolyNorm(device=device),
    "Linear": lambda device: bound(te.Linear(WIDTH, WIDTH, device=device)),
    "LayerNormMLP": lambda device: bound(te.LayerNormMLP(WIDTH, WIDTH, device=device, checkpoint=True)),
    "high precision": lambda device: te.LayerNormLinear(WIDTH, WIDTH, device=device),
    "residual": lambda device: Function(lambda x, w: torch.cat(te.rms_norm(x, w, residual=x)), device),
    "activation": lambda device: Function(lambda x, w: te.activation(x, "swiglu", bias=w), device),
    "quantizer": lambda device: Function(lambda x, w: FP8(x).dequantize() * w, device),
}


def negated_view(tensor):
    return torch._neg_view(-tensor.detach())


def results(module, x, gradient_for):
    y = module(x.requires_grad_())
    return [y, *torch.autograd.grad(y, (x, *module.parameters()), gradient_for(y))]


@pytest.mark.parametrize("name", MODULES)
def test_negated_views_and_zero_tensors_are_read_by_value(device, name):
    module, x = MODULES[name](device), torch.randn(5, WIDTH, device=device)
    expected = results(module, x, torch.cos)
    twin = copy.deepcopy(module)
    for key, parameter in module.named_parameters():
        setattr(twin, key, torch.nn.Parameter(negated_view(parameter)))
    assert_same(results(twin, negated_view(x), lambda y: negated_view(y.cos())), expected)

    module(x).sgn().sum().backward()
    assert not any(tensor.grad.any() for tensor in (x, *module.parameters()))


def test_a_negated_view_is_overwritten_by_value(device):
    x, residual, weight = torch.randn(5, WIDTH, device=device), torch.randn(5, WIDTH, device=device), None
    views = negated_view(x), negated_view(residual)
    te.fused_add_rms_norm_(*views, weight), te.fused_add_rms_norm_(x, residual, weight)
    assert_same([view.resolve_neg() for view in views], [x, residual])


def test_a_freed_weight_is_refused(kernel_device):
    module, x = te.RMSNorm(WIDTH, device=kernel_device), torch.randn(5, WIDTH, device=kernel_device)
    module(x)
    module.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has no memory"):
        module(x)


@pytest.mark.parametrize("name", ["RMSNorm", "PolyNorm", "LayerNormMLP", "high precision", "activation"])
@pytest.mark.parametrize("change", [pytest.param("moved from", marks=pytest.mark.gpu), "changed its shape"])
def test_a_parameter_that_changes_before_backward_is_refused(kernel_device, name, change):
    module, x = MODULES[name](kernel_device), torch.randn(5, WIDTH, device=kernel_device, requires_grad=True)
    module(x).sum().backward()
    y = module(x)
    for parameter in module.parameters():
        parameter.data = parameter.data.cpu() if change == "moved from" else parameter.data.flatten()[:1]
    with pytest.raises(ValueError, match=f"{change}.*between the forward and its backward"):
        y.sum().backward()


def with_tangent(module, x):
    with torch.no_grad(), forward_ad.dual_level():
        module(x)  # without a tangent, nothing stands in the way
        return module(forward_ad.make_dual(x, x))


def with_weight_tangent(module, x):
    with torch.no_grad(), forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(p.detach(), p.detach()) for name, p in module.named_parameters()}
        return torch.func.functional_call(module, duals, (x,))


TRANSFORMS = {
    "forward-mode": with_tangent,
    "forward-mode differentiation": with_weight_tangent,
    "grad": lambda module, x: torch.func.grad(lambda x: module(x).sum())(x),
    "vmap": lambda module, x: torch.vmap(module)(x),
    "jvp": lambda module, x: torch.func.jvp(module, (x,), (x,)),
    "torch.jit.trace": lambda module, x: torch.jit.trace(module, x),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_are_refused_by_name(default_device, transform):
    x = torch.randn(5, WIDTH, device=default_device)
    for name, build in MODULES.items():
        if (name, transform) != ("quantizer", "forward-mode differentiation"):  # its weight meets only torch
            with pytest.raises(NotImplementedError, match=f"cannot run under .*{transform}"):
                TRANSFORMS[transform](build(default_device), x)


@pytest.mark.parametrize("name", [name for name in MODULES if name != "quantizer"])
def test_batched_gradients_are_refused(name):
    x = torch.randn(5, WIDTH, requires_grad=True)
    y = MODULES[name]("cpu")(x)
    with pytest.raises(NotImplementedError, match="cannot be batched"):
        torch.autograd.grad(y, x, torch.ones(2, *y.shape), is_grads_batched=True)


def test_a_tangent_is_refused_by_the_ops_without_a_gradient():
    x = torch.randn(16, WIDTH)
    with torch.no_grad(), forward_ad.dual_level():
        dual, q = forward_ad.make_dual(x.clone(), x), FP8(x)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            te.fused_add_rms_norm_(dual, x, None)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            te.scaled_matmul(q, q, bias=dual[:, 0])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("name", MODULES)
def test_nested_inputs_are_refused(name):
    module, rows = MODULES[name]("cpu"), [torch.randn(2, WIDTH), torch.randn(3, WIDTH)]
    for layout in (torch.jagged, torch.strided):
        with pytest.raises(TypeError, match="is a nested tensor"):
            module(torch.nested.nested_tensor(rows, layout=layout))
