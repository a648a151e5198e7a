"""`te-norms bench`: times the kernels, the modules and a model beside the peers that are installed."""

import argparse
import contextlib
import dataclasses
import os
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from te_norms.cli import UsageError
from te_norms.cli.bench import experts, frozen, jobs, kernels, model, modules, moe_layers, peers, timing, warm
from te_norms.cli.bench.plan import OURS, WIDTHS, Settings
from te_norms.cli.bench.report import Report
from te_norms.cli.bench.tables import TABLES
from te_norms.quantization.recipes import RECIPES


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def names(flag: str, choices: Sequence[str], summary: str, nargs: str = "+") -> None:
        parser.add_argument(flag, nargs=nargs, choices=choices, metavar="NAME", help=f"{summary}: {', '.join(choices)}")

    def number(flag: str, default: object, summary: str, nargs: str | None = None) -> None:
        summary += "" if default is None else " (default: %(default)s)"
        parser.add_argument(flag, type=_positive, nargs=nargs, default=default, metavar="N", help=summary)

    names("--tables", list(TABLES), "the tables, in the order to run them")
    names("--ops", kernels.OPS, "rows of the kernel table")
    cases = [*modules.NAMES, *model.CASES, *jobs.CASES, *experts.NAMES]
    names("--cases", cases, "rows of the module, model, jobs and experts tables")
    names("--recipes", list(RECIPES), "by default all for one block, and otherwise the main ones")
    names("--peers", list(peers.PEERS), "by default all that are installed; with no name, none", nargs="*")
    number("--widths", None, f"of the norm kernels (default: {' '.join(map(str, WIDTHS))})", "+")
    number("--detail-widths", [4096], "the widths that are also timed with torch.compile, and profiled", "+")
    number("--sequence-length", 2048, f"of the model table's {model.TOKENS} tokens")
    number("--rounds", 5, "each time is the median of this many")
    number("--jobs", 1, "first compile in this many processes, as far as GPU memory allows")
    number("--warm-seconds", 300, "stop those processes after this long")
    parser.add_argument("--profile", action="store_true", help="also list each kernel that te_norms launches")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results there, after every row")


def _chosen_tables(arguments: argparse.Namespace) -> list[str]:
    """Those that were named, else those that a filter names a row of, else all."""
    cases = set(arguments.cases or ())
    filtered = {
        "kernels": "--ops" if arguments.ops else "--widths" if arguments.widths else None,
        "modules": "--cases" if cases & set(modules.NAMES) else None,
        "model": "--cases" if cases & set(model.CASES) else None,
        "jobs": "--cases" if cases & set(jobs.CASES) else None,
        "experts": "--cases" if cases & set(experts.NAMES) else None,
    }
    tables = arguments.tables or [table for table, flag in filtered.items() if flag] or TABLES
    for table, flag in filtered.items():
        if flag and table not in tables:
            raise UsageError(f"{flag} chooses rows of the {table} table, which --tables leaves out")
    return list(dict.fromkeys(tables))


def _check_output(path: Path | None) -> None:
    if path is not None and (not os.access(path.parent, os.W_OK) or not path.parent.is_dir()):
        raise UsageError(f"cannot write {path}: {path.parent} is not a folder that can be written to")
    if path is not None and path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it is not a regular file")


def run(arguments: argparse.Namespace) -> int:
    tables = _chosen_tables(arguments)
    _check_output(arguments.json)
    if model.TOKENS % arguments.sequence_length:
        raise UsageError(f"--sequence-length must divide {model.TOKENS}, got {arguments.sequence_length}")
    if not torch.cuda.is_available():
        raise UsageError("this needs a GPU, and torch finds none; `te-norms doctor` shows what it does find")
    wanted = list(peers.PEERS) if arguments.peers is None else arguments.peers
    settings = Settings(
        torch.device("cuda", torch.cuda.current_device()),
        peers=tuple(wanted),
        ops=tuple(dict.fromkeys(arguments.ops or ())),
        cases=tuple(arguments.cases or ()),
        recipes=tuple(dict.fromkeys(arguments.recipes or ())),
        widths=tuple(dict.fromkeys(arguments.widths or WIDTHS)),
        detail_widths=tuple(arguments.detail_widths),
        sequence_length=arguments.sequence_length,
        rounds=arguments.rounds,
    )
    return benchmark(settings, tables, arguments.json, arguments.profile, arguments.jobs, arguments.warm_seconds)


def benchmark(
    settings: Settings,
    tables: Sequence[str],
    path: Path | None = None,
    profile: bool = False,
    workers: int = 1,
    warm_seconds: float = 300,
) -> int:
    """Returns 1 if te_norms failed anywhere. A peer's failure is only reported."""
    os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")  # read on import; Liger warns that tuning can exhaust memory
    hugging_face = {"jobs": jobs.CASES, "model": [model.HUGGING_FACE], "experts": [moe_layers.NAME]}
    if any(not settings.cases or case in settings.cases for table in tables for case in hugging_face.get(table, ())):
        settings = dataclasses.replace(settings, peers=(*settings.peers, "transformers"))
    if "jobs" in tables and set(settings.cases or frozen.LORA_CASES) & set(frozen.LORA_CASES):
        settings = dataclasses.replace(settings, peers=(*settings.peers, "peft"))
    for table in tables:
        if not any(TABLES[table].rows(settings)):
            raise UsageError(f"the filters leave no row of the {table} table")
    with warm.warming(settings, tables, workers, warm_seconds) if workers > 1 else contextlib.nullcontext():
        found, notes = peers.load(settings.peers)
    settings = dataclasses.replace(settings, peers=found)

    with timing.session(settings.device), warm.compile_in_process() if workers > 1 else contextlib.nullcontext():
        report = Report(path, peers.environment(settings.device), notes, timing.copy_bandwidth(settings))
        for table in tables:
            _time_table(table, settings, report)
        if profile:  # last, because the profiler leaves every later launch slower
            for table in tables:
                _profile_table(table, settings, report)
    report.save(complete=True)
    return int(report.ours_failed)


def _time_table(table: str, settings: Settings, report: Report) -> None:
    start = time.monotonic()
    report.start_table(table)
    for row in TABLES[table].rows(settings):
        report.add_row(table, row, timing.measure(row, settings))
        timing.release(settings.device, row.entrants)
    report.end_table(table, time.monotonic() - start)


def _profile_table(table: str, settings: Settings, report: Report) -> None:
    for row in TABLES[table].rows(settings):
        for entrant in row.entrants:
            if row.profiled and entrant.library == OURS and not entrant.compiled:
                cell, launched = timing.Cell(entrant), []
                with cell.catching():
                    launched = timing.profile(row, entrant, settings.device)
                report.add_profile(row, cell, launched)
                timing.release(settings.device, [entrant])
