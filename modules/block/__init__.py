"""The block under every module with a GEMM: an optional norm, a layer, and optionally an activation and another."""
