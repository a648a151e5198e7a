"""Activations fused with the FP8 cast, forward and backward."""
