"""A byte-level Llama-style language model. Every residual add happens inside the next norm's kernel."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import te_norms as te
from te_norms.cli.train.mixture import MixtureBlock
from te_norms.cli.train.settings import Size

VOCABULARY = 256
IMBALANCE_WEIGHT = 0.01


def _block(size: Size, device: torch.device) -> nn.Module:
    std = (2 / (5 * size.width)) ** 0.5
    common: dict[str, Any] = {
        "init_method": functools.partial(nn.init.normal_, std=std),
        "output_layer_init_method": functools.partial(nn.init.normal_, std=std / (2 * size.layers) ** 0.5),
        "bias": False,
        "device": device,
    }
    attention: dict[str, Any] = {
        "attention_dropout": 0.0,
        "fuse_qkv_params": True,
        "qkv_weight_interleaved": False,
        "normalization": "RMSNorm",
        "zero_centered_gamma": True,  # weight decay then pulls a gain to one, so all parameters can share a group
    }
    if size.experts:
        return MixtureBlock(size, attention, common)
    return te.TransformerLayer(
        size.width,
        size.ffn,
        size.heads,
        hidden_dropout=0.0,
        activation="swiglu",
        attn_input_format="bshd",
        **attention,
        **common,
    )


class LanguageModel(nn.Module):
    """Runs in bf16 on fp32 parameters. A recipe applies to the blocks' GEMMs, not attention, routers or the head."""

    angles: Tensor

    def __init__(self, size: Size, device: torch.device) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, size.width, device=device)
        self.blocks = nn.ModuleList(_block(size, device) for _ in range(size.layers))
        self.norm = te.RMSNorm(size.width, zero_centered_gamma=True, device=device)
        self.head = nn.Linear(size.width, VOCABULARY, bias=False, device=device)
        angles = te.RotaryPositionEmbedding(size.width // size.heads, device=device)(size.context)
        self.register_buffer("angles", angles, persistent=False)

    def forward(self, sequences: Tensor) -> tuple[Tensor, Tensor]:
        """The mean loss, in nats, of predicting each byte from those before it; and that plus the routers' losses."""
        sequences, imbalances = sequences.long(), []
        with torch.autocast(sequences.device.type, torch.bfloat16):
            x, stream = self.embedding(sequences[:, :-1]), None
            for block in self.blocks:
                x, stream, *imbalance = block(x, rotary_pos_emb=self.angles, residual=stream, return_residual=True)
                imbalances += imbalance
            logits = self.head(self.norm(x, residual=stream)[0])
        loss = F.cross_entropy(logits.flatten(0, 1).float(), sequences[:, 1:].flatten())
        return loss, (loss + IMBALANCE_WEIGHT * torch.stack(imbalances).mean() if imbalances else loss)
