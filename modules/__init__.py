"""The `nn.Module`s, and what applies to a whole model."""

if __name__ != "te_norms.modules":
    raise ImportError(f"import this package as te_norms.modules, not as {__name__}")
