"""Checks of tensor and sequence parallelism. Each runs on every rank."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import te_norms as te
from te_norms.gemm.stage import prepare
from te_norms.modules.parallel.column import gather_operand
from te_norms.modules.parallel.sharding import Sharding
from te_norms.parallel import ColwiseParallel, MLPParallel, RowwiseParallel
from te_norms.quantization.formats import E4M3
from te_norms.quantization.outputs import Request
from te_norms.quantization.slots import Slot
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, MX_BLOCK, ROW, TENSOR, Spec
from te_norms.runtime.device import assume_capabilities, target_capabilities
from tests.parallel.common import (
    assert_matches_one_process,
    batch_for,
    build,
    parallelized,
    randomized,
    share,
    train,
    whole,
)


def styles(world, recipe, sequence_dim=None):
    sequence_dim = sequence_dim and int(sequence_dim)
    layer, own = parallelized(build(world, recipe), world.mesh, sequence_dim), share(world, sequence_dim)
    assert_matches_one_process(world, recipe, train(layer, *map(own, batch_for(layer))), own)


def styles_on_the_kernels(world, recipe):
    layer, own = parallelized(build(world, recipe), world.mesh, 1), share(world, 1)
    with te.use_backend("triton"):
        results = train(layer, *map(own, batch_for(layer)))
    assert_matches_one_process(world, recipe, results, own)


def scaled_mm(a, b, a_scales, b_scales, bias, _result_scale, dtype, _fast):
    """For whole tensors and for rows. Whether torch's own takes row scales on a CPU depends on the processor."""
    assert a.is_contiguous() and b.T.is_contiguous() and a.shape[1] % 16 == b.shape[1] % 16 == 0
    assert (a_scales.shape, b_scales.shape) in (((1,), (1,)), ((len(a), 1), (1, b.shape[1])))
    return ((a.float() * a_scales) @ (b.float() * b_scales) + (0 if bias is None else bias)).to(dtype)


def styles_on_hoppers_gemms(world, recipe):
    """The gathered operands have the layouts that torch's scaled matmul needs."""
    hopper = target_capabilities("sm_90")._replace(kernels=False)
    with assume_capabilities(hopper), mock.patch.object(torch, "_scaled_mm", scaled_mm):
        styles(world, recipe, 1)


def three_ranks_pair_the_gated_halves(world):
    """With an odd count, a rank's two runs of rows go to the last rank and the first."""
    group = dist.new_group([0, 1, 2])
    if world.rank < 3:
        mlp, x = randomized(te.LayerNormMLP(8, 12, activation="swiglu", device="cpu")), torch.randn(5, 8)
        split = parallelize_module(copy.deepcopy(mlp), DeviceMesh.from_group(group, "cpu"), MLPParallel())
        assert_close(train(split, x, x), train(mlp, x, x))


def compiled(world, recipe, sequence_dim=None):
    sequence_dim = sequence_dim and int(sequence_dim)
    results = []
    for backend in (None, "aot_eager"):
        layer = parallelized(build(world, recipe), world.mesh, sequence_dim)
        call = backend and torch.compile(layer, backend=backend, fullgraph=True, dynamic=recipe == "mxfp8")
        results.append(train(layer, *map(share(world, sequence_dim), batch_for(layer)), call=call))
    assert_close(*results)


def full_state_dict_equals_one_process(world):
    layer = build(world, "none")
    options = StateDictOptions(full_state_dict=True)
    state = get_model_state_dict(parallelized(copy.deepcopy(layer), world.mesh), options=options)
    assert_close(state, layer.state_dict(), rtol=0, atol=0)


class _Gathers(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "all_gather" in func.name() and (self.largest is None or args[0].numel() > self.largest.numel()):
            self.largest = args[0]
        return func(*args, **(kwargs or {}))


def gathered_operands_have_the_bytes_of_one_process(world):
    specs = [Spec(E4M3, block) for block in (TENSOR, ROW, BLOCK_1D, BLOCK_2D)]
    specs += [Spec(E4M3, MX_BLOCK, "ceil", swizzled=swizzled) for swizzled in (False, True)]
    for spec, rowwise, dim, length in itertools.product(specs, (True, False), (0, 1), (5, 128)):
        x = torch.randn(2, length * world.size, 40) * torch.logspace(-2, 2, length * world.size)[:, None]
        x = x.transpose(0, 1) if dim == 0 else x
        pad = 128 if spec.swizzled else max(spec.block[1], 16)
        request = Request(torch.float32, False, spec, rowwise, not rowwise, pad)
        sharding = Sharding(dist.group.WORLD.group_name, world.size, world.rank, True, False, dim)
        with _Gathers() as gathers:
            gathered = gather_operand(sharding, request, share(world, dim)(x), Slot())
        case = spec, rowwise, dim, length
        for actual, expected in zip(gathered, prepare(request, x, Slot()), strict=True):
            assert (actual is None) == (expected is None), case
            if actual is not None:  # only padding may be missing
                common = expected[tuple(slice(size) for size in actual.shape)]
                assert torch.equal(actual.float(), common.float()), case
        spans_ranks = spec.block == BLOCK_2D or (not rowwise and spec.block != TENSOR and length == 5)
        in_fp8 = not (spans_ranks or (spec.block == ROW and not rowwise))
        assert gathers.largest.dtype == (torch.uint8 if in_fp8 else torch.float32), case


def the_forward_gathers_fp8(world):
    for recipe in ("delayed", "current", "rowwise", "blockwise", "mxfp8"):
        layer = parallelized(build(world, recipe), world.mesh, 1)
        with _Gathers() as gathers:
            layer(share(world, 1)(batch_for(layer)[0]))
        assert gathers.largest.dtype == torch.uint8, recipe


def a_nan_on_one_rank_stays_visible(world):
    layer = parallelized(build(world, "delayed"), world.mesh, 1)
    x, dy = map(share(world, 1), batch_for(layer))
    spoilt = x.clone()
    spoilt[0, 0, 0] = torch.nan if world.rank == 1 else 0
    layer(spoilt).backward(dy)
    assert whole(layer.mlp.fc2_weight.grad).isnan().any()
    assert all(result.isfinite().all() for result in train(layer, x, dy).values())


def every_option_matches_one_process(world):
    """Returned biases and norm outputs, recompute and frozen parameters, with DTensors going in and coming out."""
    extras = {"return_bias": True, "return_layernorm_output": True, "device": "cpu"}
    cases = [
        (ColwiseParallel, te.Linear(8, 12, return_bias=True, device="cpu"), ()),
        (ColwiseParallel, te.Linear(8, 12, device="cpu"), ("weight",)),
        (RowwiseParallel, te.Linear(8, 12, return_bias=True, device="cpu"), ()),
        (RowwiseParallel, te.Linear(8, 12, bias=False, device="cpu"), ()),
        (ColwiseParallel, te.LayerNormLinear(8, 12, return_layernorm_output_gathered=True, **extras), ()),
        (MLPParallel, te.LayerNormMLP(8, 12, checkpoint=True, **extras), ("layer_norm_weight",)),
        (MLPParallel, te.LayerNormMLP(8, 12, activation="geglu", checkpoint=True, device="cpu"), ("fc1_weight",)),
    ]
    for (style, module, frozen), dim in itertools.product(cases, (None, 0, 1)):
        module = randomized(copy.deepcopy(module))
        for name in frozen:
            getattr(module, name).requires_grad_(False)
        split = parallelize_module(copy.deepcopy(module), world.mesh, style(sequence_dim=dim, use_local_output=False))
        x, results = torch.randn(2, 4, 8), []
        for model, given in ((module, x), (split, distribute_tensor(x.clone(), world.mesh, [Shard(1)]))):
            outputs = model(given.requires_grad_())
            outputs = [whole(output) for output in (outputs if isinstance(outputs, tuple) else (outputs,))]
            sum(output.sin().sum() for output in outputs).backward()
            results.append([*outputs, whole(given.grad), *(whole(p.grad) for p in model.parameters())])
        assert_close(*results, msg=lambda text, case=(module, dim): f"{case}: {text}")
        assert all(p.grad is None or p.grad.placements == p.placements for p in split.parameters())


def an_empty_batch_gives_zero_gradients(world):
    for recipe in ("none", "current", "mxfp8"):
        layer = parallelized(build(world, recipe), world.mesh, 1)
        results = train(layer, torch.zeros(0, 3, 64), torch.zeros(0, 3, 64), steps=1)
        assert results["y"].shape == (0, 3, 64) and not any(result.any() for result in results.values())


def cached_weights_and_quantized_inputs(world):
    linear, x = randomized(te.Linear(32, 32, device="cpu")), torch.randn(8, 32)
    te.set_recipe(linear, "rowwise")
    split = parallelize_module(copy.deepcopy(linear), world.mesh, ColwiseParallel(sequence_dim=0))
    quantizer = te.Float8RowwiseQuantizer(E4M3)
    for first in (True, False, False):
        assert_close(split(share(world, 0)(x), first), share(world, 1)(linear(x)))
        assert_close(split(quantizer(share(world, 0)(x)), first), share(world, 1)(linear(x)))
        with torch.no_grad():
            linear.weight.neg_(), split.weight.neg_()


def bad_plans_are_refused(world):
    def apply(module, style):
        return parallelize_module(module, world.mesh, style)

    with pytest.raises(TypeError, match=r"takes te_norms\.Linear, got .*LayerNormLinear"):
        apply(te.LayerNormLinear(8, 8, device="cpu"), RowwiseParallel())
    odd = te.LayerNormMLP(8, 7, activation="swiglu", device="cpu")
    with pytest.raises(ValueError, match="dimension 1 of fc2_weight is 7"):
        apply(odd, MLPParallel())
    assert all(type(parameter) is torch.nn.Parameter for parameter in odd.parameters())
    with pytest.raises(NotImplementedError, match="parameters_split"):
        apply(te.Linear(8, 8, parameters_split=("a", "b"), device="cpu"), ColwiseParallel(use_local_output=False))
    with pytest.raises(NotImplementedError, match="fuse_wgrad_accumulation"):
        apply(te.Linear(8, 8, fuse_wgrad_accumulation=True, device="cpu"), ColwiseParallel())
    row = apply(te.Linear(8, 8, device="cpu"), RowwiseParallel(sequence_dim=1))
    with pytest.raises(ValueError, match="not sharded yet"):
        apply(row, ColwiseParallel())
    with pytest.raises(ValueError, match="sequence length is 3"):
        row(torch.randn(2, 3, 4))
    with pytest.raises(ValueError, match="no tokens there"):
        row(torch.randn(2, 4))
    with pytest.raises(ValueError, match="cannot take 8 features"):
        row(torch.randn(2, 4, 8))
