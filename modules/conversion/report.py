"""What a conversion did to each module, and why."""

import dataclasses
import math
import re
from collections import Counter
from typing import NamedTuple

from te_norms.modules.tools.inspection import table

FUSED, CAST, SWAPPED, LEFT = "fused", "cast", "swapped", "left alone"


class Entry(NamedTuple):
    name: str
    kind: str  # the module's own class
    action: str
    reason: str
    too_small: bool = False  # converted, but its casts should cost more than its FP8 GEMMs save


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """`entries` has a row for each module, and for each other weight.

    Printing folds the rows that differ only in a layer's number.
    """

    recipe: str
    entries: tuple[Entry, ...]
    fp8_share: float = math.nan  # of the weights' matmul work for a token; unknown in an earlier release's report

    def __getitem__(self, name: str) -> Entry:
        return {entry.name: entry for entry in self.entries}[name]

    def __repr__(self) -> str:
        groups: dict[Entry, list[str]] = {}
        for entry in self.entries:
            pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", entry.name)
            groups.setdefault(entry._replace(name=pattern), []).append(entry.name or "(the model)")
        rows = []
        for entry, names in groups.items():
            why = entry.reason + ("; too small to gain from FP8" if entry.too_small else "")
            rows.append((entry.name if names[1:] else names[0], str(len(names)), entry.kind, entry.action, why))
        counts = Counter(entry.action for entry in self.entries)
        totals = ", ".join(f"{counts[action]} {action}" for action in (FUSED, CAST, SWAPPED, LEFT))
        share = f"{self.fp8_share:.1%} of the weights' matmul work runs in FP8."
        body = table(("module", "count", "class", "action", "why"), rows)
        return f"Recipe: {self.recipe}. Modules: {totals}.\n{share}\n{body}"
