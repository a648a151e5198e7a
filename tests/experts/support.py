"""Models of experts that `tests.support.training` can train."""

import torch
from torch import nn

import te_norms as te
from tests.support.training import WIDTH

BF16 = torch.bfloat16


class Mixture(nn.Module):
    def __init__(self, device, dtype=BF16, **options):
        super().__init__()
        self.experts = te.Experts(4, WIDTH, 72, params_dtype=dtype, device=device, **options)

    def forward(self, x, is_first_microbatch=None):
        """The first features are the router's scores. The last expert gets no token."""
        weights, index = x[..., :3].topk(2)
        return self.experts(x, index, weights, is_first_microbatch)


class Sorted(nn.Module):
    def __init__(self, device, dtype=BF16, **options):
        super().__init__()
        self.layer = te.GroupedLinear(4, WIDTH, WIDTH, params_dtype=dtype, device=device, **options)

    def forward(self, x, is_first_microbatch=None):
        group = torch.arange(4, device=x.device)
        return self.layer(x, (group == 0) + (group == 2) * (len(x) - 1), is_first_microbatch)


def routed(tokens, width, experts, device, dtype=torch.float32, choices=2):
    """Tokens, their choices and their weights."""
    weights, index = torch.rand(tokens, experts, device=device).topk(choices)
    return torch.randn(tokens, width, device=device, dtype=dtype).requires_grad_(), index, weights.requires_grad_()
