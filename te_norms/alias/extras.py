"""Names from Transformer Engine's inner modules that programs use, and that only the alias has."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from te_norms.gemm import availability
from te_norms.modules.base import FP8Module as TransformerEngineBaseModule
from te_norms.quantization.autocast import HIGH_PRECISION, Settings, enclosing_settings, resolve
from te_norms.quantization.recall import ForwardMemory
from te_norms.quantization.recipes import Recipe
from te_norms.quantization.recipes import get_default_recipe as get_default_fp8_recipe

__all__ = [
    "CudaRNGStatesTracker",
    "FP8GlobalStateManager",
    "TransformerEngineBaseModule",
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "get_default_fp8_recipe",
]

check_fp8_support = functools.partial(availability.is_fp8_available, True)
check_fp8_block_scaling_support = functools.partial(availability.is_fp8_block_scaling_available, True)
check_mxfp8_support = functools.partial(availability.is_mxfp8_available, True)
check_nvfp4_support = functools.partial(availability.is_nvfp4_available, True)

_ANSWERS: ForwardMemory[Settings | None] = ForwardMemory()


def _settings() -> Settings:
    """A recompute gets the answers that its forward got, or code that branches on them would take another branch."""
    return (enclosing_settings() if torch.compiler.is_compiling() else resolve(_ANSWERS, None)) or HIGH_PRECISION


class _ExplainsMissing(type):
    def __getattr__(cls, name: str) -> Any:
        raise AttributeError(f"te_norms stands in for Transformer Engine, and its {cls.__name__} has no {name}")


class FP8GlobalStateManager(metaclass=_ExplainsMissing):
    """Describes this thread's innermost `autocast`. Scales belong to their modules, so there are no global buffers."""

    is_fp8_available = staticmethod(check_fp8_support)
    is_fp8_block_scaling_available = staticmethod(check_fp8_block_scaling_support)
    is_mxfp8_available = staticmethod(check_mxfp8_support)
    is_nvfp4_available = staticmethod(check_nvfp4_support)

    @staticmethod
    def is_fp8_enabled() -> bool:
        return _settings().enabled

    @staticmethod
    def is_fp8_calibration() -> bool:
        return _settings().calibrating

    @staticmethod
    def get_fp8_recipe() -> Recipe:
        recipe = _settings().recipe
        return get_default_fp8_recipe() if recipe is None else recipe

    @staticmethod
    def get_fp8_group() -> Any:
        return _settings().group


def _default_generator() -> torch.Generator:
    if not torch.cuda.is_available():
        return torch.default_generator
    index = torch.cuda.current_device()  # first, since it fills `default_generators`
    return torch.cuda.default_generators[index]


class CudaRNGStatesTracker:
    """Named streams of random numbers for the current GPU, or for the CPU where there is none."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.states_: dict[str, Tensor] = {}
        self.seeds_: set[int] = set()

    def get_states(self) -> dict[str, Tensor]:
        return dict(self.states_)

    def set_states(self, states: Mapping[str, Tensor]) -> None:
        self.states_ = dict(states)

    def add(self, name: str, seed: int) -> None:
        if name in self.states_ or seed in self.seeds_:
            taken = f"the name {name!r}" if name in self.states_ else f"the seed {seed}"
            raise RuntimeError(f"this tracker already has a stream with {taken}")
        self.states_[name] = torch.Generator(_default_generator().device).manual_seed(seed).get_state()
        self.seeds_.add(seed)

    @contextlib.contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Draws from the named stream, and leaves the default one where it was."""
        if name not in self.states_:
            raise KeyError(f"this tracker has no stream named {name!r}: call add(name, seed) first")
        generator = _default_generator()
        outer = generator.get_state()
        generator.set_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = generator.get_state()
            generator.set_state(outer)
