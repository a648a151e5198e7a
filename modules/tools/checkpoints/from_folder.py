"""A checkpoint as a `Source`. Every name and shape is checked before any data is read."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from te_norms.modules.tools.checkpoints.files import Files
from te_norms.modules.tools.checkpoints.formats import take_quantization
from te_norms.modules.tools.checkpoints.renaming import Group, groups_from_file, groups_to_file
from te_norms.modules.tools.checkpoints.scales import Tensors, decoded
from te_norms.modules.tools.checkpoints.skeleton import Skeleton
from te_norms.modules.tools.checkpoints.source import Source, check_finite, some_of
from te_norms.modules.tools.checkpoints.stored_tensors import StoredTensors
from te_norms.quantization.spec import BLOCK_2D
from te_norms.runtime.checks import FLOAT_DTYPES

_OLD_BUFFERS = (r"\.inv_freq$", r"\.position_ids$")  # models compute these now


def _config(folder: Path, trust_remote_code: bool, overrides: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder} has no config.json")
    options = {"trust_remote_code": trust_remote_code, "return_unused_kwargs": True}
    config, unused = AutoConfig.from_pretrained(folder, **options, **overrides)
    if refused := [name for name in overrides if name in unused or name == "quantization_config"]:
        raise TypeError(f"load_pretrained does not take {refused[0]!r}")
    return config


def _model_class(config: Any, trust_remote_code: bool) -> Any:
    import transformers

    name = (config.architectures or [""])[0]
    if type(config).__module__.startswith("transformers.") and hasattr(transformers, name):
        return getattr(transformers, name)
    with torch.device("meta"):
        return type(transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code))


def _fault(skeleton: Skeleton, name: str, outlines: Tensors) -> ValueError:
    """Why the files do not give the model's tensor `name`. Of many experts, it names the one at fault."""
    (group,) = groups_to_file(skeleton.model, [name])
    expected = {name: skeleton.tensors[name]}
    for part, needed in (expected if name in outlines else group.convert(expected)).items():
        if part not in outlines:
            return ValueError(f"the checkpoint lacks {part!r}, which {skeleton.name} needs")
        if outlines[part].shape != needed.shape:
            shapes = f"{tuple(outlines[part].shape)}, and {skeleton.name} needs {tuple(needed.shape)}"
            return ValueError(f"{part!r} has shape {shapes}")
    return ValueError(f"the checkpoint's tensors do not add up to {name!r} of {tuple(expected[name].shape)}")


def _providers(skeleton: Skeleton, outlines: Tensors) -> dict[str, Group]:
    """The group of the files' tensors that gives each of the model's."""
    providers: dict[str, Group] = {}
    unused: list[str] = []
    for target, group in groups_from_file(skeleton.model, outlines).items():
        if target not in skeleton.tensors:
            unused += group.names
            continue
        try:
            results = group.convert({name: torch.empty(outlines[name].shape, device="meta") for name in group.names})
        except RuntimeError as error:
            raise _fault(skeleton, target, outlines) from error
        for name in results.keys() & skeleton.tensors.keys():
            if results[name].shape != skeleton.tensors[name].shape:
                raise _fault(skeleton, name, outlines)
            providers[name] = group
    given = {skeleton.tied.get(name, name) for name in providers}
    for name in skeleton.tensors:
        if skeleton.is_parameter(name) and skeleton.tied.get(name, name) not in given:
            raise _fault(skeleton, name, outlines)
    if unused := [name for name in unused if not any(re.search(pattern, name) for pattern in _OLD_BUFFERS)]:
        warnings.warn(f"{skeleton.name} has no use for {some_of(unused)} of the checkpoint's tensors", stacklevel=2)
    return providers


def _main_dtype(config: Any, outlines: Tensors) -> torch.dtype:
    found = (outline.dtype for outline in sorted(outlines.values(), key=Tensor.numel, reverse=True))
    return next((dtype for dtype in (config.dtype, *found) if dtype in FLOAT_DTYPES), torch.bfloat16)


def folder_source(folder: Path, trust_remote_code: bool = False, **overrides: Any) -> Source:
    """`overrides` replace fields of the configuration."""
    from transformers import GenerationConfig

    config = _config(folder, trust_remote_code, overrides)
    tensors = StoredTensors(Files(folder), take_quantization(config))
    config.dtype = dtype = _main_dtype(config, tensors.outlines)
    skeleton = Skeleton(_model_class(config, trust_remote_code), config)
    providers = _providers(skeleton, tensors.outlines)
    latest: Tensors = {}  # the rest of a group's results, until they are asked for

    def read(name: str) -> Tensor:
        if name not in latest:
            latest.clear()
            parts = {part: tensors.read(part, dtype) for part in providers[name].names}
            for part, tensor in parts.items() if skeleton.is_parameter(name) else ():
                check_finite(part, tensor)
            latest.update(providers[name].converted(parts))
        return latest.pop(name)

    for follower, leader in skeleton.tied.items():
        if follower in skeleton.tied and follower in providers and leader in providers:
            if not torch.equal(*(decoded(read(name)).to(dtype) for name in (follower, leader))):
                skeleton = skeleton.untied(follower)
    # Of tied tensors, the files may hold either.
    held = {leader: name for name, leader in skeleton.tied.items() if name in providers}
    held |= {name: name for name in providers if name not in skeleton.tied}
    names = [name for name in skeleton.tensors if name in held]
    stored = {name: block for name in names if (block := tensors.blocks.get(providers[held[name]].names[0]))}
    has_generation = (folder / "generation_config.json").is_file()
    generation = GenerationConfig.from_pretrained(folder) if has_generation else None
    has_blocks = set(stored.values()) == {BLOCK_2D}
    return Source(
        skeleton, names, lambda name: read(held[name]), stored or names, stored, has_blocks, generation, str(folder)
    )
