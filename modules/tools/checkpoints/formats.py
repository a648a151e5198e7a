"""The `quantization_config` of each format: what we write, and what we accept."""

from collections.abc import Callable
from typing import Any, NamedTuple

from te_norms.quantization.spec import BLOCK_2D, MX_BLOCK, ROW, TENSOR
from te_norms.quantization.weight_codes import Block

Config = dict[str, Any]


class Format(NamedTuple):
    name: str
    block: Block
    scale_suffix: str  # after the weight's name
    config: Callable[[list[str]], Config]  # from the modules that stay in high precision


def _blocks_config(ignored: list[str]) -> Config:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(BLOCK_2D),
        "modules_to_not_convert": ignored,
        "ignored_layers": ignored,  # older releases of vLLM read only this
    }


def _rows_config(ignored: list[str]) -> Config:
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "channel", "dynamic": False},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignored,
    }


BLOCKS = Format("fp8", BLOCK_2D, "_scale_inv", _blocks_config)
ROWS = Format("compressed-tensors", ROW, "_scale", _rows_config)
FORMATS = {each.name: each for each in (BLOCKS, ROWS)}


def format_named(name: str | None) -> Format | None:
    if name is not None and not (isinstance(name, str) and name in FORMATS):
        raise ValueError(f"unknown format {name!r}; the formats are {' and '.join(map(repr, FORMATS))}")
    return None if name is None else FORMATS[name]


def _sized_block(size: Any) -> Block:
    for block in (BLOCK_2D, MX_BLOCK):
        if isinstance(size, (list, tuple)) and tuple(size) == block:
            return block
    raise ValueError(f"its scale blocks are {size}, and not {list(BLOCK_2D)} or {list(MX_BLOCK)}")


def _group_block(weights: Config) -> Block:
    if (kind := (weights.get("type"), weights.get("num_bits"))) != ("float", 8):
        raise ValueError(f"its weights are {kind[1]}-bit {kind[0]}")
    if not weights.get("symmetric", True) or weights.get("actorder") in ("group", True):
        raise ValueError("its weights have zero points, or reordered columns")
    strategy = weights.get("strategy") or "tensor"
    if strategy in ("block", "group"):
        return _sized_block(weights.get("block_structure") if strategy == "block" else [1, weights.get("group_size")])
    if strategy not in ("tensor", "channel"):
        raise ValueError(f"its weights have the strategy {strategy!r}")
    return TENSOR if strategy == "tensor" else ROW


def declared_blocks(config: Config) -> list[Block]:
    """The scale blocks that a checkpoint's weights may have. The error says why we cannot read it."""
    method = config.get("quant_method")
    if method in ("fp8", "mxfp8"):
        size = config.get("weight_block_size")
        return [_sized_block(size) if size else TENSOR if method == "fp8" else MX_BLOCK]
    if method != "compressed-tensors":
        raise ValueError(f"its quant_method is {method!r}, and not 'fp8', 'mxfp8' or 'compressed-tensors'")
    if config.get("transform_config"):
        raise ValueError("it has a transform_config, which rotates the weights")
    if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"its weights are stored as {sparse!r}")
    groups = (config.get("config_groups") or {}).values()
    if not (weights := [group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")]):
        raise ValueError("none of its config_groups describes weights")
    return list(dict.fromkeys(map(_group_block, weights)))


def take_quantization(config: Any) -> Config | None:
    """Removes it from a model's configuration, where a model with several parts may keep it in that of its text."""
    found = [vars(holder).pop("quantization_config", None) for holder in (config, config.get_text_config(decoder=True))]
    return found[0] or found[1]
