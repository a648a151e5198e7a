"""What `nn.DataParallel` does, with no GPU."""

import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from torch import nn


def replicate(model):
    def broadcast(tensors, devices, detach=False):
        return [[tensor.clone() for tensor in tensors]]

    with mock.patch.object(sys.modules[nn.parallel.replicate.__module__], "_broadcast_coalesced_reshape", broadcast):
        return nn.parallel.replicate(model, [0])[0]


def on_one_replica(model):
    def call(*args, **kwargs):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(replicate(model), *args, **kwargs).result()

    return call
