"""A block whose MLP is a mixture of experts."""

from typing import Any

import torch
from torch import Tensor, nn

import te_norms as te
from te_norms.cli.train.settings import Size


def imbalance(probabilities: Tensor, chosen: Tensor) -> Tensor:
    """Switch Transformer's load-balancing loss, which is 1 when the load is even.

    It is taken within each sequence, so it does not depend on how ranks divide the batch.
    """
    experts, top_k = probabilities.shape[-1], chosen.shape[-1]
    load = torch.zeros_like(probabilities).scatter(-1, chosen, experts / top_k).mean(1)  # `bincount` would wait
    return (load * probabilities.mean(1)).sum(-1).mean()


class MixtureBlock(nn.Module):
    """Called as a `TransformerLayer` is. It also returns its router's `imbalance`."""

    def __init__(self, size: Size, attention: dict[str, Any], common: dict[str, Any]) -> None:
        super().__init__()
        self.top_k, device = size.top_k, common["device"]
        self.self_attention = te.MultiheadAttention(
            size.width, size.heads, input_layernorm=True, qkv_format="bshd", **attention, **common
        )
        self.norm = te.RMSNorm(size.width, zero_centered_gamma=True, device=device)
        self.router = nn.Linear(size.width, size.experts, bias=False, device=device)
        self.experts = te.Experts(size.experts, size.width, size.ffn, activation="swiglu", **common)

    def forward(self, x: Tensor, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
        x, stream = self.self_attention(x, **options)
        x, stream = self.norm(x, residual=stream)
        with torch.autocast(x.device.type, enabled=False):  # scores in bf16 would often tie
            probabilities = self.router(x.float()).softmax(-1)
        # The weights are not scaled to a sum of one, which would leave a single choice with no gradient.
        weights, chosen = probabilities.topk(self.top_k)
        return self.experts(x, chosen, weights), stream, imbalance(probabilities, chosen)
