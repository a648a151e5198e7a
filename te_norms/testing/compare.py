"""Comparisons that know FP8, and say where and how a result is wrong."""

from collections.abc import Callable

import torch
from torch import Tensor

from te_norms.quantization.spec import Spec
from te_norms.testing.oracle import decode, per_element, quantize

E8M0 = torch.float8_e8m0fnu
NAN_DISTANCE = 256  # between NaN and any number


def _fail(name: str, what: str, wrong: Tensor, describe: Callable[[tuple[int, ...]], str]) -> None:
    places = wrong.nonzero()
    spans = ", ".join(
        f"{low}..{high}" for low, high in zip(places.amin(0).tolist(), places.amax(0).tolist(), strict=True)
    )
    lines = [f"  at {index}: {describe(index)}" for index in map(tuple, places[:4].tolist())]
    heading = f"{name}: {len(places)} of {wrong.numel()} {what}, within [{spans}] of shape {tuple(wrong.shape)}"
    raise AssertionError("\n".join([heading, *lines]))


def _comparable(actual: Tensor | None, expected: Tensor, name: str, padded: bool) -> Tensor:
    """`actual`, without any padding."""
    if actual is None:
        raise AssertionError(f"{name} is missing")
    if actual.dtype == torch.uint8 and expected.element_size() == 1:
        actual = actual.view(expected.dtype)
    if actual.dtype != expected.dtype:
        raise AssertionError(f"{name} is {actual.dtype}, expected {expected.dtype}")
    if padded and actual.dim() == expected.dim():
        actual = actual[tuple(slice(size) for size in expected.shape)]
    if actual.shape != expected.shape:
        raise AssertionError(f"{name} has shape {tuple(actual.shape)}, expected {tuple(expected.shape)}")
    return actual


def code_distance(a: Tensor, b: Tensor) -> Tensor:
    """How many FP8 or E8M0 values apart each pair is. Both zeros are one value, and so are all NaNs."""
    if a.dtype != b.dtype or a.element_size() != 1 or not a.is_floating_point():
        raise TypeError(f"expected two tensors of one FP8 dtype, got {a.dtype} and {b.dtype}")

    def ranks(codes: Tensor) -> Tensor:
        byte = codes.detach().view(torch.uint8).cpu().to(torch.int16)
        return byte if codes.dtype == E8M0 else torch.where(byte < 128, byte, 128 - byte)

    a_nan, b_nan = decode(a).isnan(), decode(b).isnan()
    return torch.where(a_nan | b_nan, (a_nan != b_nan) * NAN_DISTANCE, (ranks(a) - ranks(b)).abs())


def assert_codes_match(
    actual: Tensor | None, expected: Tensor, *, off_by_one: float = 0.0, padded: bool = False, name: str = "data"
) -> None:
    """FP8 data or E8M0 scales are equal, but for a share `off_by_one` of them that may be one step apart.

    `actual` may be uint8. If `padded`, it may be larger than `expected`, and the surplus is ignored.
    """
    actual = _comparable(actual, expected, name, padded)
    if torch.equal(actual.view(torch.uint8).cpu(), expected.view(torch.uint8).cpu()):
        return
    distance = code_distance(actual, expected)
    wrong = distance > (1 if (distance > 0).sum() <= off_by_one * distance.numel() else 0)
    if wrong.any():
        got, want = decode(actual), decode(expected)

        def describe(index: tuple[int, ...]) -> str:
            steps = "" if distance[index] == NAN_DISTANCE else f" ({int(distance[index])} steps)"
            return f"got {got[index]:.9g}, expected {want[index]:.9g}{steps}"

        _fail(name, "codes differ", wrong, describe)


def assert_identical(actual: Tensor | None, expected: Tensor, *, padded: bool = False, name: str = "result") -> None:
    """The same dtype, shape and values, in any float format. NaN equals NaN."""
    if expected.element_size() == 1:
        assert_codes_match(actual, expected, padded=padded, name=name)
        return
    got, want = decode(_comparable(actual, expected, name, padded)), decode(expected)
    wrong = (got != want) & ~(got.isnan() & want.isnan())
    if wrong.any():
        _fail(name, "values differ", wrong, lambda index: f"got {got[index]:.9g}, expected {want[index]:.9g}")


def rounding_error(magnitude: Tensor, dtype: torch.dtype) -> Tensor:
    """The most that rounding to nearest in `dtype` moves a value of at most this magnitude."""
    info = torch.finfo(dtype)
    return magnitude.clamp_min(info.tiny) * (info.eps / 2)


def assert_rounded_from(
    actual: Tensor | None, exact: Tensor, slack: Tensor | float, dtype: torch.dtype, name: str = "result"
) -> None:
    """`actual` has `dtype`, and is a value within `slack` of the float64 `exact`, rounded once to nearest."""
    got = decode(_comparable(actual, exact.to(dtype), name, False))
    reach = exact.abs() + slack
    allowed = slack + rounding_error(reach, dtype)
    overflows = (reach > torch.finfo(dtype).max) & (got == exact.sign() * torch.inf)
    wrong = ~((got - exact).abs() <= allowed) & ~overflows
    if wrong.any():
        _fail(
            name,
            "values are too far from float64",
            wrong,
            lambda index: f"got {got[index]:.9g}, expected {exact[index]:.9g} within {allowed[index]:.2g}",
        )


def assert_quantized_match(
    actual: tuple[Tensor, Tensor],
    expected: tuple[Tensor, Tensor],
    block: tuple[int, int],
    *,
    off_by_one: float = 0.0,
    padded: bool = False,
) -> None:
    """Two `(data, scale_inv)` pairs of one matrix agree. `block` is the shape that shares a scale, with 0 for "all".

    A share `off_by_one` of the codes, and of E8M0 scales, may be one step apart. A block whose scale is a step apart
    must stand for the same values, to within one code.
    """
    data, scale_inv = (
        _comparable(got, want, name, padded)
        for got, want, name in zip(actual, expected, ("data", "scale_inv"), strict=True)
    )
    codes = expected[0].cpu()
    if scale_inv.dtype != E8M0:
        assert_identical(scale_inv, expected[1], name="scale_inv")
    else:
        assert_codes_match(scale_inv, expected[1], off_by_one=off_by_one, name="scale_inv")
        ratio = per_element(decode(expected[1]) / decode(scale_inv), block, *data.shape)
        rescaled, _ = quantize(decode(codes) * ratio, Spec(codes.dtype), 1.0)
        excused = (ratio != 1) & (code_distance(data, rescaled) <= 1)
        codes = torch.where(excused, data.view(torch.uint8).cpu(), rescaled.view(torch.uint8)).view(codes.dtype)
    assert_codes_match(data, codes, off_by_one=off_by_one)
