"""Transformer Engine's NVFP4 recipe, for programs that import it, build it or test for it without running it."""

from dataclasses import dataclass

from te_norms.quantization.formats import Format
from te_norms.quantization.recipes import BACKWARD_OVERRIDES, Recipe
from te_norms.runtime.checks import check_choice

_SCOPES = ("none", "weights", "activations", "all")
_CHOICES = {
    "nvfp4_4over6": _SCOPES,
    "nvfp4_4over6_e4m3_use_256": _SCOPES,
    "nvfp4_4over6_err_mode": ("MAE", "MSE"),
    "fp4_format": (Format.E2M1,),
    "fp8_format": (Format.E4M3,),
    "backward_override": BACKWARD_OVERRIDES,
}


@dataclass
class NVFP4BlockScaling(Recipe):
    """It has no scheme: whatever would run it raises `NotImplementedError`."""

    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    row_scaled_activation: bool = False
    nvfp4_4over6: str = "none"
    nvfp4_4over6_e4m3_use_256: str = "all"
    nvfp4_4over6_err_mode: str = "MAE"
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)

    def nvfp4(self) -> bool:
        return True
