"""Draws the chart of docs/performance.md from `te-norms bench --json`: `python ci/chart.py bench.json chart.png`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"ours": "#1f6fb4", "te": "#e08a1e"}
NAMES = {"ours": "te_norms", "te": "Transformer Engine"}


def delayed(row, library):
    return row["contenders"][f"{library} delayed"]


def draw(tables, path):
    figure, (kernels, modules) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
    widths = [row for row in tables["kernels"]["rows"] if row["label"] == "rms-delayed"]
    cases = [row for row in tables["modules"]["rows"] if {"te delayed", "torch compiled"} <= set(row["contenders"])]
    for shift, library in ((-0.2, "ours"), (0.2, "te")):
        style = {"width": 0.4, "color": COLOURS[library]}
        shares = [100 * delayed(row, library)["share_of_copy"] for row in widths]
        kernels.bar([i + shift for i in range(len(widths))], shares, label=NAMES[library], **style)
        speeds = []
        for row in cases:
            bf16 = min(cell["microseconds"] for cell in row["contenders"].values() if cell["library"] == "torch")
            speeds.append(bf16 / delayed(row, library)["microseconds"])
        modules.bar([i + shift for i in range(len(cases))], speeds, **style)
    kernels.set_xticks(range(len(widths)), [row["shape"][1] for row in widths], rotation=45)
    kernels.set(title="RMSNorm + amax + cast", xlabel="width", ylabel="% of copy bandwidth", ylim=(0, 100))
    modules.set_xticks(range(len(cases)), [row["label"] for row in cases], rotation=20)
    modules.set(title="Forward and backward, delayed scaling, eager", ylabel="speed over the best bf16")
    modules.axhline(1, color="grey", linewidth=1)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text())["tables"], sys.argv[2])
