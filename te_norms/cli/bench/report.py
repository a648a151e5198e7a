"""Turns timings into ratios, prints each row as it arrives, and keeps the JSON file up to date."""

import json
import statistics
from pathlib import Path
from typing import Any

from te_norms.cli.bench.plan import OURS, Entrant, Row
from te_norms.cli.bench.tables import TABLES
from te_norms.cli.bench.timing import Cell

Record = dict[str, Any]
_SPEEDUPS = {"eager_bf16": "eager bf16", "best_bf16": "best bf16", "te": "te", "torchao": "torchao"}


def _rivals(entrant: Entrant, cells: list[Cell]) -> dict[str, Cell]:
    """What a contender is compared with: bf16, and for ours also each other library under the same recipe.

    A rival of the same variant takes the place of the plain one.
    """
    cells = [cell for variant in ("", entrant.variant) for cell in cells if cell.entrant.variant == variant]
    timed = [cell for cell in cells if cell.microseconds]
    rivals = {}
    if entrant.library == OURS:
        others = [cell for cell in timed if cell.entrant.library != OURS]
        rivals = {cell.entrant.library: cell for cell in others if cell.entrant.recipe == entrant.recipe}
    bf16 = [cell for cell in cells if cell.entrant[:2] == ("torch", None)]
    if any(cell.entrant.recipe for cell in cells) and bf16:
        for cell in bf16:
            if cell.microseconds and not cell.entrant.compiled:
                rivals["eager_bf16"] = cell
        bf16 += [cell for cell in cells if cell.entrant[:2] == ("liger", None)]
        if all(cell.microseconds for cell in bf16):
            rivals["best_bf16"] = min(bf16, key=lambda cell: cell.microseconds or 0)
    return rivals


def _record(cell: Cell, cells: list[Cell], row: Row, bandwidth: float) -> Record:
    record: Record = cell.entrant._asdict()
    time = cell.microseconds
    if time is None:
        return record | {"error": cell.error, "traceback": cell.traceback}
    rivals = _rivals(cell.entrant, cells)
    record |= {"microseconds": time, "rounds": cell.rounds}
    record["speedup"] = {name: rival.microseconds / time for name, rival in rivals.items() if rival.microseconds}
    if row.least_bytes is not None:
        record["share_of_copy"] = row.least_bytes / (time * 1e-6) / bandwidth
    if cell.held_mib is not None:
        record["held_mib"] = cell.held_mib
        if "te" in rivals and rivals["te"].held_mib:
            record["held_over_te"] = cell.held_mib / rivals["te"].held_mib
    if cell.peak_mib is not None:
        record["peak_mib"] = cell.peak_mib
    return record


def _text(value: float | None, pattern: str) -> str:
    return "-" if value is None else pattern.format(value)


def _line(first: str, others: list[str], first_width: int, width: int) -> str:
    return first.ljust(first_width) + "".join(text.rjust(width) for text in others)


def _time_and_share(record: Record | None) -> str:
    if record is None or "error" in record:
        return "-" if record is None else "failed"
    return f"{record['microseconds']:.1f}" + (f" {record['share_of_copy']:4.0%}" if "share_of_copy" in record else "")


def _title(row: Row) -> str:
    return f"{row.label} {'x'.join(map(str, row.shape))}"


def _one_line(row: Row, records: dict[str, Record], columns: tuple[str, ...]) -> list[str]:
    by_library = {record["library"]: record for record in records.values()}
    speedups = by_library[OURS].get("speedup", {})
    texts = [_time_and_share(by_library.get(library)) for library in columns]
    return [_line(_title(row), texts + [_text(speedups.get(name), "{:.2f}x") for name in columns[1:]], 30, 12)]


def _line_each(row: Row, records: dict[str, Record]) -> list[str]:
    headings = ["us", *(f"/{heading}" for heading in _SPEEDUPS.values()), "held MiB", "held/te"]
    has_peaks = any("peak_mib" in record for record in records.values())
    headings[-2:] = ["peak MiB"] if has_peaks else headings[-2:]
    lines = ["", _line(_title(row), headings, 36, 12)]
    for name, record in records.items():
        texts = [_time_and_share(record), *(_text(record.get("speedup", {}).get(key), "{:.2f}x") for key in _SPEEDUPS)]
        if has_peaks:
            texts.append(_text(record.get("peak_mib"), "{:.0f}"))
        else:
            texts += [_text(record.get("held_mib"), "{:.0f}"), _text(record.get("held_over_te"), "{:.2f}")]
        lines.append(_line(f"  {name}", texts, 36, 12))
    return lines


def _show(*lines: str) -> None:
    print(*lines, sep="\n", flush=True)


class Report:
    def __init__(self, path: Path | None, environment: Record, notes: list[str], bandwidth: float) -> None:
        self.path, self.bandwidth, self.ours_failed = path, bandwidth, False
        self.data: Record = {
            "complete": False,
            "environment": environment,
            "notes": notes,
            "copy_bytes_per_second": bandwidth,
            "tables": {},
            "profiles": [],
        }
        _show(", ".join(f"{name} {value}" for name, value in environment.items()), *notes)
        _show(
            f"A copy moves {bandwidth / 1e12:.2f} TB/s, read plus written. /name is the speed-up over that contender."
        )
        self.save()

    def start_table(self, name: str) -> None:
        self.data["tables"][name] = {"rows": []}
        _, caption, columns = TABLES[name]
        _show("", f"== {name}: {caption}")
        if columns:
            _show(_line("", [*columns, *(f"/{library}" for library in columns[1:])], 30, 12))

    def add_row(self, name: str, row: Row, cells: list[Cell]) -> None:
        records = {cell.entrant.name: _record(cell, cells, row, self.bandwidth) for cell in cells}
        table, columns = self.data["tables"][name], TABLES[name].columns
        table["rows"].append({"label": row.label, "shape": list(row.shape), "contenders": records})
        _show(*(_one_line(row, records, columns) if columns else _line_each(row, records)))
        for cell in cells:
            self._note_failure(cell)
        ratios = [record["speedup"]["te"] for record in records.values() if "te" in record.get("speedup", {})]
        if row.in_mean and ratios:
            ratios = table.get("against_te", {}).get("ratios", []) + ratios
            table["against_te"] = {"ratios": ratios, "geometric_mean": statistics.geometric_mean(ratios)}
        self.save()

    def end_table(self, name: str, seconds: float) -> None:
        table = self.data["tables"][name]
        table["seconds"] = seconds
        if summary := table.get("against_te"):
            spread = f"over {len(summary['ratios'])} norm kernels; the lowest is {min(summary['ratios']):.2f}x"
            _show(f"Geometric mean against te: {summary['geometric_mean']:.2f}x {spread}")
        _show(f"({len(table['rows'])} rows in {seconds:.0f} s)")
        self.save()

    def add_profile(self, row: Row, cell: Cell, kernels: list[Record]) -> None:
        names = {"label": row.label, "shape": list(row.shape), "contender": cell.entrant.name}
        self.data["profiles"].append(names | {"kernels": kernels, "error": cell.error})
        total = sum(kernel["microseconds"] for kernel in kernels)
        _show("", f"{_title(row)}, {cell.entrant.name}: {total:.1f} us in kernels")
        for kernel in kernels:
            _show(f"{kernel['microseconds']:10.1f} us {kernel['launches']:4.3g} x {kernel['kernel'][:90]}")
        self._note_failure(cell)
        self.save()

    def _note_failure(self, cell: Cell) -> None:
        if cell.error is not None:
            _show(f"  ! {cell.entrant.name} failed: {cell.error}")
            self.ours_failed |= cell.entrant.library == OURS

    def save(self, complete: bool = False) -> None:
        """Replaces the file in one step, so that a run that is killed leaves a whole one."""
        self.data["complete"] = complete
        if self.path is not None:
            partial = self.path.with_name(self.path.name + ".partial")
            partial.write_text(json.dumps(self.data) + "\n")
            partial.replace(self.path)
