"""What the modules of experts share: their ways into the block."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from te_norms.modules.base import FP8Module
from te_norms.modules.block.expert_checks import check_integers
from te_norms.modules.block.layer import Layer
from te_norms.modules.block.tensors import Inputs, Routing
from te_norms.runtime.checks import check_companion, check_input
from te_norms.runtime.device import capturing, holds_data

Counts = Tensor | Sequence[int]


def counts_on_device(counts: Counts, x: Tensor) -> Tensor:
    """Counts that the host holds are checked here. The others are checked where they are, with no wait."""
    check_input(x)
    if isinstance(counts, Tensor):
        check_integers("the counts", counts)
        if counts.device.type != "cpu" or counts.dim() != 1:
            return counts
        if torch.compiler.is_compiling() or not holds_data(counts):
            return counts.to(x.device)
        counts = counts.tolist()
    elif not torch.compiler.is_compiling():
        try:
            counts = list(map(operator.index, counts))
        except TypeError:
            raise TypeError(f"the counts must be a tensor or a sequence of integers, got {counts!r}") from None
    rows = x.numel() // x.shape[-1]
    if any([count < 0 for count in counts]) or sum(counts) != rows:
        raise ValueError(f"the counts must not be negative, and must add up to the input's {rows} rows, got {counts}")
    if not torch.compiler.is_compiling() and capturing(x.device):
        raise RuntimeError("a CUDA graph cannot copy counts from the host: pass them as a tensor on the GPU")
    return torch.tensor(counts, dtype=torch.int64, device="cpu").to(x.device, non_blocking=True)


class GroupedModule(FP8Module):
    """Its `Structure` has a `Grouping`."""

    def _run_sorted(
        self, x: Tensor, counts: Counts, layers: tuple[Layer, ...], is_first_microbatch: bool | None = None
    ) -> Tensor:
        """`x` has the rows of one expert after another."""
        inputs = Inputs(x, layers, routing=Routing(counts_on_device(counts, x)))
        return self._run(inputs, is_first_microbatch).output

    def _run_routed(
        self,
        x: Tensor,
        index: Tensor,
        weights: Tensor,
        layers: tuple[Layer, Layer],
        is_first_microbatch: bool | None = None,
    ) -> Tensor:
        """For each token, the weighted sum of its experts' MLPs."""
        check_input(x)
        check_integers("top_k_index", index)
        if index.dim() != x.dim() or index.shape[:-1] != x.shape[:-1] or index.shape[-1] == 0:
            raise ValueError(
                f"top_k_index has shape {tuple(index.shape)}, but an input of shape {tuple(x.shape)} needs "
                "one or more choices for each token"
            )
        check_companion("top_k_weights", weights, index.shape, x)
        if index.dim() != 2:
            index, weights = index.reshape(-1, index.shape[-1]), weights.reshape(-1, index.shape[-1])
        (first, second), grouping = layers, self._structure.grouping
        weight, bias = second.weight, second.bias
        assert grouping is not None
        check_companion("the second bias", bias, (grouping.experts, grouping.sizes(weight.shape)[0]), x)
        inputs = Inputs(x, (first, second.with_tensors(weight, None)), routing=Routing(None, index, weights))
        out = self._run(inputs, is_first_microbatch).output
        if bias is None:
            return out
        # The block applies the routing weights before the second GEMM, so its bias needs them separately.
        chosen = index[:, :, None] == torch.arange(grouping.experts, device=index.device)
        shares = torch.where(chosen, weights[:, :, None], 0).sum(1)
        # Not a view, which would lose FSDP2's hook if it were changed in place.
        return out + shares.to(out.dtype).view(*out.shape[:-1], grouping.experts) @ bias.to(out.dtype)
