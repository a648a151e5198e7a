"""Norms, activations and losses by float64 autograd, each result with the slack that fp32 arithmetic needs.

The slack is `FP32_SLACK` times the size of the terms that add up to an element, so it is tight where nothing cancels.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from te_norms.testing.compare import assert_rounded_from

FP32_SLACK = 32 * 2.0**-24
INPUT_LIMIT, PARAMETER_LIMIT = 2.0**12, 8.0  # a norm's sums and products stay finite in fp16
UNDERFLOW = 1e-30  # products of subnormals lose their low bits


class Bounded(NamedTuple):
    exact: Tensor
    slack: Tensor

    def check(self, actual: Tensor | None, dtype: torch.dtype, name: str) -> None:
        """`actual` may have the same elements under other dimensions."""
        actual = None if actual is None else actual.reshape(self.exact.shape)
        assert_rounded_from(actual, self.exact.detach(), self.slack.detach() + UNDERFLOW, dtype, name)


def as_double(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()


def column_sums(matrix: Tensor) -> Bounded:
    matrix = as_double(matrix)
    return Bounded(matrix.sum(0), FP32_SLACK * matrix.abs().sum(0))


class NormReference:
    """A norm of the rows of the matrix `h`. `gain` is the weight with its offset."""

    def __init__(self, h: Tensor, gain: Tensor | None, bias: Tensor | None, eps: float, centered: bool) -> None:
        self.h = h = as_double(h).requires_grad_()
        self.gain = (h.new_ones(h.shape[1]) if gain is None else as_double(gain)).requires_grad_()
        self.bias = (h.new_zeros(h.shape[1]) if bias is None else as_double(bias)).requires_grad_()
        with torch.enable_grad():
            mean = h.mean(1, keepdim=True) * centered
            rstd = ((h - mean).square().mean(1, keepdim=True) + eps).rsqrt()
            unit = (h - mean) * rstd
            y = unit * self.gain + self.bias

        # An error in the mean grows with the row's size, and reaches `unit` multiplied by rstd.
        size = h.detach().abs().mean(1, keepdim=True) * centered
        condition = size * rstd.detach()
        self._row_slack = FP32_SLACK * (1 + FP32_SLACK * condition.square())
        self._unit = unit.detach().abs()
        self._envelope = self._unit + condition
        self._centered = centered
        self.mean = Bounded(mean, FP32_SLACK * size)
        self.rstd = Bounded(rstd, self._row_slack * rstd)
        self.y = Bounded(y, self._row_slack * (self._envelope * self.gain.abs() + self.bias.abs()))

    def gradients(self, dy: Tensor, dh: Tensor | None = None) -> tuple[Bounded, Bounded, Bounded]:
        """Of `h`, with its own gradient `dh` added; of the weight; and of the bias."""
        dy = as_double(dy).reshape(self.h.shape)
        added = torch.zeros_like(dy) if dh is None else as_double(dh).reshape(dy.shape)
        dx, dweight, dbias = torch.autograd.grad(self.y.exact, (self.h, self.gain, self.bias), dy, retain_graph=True)
        dunit, unit, envelope = (dy * self.gain).abs(), self._unit, self._envelope
        terms = dunit + dunit.mean(1, keepdim=True) * self._centered
        terms += envelope * (dunit * unit).mean(1, keepdim=True) + unit * (dunit * envelope).mean(1, keepdim=True)
        return (
            Bounded(dx + added, self._row_slack * (terms * self.rstd.exact + added.abs())),
            Bounded(dweight, (self._row_slack * dy.abs() * envelope).sum(0)),
            Bounded(dbias, column_sums(dy).slack),
        )


def _quick_gelu(a: Tensor, alpha: float = 1.702) -> Tensor:
    return a * torch.sigmoid(alpha * a)


# The plain name, if there is one, and the gated name.
_FUNCTIONS: dict[tuple[str | None, str], Callable[[Tensor], Tensor]] = {
    ("gelu", "geglu"): lambda a: F.gelu(a, approximate="tanh"),
    ("gelu_exact", "geglu_exact"): F.gelu,
    ("qgelu", "qgeglu"): _quick_gelu,
    ("relu", "reglu"): F.relu,
    ("srelu", "sreglu"): lambda a: F.relu(a).square(),
    ("silu", "swiglu"): F.silu,
    (None, "glu"): torch.sigmoid,
    (None, "clamped_swiglu"): _quick_gelu,
}


def activation_reference(
    name: str, x: Tensor, dy: Tensor, alpha: float = 1.702, limit: float = 7.0, glu_linear_offset: float = 1.0
) -> tuple[Bounded, Bounded]:
    """The result and the gradient for a matrix `x`, which holds both halves and any bias."""
    (_, gated_name), function = next(entry for entry in _FUNCTIONS.items() if name in entry[0])
    x, dy = as_double(x).requires_grad_(), as_double(dy).reshape(len(x), -1)
    with torch.enable_grad():
        a, b = x.chunk(2, 1) if name == gated_name else (x, torch.ones_like(x))
        if name == "clamped_swiglu":
            # The gradient passes at exactly the limit; what `clamp` does there depends on torch's version.
            a, b = torch.where(a <= limit, a, limit), torch.where(b.abs() <= limit, b, b.sign() * limit)
            b = b + glu_linear_offset
            value = _quick_gelu(a, alpha)
        else:
            value = function(a)
        y = value * b
    (dx,) = torch.autograd.grad(y, x, dy)
    # A gate near 0 or 1 has an absolute error, which `a` and the slope of its argument multiply until it saturates.
    value_size = value.abs() + a.abs().clamp_max(16)
    terms = dy.abs() * b.abs() * (1 + a.square().clamp_max(32))
    terms = torch.cat((terms, dy.abs() * value_size), 1) if name == gated_name else terms
    return Bounded(y, FP32_SLACK * value_size * b.abs()), Bounded(dx, FP32_SLACK * (dx.abs() + terms))


class LossReference:
    """The cross-entropy of each row of the matrix `logits`. The code under test may see them off by `logit_slack`."""

    def __init__(
        self,
        logits: Tensor,
        target: Tensor,
        logit_slack: Tensor | float = 0.0,
        *,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
    ) -> None:
        self._logits, target = as_double(logits).requires_grad_(), target.cpu().long().reshape(-1)
        self.counts, classes = target != ignore_index, logits.shape[1]
        with torch.enable_grad():
            z = self._logits if softcap is None else softcap * torch.tanh(self._logits / softcap)
            options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
            losses = F.cross_entropy(z, target, reduction="none", **options)  # type: ignore[arg-type]
            losses = losses + z_loss * z.logsumexp(1).square() * self.counts

        z = z.detach()
        self.is_target = torch.arange(classes) == target[:, None]
        moved = (logit_slack + FP32_SLACK * z.abs() * (softcap is not None)).amax(1, keepdim=True)
        peak = z.amax(1, keepdim=True)
        depth, reach = 1 + math.log(classes) + peak - z, peak.abs() + math.log(classes) + moved
        factor = 1 + 2 * z_loss * reach
        terms = (depth * self.is_target).sum(1, keepdim=True) + z_loss * reach.square()
        terms += label_smoothing * (reach + z.abs().mean(1, keepdim=True))
        self._rows = Bounded(losses, (2 * moved * factor + FP32_SLACK * terms)[:, 0] * self.counts)
        softmax, wanted = z.softmax(1) * factor, self.is_target + label_smoothing / classes
        self._gradient_slack = softmax * (torch.expm1(2 * moved) + FP32_SLACK * depth) + FP32_SLACK * wanted
        self._gradient_slack += softmax * 2 * z_loss * moved * torch.exp(2 * moved)
        if softcap is not None:
            self._gradient_slack += (softmax + wanted + self._gradient_slack) * (FP32_SLACK + moved / softcap)

    def loss(self, reduction: str) -> Bounded:
        exact, slack = self._rows
        if reduction == "none":
            return self._rows
        count = self.counts.sum() if reduction == "mean" else 1
        return Bounded(exact.sum() / count, (slack + FP32_SLACK * exact.abs()).sum() / count)

    def gradient(self, reduction: str, dloss: Tensor) -> Bounded:
        weights = as_double(dloss).reshape(-1) * self.counts / (self.counts.sum() if reduction == "mean" else 1)
        (exact,) = torch.autograd.grad(self._rows.exact, self._logits, weights, retain_graph=True)
        return Bounded(exact, self._gradient_slack * weights.abs()[:, None])
