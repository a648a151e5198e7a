"""The kernels under DDP, FSDP2 and tensor parallelism, on one card. A test is one recipe, for its compile time."""

import pytest

from tests.parallel.launch import assert_passed, run_once

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("recipe", ["current", "rowwise"])
def test_ddp_and_fsdp_on_nccl(tmp_path_factory, recipe):
    checks = [f"data_parallel.ddp-{recipe}", f"data_parallel.fsdp-{recipe}"]
    assert_passed(run_once(tmp_path_factory, f"nccl-{recipe}", 1, checks, "nccl", "cuda"), 1, *checks)


@pytest.mark.parametrize("recipe", ["delayed", "blockwise", "mxfp8"])
def test_tensor_parallel_with_two_processes_on_one_card(tmp_path_factory, recipe):
    checks = [f"tensor_parallel.styles-{recipe}", f"tensor_parallel.styles-{recipe}-1"]
    assert_passed(run_once(tmp_path_factory, f"shared-{recipe}", 2, checks, "gloo", "cuda"), 2, *checks)
