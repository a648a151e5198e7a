"""A graph holds each pass of a block as one op, except where single ops must stay in sight."""

import collections

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import checkpoint

import te_norms as te
from te_norms.runtime.passes import one_op, traces_whole_passes
from te_norms.runtime.shapes import reshaped
from te_norms.runtime.steps import from_torch
from tests.support.training import WIDTH, assert_same, linear, train, twins


def counting(function):
    """`function` compiled, and a count of our pure ops in its graphs."""
    seen = collections.Counter()

    def compiler(graph, _inputs):
        seen.update(node.target._opname for node in graph.graph.nodes if str(node.target).startswith("te_norms."))
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=compiler, partition_fn=min_cut_rematerialization_partition)
    return torch.compile(function, fullgraph=True, backend=backend), seen


@pytest.mark.parametrize("recipe", ["current", "delayed"])
def test_a_block_is_two_ops(default_device, recipe):
    model, twin = twins(te.LayerNormMLP(WIDTH, WIDTH, device=default_device), recipe)
    call, seen = counting(model)
    assert_same(train(model, call), train(twin))
    assert seen == {"block_forward": 1, "block_backward": 1}


def test_a_checkpoint_does_not_repeat_the_last_product(default_device):
    model, twin = twins(te.LayerNormMLP(WIDTH, WIDTH, device=default_device), "current")
    call, seen = counting(lambda x: checkpoint(model, x, use_reentrant=False))
    assert_same(train(model, call, steps=[0]), train(twin, steps=[0]))
    assert seen["fp8_matmul"] == 7 and "block_forward" not in seen


def test_an_exported_program_has_single_ops():
    model, _ = twins(linear("cpu"), "current")
    program = torch.export.export(model, (torch.randn(4, WIDTH),)).run_decompositions()
    targets = {str(node.target) for node in program.graph.nodes}
    assert "te_norms.fp8_matmul.default" in targets and "te_norms.block_forward.default" not in targets


@one_op
def pass_with_aliases(_options, x):
    doubled = from_torch(x.shape, x.dtype, torch.add, x, x)
    return x, doubled, doubled, reshaped(doubled, (x.numel(),)), reshaped(x, (x.numel(),))


def with_aliases(x):
    return pass_with_aliases(None, x) if traces_whole_passes() else ()


def test_results_of_the_op_share_no_memory(device):
    x = torch.randn(2, 3, device=device)
    graph = torch.fx.experimental.proxy_tensor.make_fx(with_aliases, tracing_mode="fake")(x)
    results = graph(x)
    assert_same(list(results), [x, x + x, x + x, (x + x).flatten(), x.flatten()])
    assert results[0] is x and results[1] is results[2]
    assert len({result.data_ptr() for result in results}) == 4
