"""Small helpers that several test files share."""

RECIPES = ("delayed", "current", "rowwise", "blockwise", "mxfp8")


def relative_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-300))
