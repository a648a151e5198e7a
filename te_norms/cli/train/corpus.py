"""The text, and its split into training and held-out batches."""

import math
import os
import sysconfig
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from torch import Tensor

from te_norms.cli import UsageError
from te_norms.cli.train.settings import Size

# The tests go too: some distributions ship them and some do not, and they would be most of the text.
NOT_THE_LIBRARY = ("site-packages", "dist-packages", "test", "idle_test")
HELD_OUT_ONE_IN = 20


def _files(folder: Path, skipped: Collection[str] = ()) -> Iterator[Path]:
    """In an order that is the same on every rank, without hidden files and folders."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in skipped)
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, paths)


def _text_of(path: Path) -> bytes:
    """Nothing, for a binary file."""
    with path.open("rb") as file:
        head = file.read(8192)
        return b"" if b"\0" in head else head + file.read()


def read_corpus(path: Path | None) -> bytes:
    """A text file, the text files under a folder, or by default the source of Python's standard library."""
    if path is None:
        path = Path(sysconfig.get_path("stdlib"))
        files = [file for file in _files(path, NOT_THE_LIBRARY) if file.suffix == ".py"]
    elif not path.exists():
        raise UsageError(f"the corpus {path} does not exist")
    else:
        files = list(_files(path)) if path.is_dir() else [path]
    text = b"\n".join(filter(None, map(_text_of, files)))
    if not text:
        raise UsageError(f"the corpus {path} has no text: it is empty or binary")
    return text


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


def batch_order(sequences: int, size: Size, seed: int) -> Tensor:
    """The sequences of each step. None repeats until all have been seen."""
    generator = torch.Generator().manual_seed(seed)
    needed = size.steps * size.batch
    passes = [torch.randperm(sequences, generator=generator) for _ in range(math.ceil(needed / sequences))]
    return torch.cat(passes)[:needed].view(size.steps, size.batch)
