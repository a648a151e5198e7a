"""Decides an export's format and which weights it casts, and then gives the files' tensors one by one."""

import re
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from te_norms.modules.conversion.experts_probe import has_experts_interface
from te_norms.modules.tools.checkpoints.formats import BLOCKS, ROWS, Format
from te_norms.modules.tools.checkpoints.renaming import Group, groups_to_file
from te_norms.modules.tools.checkpoints.scales import Tensors, decoded, reblocked
from te_norms.modules.tools.checkpoints.skeleton import convertible_weights
from te_norms.modules.tools.checkpoints.source import Source, some_of
from te_norms.quantization.formats import E4M3
from te_norms.quantization.spec import BLOCK_2D, ROW, Spec
from te_norms.quantization.weight import FP8Weight
from te_norms.runtime.checks import FLOAT_DTYPES

_JOINED = (r"\.[qkv]_proj\.weight$", r"\.(gate|up)_proj\.weight$")  # servers make one matrix of each set
_UNSTACKED = "Llama4TextExperts"  # compressed-tensors checkpoints hold a list of MLPs in its place


class Step(NamedTuple):
    group: Group
    outlines: Tensors  # what it gives the files, with no data
    in_fp8: bool


class Plan(NamedTuple):
    source: Source
    format: Format
    steps: list[Step]

    def ignored(self) -> list[str]:
        """The modules whose matrices stay in high precision. Loaders go by the files' names or by the model's."""
        tensors, tied = self.source.skeleton.tensors, self.source.skeleton.tied
        plain = {name: tensors[name] for name in tied}
        for step in self.steps:
            if not step.in_fp8:
                plain |= step.outlines | {name: tensors[name] for name in step.group.names}
        matrices = [
            name for name, t in plain.items() if t.dim() > 1 and (name.endswith("weight") or "experts." in name)
        ]
        return sorted({name.rpartition(".")[0] for name in matrices} - {""})

    def entries(self) -> Iterator[Tensors]:
        """Each is a tensor in high precision, or a weight with its scales."""
        rounded_again = []
        for group, _, in_fp8 in self.steps:
            for name, tensor in group.converted({name: self.source.read(name) for name in group.names}).items():
                if not in_fp8:
                    yield {name: decoded(tensor).contiguous()}
                    continue
                weight = None
                if isinstance(tensor, FP8Weight) and tensor.spec.dtype == E4M3:
                    weight = reblocked(tensor, self.format.block)
                if weight is None:
                    rounded_again += [name] if group.names[0] in self.source.stored else []
                    weight = _cast(tensor, self.format)
                yield {name: weight.codes, name + self.format.scale_suffix: weight.scale_inv}
        if rounded_again:
            why = f"they are not stored as the format {self.format.name!r} needs"
            warnings.warn(f"FP8 weights are rounded a second time ({some_of(rounded_again)}): {why}", stacklevel=2)


def _cast(tensor: Tensor, format: Format) -> FP8Weight:
    if isinstance(tensor, FP8Weight):
        tensor = tensor.dequantize(torch.float32)
    return FP8Weight.cast(tensor if tensor.dtype in FLOAT_DTYPES else tensor.float(), Spec(E4M3, format.block))


def _loads_from_fp8(model: torch.nn.Module, group: Group, outlines: Tensors) -> bool:
    """The formats know only the (out, in) matrices of linear layers, and experts that are saved as such."""
    path = group.names[0].rpartition(".")[0]
    # transformers misreads a matrix that it must split in several, and a layer whose own name ends in "weight".
    if len(group.names) > 1 or path.endswith("weight"):
        return False
    owner = model.get_submodule(path)
    are_matrices = all(outline.dim() == 2 and name.endswith(".weight") for name, outline in outlines.items())
    return are_matrices and (isinstance(owner, torch.nn.Linear) or has_experts_interface(owner))


def _steps(source: Source) -> list[Step]:
    model, tensors = source.skeleton.model, source.skeleton.tensors
    wanted = convertible_weights(model).intersection(source.chosen)
    stacks = [name for name in source.chosen if "experts." in name and tensors[name].dim() == 3]
    expected = {*wanted, *stacks, *source.stored}
    steps, unfit = [], []
    for group in groups_to_file(model, source.names):
        outlines = group.convert({name: tensors[name].detach() for name in group.names})
        in_fp8 = wanted.issuperset(group.names) and _loads_from_fp8(model, group, outlines)
        unfit += [name for name in group.names if name in expected and not in_fp8]
        steps.append(Step(group, outlines, in_fp8))
    if not any(step.in_fp8 for step in steps):
        why = f"the formats have no place for {some_of(unfit)}" if unfit else "te.convert casts none"
        raise ValueError(f"no weight of {source.skeleton.name} can be written in FP8: {why}")
    if unfit:
        warnings.warn(f"loaders read no FP8 for {some_of(unfit)}, so they are written in high precision", stacklevel=2)
    return steps


def _warn_of_mixed_sets(steps: list[Step]) -> None:
    for pattern in _JOINED:
        members = {name: step.in_fp8 for step in steps for name in step.outlines if re.search(pattern, name)}
        cast = {re.sub(pattern, "", name) for name, in_fp8 in members.items() if in_fp8}
        if mixed := [name for name, in_fp8 in members.items() if not in_fp8 and re.sub(pattern, "", name) in cast]:
            why = "vLLM and SGLang join q, k and v, and gate and up, and refuse a set that is only partly in FP8"
            warnings.warn(f"the skip of {some_of(mixed)} is kept, but {why}", stacklevel=2)


def _format(source: Source, steps: list[Step], asked: Format | None) -> Format:
    """transformers infers a block from the grid of scales, and so misreads or refuses a partial one."""
    ragged = {
        name: step
        for step in steps
        for name, outline in step.outlines.items()
        if step.in_fp8 and any(size % side for size, side in zip(outline.shape, BLOCK_2D, strict=True))
    }
    if asked is None:
        blocks = set(source.stored.values())
        keeps_blocks = source.has_blocks and blocks == {BLOCK_2D}
        asked = BLOCKS if keeps_blocks or not (ragged or ROW in blocks) else ROWS
    if asked is BLOCKS and ragged:
        name, step = next(iter(ragged.items()))
        fault = f"{name!r} has shape {tuple(step.outlines[name].shape)}, which is not whole 128x128 blocks"
        if any(source.stored.get(name) != BLOCK_2D for step in ragged.values() for name in step.group.names):
            raise ValueError(f"{fault}, so loaders would misread the format 'fp8': use {ROWS.name!r}")
        warnings.warn(f"{fault}. It keeps its bytes, but not every loader reads such a weight", stacklevel=2)
    if asked is ROWS and any(type(module).__name__ == _UNSTACKED for module in source.skeleton.model.modules()):
        raise ValueError(f"loaders of {ROWS.name!r} expect another layout for {_UNSTACKED}: use {BLOCKS.name!r}")
    return asked


def plan_export(source: Source, format: Format | None) -> Plan:
    steps = _steps(source)
    plan = Plan(source, _format(source, steps, format), steps)
    _warn_of_mixed_sets(steps)
    return plan
