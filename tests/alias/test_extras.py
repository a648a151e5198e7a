"""The names that only the alias has, and the ways in which frameworks enter `autocast`."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import te_norms as te
from te_norms.alias.extras import CudaRNGStatesTracker, FP8GlobalStateManager
from tests.alias.support import fp8_gemms


def answers():
    manager = FP8GlobalStateManager
    return manager.is_fp8_enabled(), manager.is_fp8_calibration(), manager.get_fp8_recipe(), manager.get_fp8_group()


def test_the_manager_describes_the_innermost_autocast():
    recipe, group = te.recipe.Float8BlockScaling(), object()
    outside = (False, False, te.get_default_recipe(), None)
    assert answers() == outside
    with te.autocast(recipe=recipe, amax_reduction_group=group):
        with te.autocast(enabled=False, calibrating=True):
            assert answers() == (False, True, te.recipe.DelayedScaling(), None)
        assert answers() == (True, False, recipe, group)
    assert answers() == outside


def test_the_checks_give_an_answer_and_a_reason(theirs):
    for kind in ("fp8", "mxfp8", "nvfp4", "fp8_block_scaling"):
        expected = getattr(te, f"is_{kind}_available")(return_reason=True)
        assert getattr(theirs.fp8, f"check_{kind}_support")() == expected
        assert getattr(FP8GlobalStateManager, f"is_{kind}_available")() == expected


def branching(x):
    return (x * (3 if FP8GlobalStateManager.is_fp8_enabled() else 5)).square()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("run", [checkpoint, te.checkpoint])
def test_a_recompute_takes_the_branch_of_its_forward(default_device, run, reentrant):
    inside, outside = (torch.ones(2, device=default_device, requires_grad=True) for _ in range(2))
    with te.autocast():
        first = run(branching, inside, use_reentrant=reentrant)
    (first + run(branching, outside, use_reentrant=reentrant)).sum().backward()
    assert inside.grad.tolist() == [18, 18] and outside.grad.tolist() == [50, 50]


def test_compiled_code_reads_the_alias_and_the_manager(theirs, default_device):
    layer, x = theirs.Linear(16, 16, device=default_device), torch.randn(16, 16, device=default_device)

    def step(x):
        with theirs.fp8_autocast():
            y = branching(layer(x))
        return y + branching(x)

    compiled = torch.compile(step, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), step(x))
    with te.autocast():
        torch.testing.assert_close(compiled(x), step(x))


def test_autocast_decorates_and_can_be_entered_again(default_device):
    layer, context = te.Linear(16, 16, device=default_device), te.fp8_autocast()

    @context
    def repeated(x, times):
        return layer(repeated(x, times - 1)) if times else x

    x = torch.randn(16, 16, device=default_device)
    with fp8_gemms() as routes:
        repeated(x, 2)
        with context:
            layer(x)
        layer(x)
    assert routes.total() == 3


def test_the_default_dtype_of_lightnings_forward_changes_no_bit(device):
    def gradients(default_dtype):
        torch.manual_seed(0)
        mlp = te.LayerNormMLP(32, 32, device=device, params_dtype=torch.bfloat16)
        x = torch.randn(8, 32, device=device).bfloat16()
        torch.set_default_dtype(default_dtype)
        try:
            for _ in range(2):  # the first step has no history yet
                with te.autocast(recipe="delayed"):
                    y = mlp(x)
                y.backward(x)
        finally:
            torch.set_default_dtype(torch.float32)
        return [y, *(parameter.grad for parameter in mlp.parameters())]

    torch.testing.assert_close(gradients(torch.bfloat16), gradients(torch.float32), rtol=0, atol=0)


def test_a_tracker_keeps_its_streams_apart(default_device):
    def draws(seed, count):
        torch.manual_seed(seed)
        return [torch.rand(4, device=default_device).tolist() for _ in range(count)]

    tracker, named, default = CudaRNGStatesTracker(), [], []
    tracker.add("model-parallel-rng", 7)
    for _ in range(2):
        with tracker.fork():
            named.append(torch.rand(4, device=default_device).tolist())
        default.append(torch.rand(4, device=default_device).tolist())
    assert named == draws(7, 2) and default == draws(0, 2)
    for name, seed, cause in (("other", 7, "the seed 7"), ("model-parallel-rng", 8, "the name")):
        with pytest.raises(RuntimeError, match=cause):
            tracker.add(name, seed)
    with pytest.raises(KeyError, match="no stream named 'other'"), tracker.fork("other"):
        pass


def test_a_checkpoint_rewinds_the_tracker(default_device):
    tracker, x = CudaRNGStatesTracker(), torch.ones(64, device=default_device, requires_grad=True)
    tracker.add("dropout", 1)
    y = te.checkpoint(tracker.fork("dropout")(torch.nn.functional.dropout), x, get_rng_state_tracker=lambda: tracker)
    after_forward = tracker.get_states()["dropout"]
    y.sum().backward()
    assert torch.equal(x.grad, y) and torch.equal(tracker.get_states()["dropout"], after_forward)
