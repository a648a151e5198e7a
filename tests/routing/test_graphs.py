"""The permutations under `torch.compile` and in CUDA graphs, and what else only a GPU shows."""

import functools
import subprocess
import sys

import pytest
import torch

from te_norms.routing import functional as moe
from te_norms.runtime import building
from tests.properties import test_large
from tests.routing.helpers import KINDS, assert_right, ours, routing, with_gradients
from tests.support.training import assert_same, compiled, no_recompile

BF16 = torch.bfloat16
roomy_device = test_large.roomy_device


@pytest.mark.parametrize("kind", KINDS)
def test_one_graph_serves_every_token_count(default_device, kind):
    torch.compiler.reset()
    call = compiled(ours, default_device, kind != "with_probs", dynamic=True)
    assert_right(kind, *routing(kind, default_device, 7), function=call)
    with no_recompile():
        for tokens in (32, 45):
            assert_right(kind, *routing(kind, default_device, tokens), function=call)


def test_compiled_code_sorts_chunks_and_checks_their_sizes():
    torch.compiler.reset()
    call = compiled(moe.moe_sort_chunks_by_index_with_probs, torch.device("cpu"))
    x, order = torch.arange(3.0), torch.tensor([1, 0])
    assert [t.flatten().tolist() for t in call(x[:, None], x, torch.tensor([1, 2]), order)] == [[1, 2, 0]] * 2
    with pytest.raises(ValueError, match="must sum to 3 rows"):
        call(x[:, None], x, torch.tensor([2, 2]), order)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_no_host_sync_the_same_bits_each_time_and_capture(kernel_device, kind):
    make = functools.partial(routing, kind, kernel_device, width=768, experts=64, k=8, dtype=BF16)
    x, probs, table, rows = make(tokens=5743)
    step = functools.partial(with_gradients, ours, kind, x, probs, table, rows)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        with torch.cuda.graph(graph, stream=stream):  # a sync would end the capture with an error
            captured = step()
        table.copy_(table.flip(0))
        graph.replay()
        for _ in range(10):
            assert_same(step(), captured)
        assert_right(kind, x, probs, table, rows)
        binaries = len(building._functions)
        for tokens in (1, 32, 49):
            assert_right(kind, *make(tokens=tokens))
        assert len(building._functions) == binaries
    stream.synchronize()


@pytest.mark.gpu
def test_wide_rows(kernel_device):
    assert_right("index", *routing("index", kernel_device, 2, 65537, dtype=BF16))
    assert_right("mask", *routing("mask", kernel_device, 2, 200000))


@pytest.mark.gpu
def test_offsets_past_32_bits(roomy_device):
    """With one expert, the rows keep their order."""
    x = torch.randn(2**23 + 16, 256, device=roomy_device, dtype=BF16, requires_grad=True)
    probs = torch.full((len(x), 1), 2.0, device=roomy_device, requires_grad=True)
    y = ours("index", x, probs, torch.zeros_like(probs, dtype=torch.int32), -1)[1]
    dx, dprobs = torch.autograd.grad(y, (x, probs), x.detach())
    tail = x[-16:].detach()
    assert_same((y[-16:], dx[-16:]), (2 * tail, 2 * tail))
    torch.testing.assert_close(dprobs[-16:, 0], tail.float().square().sum(1))
    far_apart = x.detach().as_strided((3, 128), (2**30, 1))
    assert_same(moe.moe_permute(far_apart, probs[:3].bool(), 3)[0], far_apart.contiguous())


@pytest.mark.gpu
def test_a_wrong_count_asserts_on_the_device():
    """In a process of its own, since the assertion ends CUDA for the process."""
    program = (
        "import torch; from te_norms.routing.functional import moe_permute\n"
        "moe_permute(torch.zeros(2, 3).cuda(), torch.ones(2, 2).int().cuda(), 3)[0].cpu()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode and "num_out_tokens is 3" in done.stdout + done.stderr, done.stderr[-2000:]
