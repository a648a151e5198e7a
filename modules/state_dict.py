"""Scaling state in a module's state dict, under `_extra_state`: present only with delayed scaling, optional on load."""

from typing import Any

import torch
from torch import Tensor, nn

from te_norms.quantization import checkpoint_format
from te_norms.quantization.checkpoint_format import SavedState
from te_norms.quantization.delayed import ScalingState

KEY = "_extra_state"


class ScalingStateInDict(nn.Module):
    _scaling: ScalingState
    _groups = 1  # Transformer Engine keeps scales for each

    def _device(self) -> torch.device:
        return next(self.parameters()).device

    def _saves_scaling_state(self) -> bool:
        return self._scaling.allocated and self._scaling.in_use

    # torch.distributed.checkpoint looks for these two methods.
    def get_extra_state(self) -> Tensor | None:
        return checkpoint_format.pack(self._scaling) if self._saves_scaling_state() else None

    def set_extra_state(self, state: Any) -> None:
        self._install(self._checked(state, KEY))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if destination.get(prefix + KEY) is None:
            destination.pop(prefix + KEY, None)

    def _checked(self, saved: Any, key: str) -> SavedState | None:
        scaling = self._scaling
        try:
            state = (
                saved if isinstance(saved, SavedState) else checkpoint_format.unpack(saved, scaling.gemms, self._groups)
            )
            if state and scaling.in_use and scaling.rule and state.history.shape[1] != scaling.rule.history_len:
                raise ValueError(
                    f"its history has length {state.history.shape[1]}, "
                    f"and the recipe has amax_history_len={scaling.rule.history_len}"
                )
        except ValueError as error:
            raise ValueError(f"cannot load the FP8 scaling state {key!r}: {error}") from None
        return state

    def _install(self, saved: SavedState | None) -> None:
        state = self._scaling
        if saved is not None:
            device = self._device()
            if not state.in_use:  # a rule that it was only readied for
                state.rule = None
            state.install(*saved, torch.device("cpu") if device.type == "meta" else device)
            state.in_use = True
        elif state.allocated:
            state.reset(state.history.shape[1], state.scale.device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        key = prefix + KEY
        try:
            saved = self._checked(state_dict.get(key), key)  # before any parameter has changed
        except ValueError as error:
            raise RuntimeError(str(error)) from None
        if not any(name.startswith(prefix) for name in state_dict) and self._saves_scaling_state():
            saved = self._checked(self.get_extra_state(), key)  # a partial load that has nothing for this module
        super()._load_from_state_dict({**state_dict, key: saved}, prefix, *args, **kwargs)


def drop_empty_extra_state(state_dict: dict[str, Any], prefix: str, unused_slots: int = 0) -> None:
    """For modules with no scaling state, whose Transformer Engine twins save an empty one, or `unused_slots` scales."""
    if checkpoint_format.is_empty(state_dict.get(prefix + KEY), unused_slots):
        state_dict.pop(prefix + KEY, None)
