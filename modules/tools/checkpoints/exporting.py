"""`export` and `fp8_state_dict`."""

import copy
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from te_norms.modules.tools.checkpoints.files import write_shards
from te_norms.modules.tools.checkpoints.folders import check_vacant, copy_tokenizer, staged
from te_norms.modules.tools.checkpoints.formats import format_named
from te_norms.modules.tools.checkpoints.from_model import model_source
from te_norms.modules.tools.checkpoints.plan import Plan, plan_export
from te_norms.modules.tools.checkpoints.scales import Tensors

SHARD_SIZE = "5GB"


def shard_bytes(size: int | str) -> int:
    from transformers.utils.hub import convert_file_size_to_int

    try:
        count = convert_file_size_to_int(size) if type(size) in (int, str) else 0
    except ValueError:
        count = 0
    if count <= 0:
        raise ValueError(f"max_shard_size must be a positive number of bytes, or a size such as '5GB', got {size!r}")
    return count


def write_checkpoint(plan: Plan, entries: Iterable[Tensors], folder: Path, limit: int) -> None:
    source, config = plan.source, copy.deepcopy(plan.source.skeleton.config)
    config.quantization_config = plan.format.config(plan.ignored())
    with staged(folder) as stage:
        config.save_pretrained(stage)
        if source.generation_config is not None:
            # Its `save_pretrained` refuses settings that many published models have.
            source.generation_config.to_json_file(stage / "generation_config.json")
        write_shards(stage, entries, limit)
        copy_tokenizer(source.origin, stage, config)


def _write_from_all_ranks(plan: Plan, folder: Path, limit: int) -> None:
    """The first rank writes. Whatever befalls it, it takes part in every gather, and then all raise its error."""
    entries, outcome = plan.entries(), list[Any]([None])
    if dist.get_rank() == 0:
        try:
            write_checkpoint(plan, entries, folder, limit)
        except Exception as error:
            outcome = [error]
    try:
        for _ in entries:
            pass
    except ValueError as error:  # about values that the first rank has too
        outcome = [outcome[0] or error]
    dist.broadcast_object_list(outcome)
    if outcome[0] is not None:
        raise outcome[0]


def export(
    model: nn.Module,
    folder: str | os.PathLike[str],
    format: str | None = None,
    *,
    max_shard_size: int | str = SHARD_SIZE,
) -> str:
    """Writes a transformers model as an FP8 checkpoint, with its configuration and tokenizer, and returns the format.

    The model may be converted, stored in FP8, compiled or wrapped by PEFT, and does not change. Active LoRA adapters
    are merged into what is written. Under FSDP2 every rank must call it, and the first one writes.

    Args:
        folder: must be new or empty. It appears whole or not at all.
        format: `"fp8"` has a scale for each 128x128 block, and `"compressed-tensors"` one for each row. The default
            is the one that keeps the bytes of stored weights, or else `"fp8"` if the model's sizes allow it.
    """
    asked, limit, path = format_named(format), shard_bytes(max_shard_size), Path(folder)
    source = model_source(model)
    if source.is_sharded:
        _write_from_all_ranks(plan := plan_export(source, asked), path, limit)
    else:
        check_vacant(path)
        plan = plan_export(source, asked)
        write_checkpoint(plan, plan.entries(), path, limit)
    return plan.format.name


def fp8_state_dict(model: nn.Module, format: str | None = None) -> dict[str, Tensor]:
    """The names and tensors of the files that `export` writes, on the model's device.

    As in `state_dict`, a tensor that needs no change shares the model's memory. Under FSDP2 every rank must call it,
    and each gets all the tensors.
    """
    asked = format_named(format)
    plan = plan_export(model_source(model), asked)
    return {name: tensor for entry in plan.entries() for name, tensor in entry.items()}
