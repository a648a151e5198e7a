"""Both losses under `torch.compile` and in CUDA graphs, and what else only a GPU shows."""

import functools
import subprocess
import sys

import pytest
import torch

from te_norms.losses.functional import cross_entropy
from te_norms.modules.head.function import linear_cross_entropy
from te_norms.testing.properties.losses import smallest_chunks
from tests.losses.helpers import assert_near, head, of_logits, plain, with_gradients
from tests.properties import test_large
from tests.support import RECIPES
from tests.support.training import compiled, no_recompile

BF16, GIB = torch.bfloat16, 2**30
roomy_device = test_large.roomy_device
HEADS = {recipe: functools.partial(linear_cross_entropy, recipe=recipe) for recipe in (None, *RECIPES[1:])}
EVERY_LOSS = {"of logits": of_logits, **HEADS}


@pytest.mark.parametrize(("name", "reduction"), [("of logits", "mean"), (None, "none"), ("current", "mean")])
def test_one_graph_serves_every_token_count(default_device, name, reduction):
    def loss(x, weight, target, bias):
        return EVERY_LOSS[name](x, weight, target, bias=bias, reduction=reduction, softcap=20.0, label_smoothing=0.1)

    def check(tokens):
        tensors = head(default_device, tokens, 203, 48)
        torch.testing.assert_close(with_gradients(call, *tensors), with_gradients(loss, *tensors))

    torch.compiler.reset()
    call = compiled(loss, default_device, name in ("of logits", "current"), dynamic=True)
    with smallest_chunks():
        check(7)
        with no_recompile():
            check(130)
            check(400)


def test_compiled_code_checks_its_targets():
    torch.compiler.reset()
    call = compiled(cross_entropy, torch.device("cpu"))
    with pytest.raises(IndexError, match="target 3 is out of bounds"):
        call(torch.zeros(2, 3), torch.tensor([0, 3]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", EVERY_LOSS)
def test_no_host_sync_the_same_bits_each_time_and_capture(kernel_device, name):
    x, weight, target, bias = head(kernel_device, 3000, 5008, 256, BF16)
    step = functools.partial(with_gradients, EVERY_LOSS[name], x, weight, target, bias, z_loss=1e-4)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with smallest_chunks(), torch.cuda.stream(stream):
        step()
        with torch.cuda.graph(graph, stream=stream):  # a sync would end the capture with an error
            captured = step()
        target.copy_(torch.randint_like(target, 7))
        graph.replay()
        for _ in range(3):
            torch.testing.assert_close(step(), captured, rtol=0, atol=0)
        assert_near(captured, with_gradients(plain, x, weight, target, bias, z_loss=1e-4), 0.02)
    stream.synchronize()


@pytest.mark.gpu
def test_a_target_out_of_range_asserts_on_the_device():
    """In a process of its own, since the assertion ends CUDA for the process."""
    program = (
        "import torch; from te_norms.losses.functional import cross_entropy\n"
        "cross_entropy(torch.zeros(2, 3).cuda(), torch.tensor([0, 2**40]).cuda()).item()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode and "a target is out of bounds" in done.stdout + done.stderr, done.stderr[-2000:]


def _added_peak(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return function(), torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
def test_more_than_2_to_the_31_logits_and_no_copy_of_them(roomy_device):
    logits = torch.randn(2**14 + 16, 2**17, device=roomy_device, dtype=BF16, requires_grad=True)
    target = torch.randint(2**17, logits.shape[:1], device=roomy_device)

    def results(logits, target):
        losses = cross_entropy(logits, target, reduction="none")
        return losses[-16:], torch.autograd.grad(losses.sum(), logits)[0][-16:].clone()

    actual, peak = _added_peak(lambda: results(logits, target))
    torch.testing.assert_close(actual, results(logits[-16:].clone(), target[-16:]), rtol=0, atol=0)
    assert peak < 1.01 * logits.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [None, "current", "blockwise"])
def test_a_head_of_more_than_2_to_the_31_logits(roomy_device, recipe):
    """Under FP8 they lie in one group. Only the last rows count."""
    x, weight = (torch.randn(rows, 2304, device=roomy_device, dtype=BF16) for rows in (2**14 + 128, 2**17 + 128))
    target = torch.randint(2**17, x.shape[:1], device=roomy_device)
    target[:-128], x, weight = -100, x.requires_grad_(), weight.div_(48).requires_grad_()
    actual, peak = _added_peak(lambda: with_gradients(HEADS[recipe], x, weight, target))
    expected = with_gradients(of_logits, x[-128:], weight, target[-128:])
    for ours, theirs in zip((actual[0], actual[1][-128:], actual[2]), expected, strict=True):
        assert (ours - theirs).float().norm() < 0.01 * theirs.float().norm()
    assert peak < (3.6 if recipe else 2.0) * GIB  # the logits alone would take 4
