"""What a module holds for its recipe: the binding, the scaling state and the FP8 weight cache."""

import functools
import weakref
from typing import Any, NamedTuple

import torch

from te_norms.gemm.routes import padding_for
from te_norms.gemm.stage import operand_specs
from te_norms.modules.block.weight_cache import Operands, WeightCache
from te_norms.modules.state_dict import ScalingStateInDict
from te_norms.modules.stored_parameters import StoredParameters
from te_norms.quantization.autocast import HIGH_PRECISION, THREAD, Settings, enclosing_settings, is_training, resolve
from te_norms.quantization.cohort import Purpose, begin_call, leave_cohort
from te_norms.quantization.delayed import Scaling, ScalingState, TracedScaling, without_history
from te_norms.quantization.delayed_ops import group_key, read_scales
from te_norms.quantization.order import NO_CAST, Order
from te_norms.quantization.recall import ForwardMemory
from te_norms.quantization.scheme import RULES, DelayedRule, Scheme
from te_norms.quantization.slots import Slot
from te_norms.quantization.spec import Spec
from te_norms.runtime.changes import Snapshot
from te_norms.runtime.device import Capabilities, capabilities, capturing
from te_norms.runtime.internals import dispatch_mode_count
from te_norms.runtime.options import at_trace_time, constants
from te_norms.runtime.slow_paths import warn_once

HOLDERS: "weakref.WeakSet[RecipeHolder]" = weakref.WeakSet()


class Precision(NamedTuple):
    """How a module runs in one call."""

    scheme: Scheme | None  # None in high precision
    scaling: Scaling | None  # under delayed scaling, or when calibrating for it
    calibrating: bool


@functools.lru_cache(maxsize=1024)
def _input_spec_on(scheme: Scheme, device: Capabilities) -> Spec:
    return operand_specs(scheme, device)[0]


@at_trace_time
def _input_spec_fields(x: Any, weight: Any, exact: bool, device: torch.device) -> tuple[Any, ...]:
    return tuple(_input_spec_on(Scheme(Spec(*x), Spec(*weight), Spec(*x), exact=exact), capabilities(device)))


def _input_spec(scheme: Scheme, device: torch.device) -> Spec:
    if torch.compiler.is_dynamo_compiling():
        return Spec(*_input_spec_fields(constants(scheme.input), constants(scheme.weight), scheme.exact, device))
    return _input_spec_on(scheme, capabilities(device))


def output_order(scheme: Scheme, device: torch.device) -> Order:
    """For a result in FP8 that goes to the caller: in the format of a layer's input, with no padding or swizzle."""
    spec = _input_spec(scheme, device)
    return Order(Spec(spec.dtype, spec.block, spec.rule, spec.amax_epsilon), True, torch.is_grad_enabled())


@at_trace_time
def _ready_states_on(device: torch.device, rule_key: str) -> None:
    """One graph may serve many modules, and cannot allocate lasting state, so all on its device get theirs now.

    A module that does not run under the recipe is not marked `in_use`, and so saves nothing more than before.
    """
    for holder in list(HOLDERS):
        state, parameter = holder._scaling, next(holder.parameters(), None)
        if parameter is None or parameter.device == device:
            if not state.allocated:
                state.adopt(RULES[rule_key], device)
            state.move(device)


@at_trace_time
def _warn_of_no_cache(evaluates: bool, where: str) -> None:
    option, unit = ('evaluation="cached"', "call") if evaluates else ("is_first_microbatch", "microbatch")
    warn_once(f"{option} keeps no FP8 weights under {where}: they are cast again for each {unit}")


def _is_unchanged(module: "weakref.ref[RecipeHolder]", snapshot: Snapshot) -> bool:
    holder = module()
    return holder is not None and holder._snapshot() == snapshot


class RecipeHolder(ScalingStateInDict, StoredParameters):
    _is_replica = False  # DataParallel sets it on the shallow copies that it runs, each in a thread of its own
    _scale_owner: tuple[Any, ...] = ()  # a module that runs first, and whose delayed scales serve this one too

    def _start_scaling(self, gemms: int) -> None:
        self._bound = HIGH_PRECISION
        self._memory: ForwardMemory[Settings] = ForwardMemory()
        self._weight_cache = WeightCache()
        self._scaling = ScalingState(gemms)
        self._enroll()

    def _enroll(self) -> None:
        self._scaling.sign([tuple(parameter.shape) for parameter in self.parameters(recurse=False)])
        HOLDERS.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._scaling.group = self._bound.group
        self._enroll()

    def _replicate_for_data_parallel(self) -> Any:
        """Runs in the caller's thread, whose recipe the replica takes along."""
        replica, settings = super()._replicate_for_data_parallel(), self._settings()
        self._precision(self._device())
        vars(replica).update(_bound=settings, _memory=ForwardMemory(), _weight_cache=WeightCache())
        return replica

    def _runs_like(self, other: "RecipeHolder") -> bool:
        """An enclosing `autocast` holds for both, so only their bound recipes can differ."""
        return self._bound.recipe is other._bound.recipe or self._bound.recipe == other._bound.recipe

    def _scales_holder(self) -> "RecipeHolder":
        for owner in self._scale_owner:
            if isinstance(owner, RecipeHolder) and self._runs_like(owner):
                return owner
        return self

    def _snapshot(self, owners: Any = ()) -> Snapshot:
        """Of all that the weights are made from: its own, or those of the modules that one block spans."""
        modules = [
            module for owner in owners or (self,) for module in (owner.modules() if owner._modules else (owner,))
        ]
        held = [tensor for module in modules for tensor in (*module._parameters.values(), *module._buffers.values())]
        return Snapshot([tensor for tensor in held if tensor is not None])

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        result = super()._apply(*args, **kwargs)
        self._weight_cache.clear()
        self._scaling.move(self._device())
        return result

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._weight_cache.clear()

    def train(self, mode: bool = True) -> Any:
        if self._bound.evaluation == "cached":
            self._weight_cache.clear()
        return super().train(mode)

    def _bind(self, settings: Settings) -> None:
        rule = settings.recipe._rule if settings.recipe else None
        leave_cohort(self._scaling)
        if rule is None:
            self._scaling.release()
        else:
            self._scaling.use(rule, settings.group, self._device())
        self._bound = settings
        self._weight_cache.clear()

    def _saves_scaling_state(self) -> bool:
        recipe = self._bound.recipe
        only_loaded = recipe is not None and recipe._rule is None and self._scaling.rule is None
        return super()._saves_scaling_state() and not only_loaded

    def _settings(self) -> Settings:
        bound = self._bound
        if bound.evaluation == "high_precision" and not self.training:
            bound = HIGH_PRECISION
        if not torch.compiler.is_compiling() and THREAD.context.traced is None:
            return resolve(self._memory, bound)
        settings = enclosing_settings()
        return bound if settings is None else settings

    def _scheme(self) -> Scheme | None:
        """The scheme that the module would run under now; `None` in high precision."""
        settings = self._settings()
        return settings.recipe._scheme if settings.recipe is not None and settings.enabled else None

    def _precision(self, device: torch.device, runs: bool = True) -> Precision:
        """Finds the recipe in force, and readies its state on `device`."""
        settings = self._settings()
        recipe = settings.recipe
        if recipe is None:
            return Precision(None, None, False)
        scaling = None if recipe._rule is None else self._scaling_for(settings, recipe._rule, device, runs)
        return Precision(recipe._scheme if settings.enabled else None, scaling, settings.calibrating)

    def _input_order(self, device: torch.device, weight_trains: bool) -> Order:
        """Has another op cast this module's input, as the module itself would. The result is padded for its GEMMs."""
        scheme, scaling, calibrating = self._precision(device, runs=False)
        if scheme is None or scheme.backward_override == "high_precision":  # whose backward reads the input uncast
            return NO_CAST
        spec, training = _input_spec(scheme, device), torch.is_grad_enabled()
        return Order(
            spec, True, weight_trains and training, padding_for(spec), Slot(), scaling, training or calibrating, scheme
        )

    def _scaling_for(self, settings: Settings, rule: DelayedRule, device: torch.device, runs: bool) -> Scaling:
        holder, training, traced = self._scales_holder(), is_training(), torch.compiler.is_compiling()
        state = holder._scaling
        evaluates = not training or not (self.training or any([p.requires_grad for p in self.parameters()]))
        trains = training and not THREAD.context.updates_paused and holder is self  # the owner has joined the step
        purpose = enclosing_settings() is None, trains, evaluates, not self.training, runs, traced
        if self._is_replica and state.allocated:
            if state.scale.device == device:
                return state.for_call(evaluates)
            warn_once("DataParallel keeps delayed scales on its first GPU alone: the others measure each tensor")
            return without_history(state.gemms, device)
        if not traced:
            checked = begin_call(state, rule, settings.group, device, Purpose(*purpose))
            if settings.calibrating:
                state.is_calibrated = functools.partial(_is_unchanged, weakref.ref(self), self._snapshot())
                state.calibration_is_pending = True
            return state.for_call(checked)
        assert settings.recipe is not None
        key = settings.recipe._rule_key
        _ready_states_on(device, key)
        if not state.allocated or state.scale.device != device:
            raise RuntimeError(f"the module's parameters must be on {device}, as its input is, when it is compiled")
        scales = read_scales(state.scale, key, group_key(settings.group), purpose)
        return TracedScaling(scales, state.scale)

    def _cache_for(
        self, is_first_microbatch: bool | None, scheme: Scheme | None, device: torch.device, sharded: bool, owners: Any
    ) -> Operands | None:
        """The FP8 weights to reuse, or an empty list to fill with them; `None` if this call keeps none."""
        evaluates = is_first_microbatch is None and self._bound.evaluation == "cached" and not self.training
        if scheme is not None and (is_first_microbatch is not None or (evaluates and not is_training())):
            if sharded or torch.compiler.is_compiling():
                _warn_of_no_cache(evaluates, "FSDP" if sharded else "torch.compile")
            elif dispatch_mode_count():  # a recompute that hit the cache would not repeat its forward's ops
                _warn_of_no_cache(evaluates, "selective checkpointing or any other dispatch mode")
            elif evaluates and capturing(device):  # its replays would never see a new weight
                _warn_of_no_cache(evaluates, "a CUDA graph")
            elif not self._is_replica:  # which lasts for one call
                weights = self._snapshot([owner for layer in owners for owner in layer])
                return self._weight_cache.entries(bool(is_first_microbatch), scheme, weights, device)
        if not torch.compiler.is_compiling() and self._weight_cache.operands:
            self._weight_cache.clear()
        return None
