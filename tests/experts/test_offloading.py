"""Saved-tensor hooks may hand back any layout, and the grouped GEMM gets only addresses."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import te_norms as te
from te_norms.gemm import grouped
from te_norms.gemm.problem import Variant
from te_norms.quantization.formats import E4M3
from te_norms.quantization.groups import tables_for
from te_norms.quantization.outputs import Matrix, Request
from te_norms.quantization.spec import BLOCK_1D, Spec
from te_norms.quantization.stacks import allocate_stack
from te_norms.runtime.device import assume_capabilities, target_capabilities
from te_norms.runtime.replay import called, replayed
from tests.experts.support import BF16, Mixture
from tests.support.training import assert_same, train, twins


def test_an_offload_to_pinned_memory_changes_no_bit(default_device):
    """It packs what it copies, and these weights' scales lie column by column."""
    model, twin = twins(Mixture(default_device), te.recipe.Float8BlockScaling(w_block_scaling_dim=1))
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        actual = train(model, steps=[0])
    assert_same(actual, train(twin, steps=[0]))


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("run", [called, replayed])
def test_the_kernel_finds_the_same_scales_in_any_layout(run):
    pytest.importorskip("triton")
    from tests.support.simulated_gpu import at_address

    request, seen = Request(BF16, False, Spec(E4M3, BLOCK_1D), True, False, 128), []
    _, data, scales, *_ = allocate_stack(request, (2, 128, 256), 128, 2, 2, torch.device("cpu"))
    variant = Variant((E4M3, E4M3, BF16), (BLOCK_1D, BLOCK_1D), False, False, "rows")

    def launch(_stream, *addresses):
        seen.append(addresses)
        assert not any(address % 16 for address in addresses)
        for address in addresses[1], addresses[3]:
            assert torch.equal(at_address(address, torch.float32, 2, 2, 128).mT, scales)

    def multiply(groups, a, b):
        return grouped._in_one_launch(variant, "a kernel", groups, a, b, None, (2, 128))

    groups, own = tables_for(torch.tensor([1, 1]), 2), Matrix(data, scales.normal_())
    with (
        mock.patch.object(grouped, "_gemm_for", lambda *_: SimpleNamespace(launch=launch)),
        assume_capabilities(target_capabilities("sm_90", 1)),
    ):
        run(multiply, (), data.device, groups, Matrix(data, scales.contiguous()), Matrix(*map(misaligned, own)))
        run(multiply, (), data.device, groups, own, own)
    assert seen[1][:4] == (data.data_ptr(), scales.data_ptr()) * 2  # the usual layout needs no copy
