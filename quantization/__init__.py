"""FP8 formats, recipes, quantizers and scaling state."""

if __name__ != "te_norms.quantization":
    raise ImportError(f"import this package as te_norms.quantization, not as {__name__}")
