"""LayerNorm, RMSNorm and PolyNorm: kernels, the PyTorch path, one dispatch, autograd."""
