"""Measures what an FP8 head does to held-out loss, beside bf16's spread over seeds: `python -m ci.head_precision`.

A small language model trains on the words of Python's and torch's sources. Runs with one seed share their first
weights and their batches, and differ only in the head's precision; the rest of the model is always bf16.
"""

import argparse
import collections
import functools
import multiprocessing
import re
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from te_norms.cli.train.corpus import Corpus, read_corpus
from te_norms.modules.head.function import linear_cross_entropy

TORCH_PACKAGES = ("nn", "distributed", "fx", "ao", "utils", "optim", "onnx")
HELD_OUT_EVERY = 40  # of the sequences
WARM_UP_STEPS = 3  # before a step is captured


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_input = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.attention_output = nn.Linear(width, width, bias=False)
        up, down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
        self.mlp = nn.Sequential(nn.RMSNorm(width), up, nn.GELU(), down)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.attention_input(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.attention_output(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, settings: argparse.Namespace) -> None:
        super().__init__()
        width = settings.width
        self.words, self.head = (nn.Parameter(torch.randn(settings.vocabulary, width) * 0.02) for _ in range(2))
        self.places = nn.Parameter(torch.randn(settings.context, width) * 0.02)
        self.body = nn.Sequential(*(Block(width) for _ in range(settings.layers)), nn.RMSNorm(width))

    def forward(self, batch: Tensor, recipe: str | None) -> Tensor:
        with torch.autocast(batch.device.type, torch.bfloat16, cache_enabled=False):
            hidden = self.body(F.embedding(batch[:, :-1], self.words) + self.places)
            return linear_cross_entropy(hidden, self.head, batch[:, 1:], recipe=recipe)


def read_sequences(settings: argparse.Namespace) -> Tensor:
    """Words, marks and line breaks with their indentation. Number 0 stands for all that are too rare."""
    corpus = Corpus()
    for package in TORCH_PACKAGES:
        for path in corpus.files_under(Path(torch.__file__).parent / package):
            if path.suffix == ".py":
                corpus.add(path)
    words = re.findall(rb"[A-Za-z][A-Za-z0-9]*|\d+|\n *|\S", read_corpus(None).text() + corpus.text())
    common = collections.Counter(words).most_common(settings.vocabulary - 1)
    numbers = collections.defaultdict(int, {word: number for number, (word, _) in enumerate(common, 1)})
    tokens = torch.tensor(list(map(numbers.__getitem__, words)))
    print(f"{len(tokens):,} tokens of {len(common) + 1:,} kinds; {(tokens == 0).float().mean():.2%} are too rare")
    return tokens.unfold(0, settings.context + 1, settings.context + 1)


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """So small a model would be bound by the host."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    return graph.replay


def train(settings: argparse.Namespace, sequences: Tensor, recipe: str | None, seed: int) -> tuple[float, float]:
    """The held-out loss under a bf16 head, and under the head that trained."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    torch.manual_seed(seed)
    with device:
        model, sequences = Model(settings), sequences.to(device)
        is_held_out = torch.arange(len(sequences)) % HELD_OUT_EVERY == 0
        training, held_out = sequences[~is_held_out], sequences[is_held_out][: settings.held_out]
        draws = torch.randint(len(training), (settings.steps, settings.batch))
        done = torch.arange(1, settings.steps + 1) / settings.steps
        rates = settings.rate * torch.minimum(done * 10, 0.55 + 0.45 * torch.cos(done * torch.pi))
    batch, rate = training[draws[0]], rates[0].clone()
    optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.95), fused=True, capturable=on_gpu)

    def step() -> None:
        model(batch, recipe).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    run: Callable[[], None] = step
    for index in range(settings.steps):
        if on_gpu and index == WARM_UP_STEPS:
            run = captured(step)
        torch.index_select(training, 0, draws[index], out=batch)
        rate.copy_(rates[index])
        run()
    with torch.no_grad():
        return model(held_out, None).item(), model(held_out, recipe).item()


def train_seeds(settings: argparse.Namespace, sequences: Tensor, recipe: str | None) -> list[tuple[float, float]]:
    torch.set_num_threads(1)
    return [train(settings, sequences, recipe, seed) for seed in range(settings.seeds)]


def report(name: str, results: list[tuple[float, float]], baseline: list[float]) -> None:
    for label, losses in zip(("evaluated in bf16", "evaluated in FP8"), zip(*results, strict=True), strict=True):
        gaps = [loss - base for loss, base in zip(losses, baseline, strict=True)]
        print(f"{name}, {label}: {' '.join(f'{loss:.4f}' for loss in losses)}")
        print(
            f"  less bf16's: {' '.join(f'{gap:+.4f}' for gap in gaps)}; mean {statistics.mean(gaps):+.4f}, "
            f"standard error {statistics.stdev(gaps) / len(gaps) ** 0.5:.4f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", default=["current", "blockwise"])
    sizes = {"seeds": 3, "steps": 1000, "vocabulary": 32768, "width": 256, "layers": 2, "context": 128, "batch": 24}
    for name, default in (sizes | {"held-out": 1024, "rate": 2e-3}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    settings = parser.parse_args()
    if settings.seeds < 2 or settings.width % 64:
        parser.error("a spread needs two seeds or more, and the width must be a multiple of 64")

    recipes = [None, *settings.recipes]
    with multiprocessing.get_context("spawn").Pool(len(recipes)) as pool:  # they start while the text is read
        bf16, *others = pool.map(functools.partial(train_seeds, settings, read_sequences(settings)), recipes)
    baseline = [loss for loss, _ in bf16]
    print(f"held-out loss after {settings.steps} steps of {settings.batch * settings.context} tokens, for each seed")
    print(f"bf16: {' '.join(f'{loss:.4f}' for loss in baseline)}")
    print(f"  standard deviation {statistics.stdev(baseline):.4f}, range {max(baseline) - min(baseline):.4f}")
    for recipe, results in zip(settings.recipes, others, strict=True):
        report(recipe, results, baseline)


if __name__ == "__main__":
    main()
