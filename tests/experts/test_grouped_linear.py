"""The arguments of `GroupedLinear`, as a module and as an op."""

import weakref
from unittest import mock

import pytest
import torch

import te_norms as te
from te_norms.runtime.replay import forget_recordings
from te_norms.runtime.steps import from_torch

COUNTS = [3, 0, 6]


@pytest.mark.parametrize("single", [False, True])
def test_either_form_of_the_parameters_loads_into_the_other(default_device, single):
    source, target = (
        te.GroupedLinear(3, 8, 5, single_grouped_weight=form, single_grouped_bias=form, device=default_device)
        for form in (single, not single)
    )
    for parameter in source.parameters():
        torch.nn.init.normal_(parameter)
    target.load_state_dict(source.state_dict())
    x = torch.randn(9, 8, device=default_device)
    with te.autocast():
        assert torch.equal(source(x, COUNTS), target(x, torch.tensor(COUNTS, device=default_device)))


@pytest.mark.parametrize("groups", [1, 100])
def test_one_group_or_more_than_a_launch_has_parameters_for(default_device, groups):
    layer, x = te.GroupedLinear(groups, 16, 16, device=default_device), torch.randn(groups, 16, device=default_device)
    last = te.Linear(16, 16, device=default_device)
    last.weight.data.copy_(getattr(layer, f"weight{groups - 1}"))
    with te.autocast():
        ours, alone = layer(x, [1] * groups)[-1], last(x[-1])
    gradients = torch.autograd.grad((ours.sum(), alone.sum()), (getattr(layer, f"weight{groups - 1}"), last.weight))
    torch.testing.assert_close((ours, gradients[0]), (alone, gradients[1]))


def test_weights_may_lie_anywhere_in_a_flat_buffer(kernel_device):
    layer, x = te.GroupedLinear(3, 8, 5, bias=False, device=kernel_device), torch.randn(9, 8, device=kernel_device)
    flat = torch.randn(200, device=kernel_device)
    for weight, start in zip(layer.parameters(), (100, 41, 0), strict=True):
        weight.data = flat[start : start + 40].view(5, 8)
    stacked = te.GroupedLinear(3, 8, 5, bias=False, single_grouped_weight=True, device=kernel_device)
    stacked.load_state_dict(layer.state_dict())
    with te.autocast(recipe="blockwise"):
        assert torch.equal(layer(x, COUNTS), stacked(x, COUNTS))


def test_aligned_copies_of_weights_last_until_they_are_cast(kernel_device):
    def spoiled_when_freed(weight):
        copy = (memory := weight.clone()).detach()
        weakref.finalize(copy, memory.fill_, torch.nan)
        return copy

    def copied(weight):
        return from_torch(weight.shape, weight.dtype, spoiled_when_freed, weight)

    layer, x = te.GroupedLinear(3, 8, 5, bias=False, device=kernel_device), torch.randn(9, 8, device=kernel_device)
    with te.autocast(recipe="blockwise"):
        expected = layer(x, COUNTS)
        forget_recordings()
        with mock.patch("te_norms.quantization.stack_kernels.aligned", copied):
            actual = layer(x, COUNTS)
    forget_recordings()
    assert torch.equal(actual, expected)


def test_a_sequential_takes_the_counts_as_extra_inputs(default_device):
    first, second = (te.ops.GroupedLinear(3, 8, width, device=default_device) for width in (16, 8))
    x, counts = torch.randn(9, 8, device=default_device), torch.tensor(COUNTS, device=default_device)
    expected = second(te.activation(first(x, counts), "swiglu"), counts) + x
    model = te.ops.Sequential(first, te.ops.SwiGLU(), second, te.ops.AddExtraInput())
    assert torch.equal(model(x, counts, counts, x), expected)


def test_tensor_parallelism_divides_the_sizes():
    layer = te.GroupedLinear(2, 8, 6, bias=False, parallel_mode="column", tp_size=2, device="cpu")
    assert layer.weight1.shape == (3, 8) and layer.weight1.partition_dim == 0
    with pytest.raises(ValueError, match="cannot have a bias"):
        te.GroupedLinear(2, 8, 6, parallel_mode="row", tp_size=2)


def test_what_it_cannot_honour_is_refused():
    layer, x = te.GroupedLinear(3, 8, 8, device="cpu"), torch.ones(9, 8)
    with pytest.raises(NotImplementedError, match="dgrad_out"):
        layer(x, COUNTS, out=x)
    with pytest.raises(TypeError, match=r"the counts must be .* integers, got \[4.5, 4.5, 0\]"):
        layer(x, [4.5, 4.5, 0])
    with pytest.raises(NotImplementedError, match="ub_overlap_ag"):
        te.GroupedLinear(3, 8, 8, ub_overlap_ag=True)
    layer.weight1.data = torch.ones(4, 8)
    with pytest.raises(ValueError, match="must be alike"):
        layer(x, COUNTS)
