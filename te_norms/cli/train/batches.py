"""The text's split into training and held-out batches, and the order of the first."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from te_norms.cli import UsageError
from te_norms.cli.train.ranks import Ranks
from te_norms.cli.train.settings import Size

HELD_OUT_ONE_IN = 20
STEPS_PER_DRAW = 1024  # each draw is copied to the device, which waits for it


def split(text: bytes, size: Size) -> tuple[Tensor, Tensor]:
    """Training sequences, and held-out batches that are spread evenly over the text. They share no byte."""
    length = size.context + 1  # the targets are the inputs, one byte on
    passages = len(text) // (size.batch * length)
    if passages < 2:
        raise UsageError(
            f"the corpus is too short: it has {len(text):,} bytes, and one batch to train on and one to hold out "
            f"need {2 * size.batch * length:,}; give more text, or a smaller --batch or --context"
        )
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    data = data[: passages * size.batch * length].view(passages, size.batch, length)
    count = min(max(passages // HELD_OUT_ONE_IN, 1), size.held_out_batches)
    held_out = torch.zeros(passages, dtype=torch.bool)
    held_out[(2 * torch.arange(count) + 1) * passages // (2 * count)] = True
    return data[~held_out].flatten(0, 1), data[held_out]


def _draws(sequences: int, batch: int, seed: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    needed, left = STEPS_PER_DRAW * batch, torch.empty(0, dtype=torch.int64)
    while True:
        passes = math.ceil((needed - len(left)) / sequences)
        left = torch.cat((left, *(torch.randperm(sequences, generator=generator) for _ in range(passes))))
        yield left[:needed].view(STEPS_PER_DRAW, batch)
        left = left[needed:]


def batch_order(sequences: int, batch: int, seed: int, ranks: Ranks, first_step: int = 0) -> Iterator[Tensor]:
    """This rank's sequences for each step, without end. None repeats until all have been seen."""
    past_draws, past_steps = divmod(first_step, STEPS_PER_DRAW)
    draws = itertools.islice(_draws(sequences, batch, seed), past_draws, None)
    return itertools.islice(itertools.chain.from_iterable(map(ranks.share, draws)), past_steps, None)
