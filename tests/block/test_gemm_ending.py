"""Under delayed and blockwise scaling, the Hopper GEMM may do an activation's backward. That must change no bit."""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import te_norms as te
from te_norms.activations.dispatch import activation_backward
from te_norms.activations.types import ACTIVATIONS, NO_REBUILD
from te_norms.gemm import direct, through_activation
from te_norms.gemm import hopper as host
from te_norms.gemm.matmul import fp8_matmul
from te_norms.gemm.problem import Problem
from te_norms.gemm.routes import Product
from te_norms.gemm.through_activation import Chain, gradient_through_activation
from te_norms.modules.block import layer
from te_norms.quantization.cast import cast
from te_norms.quantization.formats import E4M3, E5M2
from te_norms.quantization.outputs import Matrix, Request
from te_norms.quantization.slots import Slot
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, Spec
from te_norms.runtime import building
from te_norms.runtime.device import target_capabilities
from te_norms.runtime.layouts import leaves
from te_norms.runtime.replay import forget_recordings, without_replays
from te_norms.runtime.steps import launched_together
from te_norms.testing.memory import GuardedMemory
from tests.support import relative_error

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def chain_for(name, dtype=BF16, sums=None, rowwise=True, columnwise=True, rebuilds=True, fast=False, **formats):
    """With a `rule`, under 1x128 scales."""
    gradient, rule = formats.get("gradient", E5M2), formats.get("rule")
    if rule is None:
        a, b, y, route, pad = Spec(gradient), Spec(E4M3), Spec(E4M3), "tensor", 16
    else:
        a, b, y = Spec(gradient, BLOCK_1D, rule), Spec(E4M3, BLOCK_2D, rule), Spec(E4M3, BLOCK_1D, rule)
        route, pad = "block", 128
    request = Request(dtype, False, a, rowwise, columnwise, pad, sums, ends_step=True)
    rebuild = Request(dtype if rule else FP32, False, y, False, True, pad) if rebuilds else NO_REBUILD
    return Chain(Product(a, b, route, dtype, fast), ACTIVATIONS[name], request, rebuild)


def drawn(chain, rows, width, depth, device):
    """The GEMM's operands, and the activation's input. Its columns differ in size, so that a misplaced scale shows."""
    requests = [Request(FP32, spec=spec, rowwise=True, pad=chain.request.pad) for spec in chain.product[:2]]
    values = torch.randn(rows, depth, device=device), torch.randn(width, depth, device=device) / depth**0.5
    a, b = (Matrix(*cast(request, each, None, None)[1:3]) for request, each in zip(requests, values, strict=True))
    x = torch.randn(rows, width * (1 + chain.act.gated), device=device)
    return a, b, (x * 4 ** torch.randn_like(x[0]).clamp(-2, 2)).to(chain.product.out_dtype)


def launches_of(function):
    """Its result, and how many GEMMs with an ending it launched."""
    with mock.patch.object(through_activation, "_in_one_launch", wraps=through_activation._in_one_launch) as spy:
        with without_replays():
            return function(), spy.call_count


def check_chain(chain, a, b, x, scale=20.0, amax=0.0):
    """The simulated GEMM evaluates the activation in torch, which can move a code."""
    state, expected_state = (torch.tensor([9.0, scale, 3.0, amax], device=x.device).split(1) for _ in range(2))
    if chain.product.route == "block":
        state = expected_state = (None,) * 4
    with GuardedMemory():
        ours, count = launches_of(lambda: gradient_through_activation(chain, a, b, x, state[2], Slot(*state[1::2])))
    dy = fp8_matmul(chain.product, *a, *b, None, len(x), len(b.data))
    expected = activation_backward(*chain[1:], dy, x, None, None, state[2], *expected_state[1::2])
    assert count == 1
    for actual, wanted in zip(leaves((ours, state)), leaves((expected, expected_state)), strict=True):
        if wanted is None:
            assert actual is None
        elif x.is_cuda:
            torch.testing.assert_close(actual.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)
        else:
            assert relative_error(actual.float(), wanted.float()) < 0.01


@pytest.mark.parametrize(("name", "options"), [("gelu", {"sums": FP32}), ("swiglu", {"rule": "pow2"})], ids=str)
def test_an_ending_gives_what_the_two_ops_give(hopper, name, options):
    chain = chain_for(name, **options)
    a, b, x = drawn(chain, 37, 128, 40, hopper)
    check_chain(chain, a, b, x)
    check_chain(chain, a, b, x.T.contiguous().T)  # as a saved-tensor hook may return it


def test_an_input_that_a_hook_has_widened_is_read_as_it_is(hopper):
    chain = chain_for("swiglu", rule="pow2")
    a, b, x = drawn(chain, 5, 128, 40, hopper)
    wide, narrow = (gradient_through_activation(chain, a, b, each, None, Slot()).input for each in (x.float(), x))
    assert relative_error(wide.data.float(), narrow.data.float()) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {"sums": FP32}) for name in ACTIVATIONS],
        ("swiglu", {"dtype": FP16, "fast": True}),
        ("swiglu", {"gradient": E4M3}),
        ("gelu", {"columnwise": False, "rebuilds": False, "sums": FP32}),
        ("swiglu", {"rowwise": False, "sums": FP32}),
        ("swiglu", {"rule": "pow2", "gradient": E4M3}),
        ("gelu", {"rule": "exact", "dtype": FP16}),
        ("clamped_swiglu", {"rule": "pow2", "columnwise": False, "rebuilds": False}),
        ("reglu", {"rule": "pow2", "rowwise": False, "dtype": FP16}),
    ],
    ids=str,
)
def test_an_ending_changes_no_bit_whatever_the_values(hopper, name, options):
    chain = chain_for(name, **options)
    for sizes in ((1, 128, 1), (333, 384, 656), (9001, 1152, 128), (16400, 4096, 1040)):
        check_chain(chain, *drawn(chain, *sizes, hopper))
    a, b, x = drawn(chain, 333, 384, 656, hopper)
    for scale, amax in ((1e6, 1e9), (0.0, 0.0), (-4.0, 0.0)):
        check_chain(chain, a, b, x, scale, amax)
    for spread in (0.0, 1e-38, 1e19):
        check_chain(chain, a, b, x * spread)
        check_chain(chain, a._replace(scale_inv=a.scale_inv * spread), b, x)
    for value in (torch.nan, torch.inf, -torch.inf):
        x[-1, -1] = x[0, 0] = value
        check_chain(chain, a, b, x)


@pytest.mark.gpu
def test_an_ending_reaches_rows_past_32_bits(hopper):
    chain, rows = chain_for("swiglu"), 2**18 + 40
    a, b, last = drawn(chain, 40, 4096, 16, hopper)
    scale, x = torch.ones(1, device=hopper), last.new_zeros(rows, last.shape[1])
    many = a._replace(
        data=torch.cat((a.data.view(torch.uint8).new_zeros(2**18, 16), a.data.view(torch.uint8))).view(E5M2)
    )
    x[-40:] = last
    ours, expected = (
        gradient_through_activation(chain, each, b, source, scale, Slot(scale, torch.zeros_like(scale)))
        for each, source in ((many, x), (a, last))
    )
    pairs = [(ours.input.data[-48:], expected.input.data)]
    pairs += [(own.data_t[:, -48:], other.data_t) for own, other in zip(ours, expected, strict=True)]
    assert all(torch.equal(actual.float(), wanted.float()) for actual, wanted in pairs)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"sums": FP32}, {"rule": "pow2"}], ids=str)
def test_the_check_for_untested_releases_tells_a_wrong_ending_from_a_right_one(hopper, options):
    chain = chain_for("swiglu", **options)
    with mock.patch.object(host, "kernel_for", wraps=host.kernel_for) as asked:
        check_chain(chain, *drawn(chain, 37, 128, 40, hopper))
    variant, device, _ = asked.call_args_list[0].args
    kernel = host.kernel_for(variant, device)
    with launched_together("sums"):  # as in a backward pass
        assert through_activation.disagreement(chain, variant, kernel, device) is None
    assert "differs" in through_activation.disagreement(chain_for("geglu", **options), variant, kernel, device)


def mlp(recipe, *sizes, **options):
    module = te.LayerNormMLP(*sizes, **{"params_dtype": BF16} | options)
    te.set_recipe(module, recipe)
    return module


def trained(module, x, steps=4):
    """The last step's gradients, and the state. Delayed scales are known to be set by then."""
    for _ in range(steps):
        module.zero_grad()
        y = module(leaf := x.detach().requires_grad_())
        y.backward(x)
        y.sum().item()
    gradients = [each.grad for each in (leaf, *module.parameters()) if each.requires_grad]
    return *gradients, *module.state_dict().values()


def in_two_steps(function):
    def separately(chain, *tensors):
        return through_activation._in_two_steps(chain, through_activation._Tensors(*tensors))

    forget_recordings()
    with mock.patch.object(layer, "gradient_through_activation", separately):
        results = function()
    forget_recordings()
    return results


def test_a_block_with_an_ending_trains_as_one_without(hopper):
    module, x = mlp("delayed", 16, 128, device=hopper), torch.randn(5, 16).to(hopper, BF16)
    expected, ours = in_two_steps(lambda: trained(copy.deepcopy(module), x)), trained(module, x)
    assert max(map(relative_error, ours[:7], expected)) < 0.01
    assert launches_of(lambda: trained(module, x, steps=1))[1] == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("recipe", "width", "options", "frozen", "endings"),
    [
        ("delayed", 4096, {"params_dtype": FP32}, (), 1),
        ("delayed", 4096, {"activation": "swiglu", "bias": False}, (), 1),
        ("delayed", 4096, {"save_fc1_output_in_fp8": True}, (), 1),
        ("delayed", 4096, {"checkpoint": True}, (), 1),
        ("delayed", 4096, {}, ("fc1_weight", "fc2_weight"), 1),
        ("delayed", 1040, {}, (), 0),
        ("blockwise", 4096, {"activation": "swiglu", "bias": False}, (), 1),
        ("blockwise", 4096, {}, (), 0),
    ],
    ids=str,
)
def test_large_blocks_with_an_ending_change_no_bit(hopper, recipe, width, options, frozen, endings):
    module, binaries = mlp(recipe, 1024, width, **options), None
    for name in frozen:
        getattr(module, name).requires_grad_(False)
    for tokens in (300, 1, 8195, 16400):
        x, twin = torch.randn(tokens, 1024, device=hopper, dtype=BF16), copy.deepcopy(module)
        with torch.autocast("cuda", BF16):
            expected = in_two_steps(lambda twin=twin, x=x: trained(twin, x))
            assert all(map(torch.equal, trained(module, x), expected))
            assert launches_of(lambda x=x: trained(module, x, steps=1))[1] == endings
        binaries = binaries or len(building._functions)
        assert len(building._functions) == binaries


@pytest.mark.parametrize(("tokens", "endings"), [(256, 0), (512, 0), (1024, 1), (8192, 1)])
@pytest.mark.parametrize("fast", [False, True])
def test_a_deep_product_has_an_ending_only_if_its_tiles_fill_the_gpu(tokens, endings, fast):
    variant = through_activation._variant(chain_for("swiglu", fast=fast), True, target_capabilities("sm_90"))
    assert direct.suits_own_kernel(Problem(tokens, 3840, 8192, variant), 132) == endings


@pytest.mark.parametrize("recipe", ["delayed", pytest.param("blockwise", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("counts", [(5, 40), (40, 5)], ids=str)
def test_a_token_count_that_gains_or_loses_the_ending_compiles_nothing(hopper, recipe, counts):
    module, binaries = mlp(recipe, 16, 128, bias=False, device=hopper), []
    forget_recordings()
    with (
        mock.patch.dict(building._functions, clear=True),
        mock.patch.object(direct, "suits_own_kernel", lambda problem, _: problem.tokens > 16),
    ):
        for tokens in counts:
            x = torch.randn(tokens, 16).to(hopper, BF16)
            trained(module, x)
            assert launches_of(lambda x=x: trained(module, x, steps=1))[1] == (tokens > 16)
            binaries.append(len(building._functions))
    direct.gemm_for.cache_clear()
    forget_recordings()
    assert binaries[0] == binaries[1]


@pytest.mark.parametrize("recipe", ["delayed", pytest.param("blockwise", marks=pytest.mark.gpu)])
def test_a_flop_counter_sees_the_two_ops(hopper, recipe):
    module, x = mlp(recipe, 16, 128, bias=False, device=hopper), torch.randn(5, 16).to(hopper, BF16)
    trained(module, x, steps=3)
    with FlopCounterMode(display=False) as counter:
        assert launches_of(lambda: trained(module, x, steps=1))[1] == 0
    assert counter.get_total_flops() == 6 * 2 * 5 * 16 * 128


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["delayed", "blockwise"])
def test_compiling_and_recomputing_change_no_bit(hopper, recipe):
    module, x = mlp(recipe, 256, 512, bias=recipe == "delayed"), torch.randn(500, 256, device=hopper, dtype=BF16)
    compiled, recomputed = copy.deepcopy(module), copy.deepcopy(module)
    compiled.compile(fullgraph=True, backend="aot_eager")
    recomputed.forward = functools.partial(checkpoint, recomputed.forward, use_reentrant=False)
    expected = trained(module, x)
    for other in (compiled, recomputed):
        assert all(map(torch.equal, trained(other, x), expected))
    assert launches_of(lambda: trained(recomputed, x, steps=1))[1] == 1
    # A graph cannot know that its delayed scales are set.
    assert launches_of(lambda: trained(compiled, x, steps=1))[1] == (recipe == "blockwise")
