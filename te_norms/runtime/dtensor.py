"""Runs an op that treats each token alone on the local shard of a DTensor.

`torch.distributed.tensor` is slow to import, so that waits until a DTensor has been seen.
"""

from typing import Any

from torch import Tensor


def is_dtensor(x: object) -> bool:
    return type(x).__name__ == "DTensor"


class TokenShards:
    """How the tokens of the DTensor `x` lie on its mesh. Partial sums and shards of the last `dims` are gathered."""

    def __init__(self, x: Any, dims: int, quantizer: object = None) -> None:
        from torch.distributed.tensor import Replicate

        if quantizer is not None:
            raise ValueError("a quantizer cannot take a DTensor: pass input.to_local(), to quantize this rank's tokens")
        self.mesh, self.shape, self.token_dims = x.device_mesh, x.shape, x.dim() - dims
        self.placements = [
            placement if getattr(placement, "dim", self.token_dims) < self.token_dims else Replicate()
            for placement in x.placements
        ]

    def _check_mesh(self, name: str, tensor: Any) -> None:
        if tensor.device_mesh != self.mesh:
            raise ValueError(f"{name} is on {tensor.device_mesh}, but the input is on {self.mesh}")

    def local(self, tensor: Any, name: str = "input") -> Any:
        """This rank's tokens of the input, or of a tensor of its shape."""
        if tensor is None:
            return None
        if not is_dtensor(tensor):
            raise TypeError(f"{name} must be a DTensor, as the input is, got {type(tensor).__name__}")
        if tensor.shape != self.shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but the input has {tuple(self.shape)}")
        self._check_mesh(name, tensor)
        return tensor.redistribute(placements=self.placements).to_local()

    def parameter(self, tensor: Any, name: str = "the weight") -> Any:
        """The whole of a parameter, whose gradient is summed over the shards. A plain tensor counts as replicated."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        if not isinstance(tensor, Tensor):
            return tensor
        everywhere = [Replicate()] * self.mesh.ndim
        if not is_dtensor(tensor):
            tensor = DTensor.from_local(tensor, self.mesh, everywhere)
        self._check_mesh(name, tensor)
        partial = [placement if placement.is_replicate() else Partial() for placement in self.placements]
        return tensor.redistribute(placements=everywhere).to_local(grad_placements=partial)

    def wrap(self, result: Any) -> Any:
        """A local result, or a tuple of them, sharded as the tokens are."""
        from torch.distributed.tensor import DTensor

        if isinstance(result, tuple):
            return tuple(self.wrap(item) for item in result)
        shape = (*self.shape[: self.token_dims], *result.shape[self.token_dims :])
        strides, step = [], 1
        for size in reversed(shape):
            strides.append(step)
            step = step * size
        # The shape is given because the shards may be uneven.
        return DTensor.from_local(result, self.mesh, self.placements, shape=shape, stride=tuple(strides[::-1]))  # type: ignore[arg-type]
