import os
import sys
from unittest import mock

import pytest
import torch

from te_norms.alias import alias_transformer_engine


def _their_modules():
    return {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "transformer_engine"}


@pytest.fixture
def unaliased(monkeypatch):
    """A process that has not imported Transformer Engine. Whatever the alias changes is put back."""
    before = _their_modules()
    for name in before:
        del sys.modules[name]
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    with mock.patch.dict(os.environ), mock.patch.dict(torch.nn.modules.module._global_parameter_registration_hooks):
        yield
    for name in _their_modules():
        del sys.modules[name]
    sys.modules.update(before)


@pytest.fixture
def theirs(unaliased):
    """`transformer_engine.pytorch`, under the alias."""
    alias_transformer_engine()
    return sys.modules["transformer_engine.pytorch"]
