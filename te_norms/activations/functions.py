"""The activation functions and their slopes, in Triton."""

import math

import triton
import triton.language as tl

from te_norms.activations import torch_path

GELU_LINEAR = tl.constexpr(torch_path.GELU_LINEAR)
GELU_CUBIC = tl.constexpr(torch_path.GELU_CUBIC)
NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    # The square of an approximate rsqrt costs two instructions, where a division costs six.
    root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def _tail_over_bell(x: tl.tensor) -> tl.tensor:
    """The normal distribution beyond `x`, over `exp(-x^2 / 2)`. With `erf` the kernels are bound by arithmetic.

    It is formula 26.2.17 of Abramowitz and Stegun, whose tail is within 7.5e-8.
    """
    root = tl.rsqrt(tl.fma(x, 0.2316419, 1.0))
    t = root * root
    terms = tl.fma(tl.fma(tl.fma(tl.fma(t, 1.330274429, -1.821255978), t, 1.781477937), t, -0.356563782), t, 0.31938153)
    return terms * t * NORMAL_PEAK


@triton.jit
def value_and_slope(a: tl.tensor, ACT: tl.constexpr) -> tl.tuple:
    """Adding `a * 0` keeps an infinity visible where the function would flatten it.

    A slope is a sum of two products. Left to choose which one to fuse, the compiler rounds each variant differently.
    """
    if ACT.function == "swish":
        gate = _sigmoid(a * ACT.alpha)
        value, slope = a * gate, tl.fma(gate * (1.0 - gate), a * ACT.alpha, gate)
    elif ACT.function == "gelu_tanh":
        gate = _sigmoid(a * (a * a * GELU_CUBIC + GELU_LINEAR))
        value, slope = a * gate, tl.fma(gate * (1.0 - gate) * a, a * a * (3 * GELU_CUBIC) + GELU_LINEAR, gate)
    elif ACT.function == "gelu_erf":
        bell = tl.exp2(a * a * (-0.5 * LOG2_E))
        tail = _tail_over_bell(tl.abs(a))
        gate = tl.where(a > 0, tl.fma(-tail, bell, 1.0), tail * bell)
        value, slope = a * gate, tl.fma(a * bell, NORMAL_PEAK, gate)
    elif ACT.function == "sigmoid":
        gate = _sigmoid(a)
        value, slope = gate + a * 0.0, gate * (1.0 - gate) + a * 0.0
    else:
        value = tl.where(a > 0, a, 0.0) + a * 0.0
        if ACT.function == "relu":
            slope = tl.where(a > 0, 1.0, 0.0) + a * 0.0
        else:
            value, slope = value * value, 2.0 * value
    return value, slope


@triton.jit
def value_and_derivatives(a: tl.tensor, b: tl.tensor, ACT: tl.constexpr) -> tl.tuple:
    """The result, and its derivatives by the first and the second half of the input. Only a gated one reads `b`."""
    if not ACT.gated:
        y, by_a = value_and_slope(a, ACT)
        by_b = by_a
    elif ACT.limit is None:
        value, slope = value_and_slope(a, ACT)
        y, by_a, by_b = value * b, slope * b, value
    else:
        value, slope = value_and_slope(tl.minimum(a, ACT.limit) + a * 0.0, ACT)
        linear = tl.minimum(tl.maximum(b, -ACT.limit), ACT.limit) + b * 0.0 + ACT.linear_offset
        y = value * linear
        by_a = slope * linear * tl.where(a <= ACT.limit, 1.0, 0.0)
        by_b = value * tl.where(tl.abs(b) <= ACT.limit, 1.0, 0.0)
    return y, by_a, by_b
