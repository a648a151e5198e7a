"""PolyNorm: `y = w0 n(x³) + w1 n(x²) + w2 n(x) + b`, where `n` is RMSNorm without a weight.

`mean(x⁶)` overflows fp32 long before `x` does, so a row is first multiplied by `shrink = 1 / max(amax, 1)`, and `eps`
by the matching power. The four statistics of a row are the `rstd` of `u³`, `u²` and `u`, for `u = x * shrink`, and
`shrink` itself.
"""
