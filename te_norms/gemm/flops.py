"""Shows FP8 products to `torch.utils.flop_counter.FlopCounterMode`.

A registered formula would see padded operands, and registering one would import Triton along with te_norms.
"""

import torch

from te_norms.runtime.internals import dispatch_mode_count, dispatch_modes


def count_product(rows: int, cols: int, depth: int) -> None:
    """Under a counter, runs a plain product of these sizes that holds no data."""
    if dispatch_mode_count() and any(type(mode).__name__.endswith("FlopCounterMode") for mode in dispatch_modes()):
        torch.mm(torch.empty(rows, depth, device="meta"), torch.empty(depth, cols, device="meta"))
