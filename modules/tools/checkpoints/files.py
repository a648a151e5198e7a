"""The safetensors files of a checkpoint, whole or in shards."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_HEADER_START = 8  # after the header's length
_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu, "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip


def shard_index(folder: Path) -> dict[str, str]:
    """The file of each tensor. Empty if there is one file, which transformers also prefers to an index."""
    if (folder / WEIGHTS).is_file():
        return {}
    if not (folder / INDEX).is_file():
        raise FileNotFoundError(f"{folder} has neither {WEIGHTS} nor {INDEX}")
    try:
        return dict(json.loads((folder / INDEX).read_text(encoding="utf-8"))["weight_map"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / INDEX} is no index of shards: {error!r}") from error


def _first_lost(path: Path) -> str | None:
    """The first tensor that a truncated file lacks bytes of. safetensors does not say."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_HEADER_START), "little")
        try:
            header = json.loads(file.read(min(length, size)))
            ends = {name: entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"}
        except (ValueError, LookupError, TypeError, AttributeError):
            return None
    return next(
        (name for name in sorted(ends, key=ends.__getitem__) if _HEADER_START + length + ends[name] > size), None
    )


def _opened(path: Path, expected: list[str]) -> Any:
    from safetensors import SafetensorError, safe_open

    holds = f", which should hold {expected[0]!r}," if expected else ""
    if not path.is_file():
        raise FileNotFoundError(f"{path}{holds} is missing")
    try:
        return safe_open(path, "pt", backend="pread")  # a mapped file would stay in memory, and could change under us
    except SafetensorError as error:
        if lost := _first_lost(path):
            raise ValueError(f"{path} is truncated: it ends before {lost!r} does") from error
        raise ValueError(f"{path}{holds} is truncated, or is no safetensors file: {error}") from error


class Files:
    """`outlines` has each tensor's shape and dtype, on the meta device."""

    def __init__(self, folder: Path) -> None:
        self.outlines: dict[str, Tensor] = {}
        self._files: dict[str, Any] = {}
        index = shard_index(folder)
        for shard in sorted(set(index.values())) or [WEIGHTS]:
            expected = [name for name, place in index.items() if place == shard]
            file = _opened(folder / shard, expected)
            if absent := sorted(set(expected) - set(file.keys())):
                raise ValueError(f"{INDEX} places {absent[0]!r} in {folder / shard}, which lacks it")
            for name in file.keys():
                entry = file.get_slice(name)
                if entry.get_dtype() not in _DTYPES:
                    raise ValueError(f"{name!r} has the unknown format {entry.get_dtype()}")
                self.outlines[name] = torch.empty(entry.get_shape(), dtype=_DTYPES[entry.get_dtype()], device="meta")
                self._files[name] = file

    def read(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name)


def write_shards(folder: Path, entries: Iterable[dict[str, Tensor]], limit: int) -> None:
    """Holds one shard at a time, which huggingface_hub's splitting cannot. The tensors of an entry stay together."""
    from safetensors.torch import save_file

    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    total = size = 0

    def flush() -> None:
        save_file(pending, folder / f"{len(shards)}.part", {"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for entry in entries:
        added = sum(tensor.nbytes for tensor in entry.values())
        if pending and size + added > limit:
            flush()
            size = 0
        # Copies, since a view would keep all of its base, and safetensors refuses tensors that overlap.
        pending |= {name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in entry.items()}
        total, size = total + added, size + added
    flush()
    places: dict[str, str] = {}
    for number, names in enumerate(shards):
        shard = f"model-{number + 1:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else WEIGHTS
        # safetensors makes its files private, and a server may run as another user.
        (folder / f"{number}.part").rename(folder / shard).chmod(folder.stat().st_mode & 0o666)
        places |= dict.fromkeys(names, shard)
    if shards[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")
