"""The small JSON files of a checkpoint."""

import json
import os
from pathlib import Path
from typing import Any


def write_object(path: Path, values: dict[str, Any]) -> None:
    """It is on the disk when this returns."""
    with path.open("w") as file:
        json.dump(values, file)
        file.flush()
        os.fsync(file.fileno())


def read_object(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise ValueError(f"{path.name} must hold a JSON object, got {values!r:.40}")
    return values
