"""A byte-level Llama-style language model. Every residual add happens inside the next norm's kernel."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import te_norms as te
from te_norms.cli.train.settings import Size

VOCABULARY = 256


def _layer(size: Size, device: torch.device) -> te.TransformerLayer:
    std = (2 / (5 * size.width)) ** 0.5
    return te.TransformerLayer(
        size.width,
        size.ffn,
        size.heads,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method=functools.partial(nn.init.normal_, std=std),
        output_layer_init_method=functools.partial(nn.init.normal_, std=std / (2 * size.layers) ** 0.5),
        fuse_qkv_params=True,
        qkv_weight_interleaved=False,
        zero_centered_gamma=True,  # weight decay then pulls a gain to one, so all parameters can share a group
        bias=False,
        activation="swiglu",
        normalization="RMSNorm",
        device=device,
        attn_input_format="bshd",
    )


class LanguageModel(nn.Module):
    """Runs in bf16 on fp32 parameters. A recipe applies to the blocks' GEMMs, and leaves attention and the head."""

    angles: Tensor

    def __init__(self, size: Size, device: torch.device) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, size.width, device=device)
        self.blocks = nn.ModuleList(_layer(size, device) for _ in range(size.layers))
        self.norm = te.RMSNorm(size.width, zero_centered_gamma=True, device=device)
        self.head = nn.Linear(size.width, VOCABULARY, bias=False, device=device)
        angles = te.RotaryPositionEmbedding(size.width // size.heads, device=device)(size.context)
        self.register_buffer("angles", angles, persistent=False)

    def logits(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            x, stream = self.embedding(tokens), None
            for block in self.blocks:
                x, stream = block(x, rotary_pos_emb=self.angles, residual=stream, return_residual=True)
            return self.head(self.norm(x, residual=stream)[0])

    def forward(self, sequences: Tensor) -> Tensor:
        """The mean loss, in nats, of predicting each byte from those before it."""
        sequences = sequences.long()
        return F.cross_entropy(self.logits(sequences[:, :-1]).flatten(0, 1).float(), sequences[:, 1:].flatten())
