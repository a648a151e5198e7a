"""Steps in which a module sees no gradient, a nested context, or buffers that are used again."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import te_norms as te
from te_norms.quantization import delayed_update
from tests.support import relative_error


def layer(**options):
    return te.Linear(32, 32, device="cpu", **options)


def test_a_teacher_under_no_grad_is_recomputed_with_its_recipe():
    teacher, student, x = layer(), layer(), torch.randn(8, 32, requires_grad=True)

    def distil(x):
        with torch.no_grad():
            target = teacher(x)
        return student(x) * target

    with te.autocast():
        results = (
            checkpoint(distil, x, use_reentrant=False),
            copy.deepcopy(student)(x) * copy.deepcopy(teacher)(x).detach(),
        )
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in results))


@pytest.mark.parametrize("compiles", [False, True])
def test_a_frozen_layers_delayed_scales_keep_up(compiles):
    frozen, x = layer(), torch.randn(8, 32)
    expected = frozen(x * 20)
    te.set_recipe(frozen, "delayed")
    frozen(x).sum().backward()
    frozen.requires_grad_(False)
    run = torch.compile(frozen, fullgraph=True, backend="aot_eager") if compiles else frozen
    run(x * 20)
    assert relative_error(run(x * 20), expected) < 0.06
    assert frozen._scaling.history[2].count_nonzero() == 1  # the gradient's history has its one real step


@pytest.mark.parametrize("outer", [{"enabled": False}, {"recipe": "current"}], ids=str)
def test_a_nested_delayed_autocast_reduces_and_updates(outer):
    module = layer()
    two_ranks = mock.patch.object(delayed_update, "reduces", lambda rule, group: True)
    with two_ranks, mock.patch.object(torch.distributed, "all_reduce") as all_reduce:
        with mock.patch.object(torch.distributed, "get_backend", lambda group: "gloo"):
            for _ in range(2):
                with te.autocast(**outer), te.autocast(recipe="delayed"):
                    module(torch.randn(8, 32)).sum().backward()
    assert all_reduce.call_count == 2 and module._scaling.scale.all()


def test_a_put_off_weight_gradient_refuses_overwritten_operands():
    module, x, dy = layer(delay_wgrad_compute=True), torch.randn(8, 32), torch.randn(8, 32)
    module(x).backward(dy)
    dy.zero_()
    with pytest.raises(RuntimeError, match="modified in place before backward_dw"):
        module.backward_dw()


def test_a_reentrant_checkpoint_that_fills_the_weight_cache_records_its_amax():
    plain, x = layer(), torch.randn(8, 32, requires_grad=True)
    checkpointed = copy.deepcopy(plain)
    with te.autocast(recipe="delayed"):
        results = plain(x, False), checkpoint(checkpointed, x, False, use_reentrant=True)
    sum(results).sum().backward()
    assert torch.equal(plain._scaling.pending(), checkpointed._scaling.pending())


def test_a_numpy_margin(kernel_device):
    layer, x = te.Linear(16, 16, device=kernel_device), torch.full((4, 16), 2.0, device=kernel_device)
    te.set_recipe(layer, te.recipe.DelayedScaling(margin=np.float32(1)))
    layer(x).sum().backward()
    te.update_scales(layer)
    assert layer._scaling.scale[0] == 448 / 2 / 2
