"""Tensor and sequence parallelism. Only `styles` imports `torch.distributed.tensor`, which is slow."""
