"""The heads stage writes attention's padding itself, and reads gradients that still have it."""

from unittest import mock

import pytest
import torch

import te_norms as te
from te_norms.modules.attention import buckets
from te_norms.quantization.outputs import Request
from te_norms.rope.dispatch import heads_backward, heads_forward
from te_norms.rope.types import Heads
from te_norms.runtime.replay import called, replayed
from te_norms.testing.memory import GuardedMemory
from tests.conversion.models import assert_equal, step, tiny
from tests.conversion.test_families import Casts

HEADS = Heads(2, 1, 1, 24, rotary=16, norm="LayerNorm", eps=1e-5, norm_first=True)
BATCH, STEP = 3, 16


def operands(device, length):
    """The projection, the norms' parameters and the tables."""
    shapes = (BATCH, length, HEADS.total * HEADS.width), *[(HEADS.width,)] * 4, *[(length, HEADS.rotary)] * 2
    return tuple(torch.randn(shape).to(device, torch.bfloat16) for shape in shapes)


def forward(heads, tensors):
    return heads_forward(heads, *tensors)


def backward(grads, tensors):
    x, query_weight, _, key_weight, _, cos, sin = tensors
    request, dtypes = Request(x.dtype, True), (torch.float32,) * 4
    return heads_backward(HEADS, request, dtypes, *grads, x, query_weight, key_weight, cos, sin, None, None)


@pytest.mark.parametrize("length", [5, 16, 19])
def test_zeros_follow_each_sequence(device, length):
    tensors, extra = operands(device, length), -length % STEP
    expected = buckets.padded(extra, None, *[each.transpose(1, 2) for each in forward(HEADS, tensors)])[1]
    options = (HEADS._replace(length_step=STEP),)
    with GuardedMemory():
        direct = called(forward, options, device, tensors)
    for out in (direct, replayed(forward, options, device, tensors)):
        assert_equal(buckets.with_own_padding(extra, *out), expected)


@pytest.mark.parametrize("spacings", [(16, 16, 16), (16, 16, 8), (0, 0, 0)])
def test_gradients_may_have_room_between_their_sequences(device, spacings):
    tensors, grads = operands(device, 5), []
    for spacing, count in zip(spacings, HEADS[:3], strict=True):
        whole = torch.full((BATCH if spacing else 1, spacing or 5, count, HEADS.width), torch.nan).to(tensors[0])
        grads.append(whole[:, :5].normal_().expand(BATCH, -1, -1, -1))
    expected = backward([grad.contiguous() for grad in grads], tensors)
    assert_equal(replayed(backward, (), device, tuple(grads), tensors), expected)


def test_a_converted_layer_pads_with_no_copy(default_device):
    model = tiny("qwen3", default_device, torch.bfloat16, num_hidden_layers=1)
    te.convert(model, "current")
    with (
        mock.patch.object(buckets, "_plans_each_length"),
        mock.patch.object(buckets, "padded", wraps=buckets.padded) as copy,
    ):
        actual = step(model)
        assert copy.call_count == 0
        with Casts():
            expected = step(model)
        assert copy.call_count == 1
    assert_equal(actual, expected)
