"""The base of the modules with a GEMM: their call into the block."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from te_norms.modules.block.checks import check_inputs
from te_norms.modules.block.kinds import with_plain_tensors
from te_norms.modules.block.plan import Call, Structure
from te_norms.modules.block.run import run_block
from te_norms.modules.block.tensors import Inputs, Results
from te_norms.modules.block.weight_gradients import accumulation_for
from te_norms.modules.parallel.arguments import Shardable
from te_norms.modules.recipe_holder import RecipeHolder, output_order
from te_norms.quantization.order import quantize_to
from te_norms.quantization.outputs import Outputs
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.rope.types import Heads
from te_norms.runtime.internals import any_autocast_enabled
from te_norms.runtime.released import upgraded_module
from te_norms.runtime.transforms import refuse_transforms

# The module's parameters and communication were set up for these, so another value could not take effect.
_FIXED_AT_CONSTRUCTION = frozenset(("parallel_mode", "set_parallel_mode", "sequence_parallel", "delay_wgrad_compute"))


def is_under_autocast(x: Tensor) -> bool:
    return any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def compute_dtype(x: Tensor) -> torch.dtype:
    """`torch.autocast`'s dtype where that is on, else the input's."""
    return torch.get_autocast_dtype(x.device.type) if is_under_autocast(x) else x.dtype


class FP8Module(RecipeHolder, Shardable):
    """A module that runs as a block. Subclasses give its `Structure` and its tensors."""

    _structure_fields: ClassVar[tuple[str, ...]] = ()  # assigning one of these attributes changes the structure
    return_layernorm_output_gathered = False
    _is_fsdp_managed_module = False  # `fully_shard` sets it: the weights' memory is then freed after each forward

    def _start(self, gemms: int, fuse_wgrad_accumulation: bool = False, delay_wgrad_compute: bool = False) -> None:
        """Call at the end of the constructor."""
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self._deferred: list[Callable[[], None]] | None = [] if delay_wgrad_compute else None
        self._start_scaling(gemms)
        self._refresh_structure()

    def _describe(self) -> Structure:
        return Structure()

    def _refresh_structure(self) -> None:
        structure = self._describe()
        if self._parallel is not None and self._parallel.column:
            structure = structure._replace(sharding=self._parallel.sharding)
        self._gated = structure.activation is not None and structure.activation.gated
        self._structure = structure

    def _refuse_change(self, name: str, value: Any) -> None:
        present = self._deferred is not None if name == "delay_wgrad_compute" else getattr(self, name, None)
        # On one device the parallel options mean nothing, whatever their values.
        if (value or None) != (present or None) and (name == "delay_wgrad_compute" or self.tp_size > 1):
            raise AttributeError(f"{name} cannot change after construction: build another {type(self).__name__}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED_AT_CONSTRUCTION and "_structure" in self.__dict__:
            self._refuse_change(name, value)
        if (name not in self._structure_fields and name != "_parallel") or "_structure" not in self.__dict__:
            super().__setattr__(name, value)
            return
        previous: Any = getattr(self, name, None)
        super().__setattr__(name, value)
        try:
            self._refresh_structure()
        except Exception:
            super().__setattr__(name, previous)
            raise

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgraded_module(state))
        if "_structure" not in state:
            self._refresh_structure()

    def _check_options(self, is_first_microbatch: bool | None, fp8_output: bool) -> None:
        if is_first_microbatch is not None and not isinstance(is_first_microbatch, int):
            found = type(is_first_microbatch).__name__
            raise TypeError(f"is_first_microbatch must be a bool or None, got {found}; a residual goes in residual=")
        if self._deferred is not None and torch.compiler.is_compiling():
            raise NotImplementedError("delay_wgrad_compute=True cannot be compiled")
        if self._deferred is not None and self._is_fsdp_managed_module:
            raise NotImplementedError(
                "delay_wgrad_compute=True cannot be combined with FSDP, which reduces gradients in backward"
            )
        if fp8_output and self._parallel is not None and self._parallel.returns_dtensors:
            raise NotImplementedError("fp8_output=True cannot return a DTensor: leave use_local_output at True")

    def _run(
        self,
        inputs: Inputs,
        is_first_microbatch: bool | None = None,
        *,
        quantized: QuantizedTensor | None = None,
        return_input: bool = False,
        fp8_output: bool = False,
        fp8_grad: bool = False,
        structure: Structure | None = None,
        heads: Heads | None = None,
        owners: tuple[tuple["FP8Module", ...], ...] = (),
    ) -> Results:
        """A block without a norm may have a `quantized` input, whose anchor is `inputs.x`. A `structure` replaces the
        module's own. With `heads`, whose tensors are in `inputs`, the result is split for attention. A block may span
        modules that run alike: `owners` then has those of each layer, beginning with this one."""
        refuse_transforms(inputs)
        parallel, late_bias = self._parallel, None
        if is_first_microbatch is not None or fp8_output or self._deferred is not None:
            self._check_options(is_first_microbatch, fp8_output)
        if quantized is not None and not quantized._has_dense and inputs.layers[0].adapters:
            inputs, quantized = Inputs(quantized.dequantize(), inputs.layers), None  # an adapter reads the values
        if parallel is not None:
            inputs, quantized = parallel.local_inputs(inputs, quantized)
        structure = structure or self._structure
        gated = structure.activation is not None and structure.activation.gated
        as_given, (inputs, kinds) = inputs.layers, with_plain_tensors(inputs)
        described = check_inputs(inputs, gated, heads, structure.grouping)
        accumulations = None
        if self.fuse_wgrad_accumulation and torch.is_grad_enabled():
            accumulations = tuple([accumulation_for(layer, is_first_microbatch) for layer in as_given])
        if parallel is not None:
            inputs, late_bias = parallel.enter(inputs)

        x, input_spec, sharded = inputs.x, None, self._is_fsdp_managed_module
        scheme, scaling, calibrating = self._precision(x.device)
        scalings: Any = () if scaling is None else (scaling,)
        if len(owners) > 1 and scaling is not None:
            scalings = scaling, owners[1][0]._precision(x.device).scaling
        # Not `_replace`: in torch 2.11 Dynamo cannot pass its result to a `graph_entry`.
        if quantized is not None and scheme is not None:
            operand, input_spec = Outputs(None, *quantized._parts), quantized._spec
            inputs = Inputs(x, inputs.layers, operand=operand, heads=inputs.heads)
        elif quantized is not None and not quantized._has_dense:
            inputs = Inputs(quantized.dequantize(), inputs.layers, heads=inputs.heads)
        call = Call(structure, scheme, compute_dtype(x), input_spec, return_input, fp8_grad, sharded, heads, kinds)
        cache = self._cache_for(is_first_microbatch, scheme, x.device, sharded, owners)

        results = Results(
            *run_block(call, inputs, described, scalings, calibrating, cache, accumulations, self._deferred)
        )
        if parallel is not None:
            results = parallel.leave(results, late_bias, self.return_layernorm_output_gathered)
        if fp8_output and scheme is not None:
            order = output_order(scheme, x.device)
            results = results._replace(output=quantize_to(order, results.output, results.output.dtype))
        return results

    def _returned_bias(self, bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
        if bias is None:
            return None
        if self._parallel is not None:
            bias = self._parallel.returned_bias(bias)
        return bias.to(dtype, copy=self._is_fsdp_managed_module)

    def backward_dw(self) -> None:
        """Computes the weight gradients of the oldest backward pass that `delay_wgrad_compute=True` put off."""
        if self._deferred:
            pending = sum(any(getattr(self, name).requires_grad for name in names) for names in self._weight_names())
            for _ in range(min(pending, len(self._deferred))):
                self._deferred.pop(0)()

    def _weight_names(self) -> tuple[tuple[str, ...], ...]:
        """The parameters of each GEMM's weight."""
        return (("weight",),)
