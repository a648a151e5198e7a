"""What shows that a checkpoint is as it was saved. torch reads a tensor's bytes without checking them."""

import hashlib
from pathlib import Path
from typing import Any

from te_norms.cli.train.json_files import read_object, write_object

CHECKSUMS_FILE = "checksums.json"
_CHUNK_BYTES = 2**24


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def _checksums(folder: Path, step: int) -> dict[str, Any]:
    files = folder / ".metadata", *sorted(folder.glob("*.distcp"))
    return {"step": step} | {path.name: _sha256(path) for path in files}


def has_checksums(folder: Path) -> bool:
    return (folder / CHECKSUMS_FILE).exists()


def write_checksums(folder: Path, step: int) -> None:
    write_object(folder / CHECKSUMS_FILE, _checksums(folder, step))


def verify_checksums(folder: Path, step: int) -> None:
    saved, found = read_object(folder / CHECKSUMS_FILE), _checksums(folder, step)
    if differing := [name for name in saved | found if saved.get(name) != found.get(name)]:
        raise ValueError(f"it has changed since it was saved: {CHECKSUMS_FILE} disagrees on {', '.join(differing)}")
