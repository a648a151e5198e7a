"""A forward that is set on a module, which so keeps its class: FSDP policies and transformers go by that."""

import inspect
from types import MethodType
from typing import Any

from torch import nn

REPLICATE = "_replicate_for_data_parallel"  # the method by which DataParallel copies a module for each GPU


class BoundForward:
    __name__ = "forward"

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        vars(layer)[REPLICATE] = self.replicate_layer

    def replicate_layer(self) -> nn.Module:
        """A plain copy would keep this forward, and so run the original layer's weights."""
        replica = getattr(type(self.layer), REPLICATE)(self.layer)
        del vars(replica)[REPLICATE]
        if vars(replica).get("forward") is self:
            # The twin shares the replica's children. The replica itself would make a cycle, which kept its weights.
            twin, forward = object.__new__(type(replica)), object.__new__(type(self))
            vars(twin).update(vars(replica))
            vars(forward).update(vars(self), layer=twin)
            replica.forward = forward
        return replica

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(type(self.layer).forward, self.layer))
