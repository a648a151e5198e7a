import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import te_norms as te
from te_norms import ops
from te_norms.modules.fusible.basic import dense
from tests.support.ops import assert_near, launches, leaf

BF16, ROWS, WIDTH = torch.bfloat16, 48, 128
RECIPES = ["delayed", "current", "rowwise", "blockwise", "mxfp8"]
# Each pattern's kernels under rowwise scaling, forward and then backward. A Linear casts its weight and its
# output's gradient, each in two passes; one `sum_partials` finishes a block's bias and norm gradients.
WEIGHT = GRADIENT = ["cast"] * 2
NORM_BACKWARD = ["norm_backward", "sum_partials"]
PATTERNS = {
    "MakeExtraOutput RMSNorm": (["norm_forward"], NORM_BACKWARD),
    "MakeExtraOutput LayerNorm": (["norm_forward"], NORM_BACKWARD),
    "AddExtraInput LayerNorm": (["norm_forward"], NORM_BACKWARD),
    "AddExtraInput MakeExtraOutput RMSNorm Quantize": (["norm_forward", *["norm_rebuild"] * 2], NORM_BACKWARD),
    "AddExtraInput MakeExtraOutput RMSNorm Linear": (
        ["norm_forward", *WEIGHT],
        [*GRADIENT, "norm_backward", *["norm_rebuild"] * 2, "sum_partials"],
    ),
    "Bias GELU Quantize": (["activation"] * 2, ["activation_backward", "sum_partials"]),
    "Bias GELU Quantize Linear": (
        [*["activation"] * 2, *WEIGHT],
        [*GRADIENT, "sum_partials", "activation_backward", "sum_partials"],
    ),
}


def build(names, device, dtype=BF16):
    def make(name):
        sizes = {"RMSNorm": (WIDTH,), "LayerNorm": (WIDTH,), "Bias": (WIDTH,), "Linear": (WIDTH, WIDTH)}.get(name)
        return getattr(ops, name)(*sizes, device=device, dtype=dtype) if sizes else getattr(ops, name)()

    model = ops.Sequential(*map(make, names.split()))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5 if parameter.dim() == 1 else 0.1)
    return model


def inputs_of(model, device, dtype=BF16):
    count = 1 + sum(isinstance(op, ops.AddExtraInput) for op in model)
    return [leaf(ROWS, WIDTH, device=device, dtype=dtype) for _ in range(count)]


def listed(result):
    return list(result) if isinstance(result, tuple) else [result]


def step(run, inputs, parameters):
    outputs = [dense(y) for y in listed(run(*inputs))]
    torch.manual_seed(1)
    return *outputs, *torch.autograd.grad(outputs, (*inputs, *parameters), [torch.randn_like(y) for y in outputs])


def unfused(model):
    model = copy.deepcopy(model)
    for op in model:
        op.register_forward_hook(lambda *_: None)
    assert "fused" not in repr(model)
    return model


@pytest.mark.parametrize("recipe", [None, "rowwise"])
@pytest.mark.parametrize("names", PATTERNS)
def test_fusing_changes_no_result(default_device, names, recipe):
    model = build(names, default_device)
    assert "fused: " + " + ".join(f"{name}[{i}]" for i, name in enumerate(names.split())) + "\n" in repr(model)
    inputs = inputs_of(model, default_device)
    with te.autocast(enabled=recipe is not None, recipe=recipe):
        runs = [step(m, inputs, m.parameters()) for m in (model, unfused(model))]
    # A fused add skips one bf16 rounding; in front of a cast, that moves some FP8 codes by a step.
    tolerance = 0.03 if recipe and "Bias" in names else 2**-7
    for ours, theirs in zip(*runs, strict=True):
        assert_near(ours, theirs, tolerance)


@pytest.mark.parametrize(
    ("shape", "options"),
    [(8, {"elementwise_affine": False}), (8, {"zero_centered_gamma": True, "eps": 0.5}), ((3, 8), {"bias": False})],
)
def test_a_fused_norm_keeps_its_options(shape, options):
    norm, linear = ops.LayerNorm(shape, **options, device="cpu"), ops.Linear(8, 4, bias=False, device="cpu")
    model, inputs = ops.Sequential(ops.MakeExtraOutput(), norm, linear), [leaf(5, 3, 8, device="cpu")]
    for ours, theirs in zip(*(step(m, inputs, m.parameters()) for m in (model, unfused(model))), strict=True):
        assert_near(ours, theirs, 1e-6)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        self.names.add(operator.name().removeprefix("aten::").split(".")[0])
        return operator(*args, **(kwargs or {}))


def pattern_step(names, device):
    """A function that runs the pattern forward, and returns one that runs it backward."""
    model = build(names, device)
    inputs = inputs_of(model, device)
    dys = [torch.randn_like(inputs[0]) for _ in range(1 + names.count("MakeExtraOutput"))]

    def forward():
        with te.autocast(recipe="rowwise"):
            outputs = [getattr(y, "_anchor", y) for y in listed(model(*inputs))]
        return lambda: torch.autograd.grad(outputs, (*inputs, *model.parameters()), dys)

    return forward


@pytest.mark.parametrize("names", PATTERNS)
def test_no_separate_add_or_cast_is_launched(kernel_device, names):
    forward = pattern_step(names, kernel_device)
    with launches() as forward_kernels:
        backward = forward()
    with launches() as backward_kernels:
        backward()
    assert (forward_kernels, backward_kernels) == PATTERNS[names]
    with Operators() as operators:
        forward()()
    assert not operators.names & {"add", "add_", "_to_copy", "copy_", "clone", "sum"}


@pytest.mark.gpu
@pytest.mark.parametrize("names", PATTERNS)
def test_profile_has_no_separate_add_or_cast(kernel_device, names):
    forward = pattern_step(names, kernel_device)
    forward()()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        forward()()
        torch.cuda.synchronize()
    kernels = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    expected = [name + "_kernel" for direction in PATTERNS[names] for name in direction]
    assert sorted(name for name in kernels if name in {*expected, "cast_kernel"}) == sorted(expected)
    from_torch = [name for name in kernels if "elementwise_kernel" in name or "reduce_kernel" in name]
    assert all("FillFunctor" in name for name in from_torch)


def mlp_and_twin(device):
    """The same MLP as ops and as a module, with sizes that need padding."""
    where = {"device": device, "dtype": BF16}
    norm, first, second = ops.RMSNorm(72, **where), ops.Linear(72, 80, **where), ops.Linear(40, 72, **where)
    twin = te.LayerNormMLP(72, 40, normalization="RMSNorm", activation="swiglu", device=device, params_dtype=BF16)
    model = ops.Sequential(norm, first, ops.SwiGLU(), second)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        ours.data.copy_(theirs)
    return model, twin


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_mlp_of_ops_trains_as_layer_norm_mlp_does(default_device, recipe):
    device = default_device if recipe in ("delayed", "blockwise") else "cpu"  # each recipe compiles many kernels
    model, twin = mlp_and_twin(device)
    x = leaf(3, 7, 72, device=device, dtype=BF16)
    for module in (model, twin):
        te.set_recipe(module, recipe)
    for gain in (1.0, 0.5, 2.0):
        model[0].weight.data.fill_(gain), twin.layer_norm_weight.data.fill_(gain)
        ours, theirs = (step(module, [x], module.parameters()) for module in (model, twin))
        assert torch.equal(ours[0], theirs[0])
        for a, b in zip(ours, theirs, strict=True):
            assert_near(a, b, 1e-3)
    if recipe == "delayed":
        histories = torch.cat((model[1]._scaling.history[:2], model[3]._scaling.history[:2]))
        assert torch.equal(histories, twin._scaling.history[:4]) and histories[:, -2:].all()


def test_the_activation_records_its_amax_only_when_training_or_calibrating(default_device):
    model = build("GELU Linear", default_device)
    (x,) = inputs_of(model, default_device)
    for calibrating in (False, True):
        with torch.no_grad(), te.autocast(recipe="delayed", calibrating=calibrating):
            model(x)
        assert model[1]._scaling.forward_amax.bool().tolist() == [calibrating] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_finds_the_recipe(default_device, reentrant):
    runs = []
    for run in (lambda m, x: m(x), lambda m, x: checkpoint(m, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        model, x = mlp_and_twin(default_device)[0], leaf(3, 7, 72, device=default_device, dtype=BF16)
        for _ in range(2):
            with te.autocast(recipe="delayed"):
                y = run(model, x)
            y.square().sum().backward()
        runs.append([x.grad, *(parameter.grad for parameter in model.parameters())])
    assert all(map(torch.equal, *runs))


def test_state_dict_has_transformer_engines_keys():
    model = build("MakeExtraOutput RMSNorm Linear Bias GELU Quantize", "cpu")
    keys = ["1.weight", "2.basic_ops.0.weight", "2.basic_ops.1.bias", "3.bias"]
    assert list(model.state_dict()) == [name for name, _ in model.named_parameters()] == keys
    owners = ["0", "1", "2.basic_ops.0", "2.basic_ops.1", "3", "4", "5"]
    saved = {key: torch.randn_like(value) for key, value in model.state_dict().items()}
    model.load_state_dict(saved | {f"{owner}._extra_state": torch.empty(0, dtype=torch.uint8) for owner in owners})
    assert all(torch.equal(value, saved[key]) for key, value in model.state_dict().items())
    stock = nn.Linear(WIDTH, WIDTH, dtype=BF16)
    model[2].load_state_dict(stock.state_dict())
    assert torch.equal(model[2].weight, stock.weight) and torch.equal(model[2].bias, stock.bias)
    model[2].weight = stock.weight
    assert model[2].weight is stock.weight


def test_delayed_scales_resume():
    model, resumed = (build("RMSNorm Linear GELU Linear Quantize", "cpu") for _ in range(2))
    (x,) = inputs_of(model, "cpu")
    for module in (model, resumed):
        te.set_recipe(module, "delayed")
    step(model, [x * 8], model.parameters())
    assert "3.basic_ops.0._extra_state" in model.state_dict()
    resumed.load_state_dict(model.state_dict())
    assert all(map(torch.equal, *(step(module, [x], module.parameters()) for module in (model, resumed))))


def test_quantize_follows_the_recipe(default_device):
    x, dy = leaf(ROWS, WIDTH, device=default_device, dtype=BF16), torch.randn(ROWS, WIDTH).to(default_device, BF16)
    model = ops.Sequential(ops.Quantize(backward=True), nn.Identity())
    assert model(x) is x
    te.set_recipe(model, "current")
    y = model(x)
    assert torch.equal(y, te.Float8CurrentScalingQuantizer(torch.float8_e4m3fn)(x).dequantize())
    rounded = te.Float8CurrentScalingQuantizer(torch.float8_e5m2)(dy).dequantize()
    assert torch.equal(torch.autograd.grad(y, x, dy)[0], rounded)


def test_extras_keep_their_order_around_other_modules():
    model = ops.Sequential(
        ops.MakeExtraOutput(), ops.AddExtraInput(), nn.Tanh(), ops.AddExtraInput(in_place=True), ops.MakeExtraOutput()
    )
    x, a, b = (leaf(4, 8, device="cpu") for _ in range(3))
    expected = torch.tanh(x + a) + b
    y, first, second = model(x, a, b)
    assert first is x and all(torch.equal(value, expected) for value in (y, second, b))
    assert all(map(torch.equal, *(torch.autograd.grad(out.sum(), (x, a, b)) for out in (y, expected))))


def test_it_is_a_list_whose_fusions_follow_its_edits():
    model = ops.Sequential({"norm": ops.RMSNorm(8), "act": ops.ReLU()})
    assert "fused" not in repr(model)
    longer = model + ops.Sequential(ops.Linear(8, 8))
    assert "fused: ReLU[1] + Linear[2]" in repr(longer) and isinstance(longer[1:], ops.Sequential)
    assert "fused: ReLU[4] + Linear[5]" in repr(2 * longer)
    del longer[1]
    assert "fused: RMSNorm[0] + Linear[1]" in repr(longer)


@pytest.mark.parametrize(
    ("op", "name"),
    [(op, op.__name__.lower().replace("clamped", "clamped_")) for op in ops.GELU.__base__.__subclasses__()],
)
def test_each_activation_op_is_its_function(op, name):
    x = torch.randn(4, 8) * 5
    assert getattr(ops, op.__name__) is op and torch.equal(op()(x), te.activation(x, name))


def test_bad_arguments_are_named_and_change_no_state():
    model = build("AddExtraInput GELU Linear", "cpu")
    te.set_recipe(model, "delayed")
    x = torch.ones(4, 8)
    for message, call in {
        "expected 1 extra inputs": lambda: model(x),
        "extra input has shape": lambda: model(x, x[:2]),
        "extra input must be a tensor": lambda: model(x, None),
        "cannot feed a weight": lambda: model(x, x),
        "op_kwargs": lambda: model(x, x, op_kwargs={0: {}}),
        "the norm is over": lambda: build("RMSNorm Linear", "cpu")(x),
        "glu_interleave_size": lambda: ops.SwiGLU(glu_interleave_size=32),
        "tensor_parallel_mode": lambda: ops.Linear(8, 8, tensor_parallel_mode="row"),
    }.items():
        with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
            call()
    assert not model[2]._scaling.pending().any()


def test_a_global_hook_sees_every_op():
    model, seen = build("RMSNorm Linear GELU Linear", torch.device("cpu")), []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)), te.autocast():
        model(torch.randn(4, WIDTH, dtype=BF16))
    assert seen == [*model, model]
