"""Draws the README's chart of whole jobs from `te-norms bench --json`: `python ci/chart.py bench.json chart.png`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

JOBS = {
    "llama1b-model": "Llama-3.2-1B\ntraining step",
    "qwen3-30b-layers": "Qwen3-30B-A3B\ntwo layers",
    "llama8b-layer": "Llama-3-8B\none layer",
    "llama8b-lora": "Llama-3-8B layers\nwith LoRA",
    "gpt2m-ragged": "GPT-2 medium MLPs\nchanging length",
    "vit-l-layers": "ViT-L\nsix layers",
}
RECIPE_COLOURS = {"current": "#1f6fb4", "delayed": "#8fbde3"}
PEER_COLOUR = "#b4b4b4"
PEER_NAMES = {"torch": "bf16", "te": "TE", "torchao": "torchao", "liger": "Liger"}
BAR_WIDTH = 0.28


def _fastest(cells):
    return min(cells, key=lambda cell: cell["microseconds"], default=None)


def contenders(row):
    """The fastest peer, under any recipe and compiled or not, and te_norms in eager mode by recipe.

    Variants do other work, such as a head in FP8, and are left out.
    """
    cells = [cell for cell in row["contenders"].values() if "microseconds" in cell and not cell["variant"]]
    eager = [cell for cell in cells if cell["library"] == "ours" and not cell["compiled"]]
    ours = {recipe: _fastest(cell for cell in eager if cell["recipe"] == recipe) for recipe in RECIPE_COLOURS}
    peer = _fastest(cell for cell in cells if cell["library"] in PEER_NAMES)
    return peer, {recipe: cell for recipe, cell in ours.items() if cell}


def _peer_name(cell):
    mode = "compiled" if cell["compiled"] else cell["recipe"] or "eager"
    return f"{PEER_NAMES[cell['library']]}\n{mode}"


def draw(results):
    rows = {row["label"]: row for table in results["tables"].values() for row in table["rows"]}
    jobs = [(title, *contenders(rows[label])) for label, title in JOBS.items() if label in rows]
    jobs = [(title, peer, ours) for title, peer, ours in jobs if peer and ours]
    if not jobs:
        raise ValueError(f"the results time te_norms beside a peer on none of: {', '.join(JOBS)}")

    figure = Figure(figsize=(max(2 * len(jobs), 8), 3.3), layout="constrained")
    axes, legend = figure.subplots(), {}
    for place, (_, peer, ours) in enumerate(jobs):
        left = place - BAR_WIDTH * len(ours) / 2
        legend["fastest peer timed"] = bar = axes.bar(left, 1, BAR_WIDTH, color=PEER_COLOUR)
        axes.bar_label(bar, [_peer_name(peer)], label_type="center", fontsize=7)
        for step, (recipe, cell) in enumerate(ours.items(), 1):
            speed = peer["microseconds"] / cell["microseconds"]
            bar = axes.bar(left + step * BAR_WIDTH, speed, BAR_WIDTH, color=RECIPE_COLOURS[recipe])
            axes.bar_label(bar, [f"{speed:.2f}x"], padding=2, fontsize=9)
            legend[f"te_norms, {recipe} scaling"] = bar
    axes.set_xticks(range(len(jobs)), [title for title, *_ in jobs])
    axes.set_ylabel("speed over the peer")
    axes.margins(x=0.02, y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    found = results["environment"]
    axes.set_title(f"{found['device']}, torch {found['torch']}, Triton {found.get('triton', 'absent')}", fontsize=10)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    return figure


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    draw(json.loads(Path(sys.argv[1]).read_text())).savefig(sys.argv[2], dpi=100)
