"""How far a norm may be from float64 when it rounds to its input's dtype on the way, as a `casting_mode` allows.

Each result is a sum of products. So its error is at most what it gains when every factor is replaced by its magnitude,
and then grows by the most that each rounding can add.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from te_norms.testing.compare import rounding_error
from te_norms.testing.float64 import Bounded, NormReference, as_double

_Step = Callable[[Tensor], Tensor]


def _unchanged(magnitude: Tensor) -> Tensor:
    return magnitude


class _Rounding(NamedTuple):
    """What happens to a magnitude at the steps of each kind."""

    affine: _Step = _unchanged  # the normalised value, and its products with the weight and the gradient
    inner: _Step = _unchanged  # the statistics, the gain, and the steps of the normalisation
    partial_sum: _Step = _unchanged  # of a parameter's gradient, over the rows


class RoundedNormReference(NormReference):
    """Its slack also covers the roundings of `casting_mode`, and those that autograd adds to them in backward."""

    def __init__(
        self,
        h: Tensor,
        gain: Tensor,
        bias: Tensor | None,
        eps: float,
        centered: bool,
        casting_mode: str,
        fp32_sums: bool,
    ) -> None:
        super().__init__(h, gain, bias, eps, centered)
        dtype, self._has_bias = h.dtype, bias is not None

        def grown(magnitude: Tensor) -> Tensor:
            return magnitude + rounding_error(magnitude, dtype)

        rounding = {"llama": _Rounding(grown), "none": _Rounding(grown, grown)}.get(casting_mode, _Rounding())
        self._rounding = rounding if fp32_sums else rounding._replace(partial_sum=grown)
        self.y = _widened(self.y, self._y_size(self._rounding), self._y_size(_Rounding()))

    def _factors(self, rounding: _Rounding) -> tuple[Tensor, Tensor, Tensor]:
        """The magnitudes of the deviation from the mean, of rstd and of the gain."""
        mean = self.mean.exact.abs()
        deviation = (self.h - self.mean.exact).abs() + (rounding.inner(mean) - mean) * self._centered
        return rounding.inner(deviation), rounding.inner(self.rstd.exact), rounding.inner(self.gain.abs())

    @torch.no_grad()
    def _y_size(self, rounding: _Rounding) -> Tensor:
        deviation, rstd, gain = self._factors(rounding)
        product = rounding.affine(deviation * rstd) * gain
        return rounding.affine(product) if self._has_bias else product  # without one, that is the final rounding

    @torch.no_grad()
    def _gradient_sizes(self, rounding: _Rounding, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of `h`, of the weight and of the bias."""
        (affine, inner, partial_sum), (deviation, rstd, gain) = rounding, self._factors(rounding)
        dunit = affine(dy * gain)
        direct = inner(dunit * rstd)
        through_mean = inner(direct.mean(1, keepdim=True)) * self._centered
        through_rstd = inner(inner(dunit * deviation).mean(1, keepdim=True)) * rstd**3 * deviation
        sums = torch.stack((affine(dy * affine(deviation * rstd)).sum(0), dy.sum(0)))
        for _ in dy:  # in any order of adding, there is a partial sum for each row, and none exceeds the whole
            sums = partial_sum(sums)
        return direct + inner(through_mean + through_rstd), sums[0], sums[1]

    def gradients(self, dy: Tensor, dh: Tensor | None = None) -> tuple[Bounded, Bounded, Bounded]:
        size = as_double(dy).reshape(self.h.shape).abs()
        most, exact = self._gradient_sizes(self._rounding, size), self._gradient_sizes(_Rounding(), size)
        dx, dweight, dbias = map(_widened, super().gradients(dy, dh), most, exact)
        return dx, dweight, dbias


def _widened(bounded: Bounded, most: Tensor, exact: Tensor) -> Bounded:
    return Bounded(bounded.exact, bounded.slack + (most - exact))
