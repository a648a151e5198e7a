"""The results as a table, as JSON and as a plot."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from te_norms.cli.train.loop import Result
from te_norms.cli.train.settings import BASELINE


class Summary(NamedTuple):
    """One recipe, over its seeds."""

    recipe: str
    seeds: list[int]
    held_out_loss: float
    lowest_loss: float
    highest_loss: float
    loss_against_bf16: float | None  # relative, on the seeds that both ran
    tokens_per_second: float | None
    speed_against_bf16: float | None
    peak_memory_bytes: int | None


def _rate(runs: Sequence[Result]) -> float | None:
    rates = [run.tokens_per_second for run in runs if run.tokens_per_second]
    return fmean(rates) if rates else None


def _summary(runs: Sequence[Result], baseline: Sequence[Result]) -> Summary:
    losses = [run.held_out_loss for run in runs]
    same_seed = {run.seed: run.held_out_loss for run in baseline}
    ratios = [run.held_out_loss / same_seed[run.seed] for run in runs if same_seed.get(run.seed)]
    rate, baseline_rate = _rate(runs), _rate(baseline)
    return Summary(
        runs[0].recipe,
        [run.seed for run in runs],
        fmean(losses),
        float(np.min(losses)),  # Python's own would hide a NaN
        float(np.max(losses)),
        fmean(ratios) - 1 if ratios else None,
        rate,
        rate / baseline_rate if rate and baseline_rate else None,
        max((run.peak_memory_bytes for run in runs if run.peak_memory_bytes), default=None),
    )


def summarise(results: Sequence[Result]) -> list[Summary]:
    by_recipe: dict[str, list[Result]] = {}
    for result in results:
        by_recipe.setdefault(result.recipe, []).append(result)
    return [
        _summary(runs, [] if recipe == BASELINE else by_recipe.get(BASELINE, [])) for recipe, runs in by_recipe.items()
    ]


def _cell(value: float | None, template: str) -> str:
    return "-" if value is None else template.format(value)


def _row(summary: Summary) -> dict[str, str]:
    spread = f"{summary.lowest_loss:.4f} to {summary.highest_loss:.4f}"
    return {
        "recipe": summary.recipe,
        "seeds": ",".join(map(str, summary.seeds)),
        "held-out loss": f"{summary.held_out_loss:.4f}",
        "spread": spread if len(summary.seeds) > 1 else "-",
        "loss vs bf16": _cell(summary.loss_against_bf16, "{:+.2%}"),
        "tokens/s": _cell(summary.tokens_per_second, "{:,.0f}"),
        "speed vs bf16": _cell(summary.speed_against_bf16, "{:.2f}x"),
        "peak MiB": _cell(summary.peak_memory_bytes and summary.peak_memory_bytes / 2**20, "{:,.0f}"),
    }


def table(summaries: Sequence[Summary]) -> str:
    rows = [_row(summary) for summary in summaries]
    columns = [[title, *(row[title] for row in rows)] for title in rows[0] if any(row[title] != "-" for row in rows)]
    padded = [
        [(cell.rjust if index else cell.ljust)(max(map(len, column))) for cell in column]
        for index, column in enumerate(columns)
    ]
    return "\n".join("  ".join(line) for line in zip(*padded, strict=True))


def write_json(path: Path, setup: dict[str, Any], results: Sequence[Result]) -> None:
    document = {
        **setup,
        "summary": [summary._asdict() for summary in summarise(results)],
        "runs": [result._asdict() for result in results],
    }
    strict = json.loads(json.dumps(document), parse_constant=lambda _: None)  # JSON has no NaN
    path.write_text(json.dumps(strict, indent=1) + "\n")


def write_plot(path: Path, results: Sequence[Result]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    recipes = list(dict.fromkeys(result.recipe for result in results))
    for result in results:
        steps, color = len(result.training_losses), f"C{recipes.index(result.recipe)}"
        window = math.ceil(steps / 50)
        smooth = np.convolve(result.training_losses, np.full(window, 1 / window), "valid")
        label = f"{result.recipe}, seed {result.seed}: {result.held_out_loss:.4f}"
        axes.plot(range(window, steps + 1), smooth, color=color, linewidth=1, label=label)
        axes.plot(steps, result.held_out_loss, "o", color=color)
    axes.set(xlabel="step", ylabel="training loss, running mean (nats a byte)")
    axes.legend(title="held-out loss (dots)")
    axes.grid(alpha=0.3)
    figure.savefig(path)
