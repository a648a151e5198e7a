"""The two GEMMs that run on Hopper, ours and cuBLASLt's, against float64 and against `torch._scaled_mm`."""

import concurrent.futures
import copy
import functools

import pytest
import torch

import te_norms as te
from te_norms.gemm import cublas, direct, hopper
from te_norms.gemm.availability import current_capabilities
from te_norms.gemm.problem import Problem, Variant
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, ROW, TENSOR
from te_norms.runtime import building
from te_norms.runtime.replay import without_replays
from te_norms.testing.memory import GuardedMemory
from tests.gemm.test_matmul import E4M3, E5M2, QUANTIZERS, exact_product, operands
from tests.support import relative_error

on_hopper = pytest.mark.skipif(not current_capabilities().block_gemm, reason="needs Hopper and CUDA 12.9")

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TENSORS, ROWS, SQUARES, STRIPS = ("tensor", "tensor"), ("row", "row"), ("1x128", "128x128"), ("1x128", "1x128")
# Whole tiles; ragged in every size, with a short last band; less than a tile and a stage; a ring that wraps mid-tile.
SHAPES = ((512, 256, 512), (2700, 400, 656), (7, 1, 1), (384, 1000, 128 * 11))
CASES = [
    # pair, the format of a, the result's dtype, bias, fast accumulation, tiles from a counter
    (TENSORS, E5M2, BF16, False, False, False),
    (TENSORS, E5M2, FP32, False, False, False),
    (TENSORS, E4M3, BF16, True, True, False),
    (ROWS, E4M3, BF16, False, False, True),
    (ROWS, E5M2, FP16, True, True, False),
    (SQUARES, E4M3, BF16, False, False, True),
    (SQUARES, E5M2, FP16, True, False, False),
    (STRIPS, E4M3, BF16, True, False, False),
    (STRIPS, E5M2, FP32, False, False, True),
]


def use_own_kernel(monkeypatch, counted):
    """With few programs, so that each takes many tiles."""

    def gemm_for(problem, _kernel, device):
        return hopper.Gemm(problem, hopper.kernel_for(problem.variant, device), 3, counted)

    monkeypatch.setattr(direct, "gemm_for", functools.cache(gemm_for))


def through_torch(monkeypatch, *arguments, **options):
    with monkeypatch.context() as patch:
        patch.setattr(cublas, "library", lambda: None)
        return te.scaled_matmul(*arguments, **options)


@on_hopper
@pytest.mark.parametrize("kernel", ["own", "cublas"])
@pytest.mark.parametrize(("pair", "a_format", "dtype", "has_bias", "fast", "counted"), CASES, ids=str)
def test_as_accurate_as_torch(monkeypatch, kernel, pair, a_format, dtype, has_bias, fast, counted):
    if kernel == "own":
        use_own_kernel(monkeypatch, counted)
    else:
        monkeypatch.setattr(direct, "gemm_for", lambda problem, _, device: cublas.Gemm(problem, device))
    for shape in SHAPES:
        a, b = operands(pair, a_format, shape, "cuda")
        bias = torch.randn(shape[1], device="cuda", dtype=dtype) * 100 if has_bias else None
        options = {"bias": bias, "out_dtype": dtype, "fast_accumulation": fast}
        with GuardedMemory():
            out = te.scaled_matmul(a, b, **options)
        exact, torchs = exact_product(a, b) + (bias if has_bias else 0), through_torch(monkeypatch, a, b, **options)
        assert relative_error(out, exact) <= 1.02 * relative_error(torchs, exact) + 2**-22, shape
        assert (out - torchs).abs().max() <= 2**-7 * exact.abs().max(), shape
        assert torch.equal(out, te.scaled_matmul(a, b, **options))


@on_hopper
@pytest.mark.parametrize(
    ("pair", "shape", "fast"),
    [
        (TENSORS, (8192, 4096, 1024), True),
        (TENSORS, (8192, 1024, 4096), False),
        (TENSORS, (3072, 768, 1024), False),
        (TENSORS, (8192, 4096, 4096), True),
        (TENSORS, (8192, 4096, 4096), False),
        (SQUARES, (8192, 4096, 4096), False),
        (STRIPS, (4096, 4096, 8192), False),
    ],
    ids=str,
)
def test_the_choice_of_kernel_changes_no_bit(monkeypatch, pair, shape, fast):
    a, b = operands(pair, E4M3, shape, "cuda")
    options = {"out_dtype": BF16, "fast_accumulation": fast}
    expected = through_torch(monkeypatch, a, b, **options)
    assert all(torch.equal(te.scaled_matmul(a, b, **options), expected) for _ in range(20))


@on_hopper
@pytest.mark.parametrize("pair", [ROWS, SQUARES], ids=str)
def test_an_infinity_reaches_its_own_row_alone(monkeypatch, pair):
    use_own_kernel(monkeypatch, True)
    x, weight = torch.randn(2, 384, 256, device="cuda")
    x[5, 200] = float("inf")
    out = te.scaled_matmul(QUANTIZERS[pair[0]](E4M3)(x), QUANTIZERS[pair[1]](E4M3)(weight), out_dtype=BF16)
    assert (~out.isfinite()).sum(1).tolist() == [384 * (row == 5) for row in range(384)]


@on_hopper
@pytest.mark.parametrize("shape", [(8192, 1024, 256), (64, 64, 64)], ids=["own", "cublas"])
def test_threads_share_a_gemm_and_not_its_scales(shape):
    pairs = [operands(TENSORS, E5M2, shape, "cuda") for _ in range(4)]
    expected = [te.scaled_matmul(*pair, out_dtype=BF16) for pair in pairs]
    torch.empty(2**28, device="cuda")  # so that a new thread allocates from the cache, and starts with no CUDA context

    def repeat(pair):
        return [te.scaled_matmul(*pair, out_dtype=BF16) for _ in range(8)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for results, single in zip(pool.map(repeat, pairs), expected, strict=True):
            assert all(torch.equal(result, single) for result in results)


@pytest.mark.parametrize(
    ("sizes", "blocks", "fast", "own"),
    [
        ((8192, 4096, 1024), (TENSOR, TENSOR), True, True),
        ((8192, 28672, 4096), (TENSOR, TENSOR), False, True),
        ((8192, 28672, 4096), (TENSOR, TENSOR), True, False),
        ((8192, 28672, 4096), (ROW, ROW), False, True),
        ((8192, 28672, 4096), (ROW, ROW), True, False),
        ((8192, 28672, 4096), (BLOCK_1D, BLOCK_2D), False, True),
        ((8192, 28672, 4096), (BLOCK_2D, BLOCK_1D), False, False),
        ((3072, 768, 1024), (TENSOR, TENSOR), False, True),
        ((3072, 768, 8192), (TENSOR, TENSOR), False, False),
        ((1024, 768, 3072), (ROW, ROW), False, True),
        ((16, 4096, 4096), (ROW, ROW), False, True),
        ((16, 4096, 14336), (ROW, ROW), False, False),
        ((512, 768, 8192), (ROW, ROW), False, False),
        ((2**25, 128, 4096), (BLOCK_1D, BLOCK_1D), False, False),
    ],
)
def test_which_problems_take_our_kernel(sizes, blocks, fast, own):
    problem = Problem(*sizes, Variant((torch.float8_e4m3fn, torch.float8_e4m3fn, BF16), blocks, False, fast))
    assert (blocks in hopper.SCALINGS and direct.suits_own_kernel(problem, 132)) == own


@on_hopper
@pytest.mark.parametrize("blocks", hopper.SCALINGS, ids=hopper.SCALINGS.get)
def test_the_check_for_untested_releases_tells_a_wrong_kernel_from_a_right_one(blocks):
    device, variant = (
        torch.device("cuda", 0),
        Variant((torch.float8_e4m3fn, torch.float8_e4m3fn, BF16), blocks, False, False),
    )
    kernel = hopper.kernel_for(variant, device)
    assert hopper.disagreement(variant, kernel, device) is None
    other_format = variant._replace(dtypes=(torch.float8_e5m2, *variant.dtypes[1:]))
    assert "differs" in hopper.disagreement(other_format, kernel, device)


@on_hopper
def test_the_check_for_untested_releases_wants_the_peaks():
    device, plain = torch.device("cuda", 0), Variant((*[torch.float8_e4m3fn] * 2, BF16), (TENSOR, TENSOR), False, False)
    variant = plain._replace(peaks=True)
    assert hopper.disagreement(variant, hopper.kernel_for(variant, device), device) is None
    assert "peaks" in hopper.disagreement(variant, hopper.kernel_for(plain, device), device)


@on_hopper
@pytest.mark.parametrize("recipe", ["current", "blockwise"])
def test_no_token_count_compiles_a_kernel(recipe):
    """The counts reach cuBLASLt and our kernel, with and without a counter."""
    layer = te.LayerNormMLP(1024, 4096, params_dtype=BF16)

    def step(tokens):
        x = torch.randn(tokens, 1024, device="cuda", dtype=BF16, requires_grad=True)
        with te.autocast(recipe=recipe):
            y = layer(x)
        return y, *torch.autograd.grad(y, (x, *layer.parameters()), x.detach())

    step(48)
    binaries = len(building._functions)
    for tokens in (1, 7, 1000, 8192, 8200, 8704, 25000):
        torch.manual_seed(tokens)
        replayed = step(tokens)
        torch.manual_seed(tokens)
        with without_replays():
            assert all(map(torch.equal, replayed, step(tokens)))
    assert len(building._functions) == binaries


@on_hopper
@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise"])
def test_a_replayed_layer_on_our_kernel_trains_as_on_torchs(monkeypatch, recipe):
    """Large enough for our kernel in all six products, with a counter in none or all."""
    tokens, hidden = (8192, 1024) if recipe == "delayed" else (4096, 4096)
    layer = te.LayerNormMLP(hidden, 4096 if recipe == "delayed" else 8192, params_dtype=BF16)
    twin, batches = copy.deepcopy(layer), torch.randn(8, 2, tokens, hidden, device="cuda", dtype=BF16)

    def last_step(module):
        for x, dy in batches:
            with te.autocast(recipe=recipe):
                y = module(x.requires_grad_())
            results = y, *torch.autograd.grad(y, (x, *module.parameters()), dy)
        return results

    ours = last_step(layer)
    monkeypatch.setattr(cublas, "library", lambda: None)
    with without_replays():
        errors = list(map(relative_error, ours, last_step(twin)))
    assert max(errors) < 0.03, errors  # a product's last bit can move an FP8 code by a whole step
