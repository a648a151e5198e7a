"""The base of the modules with a GEMM: their call into the block."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from te_norms.gemm.stage import operand_specs
from te_norms.modules.parallel.arguments import Shardable
from te_norms.modules.plan import Layout
from te_norms.modules.recipe_holder import RecipeHolder
from te_norms.modules.run import Tensors, check_tensors, check_unless_as_before, run_block
from te_norms.modules.weight_gradients import accumulation_for
from te_norms.quantization.quantizers import quantize_to
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.device import capabilities, warn_once
from te_norms.runtime.options import at_trace_time, decode, encode


def compute_dtype(x: Tensor) -> torch.dtype:
    """`torch.autocast`'s dtype where that is on, else the input's."""
    if torch._C._is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


@at_trace_time
def output_spec(scheme_text: str, device: torch.device) -> str:
    return encode(operand_specs(decode(scheme_text), capabilities(device))[0]._replace(swizzled=False))


@at_trace_time
def _holding_no_weights(layout_text: str, cache_wanted: bool) -> str:
    """The layout under FSDP, where no copy of an unsharded weight may outlive the forward."""
    if cache_wanted:
        warn_once("is_first_microbatch keeps no FP8 weights under FSDP: they are cast again for each microbatch")
    return encode(decode(layout_text)._replace(recast_weights=True))


class FP8Module(RecipeHolder, Shardable):
    """A module that runs as a block. Subclasses give its `Layout` and its tensors."""

    _layout_fields: ClassVar[tuple[str, ...]] = ()  # assigning one of these attributes changes the layout
    return_layernorm_output_gathered = False
    _is_fsdp_managed_module = False  # `fully_shard` sets it: the weights' memory is then freed after each forward

    def _start(self, gemms: int, fuse_wgrad_accumulation: bool = False, delay_wgrad_compute: bool = False) -> None:
        """Call at the end of the constructor."""
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self._deferred: list[Callable[[], None]] | None = [] if delay_wgrad_compute else None
        self._start_scaling(gemms)
        self._refresh_layout()

    def _layout(self) -> Layout:
        return Layout()

    def _refresh_layout(self) -> None:
        layout = self._layout()
        if self._parallel is not None and self._parallel.column:
            layout = layout._replace(sharding=self._parallel.sharding)
        self._gated = layout.activation is not None and layout.activation.gated
        self._layout_text = encode(layout)

    def __setattr__(self, name: str, value: Any) -> None:
        if (name not in self._layout_fields and name != "_parallel") or "_layout_text" not in self.__dict__:
            super().__setattr__(name, value)
            return
        previous: Any = getattr(self, name, None)
        super().__setattr__(name, value)
        try:
            self._refresh_layout()
        except Exception:
            super().__setattr__(name, previous)
            raise

    def _check_options(self, fp8_output: bool) -> None:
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
        tensors: Tensors,
        is_first_microbatch: bool | None = None,
        return_input: bool = False,
        quantized: QuantizedTensor | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
        layout_text: str | None = None,
        weight_parts: tuple[Tensor, ...] = (),
    ) -> tuple[Any, Tensor | None, Tensor | None]:
        """The output, the norm's output and the residual stream. For a `quantized` input, `tensors` has its anchor.

        `layout_text` replaces the module's own. The first weight may have been joined from `weight_parts`.
        """
        parallel, late_bias = self._parallel, None
        if is_first_microbatch is not None and not isinstance(is_first_microbatch, int):
            found = type(is_first_microbatch).__name__
            raise TypeError(f"is_first_microbatch must be a bool or None, got {found}; a residual goes in residual=")
        if fp8_output or self._deferred is not None:
            self._check_options(fp8_output)
        if parallel is not None:
            tensors, quantized = parallel.local_tensors(tensors, quantized)
        if torch.compiler.is_compiling():
            check_tensors(tensors, self._gated)
        else:
            check_unless_as_before(self, tensors, self._gated)
        accumulation = None
        if self.fuse_wgrad_accumulation and torch.is_grad_enabled():
            accumulation = accumulation_for(tensors[4::2], is_first_microbatch)
        if parallel is not None:
            tensors, weight_parts, late_bias = parallel.enter(tensors, weight_parts)

        x, settings = tensors[0], self._settings()
        recipe = settings.recipe
        scheme_text = recipe._text if recipe is not None and settings.enabled else None
        scaling = (
            None if recipe is None or recipe._rule is None else self._scaling_for(settings, recipe._rule, x.device)
        )
        given = None
        if quantized is not None and scheme_text is not None:
            given = quantized._spec_text, quantized._parts
        elif quantized is not None and not quantized._has_dense:
            tensors = (quantized.dequantize(), *tensors[1:])
        layout_text, cache = layout_text or self._layout_text, None
        if self._is_fsdp_managed_module:
            layout_text = _holding_no_weights(layout_text, is_first_microbatch is not None and scheme_text is not None)
        else:
            cache, weight_parts = self._cache_for(is_first_microbatch, scheme_text), ()

        results = run_block(
            layout_text, scheme_text, settings.calibrating, compute_dtype(x), tensors, scaling,
            return_input, given, fp8_grad, cache, accumulation, self._deferred, weight_parts,
        )  # fmt: skip
        if parallel is not None:
            results = parallel.leave(results, late_bias, self.return_layernorm_output_gathered)
        if fp8_output and scheme_text is not None:
            order = (output_spec(scheme_text, x.device), True, torch.is_grad_enabled(), None, None)
            return quantize_to(order, results[0], results[0].dtype), results[1], results[2]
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
            pending = sum(weight is not None and weight.requires_grad for weight in self._weights())
            for _ in range(min(pending, len(self._deferred))):
                self._deferred.pop(0)()

    def _weights(self) -> tuple[Tensor | None, ...]:
        """One parameter of each GEMM's weight."""
        raise NotImplementedError
