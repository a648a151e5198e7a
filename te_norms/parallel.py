"""Tensor and sequence parallelism: styles for `torch.distributed.tensor.parallel.parallelize_module`."""

from te_norms.modules.parallel.styles import AttentionParallel, ColwiseParallel, MLPParallel, RowwiseParallel

__all__ = ["AttentionParallel", "ColwiseParallel", "MLPParallel", "RowwiseParallel"]
