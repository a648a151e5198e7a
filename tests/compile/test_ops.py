"""The functional ops, quantizers and QuantizedTensors under `torch.compile`, and `opcheck` of the registered ops."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import te_norms as te
from tests.support.training import WIDTH, Block, assert_same, batch, compiled, linear, no_recompile, snapshot, twins

E4M3, CPU = te.DType.kFloat8E4M3, torch.device("cpu")
QUANTIZERS = {
    "delayed": lambda x: te.Float8Quantizer(x.new_full((1,), 32.0), x.new_zeros(1), E4M3),
    "current": lambda x: te.Float8CurrentScalingQuantizer(E4M3, x.device, amax_epsilon=0.125),
    "rowwise": lambda x: te.Float8RowwiseQuantizer(torch.float8_e5m2),
    "blockwise": lambda x: te.Float8BlockQuantizer(E4M3, block_scaling_dim=1),
    "mxfp8": lambda x: te.MXFP8Quantizer(E4M3),
}


def random(device, *shape):
    return torch.randn(shape, device=device, requires_grad=True)


def parts(q):
    return [part.view(torch.uint8) for part in (q.data, q.data_t)] + [q.scale_inv.float(), q.scale_inv_t.float()]


def every_op(quantizer, x, weight):
    y, h = te.rms_norm(x, weight, 1e-3, residual=x, quantizer=quantizer)
    return y, te.layer_norm(h, weight, weight, quantizer=quantizer), te.activation(h, "swiglu", quantizer=quantizer)


def with_gradients(results, *inputs):
    values = [q.dequantize() for q in results]
    return [parts(q) for q in results], values, torch.autograd.grad(values, inputs, [v.detach() for v in values])


@pytest.mark.parametrize("make", QUANTIZERS.values(), ids=QUANTIZERS)
def test_quantizers_go_in_and_quantized_tensors_come_out(default_device, make):
    weight = random(default_device, WIDTH)
    ours, theirs = make(weight), make(weight)
    call = compiled(every_op, default_device, make in (QUANTIZERS["delayed"], QUANTIZERS["mxfp8"]), dynamic=True)

    def check(tokens):
        x = random(default_device, tokens, WIDTH)
        actual, expected = (with_gradients(f(q, x, weight), x, weight) for f, q in ((call, ours), (every_op, theirs)))
        assert_same(actual[:2], expected[:2])
        torch.testing.assert_close(actual[2], expected[2])  # the compiler may add three gradients in another order
        assert_same(getattr(ours, "amax", None), getattr(theirs, "amax", None))

    check(160)
    with no_recompile():
        check(200)


@pytest.mark.parametrize("make", QUANTIZERS.values(), ids=QUANTIZERS)
def test_quantizers_constructed_in_compiled_code(make):
    def product(x, weight):
        quantizer = make(x)
        return te.scaled_matmul(quantizer(x), quantizer(weight))

    x, weight = torch.randn(48, WIDTH), torch.randn(32, WIDTH)
    assert_same(compiled(product, CPU, dynamic=True)(x, weight), product(x, weight))


@pytest.mark.parametrize("recipe", [None, "delayed", "rowwise"])
def test_quantized_tensors_go_in_and_out_of_a_module(recipe):
    model, twin = twins(linear(CPU), recipe)

    def run(model, call):
        x, dy = batch(0, model)
        y = call(te.Float8RowwiseQuantizer(E4M3)(x), fp8_output=True)
        y = y if recipe is None else y.dequantize()
        y.backward(dy)
        return snapshot(model, y, x.grad)

    assert_same(run(model, compiled(model, CPU)), run(twin, twin))


@pytest.mark.parametrize("norm", [te.LayerNorm, te.RMSNorm, lambda *args, **kw: te.LayerNormLinear(WIDTH, *args, **kw)])
def test_eps_is_a_constant_of_a_dynamic_graph(norm):
    call = compiled(lambda module, x: module(x), CPU, dynamic=True)
    for eps, tokens in ((1e-5, 32), (0.5, 48), (2.0, 80)):
        module, x = norm(WIDTH, eps, device=CPU), random(CPU, tokens, WIDTH)
        assert_same(call(module, x), module(x))


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "te_norms":
            self.seen.setdefault(op, tree_map_only(torch.Tensor, torch.Tensor.detach, args))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("recipe", ["delayed", "blockwise", "mxfp8"])
def test_opcheck(default_device, recipe):
    model = Block(default_device)
    te.set_recipe(model, recipe)
    x, dy = batch(0, model)
    with Calls() as calls:
        model(x).backward(dy)
        QUANTIZERS[recipe](x)(x).dequantize()
    names = {"cast", "recast", "fp8_matmul", "norm_forward", "norm_replay", "norm_backward"}
    assert {op._opname for op in calls.seen} >= names | {"activation_forward", "activation_backward"}
    for op, args in calls.seen.items():
        checks = ["test_faketensor", "test_aot_dispatch_dynamic"]
        # The schema check compares inputs with `allclose`, which torch lacks for FP8.
        takes_fp8 = any(isinstance(t, torch.Tensor) and "float8" in str(t.dtype) for t in tree_leaves(args))
        torch.library.opcheck(op, args, test_utils=checks if takes_fp8 else [*checks, "test_schema"])
