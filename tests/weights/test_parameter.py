"""A weight that is stored in FP8, as a tensor and as a module's parameter."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import te_norms as te
from te_norms.quantization import reference, weight_ops
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, MX_BLOCK, ROW, TENSOR, Spec
from te_norms.quantization.weight import FP8Weight
from tests.support import relative_error
from tests.support.training import assert_same

E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16
SPECS = [Spec(E4M3), Spec(E4M3, ROW), Spec(E4M3, BLOCK_2D, "pow2"), Spec(E4M3, BLOCK_1D), Spec(E4M3, MX_BLOCK, "ceil")]
each_spec = pytest.mark.parametrize("spec", SPECS, ids=lambda spec: str(spec.block))


def rounded(values, spec):
    if values.dim() == 3:
        return torch.stack([rounded(matrix, spec) for matrix in values])
    return reference.dequantize(*reference.quantize(values, spec), spec.block)


def stored(build=te.Linear, *sizes, recipe="blockwise", **options):
    with te.quantized_model_init(recipe=recipe):
        module = build(*sizes or (160, 136), **{"device": "cpu"} | options)
    te.set_recipe(module, recipe)
    return module


def parts(weight):
    return weight.codes.view(torch.uint8).cpu().clone(), weight.scale_inv.cpu().clone()


@each_spec
@pytest.mark.parametrize("shape", [(136, 160), (2, 5, 130)], ids=str)
def test_it_stands_for_the_reference_cast(spec, shape, device):
    values = torch.randn(shape, device=device) * torch.logspace(-2, 1, shape[-2], device=device)[:, None]
    weight = FP8Weight.cast(values, spec)
    assert weight.codes.nbytes == values.numel() and (weight.shape, weight.dtype) == (values.shape, values.dtype)
    assert_same(weight.dequantize(), rounded(values, spec))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_ops_see_its_values_and_give_plain_tensors(mode):
    weight = FP8Weight.cast(torch.randn(6, 8, dtype=BF16), Spec(E4M3, ROW))
    values = weight.dequantize()
    uses = [
        *(lambda w: w.T @ w, lambda w: w[2:, ::2] + 1, lambda w: w.reshape(-1)[5:].sum(), lambda w: w.T.reshape(-1)),
        *(lambda w: w.detach().float(), lambda w: w.clone(), torch.zeros_like, lambda w: torch.cat(w.chunk(2), 1)),
        *(lambda w: w.view(torch.int16), lambda w: torch.empty(6, 8, dtype=BF16).copy_(w), lambda w: w.new_zeros(3)),
    ]
    with mode():
        for use in uses:
            assert type(use(weight)) is torch.Tensor
            assert_same(use(weight), use(values))
    assert weight.tolist() == values.tolist()


@each_spec
def test_writes_cast_and_reach_the_base_of_a_view(spec):
    weight, values = FP8Weight.cast(torch.zeros(136, 160, dtype=BF16), spec), torch.randn(136, 160)
    weight.copy_(values)  # not through bf16, which would round twice
    assert_same(weight.dequantize(torch.float32), rounded(values, spec))
    weight.data[3] = 0
    weight.T[5].fill_(0.5)
    assert weight[3, :5].eq(0).all() and relative_error(weight[:, 5], torch.full((136,), 0.5)) < 2**-4
    weight.data = values.bfloat16() * 2
    assert_same(weight.dequantize(torch.float32), rounded(values.bfloat16() * 2, spec))
    with pytest.raises(NotImplementedError, match="cannot change the layout"):
        weight.t_()


@pytest.mark.parametrize("block", [TENSOR, ROW, BLOCK_2D, BLOCK_1D])
def test_a_copy_from_coarser_scales_keeps_the_codes(block):
    source = FP8Weight.cast(torch.randn(136, 160), Spec(E4M3))
    target = FP8Weight.cast(torch.zeros(136, 160), Spec(E4M3, block, "pow2")).copy_(source)
    assert_same((target.dequantize(), parts(target)[0]), (source.dequantize(), parts(source)[0]))


@each_spec
def test_a_sum_keeps_a_change_far_below_a_step(spec):
    weight = FP8Weight.cast(torch.randn(256, 256), spec)
    delta = torch.randn(256, 256).sign() * 1e-3
    moved, nearest = weight.plus(delta) - weight, FP8Weight.cast(weight + delta, spec) - weight
    kept = [float((each * delta).sum() / delta.square().sum()) for each in (moved, nearest)]
    assert kept[0] == pytest.approx(1, abs=0.1) and kept[1] < 0.5
    assert_same(parts(weight.plus(delta)), parts(weight.plus(delta)))
    assert_same(parts(weight.plus(delta * 0))[0], parts(weight)[0])
    assert relative_error(weight.plus(weight * 9), weight * 10) < 0.06


def test_many_sums_do_not_drift():
    weight = FP8Weight.cast(torch.randn(64, 64), Spec(E4M3))
    exact = weight.clone()
    for delta in torch.randn(20, 64, 64) * 0.006:
        weight, exact = weight.plus(delta), exact + delta
    assert relative_error(weight, exact) < 0.13


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_its_own_values_leave_a_frozen_weight_as_it_is(dtype):
    """Its scale is not the one that its own amax gives."""
    weight = FP8Weight(torch.randn(8, 8).to(E4M3), torch.full((1, 1), 0.3), Spec(E4M3), BF16)
    before = parts(weight)
    weight.copy_(weight.dequantize(dtype))
    weight.data = weight.data.to(dtype).clone()
    assert weight.dtype == dtype
    assert_same(parts(weight), before)


def test_offloading_is_refused():
    accelerate = pytest.importorskip("accelerate")
    with pytest.raises(NotImplementedError, match="offloading"):
        accelerate.cpu_offload(stored(), execution_device=torch.device("cpu"))


def reloaded(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def through_safetensors(module, assign=False):
    twin = stored(device="meta" if assign else "cpu")
    twin.load_state_dict(load(save(module.state_dict())), assign=assign)
    return twin


ROUTES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "torch.save": lambda module: reloaded(module, weights_only=False),
    "dtypes": lambda module: copy.deepcopy(module).half().float().to("cpu", torch.float32),
    "safetensors": through_safetensors,
    "assign": lambda module: through_safetensors(module, assign=True),
}


@pytest.mark.parametrize("route", ROUTES)
def test_it_survives(route):
    module, x = stored(), torch.randn(3, 160)
    twin = ROUTES[route](module)
    assert isinstance(twin.weight, FP8Weight) and isinstance(twin.weight, nn.Parameter) and twin.weight.requires_grad
    assert_same((parts(twin.weight), twin(x)), (parts(module.weight), module(x)))
    with torch.no_grad():
        twin.weight.zero_()
    assert module.weight.any()


def test_it_moves_between_devices_with_its_attributes(default_device):
    module = stored()
    before, weight, module.weight.main_grad = parts(module.weight), module.weight, "kept"
    module.to(default_device, BF16)
    assert module.weight is weight and weight.main_grad == "kept"
    assert (weight.dtype, weight.device, weight.scale_inv.dtype) == (BF16, default_device, torch.float32)
    assert_same(parts(weight.cpu()), before)
    assert isinstance(module.to("meta").to_empty(device="cpu").weight, FP8Weight)
    assert type(module.double().weight) is nn.Parameter


def test_a_lone_weight_loads_with_weights_only():
    weight = stored().weight
    assert_same(parts(reloaded(weight, weights_only=True)), parts(weight))
    weight.scale_inv = weight.scale_inv[:1]
    with pytest.raises(ValueError, match="scales of 'a saved FP8 weight'"):
        reloaded(weight, weights_only=True)


def test_state_dicts_load_across_precisions():
    module, plain = stored(), te.Linear(160, 136, device="cpu")
    plain.load_state_dict(module.state_dict())
    assert_same(plain.weight.detach(), module.weight.dequantize())
    nn.init.normal_(plain.weight)
    module.load_state_dict(plain.state_dict())
    assert_same(module.weight.dequantize(), rounded(plain.weight.detach(), module.weight.spec))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("weight_scale_inv"), "'weight' is in FP8, and has no scales"),
        (lambda state: state.update(weight_scale_inv=torch.ones(3, 2)), r"scales of 'weight' .* shape \(3, 2\)"),
        (lambda state: state.update(weight_scale_inv=torch.ones(2, 2).long()), "scales of 'weight' must be"),
    ],
)
def test_bad_scales_change_nothing(change, message):
    module, state = stored(), stored().state_dict()
    before = parts(module.weight)
    change(state)
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(state, strict=False)
    assert_same(parts(module.weight), before)


@pytest.mark.parametrize(
    "build",
    [
        lambda: te.LayerNormMLP(16, 32, device="cpu"),
        lambda: te.LayerNormLinear(16, 32, parameters_split=("q", "k"), device="cpu"),
        lambda: te.TransformerLayer(16, 32, 2, device="cpu"),
        lambda: te.Experts(2, 16, 32, device="cpu"),
        lambda: te.GroupedLinear(2, 16, 32, device="cpu"),
        lambda: te.ops.Sequential(te.ops.Linear(16, 16, device="cpu"), te.ops.GroupedLinear(2, 16, 16, device="cpu")),
    ],
)
def test_model_init_casts_what_would_have_been_drawn(build):
    torch.manual_seed(0)
    plain = build()
    torch.manual_seed(0)
    with te.quantized_model_init(recipe="rowwise", preserve_high_precision_init_val=True):
        module, twin = build(), build()
    twin.load_state_dict(module.state_dict())
    for ours, loaded, theirs in zip(module.parameters(), twin.parameters(), plain.parameters(), strict=True):
        is_weight = theirs.dim() > 1
        assert isinstance(ours, FP8Weight) == is_weight == hasattr(ours, "get_high_precision_init_val")
        assert_same((ours.clone(), loaded.clone()), (rounded(theirs, Spec(E4M3, ROW)) if is_weight else theirs,) * 2)
        if is_weight:
            assert_same(ours.get_high_precision_init_val(), theirs.detach())
            ours.clear_high_precision_init_val()
            assert ours.get_high_precision_init_val() is None


def test_model_init_nests_and_defers():
    with te.fp8_model_init():
        with te.quantized_model_init(False):
            assert type(te.Linear(8, 8, device="cpu").weight) is nn.Parameter
        module = te.Linear(8, 8, device="meta", init_method=nn.init.trunc_normal_)
    module.reset_parameters()
    assert isinstance(module.weight, FP8Weight) and 0.5 < module.weight.std() < 1.5
    assert not hasattr(module.weight, "get_high_precision_init_val")


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_an_optimizer_that_steps_it_warns_once(options):
    module = stored()
    optimizer, before = torch.optim.AdamW(module.parameters(), 0.01, **options), module.weight.clone()
    weight_ops.warn_of_lost_updates.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            module(torch.ones(3, 160)).sum().backward()
            optimizer.step()
    assert ["small updates are lost" in str(each.message) for each in caught] == [True]
    assert type(optimizer.state[module.weight]["exp_avg"]) is type(module.weight.grad) is torch.Tensor
    assert float((module.weight - before).mean().detach()) == pytest.approx(-0.02, rel=0.1)


@pytest.mark.filterwarnings("error")
def test_master_weights_train_it_as_a_plain_weight_trains():
    with te.quantized_model_init(preserve_high_precision_init_val=True):
        module = te.Linear(16, 16, bias=False, device="cpu")
    plain, master = te.Linear(16, 16, bias=False, device="cpu"), module.weight.get_high_precision_init_val()
    plain.load_state_dict({"weight": master})
    for x in torch.randn(3, 8, 16):
        with te.autocast():
            ours, theirs = (torch.autograd.grad(each(x).square().sum(), each.weight)[0] for each in (module, plain))
        with torch.no_grad():
            module.weight.copy_(master.sub_(ours, alpha=1e-4))
            plain.weight.sub_(theirs, alpha=1e-4)
    assert_same(master, plain.weight.detach())


def test_a_write_between_forward_and_backward_is_refused():
    module = stored()
    y = module(torch.randn(3, 160, requires_grad=True))
    with torch.no_grad():
        module.weight.copy_(torch.randn(136, 160))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
