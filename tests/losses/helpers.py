"""Both losses behind one signature, and plain torch in float64 behind the same."""

import torch
import torch.nn.functional as F

from te_norms.losses.functional import cross_entropy
from te_norms.modules.head.function import linear_cross_entropy
from tests.support import relative_error


def of_logits(x, weight, target, bias=None, **options):
    return cross_entropy(F.linear(x, weight, bias), target, **options)


LOSSES = {"cross_entropy": of_logits, "linear_cross_entropy": linear_cross_entropy}


def plain(x, weight, target, bias=None, softcap=None, z_loss=0.0, reduction="mean", **options):
    logits = F.linear(x.double(), weight.double(), None if bias is None else bias.double()).reshape(-1, len(weight))
    logits, flat = logits if softcap is None else softcap * torch.tanh(logits / softcap), target.reshape(-1)
    losses = F.cross_entropy(logits, flat, reduction="none", **options)
    if z_loss:
        losses = losses + z_loss * logits.logsumexp(1).square() * (flat != -100)
    return {"none": losses.view(target.shape), "sum": losses.sum(), "mean": losses.sum() / (flat != -100).sum()}[
        reduction
    ]


def head(device, tokens=6, classes=21, width=16, dtype=torch.float32):
    """An input, a weight, targets of which every fifth is ignored, and a bias."""
    x, weight, bias = torch.randn(tokens, width), torch.randn(classes, width) * width**-0.5, torch.randn(classes)
    target = torch.randint(classes, (tokens,))
    target[4::5] = -100
    x, weight, bias = (each.to(device, dtype).requires_grad_() for each in (x, weight, bias))
    return x, weight, target.to(device), bias


def with_gradients(loss, x, weight, target, bias=None, dloss=1.0, **options):
    result = loss(x, weight, target, bias=bias, **options)
    leaves = [each for each in (x, weight, bias) if each is not None and each.requires_grad]
    return result.detach(), *torch.autograd.grad((result * dloss).sum(), leaves)


def assert_near(actual, expected, tolerance):
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(error <= tolerance for error in errors), errors
