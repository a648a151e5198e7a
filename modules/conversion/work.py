"""How much of a model's matmul work runs in FP8. A weight costs one multiply-add a token for each of its elements."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from te_norms.modules.base import FP8Module
from te_norms.modules.conversion.experts import expert_shares
from te_norms.modules.conversion.structure import is_linear

_NO_PRODUCT = re.compile(r"emb|token|bias|pos_|position|table|A_log")  # matrices that are added or looked up


class Weight(NamedTuple):
    module: nn.Module
    name: str  # within the module
    work: float
    is_expert: bool


def weights_of(model: nn.Module) -> Iterator[Weight]:
    """A weight that two modules share counts for both, as a tied head does."""
    shares = expert_shares(model)
    for module in model.modules():
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) or "Norm" in type(module).__name__:
            if not isinstance(module, FP8Module):
                continue
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(parameter, nn.parameter.UninitializedParameter) or parameter.dim() < 2:
                continue
            is_matrix = sum(size > 1 for size in parameter.shape) > 1 and not _NO_PRODUCT.search(name)
            if is_matrix or is_linear(module):
                # A quantized linear layer packs its weight.
                sizes = [getattr(module, size, 0) for size in ("in_features", "out_features")]
                size = sizes[0] * sizes[1] if isinstance(module, nn.Linear) and name == "weight" else parameter.numel()
                yield Weight(module, name, size * shares.get(module, 1.0), module in shares)


def fp8_share(weights: list[Weight]) -> float:
    total = sum(weight.work for weight in weights)
    return sum(weight.work for weight in weights if isinstance(weight.module, FP8Module)) / total if total else 0.0
