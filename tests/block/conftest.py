import contextlib

import pytest

from te_norms.runtime.device import capabilities


@pytest.fixture
def hopper(kernel_device):
    from tests.support.simulated_gpu import simulated_hopper

    if kernel_device.type == "cuda" and not capabilities(kernel_device).block_gemm:
        pytest.skip("needs Hopper")
    with simulated_hopper() if kernel_device.type == "cpu" else contextlib.nullcontext():
        yield kernel_device
