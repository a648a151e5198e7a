import pytest
import torch


@pytest.fixture(autouse=True)
def _no_cached_graphs():
    torch.compiler.reset()
