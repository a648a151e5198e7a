"""Recipes. Each only describes: it gives a `Scheme`, with a spec for the inputs, the weights and the gradients."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from te_norms.quantization.formats import E4M3, E5M2, Format
from te_norms.quantization.quantizers import block_of_dimension, checked_epsilon, scale_rule
from te_norms.quantization.scheme import DelayedRule, Scheme, rule_key
from te_norms.quantization.spec import MX_BLOCK, ROW, TENSOR, Spec
from te_norms.runtime.checks import check_choice, check_size, refuse_unless_default
from te_norms.runtime.options import constants
from te_norms.runtime.released import upgraded

_ALWAYS_UNSUPPORTED: dict[str, object] = {"fp8_dpa": False, "fp8_mha": False}
BACKWARD_OVERRIDES = (None, "high_precision", "dequantized")
_NO_OVERRIDE = (False, False, False)


# Tuples, since Dynamo cannot trace a constructor that has a dataclass as a default.
class MMParams(NamedTuple):
    """`use_split_accumulator=False` lets Hopper's FP8 GEMM sum in less than fp32, which is faster."""

    use_split_accumulator: bool = True


class QParams(NamedTuple):
    """Overrides a recipe's scale rule for one kind of tensor. A recipe refuses the last three, which are NVFP4's."""

    power_2_scale: bool = False
    amax_epsilon: float = 0.0
    random_hadamard_transform: bool = False
    stochastic_rounding: bool = False
    fp4_2d_quantization: bool = False


_NVFP4_FIELDS = ("random_hadamard_transform", "stochastic_rounding", "fp4_2d_quantization")
_FAST, _FULL = MMParams(False), MMParams(True)


def _refuse_fields(owner: object, defaults: dict[str, object]) -> None:
    refuse_unless_default(type(owner).__name__, {name: getattr(owner, name) for name in defaults}, defaults)


@dataclass(kw_only=True)
class Recipe:
    """The base of all recipes. Fields may be assigned later; each assignment is checked as the constructor checks."""

    fp8_dpa: bool = dataclasses.field(default=False, repr=False)
    fp8_mha: bool = dataclasses.field(default=False, repr=False)
    backward_override: str | None = dataclasses.field(default=None, repr=False)
    if TYPE_CHECKING:  # derived from the fields
        _scheme: ClassVar[Scheme]
        _rule: ClassVar[DelayedRule | None]
        _rule_key: ClassVar[str]  # empty without a rule

    def __post_init__(self) -> None:
        _refuse_fields(self, _ALWAYS_UNSUPPORTED)
        check_choice("backward_override", self.backward_override, BACKWARD_OVERRIDES)
        scheme, rule = self._describe(), self._delayed_rule()
        object.__setattr__(self, "_rule", rule)
        object.__setattr__(self, "_rule_key", "" if rule is None else rule_key(*constants(rule)))
        object.__setattr__(self, "_scheme", scheme)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.__dict__.update(upgraded(fields))
        self.__post_init__()  # a rule's key holds in one process only

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(self, "_scheme"):
            object.__setattr__(self, name, value)
            return
        dataclasses.replace(self, **{name: value})  # raises before anything has changed
        object.__setattr__(self, name, value)
        self.__post_init__()

    def _describe(self) -> Scheme:
        raise NotImplementedError("Recipe is a base class: use one of its subclasses")

    def _delayed_rule(self) -> DelayedRule | None:
        return None

    def delayed(self) -> bool:
        return isinstance(self, DelayedScaling)

    def float8_current_scaling(self) -> bool:
        return isinstance(self, Float8CurrentScaling)

    def float8_per_tensor_scaling(self) -> bool:
        return self.delayed() or self.float8_current_scaling()

    def float8_rowwise_scaling(self) -> bool:
        return isinstance(self, Float8RowwiseScaling)

    def float8_block_scaling(self) -> bool:
        return isinstance(self, Float8BlockScaling)

    def mxfp8(self) -> bool:
        return isinstance(self, MXFP8BlockScaling)

    def nvfp4(self) -> bool:
        return False

    def custom(self) -> bool:
        return False


def _check_type(name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"{name} must be a {expected.__name__}, got {value!r}")


def _dtypes(fp8_format: Format) -> tuple[torch.dtype, torch.dtype, torch.dtype]:
    """For the input, the weight and the gradient. Pure E5M2 is refused: there is no GEMM for it."""
    check_choice("fp8_format", fp8_format, (Format.E4M3, Format.HYBRID))
    return E4M3, E4M3, E5M2 if fp8_format is Format.HYBRID else E4M3


@dataclass
class DelayedScaling(Recipe):
    """One scale for each tensor, from the amaxes of earlier steps, so that a cast takes a single pass.

    The scale is divided by `2 ** margin`. `amax_history_len` steps are remembered. `reduce_amax` takes the maximum
    over the ranks.
    `amax_compute_algo` is `"max"`, `"most_recent"` or `f(history)`, where `history` has one column for each tensor, the
    newest amax in row 0 and the others oldest first.
    `scaling_factor_compute_algo` is `f(amax, scale, fp8_max, recipe)`.
    `interval` and `override_linear_precision` are early Transformer Engine's, and accepted where they change nothing.
    """

    margin: float = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[[Tensor], Tensor] = "max"
    scaling_factor_compute_algo: Callable[[Tensor, Tensor, float, "DelayedScaling"], Tensor] | None = None
    reduce_amax: bool = True
    _: dataclasses.KW_ONLY
    interval: int = dataclasses.field(default=1, repr=False, compare=False)
    override_linear_precision: Sequence[bool] = dataclasses.field(default=_NO_OVERRIDE, repr=False, compare=False)

    def _describe(self) -> Scheme:
        _refuse_fields(self, {"backward_override": None})  # its scales move once a gradient's amax has been seen
        if self.interval != -1:  # Transformer Engine's default while it was deprecated
            _refuse_fields(self, {"interval": 1})
        if self.override_linear_precision != list(_NO_OVERRIDE):  # a YAML or JSON setting gives a list
            _refuse_fields(self, {"override_linear_precision": _NO_OVERRIDE})
        x, weight, gradient = _dtypes(self.fp8_format)
        return Scheme(Spec(x), Spec(weight), Spec(gradient), (True, False, False), delayed=True)

    def _delayed_rule(self) -> DelayedRule:
        check_size("amax_history_len", self.amax_history_len)
        _check_type("reduce_amax", self.reduce_amax, bool)
        if not math.isfinite(self.margin) or abs(self.margin) > 64:
            raise ValueError(f"margin must be between -64 and 64, got {self.margin}")
        if not callable(self.amax_compute_algo):
            check_choice("amax_compute_algo, unless callable,", self.amax_compute_algo, ("max", "most_recent"))
        custom = self.scaling_factor_compute_algo
        if custom is not None and not callable(custom):
            raise TypeError(f"scaling_factor_compute_algo must be callable or None, got {custom!r}")
        if custom is not None and torch.compiler.is_dynamo_compiling():
            raise NotImplementedError("construct a recipe with a scaling_factor_compute_algo outside compiled code")
        compute_scale = None if custom is None else _WithRecipe(custom, self)
        formats = _dtypes(self.fp8_format)[1:]
        return DelayedRule(
            self.amax_history_len, self.margin, *formats, self.amax_compute_algo, compute_scale, self.reduce_amax
        )


class _WithRecipe:
    def __init__(self, function: Callable[..., Tensor], recipe: Recipe) -> None:
        self.function, self.recipe = function, recipe

    def __call__(self, amax: Tensor, scale: Tensor, fp8_max: float) -> Tensor:
        return self.function(amax, scale, fp8_max, self.recipe)

    def __repr__(self) -> str:
        return f"{self.function!r} with {self.recipe!r}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _WithRecipe) and (self.function, self.recipe) == (other.function, other.recipe)

    def __hash__(self) -> int:
        return hash(self.function)


@dataclass(kw_only=True)
class _FromCurrentAmax(Recipe):
    """The fields of the recipes that compute `fp8_max / amax` from the tensor in hand."""

    fp8_quant_fwd_inp: QParams | None = dataclasses.field(default=None, repr=False)
    fp8_quant_fwd_weight: QParams | None = dataclasses.field(default=None, repr=False)
    fp8_quant_bwd_grad: QParams | None = dataclasses.field(default=None, repr=False)

    def _scheme_of(
        self, fp8_format: Format, blocks: tuple[tuple[int, int], ...], power_of_two: bool, gemms: tuple[MMParams, ...]
    ) -> Scheme:
        overrides = self.fp8_quant_fwd_inp, self.fp8_quant_fwd_weight, self.fp8_quant_bwd_grad
        for gemm in gemms:
            _check_type("each of fp8_gemm_fprop, fp8_gemm_dgrad and fp8_gemm_wgrad", gemm, MMParams)
        for params in overrides:
            _check_type("each fp8_quant_* field", QParams() if params is None else params, QParams)
        _check_type("use_power_2_scales", power_of_two, bool)
        rules = [QParams(power_of_two) if params is None else params for params in overrides]
        for rule in rules:
            _refuse_fields(rule, dict.fromkeys(_NVFP4_FIELDS, False))
        x, weight, gradient = (
            Spec(dtype, block, scale_rule(rule.power_2_scale), checked_epsilon(rule.amax_epsilon))
            for dtype, block, rule in zip(_dtypes(fp8_format), blocks, rules, strict=True)
        )
        fprop, dgrad, wgrad = (not gemm.use_split_accumulator for gemm in gemms)
        return Scheme(x, weight, gradient, (fprop, dgrad, wgrad), backward_override=self.backward_override)


@dataclass
class Float8CurrentScaling(_FromCurrentAmax):
    """One scale for each tensor, from its own amax. It keeps no state."""

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = _FAST
    fp8_gemm_dgrad: MMParams = _FULL
    fp8_gemm_wgrad: MMParams = _FULL

    def _describe(self) -> Scheme:
        gemms = self.fp8_gemm_fprop, self.fp8_gemm_dgrad, self.fp8_gemm_wgrad
        return self._scheme_of(self.fp8_format, (TENSOR,) * 3, self.use_power_2_scales, gemms)


@dataclass
class Float8RowwiseScaling(_FromCurrentAmax):
    """One scale for each row of each GEMM operand."""

    use_power_2_scales: bool = False
    fp8_format: Format = Format.E4M3
    fp8_gemm_fprop: MMParams = _FULL
    fp8_gemm_dgrad: MMParams = _FULL
    fp8_gemm_wgrad: MMParams = _FULL

    def _describe(self) -> Scheme:
        gemms = self.fp8_gemm_fprop, self.fp8_gemm_dgrad, self.fp8_gemm_wgrad
        return self._scheme_of(self.fp8_format, (ROW,) * 3, self.use_power_2_scales, gemms)


@dataclass
class Float8BlockScaling(_FromCurrentAmax):
    """One scale for each 1x128 (dimension 1) or 128x128 (dimension 2) block; powers of two unless `use_f32_scales`."""

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams = _FULL
    fp8_gemm_dgrad: MMParams = _FULL
    fp8_gemm_wgrad: MMParams = _FULL

    def _describe(self) -> Scheme:
        _check_type("use_f32_scales", self.use_f32_scales, bool)
        _refuse_fields(self, {"fp8_gemm_fprop": _FULL, "fp8_gemm_dgrad": _FULL, "fp8_gemm_wgrad": _FULL})
        dims = {
            name: getattr(self, name)
            for name in ("x_block_scaling_dim", "w_block_scaling_dim", "grad_block_scaling_dim")
        }
        blocks = tuple(block_of_dimension(name, dim) for name, dim in dims.items())
        if list(dims.values()).count(2) > 1:
            raise ValueError(f"at most one block scaling dimension may be 2, got {dims}")
        return self._scheme_of(self.fp8_format, blocks, not self.use_f32_scales, (_FULL,) * 3)


@dataclass
class MXFP8BlockScaling(Recipe):
    """One E8M0 scale for each 32 elements. Where MXFP8 is not native, `route` is `"folded"` or `"exact"`."""

    margin: float = dataclasses.field(default=0, repr=False)
    fp8_format: Format = Format.E4M3
    _: dataclasses.KW_ONLY
    scale_rounding: str = "ceil"
    route: str = "folded"
    enable_2d_quantization: bool = dataclasses.field(default=False, repr=False)

    def _describe(self) -> Scheme:
        _refuse_fields(self, {"margin": 0, "enable_2d_quantization": False})
        check_choice("scale_rounding", self.scale_rounding, ("ceil", "floor"))
        check_choice("route", self.route, ("folded", "exact"))
        x, weight, gradient = (Spec(dtype, MX_BLOCK, self.scale_rounding) for dtype in _dtypes(self.fp8_format))
        return Scheme(x, weight, gradient, exact=self.route == "exact", backward_override=self.backward_override)


RECIPES: dict[str, type[Recipe]] = {
    "delayed": DelayedScaling,
    "current": Float8CurrentScaling,
    "rowwise": Float8RowwiseScaling,
    "blockwise": Float8BlockScaling,
    "mxfp8": MXFP8BlockScaling,
}
_DEFAULTS = {name: cls() for name, cls in RECIPES.items()}


def as_recipe(recipe: Recipe | str, runs: bool = True) -> Recipe:
    """`recipe`, or the shared default recipe of that name. `runs` is false if it is given but switched off."""
    if isinstance(recipe, Recipe):
        if runs and recipe.nvfp4():
            raise NotImplementedError(f"te_norms cannot run NVFP4BlockScaling: choose one of {', '.join(RECIPES)}")
        return recipe
    if not isinstance(recipe, str):
        raise TypeError(f"recipe must be a te_norms.recipe object or its name, got {type(recipe)}")
    if recipe not in _DEFAULTS:
        check_choice("recipe", recipe, tuple(RECIPES))
    return _DEFAULTS[recipe]


def get_default_recipe() -> Recipe:
    return Float8CurrentScaling()
