"""The text, and what of the user's files is not in it."""

import io
import os
import re
import sysconfig
from collections.abc import Collection, Iterator
from pathlib import Path

from te_norms.cli import UsageError

# The tests go too: some distributions ship them and some do not, and they would be most of the text.
NOT_THE_LIBRARY = ("site-packages", "dist-packages", "test", "idle_test")
PATHS_SHOWN = 10
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class Corpus:
    """Files in an order that is the same on every rank."""

    def __init__(self) -> None:
        self.notes: dict[str, list[str]] = {}  # the paths that each remark applies to
        self._as_saved: list[bytes] = []
        self._cleaned: list[bytes] = []

    def text(self) -> bytes:
        return b"\n".join(self._cleaned)

    def text_as_saved(self) -> bytes:
        """With any byte order marks and Windows line ends, as release 0.1.0 trained on it."""
        return b"\n".join(self._as_saved)

    def note_lines(self) -> list[str]:
        return [f"{remark}: {_abridged(paths)}" for remark, paths in self.notes.items()]

    def _note(self, remark: str, path: Path | str) -> None:
        self.notes.setdefault(remark, []).append(str(path))

    def _leave_out(self, cause: str, path: Path | str) -> None:
        self._note(f"left out ({cause})", path)

    def _is_wanted(self, path: Path) -> bool:
        if path.name.startswith("."):
            cause = "hidden"
        elif path.is_symlink() and path.is_dir():
            cause = "a link to a folder"
        elif path.is_file() or path.is_dir():
            return True
        else:
            cause = "not a regular file" if path.exists() else "a broken link"
        self._leave_out(cause, path)
        return False

    def files_under(self, folder: Path, skipped: Collection[str] = ()) -> Iterator[Path]:
        walk = os.walk(folder, onerror=lambda error: self._leave_out(str(error.strerror), error.filename))
        for parent, folders, names in walk:
            folders[:] = [
                name for name in sorted(folders) if name not in skipped and self._is_wanted(Path(parent, name))
            ]
            yield from filter(self._is_wanted, (Path(parent, name) for name in sorted(names)))

    def add(self, path: Path) -> None:
        with path.open("rb") as file:
            head = file.read(8192)
            if b"\0" in head:
                self._leave_out("NUL bytes: binary, or UTF-16 or UTF-32 text that must be saved as UTF-8", path)
                return
            saved = head + file.read()
        # The model reads bytes, so those that are not UTF-8 can pass through.
        text = io.TextIOWrapper(io.BytesIO(saved), "utf-8-sig", "surrogateescape").read()
        cleaned = text.encode(errors="surrogateescape")
        if saved:
            self._as_saved.append(cleaned if cleaned == saved else saved)  # one copy, in the usual case
        if cleaned:
            self._cleaned.append(cleaned)
        else:
            self._leave_out("empty", path)
        if _ESCAPED_BYTE.search(text):
            self._note("not UTF-8, so used as raw bytes", path)


def _abridged(paths: list[str]) -> str:
    rest = len(paths) - PATHS_SHOWN
    return ", ".join(paths[:PATHS_SHOWN]) + (f" and {rest:,} more (--json lists them all)" if rest > 0 else "")


def read_corpus(path: Path | None) -> Corpus:
    """A text file, the text files under a folder, or by default the source of Python's standard library."""
    corpus, source = Corpus(), path or Path(sysconfig.get_path("stdlib"))
    if path is None:
        files = [file for file in corpus.files_under(source, NOT_THE_LIBRARY) if file.suffix == ".py"]
    elif not path.exists():
        raise UsageError(f"the corpus {path} does not exist")
    else:
        files = list(corpus.files_under(path)) if path.is_dir() else [path]
    for file in files:
        corpus.add(file)
    if not corpus._cleaned:
        raise UsageError("; ".join([f"the corpus {source} has no text", *corpus.note_lines()]))
    if path is None:
        corpus.notes.clear()  # these files are not the user's
    return corpus
