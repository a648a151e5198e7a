"""The ops of `te_norms.ops`, and the `Sequential` that fuses them."""
