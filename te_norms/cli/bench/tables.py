"""The tables by name."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from te_norms.cli.bench import experts, jobs, kernels, model, modules, norms
from te_norms.cli.bench.plan import Row, Settings


class Table(NamedTuple):
    rows: Callable[[Settings], Iterator[Row]]
    caption: str
    columns: tuple[str, ...] = ()  # libraries, for one line a row; with none, each contender has a line


TABLES = {
    "kernels": Table(
        kernels.rows,
        "microseconds and share of copy bandwidth, by CUDA graph replay; torch is compiled",
        ("ours", "te", "liger", "torch"),
    ),
    "norms": Table(norms.rows, "bf16 in and out; microseconds and share of copy bandwidth", ("ours", "liger", "torch")),
    "modules": Table(modules.rows, "forward and backward (tokens x hidden x ffn or outputs); torch is bf16"),
    "model": Table(model.rows, "four decoder layers (batch x sequence x hidden x ffn); torch is bf16"),
    "jobs": Table(jobs.rows, "Hugging Face models (batch x sequence); torch is bf16"),
    "experts": Table(experts.rows, "forward and backward (rows x experts x hidden x ffn); torch and liger are bf16"),
}
