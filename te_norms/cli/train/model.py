"""A byte-level Llama-style language model. Every residual add happens inside the next norm's kernel."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import te_norms as te
from te_norms.cli.train.settings import Size

VOCABULARY = 256
ROTARY_BASE = 10_000.0


def _rotary_tables(size: Size, device: torch.device) -> Tensor:
    """Cosines and signed sines, each shaped to multiply (token, query or key, head, half, pair)."""
    pairs = size.width // size.heads // 2
    frequencies = ROTARY_BASE ** -(torch.arange(pairs, device=device) / pairs)
    angles = torch.outer(torch.arange(size.context, device=device), frequencies)
    cos, sin = angles.cos(), angles.sin()
    tables = torch.stack((torch.stack((cos, cos), 1), torch.stack((-sin, sin), 1)))
    return tables[:, :, None, None].bfloat16()


class DecoderLayer(nn.Module):
    def __init__(self, size: Size, device: torch.device) -> None:
        super().__init__()
        self.heads = size.heads
        std = (2 / (5 * size.width)) ** 0.5
        init = functools.partial(nn.init.normal_, std=std)
        output_init = functools.partial(nn.init.normal_, std=std / (2 * size.layers) ** 0.5)
        # With a zero-centred gain, weight decay pulls it to one, so all parameters can share an optimizer group.
        normed: dict[str, Any] = {
            "normalization": "RMSNorm", "zero_centered_gamma": True, "bias": False, "init_method": init,
            "device": device,
        }  # fmt: skip
        self.qkv = te.LayerNormLinear(size.width, 3 * size.width, **normed)
        self.projection = te.Linear(size.width, size.width, bias=False, init_method=output_init, device=device)
        self.mlp = te.LayerNormMLP(
            size.width, size.ffn, activation="swiglu", output_layer_init_method=output_init, **normed
        )

    def _attend(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qk, v = qkv.unflatten(-1, (3, self.heads, 2, -1)).split([2, 1], 2)
        qk = torch.addcmul(qk * cos, qk.flip(-2), sin)
        q, k = qk.flatten(-2).transpose(1, 3).unbind(2)
        out = F.scaled_dot_product_attention(q, k, v.flatten(-2).squeeze(2).transpose(1, 2), is_causal=True)
        return out.transpose(1, 2).flatten(2)

    def forward(self, x: Tensor, stream: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Takes and returns a branch's output, and the residual stream that it has yet to be added to."""
        qkv, stream = self.qkv(x, residual=stream, return_residual=True)
        return self.mlp(self.projection(self._attend(qkv, cos, sin)), residual=stream)


class LanguageModel(nn.Module):
    """Runs in bf16 on fp32 parameters. A recipe applies to the blocks' GEMMs, and leaves attention and the head."""

    rotary: Tensor

    def __init__(self, size: Size, device: torch.device) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, size.width, device=device)
        self.blocks = nn.ModuleList(DecoderLayer(size, device) for _ in range(size.layers))
        self.norm = te.RMSNorm(size.width, zero_centered_gamma=True, device=device)
        self.head = nn.Linear(size.width, VOCABULARY, bias=False, device=device)
        self.register_buffer("rotary", _rotary_tables(size, device), persistent=False)

    def logits(self, tokens: Tensor) -> Tensor:
        cos, sin = self.rotary
        with torch.autocast(tokens.device.type, torch.bfloat16):
            x, stream = self.embedding(tokens), None
            for block in self.blocks:
                x, stream = block(x, stream, cos, sin)
            return self.head(self.norm(x, residual=stream)[0])

    def forward(self, sequences: Tensor) -> Tensor:
        """The mean loss, in nats, of predicting each byte from those before it."""
        sequences = sequences.long()
        return F.cross_entropy(self.logits(sequences[:, :-1]).flatten(0, 1).float(), sequences[:, 1:].flatten())
