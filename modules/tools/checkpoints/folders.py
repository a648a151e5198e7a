"""Finds a checkpoint's folder, here or on the hub, and makes a new one appear whole or not at all."""

import contextlib
import glob
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from te_norms.modules.tools.checkpoints.files import INDEX, WEIGHTS, shard_index
from te_norms.runtime.slow_paths import summary

HUB_KEYWORDS = ("revision", "subfolder", "cache_dir", "token", "local_files_only", "force_download")
_TOKENIZER = (
    "tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "*.model", "*.tiktoken",
    "tekken.json", "chat_template.*", "additional_chat_templates/*", "*processor_config.json",
)  # fmt: skip
_CODE = "*.py"


def _downloaded(name: str, patterns: list[str], subfolder: str = "", **options: Any) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [f"{subfolder}/{pattern}".lstrip("/") for pattern in patterns]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, **options), subfolder)
    except Exception as error:  # the hub's client has many kinds, and its HTTP library has more
        raise FileNotFoundError(f"{name!r} is no folder, and the hub did not give it: {summary(error)}") from error


def local_folder(name: str | os.PathLike[str], subfolder: str = "", **options: Any) -> Path:
    """A hub's checkpoint is downloaded, without any other copies of its weights."""
    if not isinstance(name, (str, os.PathLike)):
        raise TypeError(f"expected a folder or a model's name on the hub, got {type(name).__name__}")
    if os.path.isdir(name):
        if options.get("revision") is not None:
            raise ValueError(f"{name} is a folder, so it has no revision {options['revision']!r}")
        return Path(name, subfolder).absolute()
    if not isinstance(name, str) or os.path.isabs(name) or name.startswith(".") or os.path.exists(name):
        raise FileNotFoundError(f"there is no folder {name}")
    patterns = ["config.json", "generation_config.json", WEIGHTS, INDEX, _CODE, *_TOKENIZER]
    folder = _downloaded(name, patterns, subfolder, **options)
    shards = [glob.escape(shard) for shard in set(shard_index(folder).values())]
    return _downloaded(name, shards, subfolder, **options) if shards else folder


def copy_tokenizer(origin: str, folder: Path, config: Any) -> None:
    """With any processor, and any code that the configuration names."""
    if not origin:
        return
    patterns = [*_TOKENIZER, *([_CODE] if getattr(config, "auto_map", None) else [])]
    try:
        is_local = os.path.isdir(origin) or os.path.isabs(origin)
        home = (
            Path(origin) if is_local else _downloaded(origin, patterns, revision=getattr(config, "_commit_hash", None))
        )
        if not (paths := {path for pattern in patterns for path in home.glob(pattern) if path.is_file()}):
            raise FileNotFoundError(f"there is none in {origin}")
    except FileNotFoundError as error:
        warnings.warn(f"the checkpoint gets no tokenizer, so save one into it: {error}", stacklevel=2)
        return
    for path in paths:
        target = folder / path.relative_to(home)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)


def check_vacant(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder; an export overwrites nothing")


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A folder to write in, which takes the place of `folder` if the block succeeds."""
    check_vacant(folder)
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{folder.name}.", folder.parent) as scratch:
        stage = Path(scratch, "checkpoint")  # the temporary folder itself is private to its owner
        stage.mkdir()
        yield stage
        check_vacant(folder)
        if folder.exists():
            folder.rmdir()
        stage.rename(folder)
