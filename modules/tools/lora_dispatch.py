"""Has PEFT wrap our native and converted layers. Its only registry of layer types belongs to a single config."""

import copy
import functools
from typing import Any

from te_norms.modules.conversion.adapted import adapt
from te_norms.modules.linear import LayerNormLinear, Linear
from te_norms.modules.stored_parameters import StoredParameters
from te_norms.runtime.imports import when_imported

_TARGETS = (Linear, LayerNormLinear)


def _config_for(target: Any, config: Any) -> Any:
    """For one of our modules, a copy that registers our layer, unless the caller has registered another."""
    base = target.get_base_layer() if hasattr(target, "get_base_layer") else target
    if not isinstance(base, _TARGETS) or isinstance(base, tuple(config._custom_modules or ())):
        return config
    from te_norms.modules.tools.lora import LoraLinear, check_config

    check_config(base, config)
    config = copy.copy(config)
    config._custom_modules = {type(base): LoraLinear}
    return config


def _extend_dispatch(module: Any) -> None:
    create = module.LoraModel._create_new_module

    @functools.wraps(create)
    def create_new_module(lora_config: Any, adapter_name: str, target: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("parameter_name") is None:  # `target_parameters` has a wrapper of its own
            lora_config = _config_for(target, lora_config)
        wrapper = create(lora_config, adapter_name, target, *args, **kwargs)
        adapt(wrapper)
        return wrapper

    module.LoraModel._create_new_module = staticmethod(create_new_module)


def _extend_copies(module: Any) -> None:
    """The copies of `modules_to_save` are trained, and saved for a model that may know nothing of FP8."""
    update = module.ModulesToSaveWrapper.update

    @functools.wraps(update)
    def update_and_decode(self: Any, *args: Any, **kwargs: Any) -> None:
        update(self, *args, **kwargs)
        for part in self.modules_to_save.modules():
            if isinstance(part, StoredParameters):
                part._decode_weights()

    module.ModulesToSaveWrapper.update = update_and_decode


@functools.cache
def accept_lora_targets() -> None:
    when_imported("peft.tuners.lora.model", _extend_dispatch)
    when_imported("peft.utils.other", _extend_copies)
