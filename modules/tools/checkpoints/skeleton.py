"""The stock model that a configuration describes, with no data. It says what a loader will look for."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from te_norms.modules.conversion.selection import exclusions
from te_norms.modules.conversion.survey import WITH_GEMMS, survey


def convertible_weights(model: nn.Module) -> set[str]:
    """The names of the weights that `convert` would multiply in FP8: so no head, embedding or router."""
    verdicts = survey(model, exclusions(model, None, include_head=False), skip_small=False)
    return {
        name
        for prefix, module in model.named_modules(remove_duplicate=False)
        if module in verdicts and verdicts[module].change in WITH_GEMMS
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if not name.endswith("bias") and parameter.dim() > 1
    }


class Skeleton:
    def __init__(self, model_class: Any, config: Any) -> None:
        from transformers.initialization import meta_device_safe_creation_ops

        self.config = config
        for part in filter(None, (getattr(config, name) for name in config.sub_configs)):
            part.dtype = config.dtype  # as every load sets it
        config = copy.deepcopy(config)
        config._attn_implementation = "eager"  # another may need a package, or a GPU
        with torch.device("meta"), meta_device_safe_creation_ops():
            self.model = model_class(config)
        self.tensors: dict[str, Tensor] = self.model.state_dict(keep_vars=True)
        for name in self.model._keys_to_ignore_on_save or ():
            self.tensors.pop(name, None)
        leaders: dict[int, str] = {}
        for name in sorted(self.tensors, key=self.model.all_tied_weights_keys.__contains__):
            leaders.setdefault(id(self.tensors[name]), name)
        self.tied = {name: leaders[id(t)] for name, t in self.tensors.items() if leaders[id(t)] != name}

    @property
    def name(self) -> str:
        return type(self.model).__name__

    def is_parameter(self, name: str) -> bool:
        return isinstance(self.tensors[name], nn.Parameter)

    def untied(self, name: str) -> "Skeleton":
        """For values in which `name` has parted from the tensor that it is tied to, as a head that was tuned has."""
        config = copy.deepcopy(self.config)
        config.tie_word_embeddings = config.get_text_config(decoder=True).tie_word_embeddings = False
        skeleton = Skeleton(type(self.model), config)
        if name in skeleton.tied:
            raise ValueError(f"{name!r} differs from {self.tied[name]!r}, and {self.name} always ties the two")
        return skeleton
