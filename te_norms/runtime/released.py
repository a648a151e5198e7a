"""What it takes to keep the names of earlier releases, and to load their pickles.

A pickle names our modules and holds our private attributes. When such a class moves, or one of its attributes changes,
add that here and save a new sample for `tests/released`. Option tuples are saved by position, so new fields go last and
have defaults.
"""

import sys
from typing import Any

from te_norms.runtime.options import decode

_MOVED_MODULES = {
    "te_norms.modules.comparison": "te_norms.modules.tools.comparison",
    "te_norms.modules.graphs": "te_norms.modules.tools.graphs",
    "te_norms.modules.recompute": "te_norms.modules.tools.recompute",
    "te_norms.modules.monitoring": "te_norms.modules.tools.monitoring",
    "te_norms.quantization.model_init": "te_norms.modules.model_init",
    "te_norms.modules.weight_cache": "te_norms.modules.block.weight_cache",
}
RELEASED_OP_NAMES = {"norm_rebuild": "norm_replay"}  # users name our ops in checkpoint policies
# Version 1 kept options as text. All but a spec are derived again from the object's other attributes.
_TEXT_ATTRIBUTES = ("_spec_text", "_text", "text")


def register_moved_modules() -> None:
    sys.modules.update({old: sys.modules[new] for old, new in _MOVED_MODULES.items()})


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """The pickled attributes of a recipe, a quantizer, a `QuantizedTensor`, or a module's `Boundary`."""
    kept = {name: value for name, value in state.items() if name not in _TEXT_ATTRIBUTES}
    return kept | {"_spec": decode(state["_spec_text"])} if "_spec_text" in state else kept


def upgraded_module(state: dict[str, Any]) -> dict[str, Any]:
    """The pickled attributes of a module. It must then derive its `_structure`, if it has one."""
    kept = {name: value for name, value in state.items() if name not in ("_options_text", "_layout_text")}
    if "_added" in state:  # the attributes that `revert` deletes
        kept["_added"] = tuple(name for name in state["_added"] if name in kept)
        kept["_added"] += ("_structure",) * ("_layout_text" in state)
    return kept


def upgraded_mlp(state: dict[str, Any]) -> dict[str, Any]:
    """The pickled attributes of a converted MLP, once described by its family. It must then set its `_plan`."""
    kept = {name: value for name, value in state.items() if name == "_added" or name not in state["_added"]}
    return kept | {"_added": ("_plan",)}
