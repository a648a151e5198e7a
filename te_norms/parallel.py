"""Tensor and sequence parallelism: styles for `torch.distributed.tensor.parallel.parallelize_module`."""

from te_norms.modules.parallel.styles import ColwiseParallel, MLPParallel, RowwiseParallel

__all__ = ["ColwiseParallel", "MLPParallel", "RowwiseParallel"]
