"""Against the real Liger and Transformer Engine, where they are installed."""

import pytest
import torch

import te_norms as te
from te_norms import compat, ops
from tests.fusible.test_sequential import step
from tests.support.ops import assert_near, leaf

pytestmark = pytest.mark.gpu
BF16, ROWS, WIDTH = torch.bfloat16, 96, 1024
# Each side rounds its bf16 results once, and Liger also rounds some of the steps before.
SAME_STEPS, EXTRA_ROUNDINGS = 2**-9, 2**-7


def tensors(*shapes, dtype=BF16):
    return [leaf(*shape, device="cuda", dtype=dtype) for shape in shapes]


def assert_all_near(ours, theirs, tolerance):
    for a, b in zip(ours, theirs, strict=True):
        assert a.dtype == b.dtype
        assert_near(a, b, tolerance)


@pytest.mark.parametrize(("mode", "offset"), [("llama", 0.0), ("gemma", 1.0), ("none", 0.0)])
def test_ligers_rms_norm(mode, offset):
    liger = pytest.importorskip("liger_kernel.ops.rms_norm").LigerRMSNormFunction
    inputs = tensors((ROWS, WIDTH), (WIDTH,))
    ours = step(lambda x, w: te.rms_norm(x, w, 1e-6, weight_offset=offset, casting_mode=mode), inputs, ())
    theirs = step(lambda x, w: liger.apply(x, w, 1e-6, offset, mode, False), inputs, ())
    # In "none", Liger also sums the squares in bf16, so its rstd is off by several roundings.
    assert_all_near(ours[:1], theirs[:1], 2**-6 if mode == "none" else SAME_STEPS)
    assert_all_near(ours, theirs, 2**-6 if mode == "none" else EXTRA_ROUNDINGS)


def test_ligers_fused_add():
    liger = pytest.importorskip("liger_kernel.ops.fused_add_rms_norm").LigerFusedAddRMSNormFunction
    x, residual, weight = inputs = tensors((ROWS, WIDTH), (ROWS, WIDTH), (WIDTH,))
    ours = step(lambda x, r, w: te.rms_norm(x, w, 1e-6, residual=r, casting_mode="llama"), inputs, ())
    theirs = step(lambda x, r, w: liger.apply(x, r, w, 1e-6, 0.0, "llama", False), inputs, ())
    assert torch.equal(ours[1], theirs[1])
    assert_all_near(ours, theirs, EXTRA_ROUNDINGS)
    with torch.no_grad():
        in_place = te.fused_add_rms_norm_(x.clone(), residual.clone(), weight, 1e-6, casting_mode="llama")
    assert_all_near(in_place, theirs[:2], SAME_STEPS)


def test_ligers_poly_norm():
    liger = pytest.importorskip("liger_kernel.ops.poly_norm").LigerPolyNormFunction
    inputs = tensors((ROWS, WIDTH), (3,), (), dtype=torch.float32)
    theirs = step(lambda x, w, b: liger.apply(x, w, b, 1e-6, False), inputs, ())
    assert_all_near(step(te.poly_norm, inputs, ()), theirs, 1e-4)


@pytest.mark.parametrize("zero_centered", [False, True])
def test_transformer_engines_rmsnorm_bwd_add(zero_centered):
    pytest.importorskip("transformer_engine.pytorch")
    import transformer_engine_torch as tex

    dz, x, add, gamma = (tensor.detach() for tensor in tensors(*[(ROWS, WIDTH)] * 3, (WIDTH,)))
    arguments = (x, gamma, 1e-5, None, None, tex.DType.kBFloat16, 0, zero_centered)
    (y, _, rsigma), theirs = compat.te_rmsnorm_fwd_triton(*arguments), tex.rmsnorm_fwd(*arguments)
    assert_near(y, theirs[0], SAME_STEPS)
    assert_near(rsigma, theirs[2], 1e-6)
    arguments = (dz, x, add, rsigma, gamma, 0, zero_centered)
    assert_all_near(compat.rmsnorm_bwd_add(*arguments), tex.rmsnorm_bwd_add(*arguments), SAME_STEPS)


@pytest.mark.parametrize("with_linear", [False, True])
def test_transformer_engines_sequential(with_linear):
    their_ops = pytest.importorskip("transformer_engine.pytorch").ops

    def build(source):
        linear = [source.Linear(WIDTH, WIDTH, dtype=BF16)] if with_linear else []
        return source.Sequential(source.MakeExtraOutput(), source.RMSNorm(WIDTH, dtype=BF16), *linear)

    ours, theirs = build(ops), build(their_ops)
    torch.nn.init.normal_(theirs[1].weight)
    ours.load_state_dict(theirs.state_dict())
    inputs = tensors((ROWS, WIDTH))
    runs = [step(model, inputs, model.parameters()) for model in (ours, theirs)]
    assert_all_near(*runs, EXTRA_ROUNDINGS if with_linear else SAME_STEPS)
