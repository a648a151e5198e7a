"""Checks that the ranks' delayed scales agree, or that every rank says why they cannot. Each runs on every rank."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

import te_norms as te
from te_norms.quantization.delayed import positions_given_back
from tests.support.training import under


def _model(width=16):
    return nn.Sequential(te.Linear(16, width, device="cpu"), te.Linear(width, 16, device="cpu"))


def _steps(world, call, entered=None, after=lambda: None):
    for step in range(3):
        with under(entered):
            y = call(torch.full((4, 16), 2.0**step * (world.rank + 1)))
        y.sum().backward()
        after()


def _assert_agreed(world, model):
    """The last update saw the second step, whose largest input is the last rank's."""
    scales = [None] * world.size
    dist.all_gather_object(scales, torch.cat([state[:, 1] for state in te.scaling_state_dict(model).values()]))
    assert all(torch.equal(each, scales[0]) for each in scales) and scales[0].all()
    assert scales[0][0] == 448 / (2 * world.size)


def a_copy_on_one_rank_shifts_nothing(world, binding):
    def trained():
        model = _model()
        te.set_recipe(model, "delayed" if binding == "bound" else None)
        _steps(world, model, None if binding == "bound" else "delayed")
        return model

    with positions_given_back():
        first = trained()
        average = copy.deepcopy(first) if world.rank == 0 else None
        _assert_agreed(world, trained())
        del average


def a_model_built_on_one_rank_shifts_no_bound_model(world):
    with positions_given_back():
        if world.rank == 0:
            _model()
        model = _model()
        te.set_recipe(model, "delayed")
        _steps(world, model)
        _assert_agreed(world, model)


def scales_agree_without_a_start(world, way):
    model = _model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    if way == "bypass":
        te.set_recipe(model, "delayed")
        _steps(world, model.forward)
    elif way == "open_autocast":
        with te.autocast(recipe="delayed"):
            _steps(world, model, after=optimizer.step)
    else:
        inner = te.autocast(recipe="delayed", amax_reduction_group=dist.new_group())

        def call(x):
            with inner:
                return model(x)

        _steps(world, call, "delayed", optimizer.step)
    _assert_agreed(world, model)


def uneven_microbatches_in_one_autocast_do_not_communicate(world):
    model = _model()
    for step in range(3):
        with te.autocast(recipe="delayed"):
            for _ in range(1 + world.rank):
                model(torch.full((4, 16), 2.0**step * (world.rank + 1))).sum().backward()
    _assert_agreed(world, model)


def the_update_kernel_reads_its_own_rows(world):
    gc.collect()
    with te.use_backend("triton"):
        model = _model()
        _steps(world, model, "delayed")
    _assert_agreed(world, model)


def other_shapes_are_refused(world):
    with positions_given_back():
        model = _model(16 * (world.rank + 1))
        te.set_recipe(model, "delayed")
        with pytest.raises(RuntimeError, match="cannot match 2 te_norms modules across ranks"):
            _steps(world, model)


def a_shifted_model_is_refused_under_autocast(world):
    if world.rank == 0:
        _model()
    with pytest.raises(RuntimeError, match="not all built or copied the same modules"):
        _steps(world, _model(), "delayed")
